"""DistributedDataParallel's options, on two Gloo processes. One launch serves all the tests."""

import contextlib
import copy
import io
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.traffic import bytes_on_sockets
from compressed_optim import AdamW, GradScaler, OneBitAdam, OneBitLamb, ZeroOneAdam
from compressed_optim.comm.transports.torch_distributed import TorchTransport
from compressed_optim.params.placement import Placement
from tests.conftest import slow
from tests.helpers import assert_identical, flat, gradient, on_gloo
from tests.integrations.checks import assert_traffic, wants_slow

EXACT, STEPS, INTERVAL = 8, 20, 12


class Network(nn.Module):
    """Large enough for several buckets, both DDP's and ours."""

    def __init__(self, branches):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(16, 512)
        self.middle = nn.Sequential(*(nn.Sequential(nn.Tanh(), nn.Linear(512, 512)) for _ in "ab"))
        self.branches = nn.ModuleList(nn.Linear(512, 16) for _ in range(branches))

    def forward(self, x, branch=0):
        return (self.branches[branch](self.middle(self.first(x))) - x).square().mean()


def all_reduces(started):
    """While it lasts, the bytes of each all-reduce that the transport starts go into the list."""
    theirs = TorchTransport.all_reduce

    def counted(transport, values):
        started.append(values.nbytes)
        return theirs(transport, values)

    return mock.patch.object(TorchTransport, "all_reduce", counted)


def train(
    ddp=None,
    *,
    kind=OneBitAdam,
    options=None,
    branches=1,
    passes=lambda step: 1,
    no_sync=True,
    edit=None,
    scaled=False,
    poisoned=(),
    resume_at=None,
    compiled=False,
):
    """With ``ddp`` of None the model is not wrapped, which is what every option must equal."""
    rank, network = dist.get_rank(), Network(branches)
    options = ({} if kind is AdamW else {"freeze_step": EXACT, "refresh_interval": INTERVAL}) | (
        options or {}
    )
    model = network if ddp is None else DistributedDataParallel(network, bucket_cap_mb=1, **ddp)
    model = torch.compile(model, backend="aot_eager") if compiled else model

    def build():
        optimizer = kind(network.parameters(), lr=3e-4, **options)
        if ddp is not None:
            optimizer.attach(model)
        return optimizer

    optimizer = build()
    scaler = GradScaler("cpu", init_scale=2.0**8, growth_interval=3, enabled=scaled)
    result = {"losses": [], "sent": [], "early": []}
    for step in range(STEPS):
        if step == resume_at:
            state, optimizer = copy.deepcopy(optimizer.state_dict()), build()
            optimizer.load_state_dict(state)
        dist.barrier()
        before, started = bytes_on_sockets(), []
        for part in range(passes(step)):
            quiet = ddp is not None and no_sync and part < passes(step) - 1
            # The last branch is never taken, and the one before it only by rank 1.
            branch = (step + rank) % (branches - 2 + rank) if branches > 1 else 0
            with model.no_sync() if quiet else contextlib.nullcontext(), all_reduces(started):
                loss = model(gradient((8, 16), part, step, rank), branch)
                scaler.scale(loss * (torch.inf if rank and step in poisoned else 1)).backward()
        result["early"].append(sum(started))
        if edit:
            edit(network, step, rank)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        dist.barrier()
        result["sent"].append(bytes_on_sockets() - before)
        result["losses"].append(loss.item())
    optimizer.synchronize()
    return result | {"weights": flat(network.parameters()), "stats": optimizer.stats()}


def halve_once_on_one_rank(network, step, rank):
    if rank and step == 4:
        network.branches[0].weight.grad.data.mul_(0.5)  # which bumps no version counter


def clip(network, step, rank):
    nn.utils.clip_grad_norm_(network.parameters(), 0.01)


def halve(network, step, rank):
    network.first.weight.grad.mul_(0.5)


SCENARIOS = {
    "plain": ({}, {}),
    "bucket views": ({"gradient_as_bucket_view": True}, {}),
    "static graph": ({"static_graph": True}, {}),
    "compiled": ({}, {"compiled": True}),
    "resumed in the warm-up": ({}, {"resume_at": 4}),
    "resumed later": ({}, {"resume_at": 12}),
    "unused parameters": ({"find_unused_parameters": True}, {"branches": 4}),
    "no_sync": ({"gradient_as_bucket_view": True}, {"passes": lambda step: 2}),
    "accumulating in sync": ({}, {"passes": lambda step: 2, "no_sync": False}),
    "accumulating unevenly": ({}, {"passes": lambda step: 1 + (step == 5), "no_sync": False}),
    "edited": ({}, {"edit": halve_once_on_one_rank}),
    "always edited": ({}, {"edit": halve}),
    "clipped": ({}, {"edit": clip}),
    "scaled": ({}, {"scaled": True, "poisoned": (3, 14), "options": {"max_grad_norm": 0.5}}),
    "bfloat16 on the wire": ({}, {"options": {"communication_dtype": torch.bfloat16}}),
    "AdamW": ({}, {"kind": AdamW, "options": {"max_grad_norm": 0.5}}),
    "OneBitLamb": ({}, {"kind": OneBitLamb}),
    "overlap": (
        {"gradient_as_bucket_view": True},
        {"scaled": True, "poisoned": (14,), "resume_at": 12, "options": {"overlap": True}},
    ),
    "ZeroOneAdam": (
        {},
        {"kind": ZeroOneAdam, "options": {"var_freeze_step": 10, "local_step_scaler": 2}},
    ),
}
SAME_AS_PLAIN = {"bucket views", "static graph", "compiled"}
SAME_AS_PLAIN |= {"resumed in the warm-up", "resumed later"}
OVERLAPPED = ["plain", "bucket views", "static graph", "compiled", "no_sync", "AdamW", "OneBitLamb"]
FAST = {"plain", "bucket views", "unused parameters", "no_sync", "edited", "clipped", "scaled"}


