"""Checkpoints of the optimizers whose steps an inner one takes."""

import copy
import io
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from compressed_optim import Muon, OneBitAdam, OneBitDiLoCo, load_checkpoint, save_checkpoint
from compressed_optim.checkpoints.state import own_form
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.warnings import CompressedOptimWarning
from tests.helpers import assert_identical, error_from, flat, parameters, set_gradients, take_steps

SHAPES = [(70, 64), (2100,), (), (90, 16)]
END = 15


def eight_bit(params, lr):
    return pytest.importorskip("bitsandbytes").optim.AdamW8bit(params, lr)


def wrapping(inner=torch.optim.AdamW, **options):
    return lambda params, **more: OneBitDiLoCo(inner(params, 0.01), **options, **more)


KINDS = {
    "AdamW": wrapping(),
    "overlap": wrapping(overlap=True),
    "offload": wrapping(overlap=True, offload=True),
    "Adafactor": wrapping(torch.optim.Adafactor),
    "SGD": wrapping(torch.optim.SGD),
    "8 bits": wrapping(eight_bit),
    "inner Muon": wrapping(Muon),
    "Muon": partial(Muon, lr=0.01),
}


class Run:
    def __init__(self, transport, kind=KINDS["AdamW"], dtype=torch.float32, seed=0):
        self.model = nn.ParameterList(parameters(SHAPES, seed)).to(dtype)
        self.params, self.rank = list(self.model), transport.rank
        self.optimizer = kind(self.params, process_group=transport)

    def train(self, until):
        """The rows of the last tensor get their first gradients one after another."""
        for step in range(self.optimizer.stats()["step"], until):
            set_gradients(floats := parameters(SHAPES), step, self.rank)
            floats[3].grad *= torch.arange(90)[:, None] == 4 * step + self.rank
            for p, source in zip(self.params, floats, strict=True):
                p.grad = source.grad.to(p.dtype)
            self.optimizer.step()
        return self

    def finish(self):
        self.train(END).optimizer.synchronize()
        return flat(self.params).float()

    def save(self, path):
        save_checkpoint(path, model=self.model, optimizer=self.optimizer)
        return self

    def load(self, path):
        load_checkpoint(path, model=self.model, optimizer=self.optimizer)
        return self


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(("hosts", "dtype"), [("aa", torch.float32), ("aabb", torch.bfloat16)])
@pytest.mark.parametrize("stop", [0, 8, 10])
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_resumed_run_is_bit_identical(kind, stop, hosts, dtype, tmp_path):
    def work(transport):
        whole = Run(transport, kind, dtype).train(stop).save(tmp_path)
        weights, state = through_a_file((whole.model.state_dict(), whole.optimizer.state_dict()))
        from_folder = Run(transport, kind, dtype, seed=1).load(tmp_path)
        from_state = Run(transport, kind, dtype, seed=1)
        from_state.model.load_state_dict(weights)
        from_state.optimizer.load_state_dict(state)
        return [run.finish() for run in (whole, from_folder, from_state)]

    assert_identical([each for own in simulate(len(hosts), work, hosts=hosts) for each in own])


@pytest.mark.parametrize(
    ("before", "after"), [("aa", "aaa"), ("aaa", "a"), ("a", "aa"), ("aabb", "aa"), ("aa", "aabb")]
)
@pytest.mark.parametrize("name", ["AdamW", "overlap", "8 bits"])
def test_other_ranks_go_on_from_the_mean_weights_and_moments(name, before, after, tmp_path):
    def save(transport):
        run = Run(transport, KINDS[name]).train(10).save(tmp_path)
        return flat(run.params), copy.deepcopy(run.optimizer.state[run.params[0]]), run.finish()

    def resume(transport):
        run = Run(transport, KINDS[name], seed=1).load(tmp_path)
        return flat(run.params), copy.deepcopy(run.optimizer.state[run.params[0]]), run.finish()

    weights, states, ends = zip(*simulate(len(before), save, hosts=before), strict=True)
    with pytest.warns(CompressedOptimWarning, match=f"goes on with {len(after)} rank"):
        found = simulate(len(after), resume, hosts=after)
    start, state, end = found[-1]
    torch.testing.assert_close(start, torch.stack(weights).mean(0))
    if name == "8 bits":
        assert torch.equal(state["state1"], states[0]["state1"])
    else:
        mean = torch.stack([each["exp_avg"] for each in states]).mean(0)
        torch.testing.assert_close(state["exp_avg"], mean)
    assert_identical([own[2] for own in found])
    assert torch.cosine_similarity(end - start, ends[0] - start, dim=0) > 0.6
    untouched = parameters(SHAPES)[3][64:].detach().view(-1)
    torch.testing.assert_close(
        end[-len(untouched) :], untouched * (1 - 1e-4) ** END, rtol=2e-3, atol=0
    )


