"""Weights that a script loads or edits in the middle of a run."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from compressed_optim import OneBitAdam
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.warnings import CompressedOptimWarning
from tests.helpers import assert_identical, flat, parameters, take_steps
from tests.kinds import KINDS, every_kind

SHAPES = [(5,), (40, 60), (3000,)]
LATE = ["ZeroOneAdam", "overlap", "published 0/1"]  # which have unfinished work between steps
pytestmark = pytest.mark.filterwarnings("ignore:Unlike in DeepSpeed")


def start(kind, transport, steps, dtype=torch.float32, **options):
    params = [nn.Parameter(p.detach().to(dtype)) for p in parameters(SHAPES)]
    for p in params:
        p.grad_dtype = None
    optimizer = kind(params, process_group=transport, **options)
    take_steps(optimizer, params, steps, transport.rank)
    return params, optimizer


def load(params, seed=7):
    nn.ParameterList(params).load_state_dict(
        nn.ParameterList(parameters(SHAPES, seed)).state_dict()
    )


@given(
    kind=st.sampled_from(LATE),
    stop=st.integers(1, 14),
    hosts=st.sampled_from(["ab", "abc", "aabb"]),
    writers=st.sampled_from([{0, 1, 2, 3}, {0, 1, 2, 3}, {0}, {1}]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
@pytest.mark.filterwarnings("ignore:Before step")
def test_loaded_weights_stand(kind, stop, hosts, writers, dtype):
    def work(transport):
        params, optimizer = start(KINDS[kind], transport, stop, dtype, weight_decay=0.1)
        if transport.rank in writers:
            load(params)
        optimizer.param_groups[0]["lr"] = 0.0
        take_steps(optimizer, params, range(stop, stop + 4), transport.rank)
        optimizer.synchronize()
        return flat(params)

    for weights in simulate(len(hosts), work, hosts=hosts):
        assert torch.equal(weights, flat(parameters(SHAPES, 7)).to(dtype))


@pytest.mark.parametrize("kind", LATE)
@pytest.mark.parametrize("stop", [9, 10, 11, 12])
def test_synchronize_leaves_a_rollback_as_it_is_and_sends_no_weights(kind, stop):
    def work(transport):
        params, optimizer = start(KINDS[kind], transport, stop)
        load(params)
        before = optimizer.stats()["bytes_sent"]
        optimizer.synchronize()
        assert optimizer.stats()["bytes_sent"] - before < flat(params).nbytes
        return flat(params)

    assert_identical([*simulate(3, work), flat(parameters(SHAPES, 7))])


@pytest.mark.parametrize("through", [torch.Tensor.detach, lambda p: p.data])
def test_one_row_that_is_reset_between_exchanges_stands_and_the_others_go_on(through):
    def work(transport, reset):
        params = parameters([(5,), (100, 512)])
        optimizer = KINDS["ZeroOneAdam"](params, process_group=transport)
        take_steps(optimizer, params, 10, transport.rank)
        assert optimizer.stats()["phase"] == "local"
        if reset:
            through(params[1])[4] = 50
        take_steps(optimizer, params, range(10, 16), transport.rank)
        return params[1].detach()

    expected = simulate(2, lambda t: work(t, False))[0]
    expected[4] = 50
    assert_identical(results := simulate(2, lambda t: work(t, True)))
    torch.testing.assert_close(results[0], expected, rtol=0, atol=0.015)


def test_rounding_to_bfloat16_is_not_taken_for_a_write():
    def work(transport, dtype):
        params, optimizer = start(KINDS["ZeroOneAdam"], transport, 1, dtype, lr=3e-5)
        before = optimizer.stats()["bytes_sent"]
        take_steps(optimizer, params, range(1, 24), transport.rank)
        return optimizer.stats()["bytes_sent"] - before

    assert simulate(2, lambda t: work(t, torch.bfloat16)) == simulate(
        2, lambda t: work(t, torch.float32)
    )


@every_kind
@pytest.mark.parametrize("writer", [0, 2])
def test_all_ranks_take_what_one_has_loaded(kind, writer):
    def work(transport):
        params, optimizer = start(kind, transport, 10, drift_check_interval=4)
        if transport.rank == writer:
            load(params)
        take_steps(optimizer, params, range(10, 20), transport.rank)
        optimizer.synchronize()
        return flat(params)

    with pytest.warns(CompressedOptimWarning, match=f"All ranks now have rank {writer}'s values"):
        assert_identical(finals := simulate(3, work))
    assert (finals[0] - flat(parameters(SHAPES, 7))).square().mean() < 0.05


@every_kind
@pytest.mark.parametrize(
    ("seed", "options", "message"),
    [
        (lambda rank: rank + 1, {}, "different values"),
        (lambda rank: rank, {"on_drift": "raise"}, "on_drift"),
    ],
)
def test_or_all_raise(kind, seed, options, message):
    def work(transport):
        params, optimizer = start(kind, transport, 10, **options)
        if seed(transport.rank):
            load(params, seed(transport.rank))
        with pytest.raises(RuntimeError, match=f"wrote to parameter 0 of group 0.*{message}"):
            take_steps(optimizer, params, range(10, 14), transport.rank)

    simulate(2, work)


@pytest.mark.parametrize("kind", ["OneBitAdam", "ZeroOneAdam", "overlap"])
@pytest.mark.parametrize("through", [torch.Tensor.detach, lambda p: p.data])
def test_a_clamp_in_every_step_trains_and_sends_little_more(kind, through):
    def work(transport, bound):
        params, optimizer = start(KINDS[kind], transport, 1, lr=0.01)
        for step in range(1, 60):
            if step == 20:
                before = optimizer.stats()["bytes_sent"]
            take_steps(optimizer, params, [step], transport.rank)
            for p in params if bound else ():
                through(p).clamp_(-bound, bound)
        optimizer.synchronize()
        return flat(params), optimizer.stats()["bytes_sent"] - before

    (free, least), _ = simulate(2, lambda t: work(t, None))
    finals, sent = zip(*simulate(2, lambda t: work(t, 2)), strict=True)
    assert_identical(finals)
    inside = flat(parameters(SHAPES)).abs() < 1
    assert (finals[0] - free)[inside].abs().mean() < 0.03
    assert finals[0].abs().max() < 2.2
    assert sent[0] < 1.3 * least


@pytest.mark.parametrize("kind", LATE)
@pytest.mark.parametrize("weights_first", [False, True])
def test_weights_that_were_saved_with_the_state_are_no_write(kind, weights_first):
    def work(transport):
        params, optimizer = start(KINDS[kind], transport, 10)
        model = nn.ParameterList(params)
        weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        expected = take_steps(optimizer, params, range(10, 18), transport.rank)
        loads = [(optimizer, state), (model, weights)]
        for part, saved in loads[:: -1 if weights_first else 1]:
            part.load_state_dict(saved)
        assert torch.equal(take_steps(optimizer, params, range(10, 18), transport.rank), expected)

    simulate(2, work)


@pytest.mark.parametrize("kind", LATE)
def test_other_weights_than_those_saved_with_the_state_stand(kind):
    def work(transport):
        _, optimizer = start(KINDS[kind], transport, 10)
        fresh = parameters(SHAPES, 7)
        resumed = KINDS[kind](fresh, process_group=transport)
        resumed.load_state_dict(optimizer.state_dict())
        resumed.synchronize()
        return flat(fresh)

    assert_identical([*simulate(2, work), flat(parameters(SHAPES, 7))])


@pytest.mark.parametrize("stop", [16, 17])
def test_each_ranks_own_best_weights_from_between_exchanges_are_averaged(stop):
    def work(transport):
        params, optimizer = start(KINDS["ZeroOneAdam"], transport, 11)
        best = flat(params)
        optimizer.param_groups[0]["lr"] = 1e-7
        take_steps(optimizer, params, range(11, stop), transport.rank)
        for p, values in zip(params, best.split([p.numel() for p in params]), strict=True):
            p.detach().copy_(values.view_as(p))
        optimizer.synchronize()
        return flat(params), best

    finals, bests = zip(*simulate(2, work), strict=True)
    assert not torch.equal(*bests)
    assert_identical([*finals, sum(bests) / 2])


def test_a_moving_average_that_one_rank_keeps_in_frozen_parameters_is_not_sent_for_ever():
    def work(transport):
        params = parameters(SHAPES)
        optimizer = OneBitAdam(
            [params[0].requires_grad_(False), params[1]], process_group=transport
        )
        params[0].zero_()
        for step in range(20):
            if transport.rank == 0 and step % 4 == 3:
                params[0] += 1
            params[1].grad = torch.full_like(params[1], transport.rank)
            optimizer.step()
        return params[0][0].item()

    with pytest.warns(CompressedOptimWarning, match="rank 0's values"):
        assert simulate(2, work) == [5, 1]


def test_an_embedding_that_renormalizes_the_rows_it_reads_is_no_error():
    def work(transport):
        torch.manual_seed(0)
        table = nn.Embedding(8, 4, max_norm=0.5)
        optimizer = OneBitAdam(table.parameters(), freeze_step=2, process_group=transport)
        for step in range(4):
            table(torch.tensor([2 * step + transport.rank])).sum().backward()
            optimizer.step()
        return optimizer.stats()["step"]

    with pytest.warns(CompressedOptimWarning, match="differ"):
        assert simulate(2, work) == [4, 4]
