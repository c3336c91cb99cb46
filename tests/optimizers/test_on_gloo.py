"""Real processes, real Gloo and real DistributedDataParallel. One launch serves all the tests."""

import contextlib
import gc
import multiprocessing
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.traffic import bytes_on_sockets
from compressed_optim import OneBitAdam
from compressed_optim.comm.connect import connect
from compressed_optim.comm.transports.threads import simulate
from tests.helpers import (
    assert_identical,
    error_from,
    flat,
    gradient,
    on_gloo,
    parameters,
    take_steps,
)

RANKS = 3


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(32, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh())
        self.head = nn.Linear(512, 32)
        self.unused = nn.Linear(3, 3)

    def forward(self, x):
        return (self.head(self.body(x)) - x).square().mean()


def train(*, wrap, attach=True, micro_batches=1, head=None, **ddp_options):
    network = Network()
    model = network
    if wrap:
        model = DistributedDataParallel(network, find_unused_parameters=True, **ddp_options)
    ours = network.body if head else network
    optimizers = [OneBitAdam(ours.parameters(), freeze_step=4, refresh_interval=16)]
    optimizers += [head(network.head.parameters())] if head else []
    for optimizer in optimizers if wrap and attach else ():
        if isinstance(optimizer, OneBitAdam):
            optimizer.attach(model)
    losses = []
    for step in range(30):
        if step == 10:
            dist.barrier()
            sockets, counted = bytes_on_sockets(), optimizers[0].stats()["bytes_sent"]
        for part in range(micro_batches):
            quiet = wrap and part == 0 and micro_batches > 1
            with model.no_sync() if quiet else contextlib.nullcontext():
                loss = model(gradient((16, 32), part, step, dist.get_rank()))
                loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    dist.barrier()
    return {
        "weights": flat(network.parameters()),
        "losses": losses,
        "on sockets": bytes_on_sockets() - sockets,
        "counted": optimizers[0].stats()["bytes_sent"] - counted,
    }


def plain_steps(group, rank):
    params = parameters(seed=rank)
    return take_steps(OneBitAdam(params, freeze_step=3, process_group=group), params, 12, rank)


def sparse_embedding(owner):
    model = DistributedDataParallel(nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 1)))
    ours = OneBitAdam((model if owner == "ours" else model.module[1]).parameters(), freeze_step=2)
    theirs = [] if owner == "ours" else [torch.optim.SparseAdam(model.module[0].parameters())]
    ours.attach(model)
    for step in range(4):
        model(torch.tensor([step + dist.get_rank()])).sum().backward()
        for optimizer in (ours, *theirs):
            optimizer.step()
        model.zero_grad()
    return flat(model.parameters())


def backward_after_the_optimizer_is_gone():
    model = DistributedDataParallel(nn.Linear(2, 1))
    OneBitAdam(model.parameters()).attach(model)
    gc.collect()
    model(torch.ones(2)).backward()


def fork_beside_a_dropped_optimizer():
    """As a DataLoader does. The worker's exit code, or None if it hangs."""
    gc.disable()
    optimizer = OneBitAdam(parameters(), overlap=True)
    optimizer.cycle = optimizer  # as frameworks make them
    del optimizer
    worker = multiprocessing.get_context("fork").Process(target=gc.collect)
    worker.start()
    worker.join(30)
    code = worker.exitcode
    worker.kill()
    gc.enable()
    return code


def everything():
    pair, rank = dist.new_group([1, 2]), dist.get_rank()
    results = {
        "bare": train(wrap=False),
        "attached": train(wrap=True),
        "bucket views": train(wrap=True, gradient_as_bucket_view=True),
        "bare, accumulating": train(wrap=False, micro_batches=3),
        "attached, accumulating": train(wrap=True, micro_batches=3),
        "with SGD": train(wrap=True, head=lambda p: torch.optim.SGD(p, lr=0.1)),
        "two, bare": train(wrap=False, head=lambda p: OneBitAdam(p, freeze_step=2)),
        "two, attached": train(wrap=True, head=lambda p: OneBitAdam(p, freeze_step=2)),
        "sparse": [sparse_embedding(owner) for owner in ("ours", "theirs")],
        "pair": plain_steps(pair, rank - 1) if rank else None,
        "forked": fork_beside_a_dropped_optimizer(),
    }
    with warnings.catch_warnings(record=True, action="always") as seen:
        results["forgotten"] = train(wrap=True, attach=False)
    results["warnings"] = [str(warning.message) for warning in seen]
    model = DistributedDataParallel(Network())
    results["errors"] = [
        error_from(lambda: OneBitAdam(model.parameters()).attach(model.state_dict())),
        error_from(lambda: OneBitAdam(parameters()).attach(model)),
        error_from(lambda: OneBitAdam(model.parameters(), process_group=pair).attach(model)),
        error_from(lambda: connect(None, "nccl", torch.device("cpu"))),
        error_from(backward_after_the_optimizer_is_gone),
    ]
    return results


@pytest.fixture(scope="module")
def ranks():
    return on_gloo(RANKS, everything)


@pytest.mark.parametrize(
    "runs",
    [
        ["bare", "attached", "bucket views"],
        ["bare, accumulating", "attached, accumulating"],
        ["two, bare", "two, attached"],
        ["with SGD"],  # DDP must go on averaging the gradients that are not ours
    ],
)
def test_replicas_agree_and_attach_makes_ddp_change_nothing(ranks, runs):
    assert_identical([rank[run]["weights"] for rank in ranks for run in runs])
    losses = ranks[0][runs[-1]]["losses"]
    assert losses[-1] < 0.5 * losses[0]


@pytest.mark.parametrize("run", ["bare", "attached"])
def test_the_sockets_carry_what_stats_reports(ranks, run):
    result = ranks[0][run]
    formula = 20 * len(result["weights"]) / 8 * 4 / 3 * (33 / 32 + 1)
    assert result["counted"] == pytest.approx(formula, rel=0.1)
    assert result["counted"] <= result["on sockets"] <= 1.1 * result["counted"]


def test_forgetting_to_attach_is_costly_and_gets_one_warning(ranks):
    assert ranks[0]["forgotten"]["on sockets"] > 10 * ranks[0]["attached"]["on sockets"]
    assert ["optimizer.attach(model)" in text for text in ranks[0]["warnings"]] == [True]


@pytest.mark.parametrize("owner", [0, 1])
def test_sparse_gradients_pass_through_the_hook(ranks, owner):
    assert_identical([rank["sparse"][owner] for rank in ranks])


def test_a_subgroup_on_gloo_equals_simulated_ranks_bit_for_bit(ranks):
    simulated = simulate(2, lambda transport: plain_steps(transport, transport.rank))
    assert_identical([ranks[1]["pair"], ranks[2]["pair"], *simulated])


def test_a_forked_worker_can_collect_an_optimizer_that_had_its_own_communicator(ranks):
    assert [rank["forked"] for rank in ranks] == [0] * RANKS


def test_a_wrong_set_up_is_named(ranks):
    unwrapped, foreign, other_group, backend, gone = ranks[1]["errors"]
    assert "takes an nn.Module" in unwrapped
    assert "none of the model's parameters" in foreign
    assert "process_group=model.process_group" in other_group
    assert "uses gloo" in backend
    assert "Attach the new one" in gone
