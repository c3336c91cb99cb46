"""A start or a resume sends only the weights that differ, and ``stats()`` counts what it sends."""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.traffic import bytes_on_sockets
from compressed_optim import OneBitAdam, load_checkpoint, save_checkpoint
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.warnings import CompressedOptimWarning
from tests.helpers import assert_identical, flat, gradient, on_gloo
from tests.kinds import KINDS

WIDTH = 512
TENSOR = 4 * WIDTH**2  # bytes


class Adapted(nn.Module):
    """Its ``permuted`` tensors have the same sum of bits on every rank."""

    def __init__(self, rank=0, permuted=()):
        super().__init__()
        own = {
            name: gradient((WIDTH, WIDTH), number, 0, 0).roll(rank * (name in permuted), 0)
            for number, name in enumerate(["base", "trained", "constant"])
        }
        self.base, self.trained = nn.Parameter(own["base"], False), nn.Parameter(own["trained"])
        self.register_buffer("constant", own["constant"])

    def forward(self, x):
        return (x @ (self.base + self.trained + self.constant)).square().mean()

    def everything(self):
        return flat(self.state_dict().values())

    def learn(self, optimizer, steps, rank):
        for step in steps:
            self(gradient((2, WIDTH), 0, step, rank)).backward()
            optimizer.step()
            optimizer.zero_grad()


def start(permuted=(), **options):
    model = Adapted(dist.get_rank(), permuted)
    wrapper = DistributedDataParallel(model, init_sync=False, **options)
    optimizer = OneBitAdam([model.trained], freeze_step=2)
    optimizer.attach(wrapper)
    return model, optimizer


def resume(folder):
    model, optimizer = start()
    load_checkpoint(folder, model=model, optimizer=optimizer)
    model.learn(optimizer, range(4, 6), dist.get_rank())
    return model, optimizer


def measured(work, earlier=0):
    dist.barrier()
    before = bytes_on_sockets()
    model, optimizer = work()
    dist.barrier()
    sent, counted = bytes_on_sockets() - before, optimizer.stats()["bytes_sent"] - earlier
    return {"sent": sent, "counted": counted, "weights": model.everything()}


def everything(folder):
    results = {
        names: measured(partial(start, names))
        for names in [(), ("base",), ("trained",), ("constant",)]
    }
    model, optimizer = start()
    model.learn(optimizer, range(4), dist.get_rank())
    saved = optimizer.stats()["bytes_sent"]
    save_checkpoint(folder, model=model, optimizer=optimizer)
    results["saving"] = optimizer.stats()["bytes_sent"] - saved
    model.learn(optimizer, [4], dist.get_rank())
    results["bits"] = [optimizer.stats()["bits_per_parameter"]]
    model.learn(optimizer, [5], dist.get_rank())
    results["uninterrupted"] = model.everything()
    results["two steps"] = optimizer.stats()["bytes_sent"] - saved - results["saving"]
    results["resumed"] = measured(partial(resume, folder), saved)
    model, optimizer = start()
    model.learn(optimizer, range(5), dist.get_rank())
    results["bits"].append(optimizer.stats()["bits_per_parameter"])
    with warnings.catch_warnings(record=True, action="always") as seen:
        results["own buffers"] = start(["constant"], broadcast_buffers=False)[0].constant
    results["warnings"] = [str(w.message) for w in seen if w.category is CompressedOptimWarning]
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_gloo(2, partial(everything, tmp_path_factory.mktemp("start")))


def total(ranks, run, key):
    return sum(rank[run][key] for rank in ranks)


def test_equal_weights_cost_almost_nothing(ranks):
    assert 0 < total(ranks, (), "counted") < total(ranks, (), "sent") < TENSOR / 50


@pytest.mark.parametrize("name", ["base", "trained", "constant"])
def test_only_the_tensor_that_differs_is_sent(ranks, name):
    assert_identical([Adapted().everything(), *(rank[name,]["weights"] for rank in ranks)])
    for key in ("sent", "counted"):
        assert [rank[name,][key] / TENSOR for rank in ranks] == pytest.approx([1, 0], abs=0.01)


def test_a_resume_sends_no_weights_and_its_count_goes_on(ranks):
    assert_identical([ranks[0]["uninterrupted"], *(rank["resumed"]["weights"] for rank in ranks)])
    for run, steps in ((rank["resumed"], rank["two steps"]) for rank in ranks):
        assert steps + total(ranks, (), "counted") / 2 < run["counted"]
        assert run["counted"] < run["sent"] < steps + TENSOR / 30


def test_a_save_counts_in_the_total_but_not_in_the_next_steps_bits(ranks):
    assert ranks[0]["saving"] > 0
    assert ranks[0]["bits"][0] == ranks[0]["bits"][1]


def test_buffers_that_ddp_is_not_to_broadcast_stay_apart_with_a_warning(ranks):
    assert not torch.equal(*(rank["own buffers"] for rank in ranks))
    assert ["buffers differ" in text for text in ranks[1]["warnings"]] == [True]


def test_weights_that_differ_cross_to_each_host_once():
    def work(transport):
        model = Adapted(transport.rank, ["base", "trained"])
        optimizer = OneBitAdam([model.trained], process_group=transport)
        optimizer.attach(model)
        return model.everything(), optimizer.stats()["bytes_sent"]

    weights, sent = zip(*simulate(4, work, hosts="abab"), strict=True)
    assert_identical([Adapted().everything(), *weights])
    assert sum(sent) == pytest.approx(2 * TENSOR, rel=0.02)


def test_permuted_weights_that_are_loaded_late_end_equal():
    def work(transport):
        model = Adapted()
        optimizer = OneBitAdam([model.trained], lr=0, process_group=transport)
        optimizer.attach(model)
        model.load_state_dict(Adapted(transport.rank, ["trained", "constant"]).state_dict())
        model.learn(optimizer, [0], transport.rank)
        return model.everything()

    with pytest.warns(CompressedOptimWarning, match="rank 0's values"):
        assert_identical([Adapted().everything(), *simulate(2, work)])


@pytest.mark.filterwarnings("ignore:Unlike in DeepSpeed")
def test_attach_leaves_another_optimizers_local_steps_alone():
    def work(transport):
        model = Adapted()
        model.base.requires_grad_()
        first, second = (
            KINDS["ZeroOneAdam"]([p], process_group=transport) for p in model.parameters()
        )
        model.learn(second, range(9), transport.rank)
        first.attach(model)
        return model.trained

    assert not torch.equal(*simulate(2, work))
