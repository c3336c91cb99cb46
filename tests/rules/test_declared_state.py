"""A rule that only declares its state can be saved, checked and resized."""

from typing import ClassVar

import pytest
import torch

from compressed_optim import load_checkpoint, save_checkpoint
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.kernels.tables import indices
from compressed_optim.optimizers.base import DataParallelOptimizer
from compressed_optim.rules.base import Rule
from compressed_optim.rules.options import HierarchicalOptions
from compressed_optim.rules.spec import Entry
from compressed_optim.warnings import CompressedOptimWarning
from tests.helpers import flat, parameters

KINDS = "replicated", "mean", "zero", "residual"


class Counting(Rule):
    """Adds its rank to each key, or 7 to the replicated one."""

    state_spec: ClassVar = {
        **{how: Entry("elements", how) for how in KINDS},
        "max": Entry("number", "max"),
    }

    def step(self, grads, stats, hyper, max_norm):
        for how in KINDS:
            self.state.create(how, stats.present)
            for n in indices(stats.present):
                self.state[n][how] += 7 if how == "replicated" else self.replicas.rank
        self.state.write("max", self.state.read("max") + self.replicas.rank, stats.present)
        yield from ()


class Run:
    def __init__(self, transport):
        self.rank, self.model = transport.rank, torch.nn.Linear(3, 1, bias=False)
        self.optimizer = DataParallelOptimizer(
            self.model.parameters(), Counting, {"lr": 0.1}, process_group=transport
        )

    def step(self):
        self.model.weight.grad = torch.full((1, 3), 1.0 + self.rank)
        self.optimizer.step()
        return self

    def call(self, function, path):
        function(path, model=self.model, optimizer=self.optimizer)
        return self

    def values(self):
        state = self.optimizer.state[self.model.weight]
        return [state[how].unique().item() for how in KINDS] + [state["max"]]


def test_each_rank_gets_its_own_back_and_other_ranks_what_was_declared(tmp_path):
    def resume(transport):
        return Run(transport).call(load_checkpoint, tmp_path)

    saved = simulate(3, lambda t: Run(t).step().call(save_checkpoint, tmp_path).values())
    assert simulate(3, lambda t: resume(t).values()) == saved
    with pytest.warns(CompressedOptimWarning, match="from 3 ranks.*goes on with 2"):
        assert simulate(2, lambda t: resume(t).step().values()) == [
            [14, 1, 0, 1, 2],
            [14, 2, 1, 2, 3],
        ]


def test_another_ranks_state_dict_keeps_all_but_what_was_that_ranks_alone():
    saved = simulate(3, lambda t: Run(t).step().optimizer.state_dict())[2]

    def work(transport):
        (run := Run(transport)).optimizer.load_state_dict(saved)
        return run.values()

    with pytest.warns(CompressedOptimWarning, match="state of rank 2 of 3"):
        assert simulate(2, work) == [[7, 2, 0, 0, 2]] * 2


class Descending(Rule):
    options: HierarchicalOptions

    def step(self, grads, stats, hyper, max_norm):
        grads = self.placement.with_zeros(grads, stats.present)
        with self.placement.writing(stats.stepping) as params:
            for n in indices(stats.present):
                assert grads[n].shape == params[n].shape
                total = grads[n].clone()
                yield self.replicas.all_reduce(total)
                params[n].sub_(total, alpha=hyper.lr[n] / self.replicas.world_size)


@pytest.mark.parametrize("hosts", ["aaaa", "aabb"])
def test_one_step_serves_each_placement_whichever_rank_has_the_gradient(hosts):
    def work(transport):
        weights = torch.zeros(30, 7, 5, 4).to(memory_format=torch.channels_last), torch.zeros(())
        params = [torch.nn.Parameter(weight) for weight in weights]
        optimizer = DataParallelOptimizer(params, Descending, {"lr": 1}, process_group=transport)
        for p in params if transport.rank == 3 else ():
            p.grad = torch.arange(p.numel()).view(p.shape) * -4.0
        optimizer.step()
        assert optimizer.stats()["hierarchical"] == (hosts == "aabb")
        return flat(params).tolist()

    assert simulate(4, work, hosts=hosts) == [[*range(4200), 0]] * 4


def test_an_option_that_only_other_rules_read_is_refused():
    with pytest.raises(TypeError, match="no option 'communication_dtype'"):
        DataParallelOptimizer(parameters(), Counting, {"lr": 1}, communication_dtype=torch.half)


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda state: state.pop("mean"), "lacks mean"),
        (lambda state: state.update(zero=torch.zeros(2)), r"zero of .* has shape \(2,\)"),
        (lambda state: state.update(max="1"), "max of .* must be a finite number"),
    ],
)
def test_state_is_checked_against_the_declaration(damage, problem):
    def work(transport):
        saved = Run(transport).step().optimizer.rank_state()
        damage(saved["state"][0])
        Run(transport).optimizer.load_state_dict(saved)

    with pytest.raises(ValueError, match=problem):
        simulate(2, work)