def for_scenarios(*names):
    others = [name for name in names if name not in FAST]
    return pytest.mark.parametrize("name", [name for name in names if name in FAST] + slow(others))


def with_buffers():
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    optimizer = OneBitAdam(model.parameters(), freeze_step=3)
    optimizer.attach(model)
    for step in range(6):
        model(gradient((8, 4), 0, step, dist.get_rank())).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()(torch.ones(2, 4))  # DDP hands out rank 0's buffers before a forward pass
    return flat([*model.parameters(), model.module[1].running_mean])


def copied():
    """As for a moving average of the weights. Returns the gradients of the model and its copies."""
    model = DistributedDataParallel(nn.Linear(4, 4))
    optimizer = OneBitAdam(model.parameters())
    optimizer.attach(model)
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    models = model, copy.deepcopy(model), torch.load(file, weights_only=False)
    for each in models:
        each(gradient((4,), 0, 0, dist.get_rank())).sum().backward()
    return [each.module.weight.grad for each in models]


def interrupted(wrap):
    """Between backward() and step(), while an all-reduce is on its way."""
    rank, network = dist.get_rank(), Network(1)
    model = DistributedDataParallel(network, bucket_cap_mb=1) if wrap else network
    optimizer = AdamW(network.parameters())
    if wrap:
        optimizer.attach(model)
    for step in range(12):
        model(gradient((8, 16), 0, step, rank)).backward()
        if step == 1:  # an evaluation, and a save on one rank
            with torch.no_grad():
                dist.all_reduce(model(torch.ones(16)))
            rank or optimizer.state_dict()
        if step == 3:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        if step == 5:
            optimizer.add_param_group({"params": [nn.Parameter(torch.ones(3))]})
        if step == 9:
            failing = mock.patch.object(Placement, "writing", side_effect=MemoryError)
            with failing, contextlib.suppress(MemoryError):
                optimizer.step()
        elif step != 7:
            optimizer.step()
        optimizer.zero_grad()
    return flat(network.parameters())


def everything(with_slow):
    warnings.filterwarnings("ignore", "Unlike in DeepSpeed")
    results = {"buffers": with_buffers(), "copied": copied()}
    results["interrupted"] = interrupted(wrap=True), interrupted(wrap=False)
    for name, (ddp, arguments) in SCENARIOS.items():
        if not (with_slow or name in FAST):
            continue
        bare = results["plain"][1] if name in SAME_AS_PLAIN else train(**arguments)
        results[name] = train(ddp, **arguments), bare
    if not with_slow:
        return results
    torch.compiler.reset()
    with torch._dynamo.config.patch(optimize_ddp="python_reducer", compiled_autograd=True):
        results["python reducer"] = train({}, compiled=True), results["plain"][1]
    return results


@pytest.fixture(scope="module")
def ranks(request):
    return on_gloo(2, partial(everything, wants_slow(request)))


@for_scenarios(*SCENARIOS, "python reducer")
def test_replicas_are_identical_to_those_of_a_model_that_is_not_wrapped(ranks, name):
    assert_identical([run["weights"] for rank in ranks for run in rank[name]])
    losses = ranks[0][name][0]["losses"]
    assert sum(losses[-4:]) < sum(losses[:4])


@for_scenarios(
    "plain", "bucket views", "static graph", "compiled", "python reducer", "accumulating in sync"
)
def test_compressed_steps_send_what_the_formula_says(ranks, name):
    for rank in ranks:
        run = rank[name][0]
        sent, size = sum(run["sent"][EXACT:]), len(run["weights"])
        assert_traffic(sent, parameters=size, steps=STEPS - EXACT, refresh_interval=INTERVAL)


@for_scenarios(*OVERLAPPED, "accumulating in sync", "clipped")
def test_an_exact_step_sends_its_gradients_once_and_before_backward_returns(ranks, name):
    run = ranks[0][name][0]
    full = 4 * len(run["weights"])
    # OneBitAdam has room for two of the three buckets. The third is small.
    assert run["early"][1:EXACT] == pytest.approx([full] * (EXACT - 1), rel=0.02)
    assert run["sent"][1:EXACT] == pytest.approx([full] * (EXACT - 1), rel=0.02)


def test_gradients_that_change_after_backward_are_sent_again_in_that_step_alone(ranks):
    run = ranks[0]["edited"][0]
    times = [round(sent / 4 / len(run["weights"])) for sent in run["sent"][:EXACT]]
    assert times == [1, 1, 1, 1, 2, 1, 1, 1]


@pytest.mark.slow
def test_a_script_that_always_changes_its_gradients_soon_pays_no_more(ranks):
    run = ranks[0]["always edited"][0]
    assert run["sent"][EXACT - 1] == pytest.approx(4 * len(run["weights"]), rel=0.02)


def test_an_overflow_on_one_rank_skips_the_step_on_both(ranks):
    assert [rank["scaled"][0]["stats"]["skipped_steps"] for rank in ranks] == [2, 2]


def test_what_comes_between_backward_and_step_or_fails_a_step_leaves_no_stale_sum(ranks):
    assert_identical([weights for rank in ranks for weights in rank["interrupted"]])


def test_an_attached_model_can_be_copied_and_saved_and_the_copies_average_again(ranks):
    assert list(map(torch.equal, *(rank["copied"] for rank in ranks))) == [False, True, True]


def test_ddp_still_shares_buffers(ranks):
    assert_identical([rank["buffers"] for rank in ranks])