@pytest.mark.parametrize("hosts", ["aa", "aabb"])
@pytest.mark.parametrize("name", ["AdamW", "overlap"])
def test_all_ranks_can_go_on_from_rank_0s_state_within_a_window(name, hosts):
    def save(transport):
        run = Run(transport, KINDS[name]).train(10)
        return through_a_file((run.model.state_dict(), run.optimizer.state_dict())), run.finish()

    def resume(transport):
        run = Run(transport, KINDS[name], seed=1)
        run.model.load_state_dict(weights)
        run.optimizer.load_state_dict(state)
        assert run.optimizer.state[run.params[0]]["step"] == 10
        return run.finish()

    (weights, state), expected = simulate(len(hosts), save, hosts=hosts)[0]
    with pytest.warns(CompressedOptimWarning, match="restarts? from zero"):
        found = simulate(len(hosts), resume, hosts=hosts)
    assert_identical(found)
    start = flat(weights.values())
    assert torch.cosine_similarity(found[0] - start, expected - start, dim=0) > 0.6


def test_it_takes_over_from_a_plain_optimizer_and_hands_back():
    def work(transport):
        plain = Run(transport, OneBitAdam).train(3)
        run = Run(transport)
        run.optimizer.load_state_dict(plain.optimizer.to_adamw_state_dict())
        run.train(5)
        last = torch.optim.AdamW(run.params)
        last.load_state_dict(run.optimizer.inner.state_dict())
        return last.state[run.params[0]]["step"], last.param_groups[0]["lr"]

    assert simulate(2, work) == [(8, 1e-3)] * 2


@pytest.mark.parametrize(
    ("kind", "shapes", "problem"),
    [
        (KINDS["SGD"], SHAPES, "that of AdamW, but the inner optimizer is SGD"),
        (KINDS["AdamW"], [(64, 70), *SHAPES[1:]], "has shape (70, 64), but this model needs"),
        (OneBitAdam, SHAPES, "saved under the windowed rule"),
    ],
)
def test_state_that_does_not_fit_is_refused_and_changes_nothing(kind, shapes, problem):
    saved = simulate(1, lambda transport: Run(transport).train(2).optimizer.state_dict())[0]
    optimizer = kind(parameters(shapes))
    assert problem in error_from(lambda: optimizer.load_state_dict(saved))
    assert not optimizer.state
    assert optimizer.stats()["step"] == 0


def small_run(transport):
    params = parameters([(5, 8), (40,)])
    return params, KINDS["overlap"](params, process_group=transport)


def record(transport):
    """What saved/windowed.pt holds for each rank: step 5, with an exchange on its way."""
    params, optimizer = small_run(transport)
    take_steps(optimizer, params, 5, transport.rank)
    return through_a_file((params, optimizer.state_dict(), optimizer.state[params[1]]["exp_avg"]))


def test_the_first_format_of_windowed_state_opens_whole():
    def work(transport):
        (weights, state, moment), (params, optimizer) = saved[transport.rank], small_run(transport)
        for p, weight in zip(params, weights, strict=True):
            p.detach().copy_(weight)
        optimizer.load_state_dict(state)
        assert torch.equal(optimizer.state[params[1]]["exp_avg"], moment)
        ours, theirs = (own_form(each)["state"] for each in (optimizer.state_dict(), state))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        optimizer.synchronize()
        return flat(params)

    saved = torch.load(Path(__file__).parent / "saved" / "windowed.pt", weights_only=True)
    assert any("outer_bits" in each for each in own_form(saved[0][1])["state"].values())
    assert_identical(simulate(2, work))
