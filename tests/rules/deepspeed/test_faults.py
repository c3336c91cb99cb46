"""Where DeepSpeed's classes stall, hang or give NaN."""

import pytest
import torch

from compressed_optim.comm.transports.threads import simulate
from tests.helpers import assert_identical, flat, parameters, set_gradients, take_steps
from tests.rules.deepspeed.runs import (
    FROZEN,
    STEPS,
    assert_same_state,
    build,
    each_optimizer,
    recorded_warnings,
    through_a_file,
)


@each_optimizer
def test_one_rank_alone_goes_on_training_after_the_freeze(name):
    optimizer, params = build(name, None, lr=0.005, weight_decay=0)
    losses = []
    for _ in range(25):
        optimizer.zero_grad()
        losses.append(sum(p.square().sum() for p in params))
        losses[-1].backward()
        optimizer.step()
    assert (torch.stack(losses).diff() < 0).all()


@each_optimizer
@pytest.mark.parametrize("ranks", [1, 3])
def test_coordinates_without_variance_are_reported_once_and_held_still(name, ranks):
    def work(transport):
        named = dict(zip(["zero", "rows"], parameters([(3,), (4, 5)]), strict=True))
        zero, rows = params = list(named.values())
        zero.detach().zero_()
        optimizer, _ = build(name, transport, params, list(named.items()))
        history = []
        for step in range(STEPS + 1):
            set_gradients(params, step, transport.rank)
            zero.grad.zero_()
            rows.grad[0] *= step >= FROZEN
            optimizer.step()
            history.append(rows.detach().clone())
        assert torch.equal(history[FROZEN][0], history[-1][0])
        assert (history[FROZEN][1:] != history[-1][1:]).all()
        assert not zero.any()
        return flat(params)

    with recorded_warnings() as texts:
        assert_identical(simulate(ranks, work))
    assert len(texts) == ranks
    assert all("8 coordinate(s)" in t and "5 of them in parameter rows" in t for t in texts)


@each_optimizer
def test_a_tensor_added_after_the_freeze_is_held_still_unless_it_stays_exact(name):
    def work(transport):
        optimizer, params = build(name, transport)
        take_steps(optimizer, params, 8, transport.rank)
        late, exact = added = parameters([(4,), (4,)], seed=transport.rank)
        optimizer.add_param_group({"params": [late]})
        optimizer.add_param_group({"params": [exact], "non_freeze": True})
        before = flat(added)
        take_steps(optimizer, params + added, range(8, STEPS + 1), transport.rank)
        assert (flat(added) != before).tolist() == [False] * 4 + [True] * 4
        return flat(params + added)

    with recorded_warnings() as texts:
        assert_identical(simulate(2, work))
    assert len(texts) == 2
    assert all("parameter 0 of group 1, had no gradient" in text for text in texts)


@each_optimizer
def test_missing_gradients_hang_nothing_and_move_only_what_some_rank_has(name):
    def work(transport):
        optimizer, params = build(name, transport, parameters([(5,)] * 4))
        stopped, never, of_one, _ = params
        history = []
        for step in range(STEPS + 2):
            set_gradients(params, step, transport.rank)
            never.grad = None
            if step >= FROZEN:
                stopped.grad = None
            if transport.rank != 1 or step >= 9:
                of_one.grad = None
            if step == 1 or (step, transport.rank) == (8, 0):
                optimizer.zero_grad()
            optimizer.step()
            history.append(flat(params).view(4, 5))
        optimizer.synchronize()
        last = flat(params).view(4, 5)
        assert (last != history[FROZEN]).any(dim=1).tolist() == [False, False, True, True]
        assert (last[2] != history[7][2]).all()
        assert optimizer.stats()["step"] == STEPS + 1
        return last

    assert_identical(simulate(3, work))


@each_optimizer
def test_all_ranks_skip_an_overflow_as_if_the_step_had_never_been(name):
    def work(transport, overflows):
        optimizer, params = build(name, transport)
        for step in range(STEPS + 1):
            if step in overflows:
                set_gradients(params, step, transport.rank)
                params[2].grad[0] = torch.inf if transport.rank else 0
                optimizer.step()
            take_steps(optimizer, params, [step], transport.rank)
        assert optimizer.stats()["skipped_steps"] == len(overflows)
        return flat(params), optimizer.state_dict()

    with recorded_warnings() as texts:
        skipping = simulate(2, lambda transport: work(transport, (0, 3, 5, 10)))
    assert [text[:24] for text in texts] == ["All ranks skipped step 1"] * 2
    for ours, clean in zip(skipping, simulate(2, lambda t: work(t, ())), strict=True):
        assert_identical([ours[0], clean[0]])
        assert_same_state(ours[1], clean[1])


def test_local_steps_send_nothing_and_a_rank_skips_one_alone():
    def work(transport):
        optimizer, params = build("ZeroOneAdam", transport)
        take_steps(optimizer, params, 7, transport.rank)
        sent = transport.collectives
        take_steps(optimizer, params, [7], transport.rank)
        before, state = flat(params), through_a_file(optimizer.state_dict())
        set_gradients(params, 8, transport.rank)
        params[2].grad[0] = torch.nan if transport.rank else 0
        optimizer.step()
        assert transport.collectives == sent
        assert torch.equal(flat(params), before) == bool(transport.rank)
        if transport.rank:
            assert_same_state(optimizer.state_dict(), state)
        return take_steps(optimizer, params, [9, 10], transport.rank)[-1]

    with recorded_warnings() as texts:
        assert_identical(simulate(2, work))
    assert [text[:21] for text in texts] == ["Rank 1 skipped step 9"]


def test_synchronize_ends_local_steps_with_identical_replicas():
    def work(transport):
        optimizer, params = build("ZeroOneAdam", transport)
        history = take_steps(optimizer, params, 9, transport.rank)
        optimizer.synchronize()
        sent, common = transport.collectives, flat(params)
        optimizer.synchronize()
        assert transport.collectives == sent
        assert (common != history[6]).all()
        return history[-1], common, take_steps(optimizer, params, [9, 10], transport.rank)[-1]

    apart, common, later = zip(*simulate(3, work), strict=True)
    assert not torch.equal(apart[0], apart[1])
    assert_identical(common)
    assert_identical(later)


@each_optimizer
def test_a_rate_of_zero_moves_nothing_and_leaves_no_nan(name):
    def work(transport):
        optimizer, params = build(name, transport)
        before = take_steps(optimizer, params, 7, transport.rank)[-1]
        optimizer.param_groups[0]["lr"] = 0.0
        assert torch.equal(take_steps(optimizer, params, range(7, 11), transport.rank)[-1], before)
        optimizer.param_groups[0]["lr"] = 0.01
        return take_steps(optimizer, params, range(11, 15), transport.rank)[-1]

    assert_identical(simulate(2, work))


def test_lamb_survives_a_momentum_that_has_faded_by_the_freeze():
    def work(transport):
        optimizer, params = build("OneBitLamb", transport, betas=(1e-21, 0.999))
        for step in range(6):
            set_gradients(params, step, transport.rank)
            params[2].grad *= step not in (1, 2)
            optimizer.step()
        return flat(params)

    assert_identical(simulate(2, work))


def test_a_frozen_trust_ratio_of_zero_is_reported():
    with recorded_warnings() as texts:
        take_steps(*build("OneBitLamb", None, min_coeff=1, max_coeff=1), 5, 0)
    assert len(texts) == 1
    assert "trust ratio of parameter 1 of group 0 is 0" in texts[0]
