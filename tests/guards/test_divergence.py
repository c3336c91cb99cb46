import pytest
import torch

from compressed_optim import AdamW, OneBitAdam
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.warnings import CompressedOptimWarning
from tests.helpers import assert_identical, flat, parameters, take_steps
from tests.kinds import KINDS, every_kind

SHAPES = [(5,), (40, 60)]


def flip_a_bit(transport, kind, **options):
    params = parameters(SHAPES)
    optimizer = kind(params, drift_check_interval=4, process_group=transport, **options)
    take_steps(optimizer, params, 10, transport.rank)
    optimizer.synchronize()
    if transport.rank == 2:
        params[1].data.view(torch.int32)[3, 3] ^= 1 << 20
    take_steps(optimizer, params, range(10, 20), transport.rank)
    optimizer.synchronize()
    return flat(params), optimizer.stats()["repairs"]


@every_kind
def test_a_flipped_bit_is_found_and_repaired(kind):
    with pytest.warns(
        CompressedOptimWarning, match=r"ranks \[2\] differ .* 1 tensor.* parameter 1 of group 0"
    ):
        finals, repairs = zip(*simulate(3, lambda t: flip_a_bit(t, kind)), strict=True)
    assert_identical(finals)
    assert repairs == (1, 1, 1)


@every_kind
def test_or_it_raises_on_every_rank(kind):
    def work(transport):
        with pytest.raises(RuntimeError, match=r"ranks \[2\] differ from rank 0's"):
            flip_a_bit(transport, kind, on_drift="raise")

    simulate(3, work)


def test_hosts_that_differ_are_repaired_too():
    def work(transport):
        params = parameters(SHAPES)
        optimizer = OneBitAdam(
            params, freeze_step=2, drift_check_interval=4, process_group=transport
        )
        take_steps(optimizer, params, 3, transport.rank)
        params[1].data.add_(transport.rank // 2)
        return take_steps(optimizer, params, range(3, 8), transport.rank)[-1]

    with pytest.warns(CompressedOptimWarning, match=r"ranks \[2, 3\] differ"):
        assert_identical(simulate(4, work, hosts="aabb"))


def test_weights_that_only_rank_0_loaded_reach_the_others_at_the_second_step():
    def work(transport):
        params = parameters(SHAPES)
        optimizer = OneBitAdam(params, process_group=transport)
        params[0].data.add_(0 if transport.rank else 5)
        return take_steps(optimizer, params, 2, transport.rank)[-1]

    with pytest.warns(CompressedOptimWarning, match="After step 1"):
        assert_identical(simulate(2, work))


def test_a_damaged_moment_is_repaired_with_its_parameter():
    def work(transport):
        params = parameters(SHAPES)
        optimizer = AdamW(params, drift_check_interval=2, process_group=transport)
        take_steps(optimizer, params, 2, transport.rank)
        optimizer.state[params[0]]["exp_avg_sq"].mul_(1 + transport.rank)
        return take_steps(optimizer, params, range(2, 9), transport.rank)[-1], optimizer.stats()

    with pytest.warns(CompressedOptimWarning, match="differ"):
        finals, stats = zip(*simulate(2, work), strict=True)
    assert_identical(finals)
    assert stats[0]["repairs"] == 1


@pytest.mark.parametrize("interval", [0, 1])
def test_a_tensor_that_never_steps_may_differ_and_0_turns_the_check_off(interval):
    def work(transport):
        params = parameters(SHAPES)
        optimizer = OneBitAdam(params, drift_check_interval=interval, process_group=transport)
        params[0].data.fill_(transport.rank)
        take_steps(optimizer, params[interval:], 5, transport.rank)
        return params[0][0].item()

    assert simulate(2, work) == pytest.approx([0, 1], abs=0.01)


def test_the_check_costs_no_collective():
    def work(transport, interval):
        params = parameters(SHAPES)
        options = {"freeze_step": 2, "drift_check_interval": interval}
        take_steps(
            OneBitAdam(params, **options, process_group=transport), params, 9, transport.rank
        )
        return transport.collectives

    assert simulate(2, lambda t: work(t, 1)) == simulate(2, lambda t: work(t, 0))


@pytest.mark.parametrize(("ranks", "value"), [(3, 1e6), (2, torch.nan)])
@pytest.mark.filterwarnings("ignore:All ranks skipped")
def test_a_rank_0_that_is_outvoted_or_not_finite_is_the_one_repaired(ranks, value):
    def work(transport):
        (p,) = parameters([(50,)])
        optimizer = OneBitAdam(
            [p], drift_check_interval=4 if ranks == 3 else 999, process_group=transport
        )
        for step in range(12):
            if step == 3 and transport.rank == 0:
                p.data[7] = value
            p.grad = p.detach() + transport.rank
            optimizer.step()
        return p.detach()

    with pytest.warns(CompressedOptimWarning, match=r"ranks \[0\] differ from rank 1's"):
        finals = simulate(ranks, work)
    assert_identical(finals)
    assert finals[0].abs().max() < 10


@pytest.mark.filterwarnings("ignore:Unlike in DeepSpeed")
def test_replicas_are_checked_when_only_synchronize_ends_local_steps():
    def work(transport):
        params = parameters(SHAPES)
        optimizer = KINDS["ZeroOneAdam"](params, drift_check_interval=4, process_group=transport)
        for step in range(20):
            take_steps(optimizer, params, [step], transport.rank)
            optimizer.synchronize()
            params[1].data[0, 1] += transport.rank * (step == 12)
        return flat(params)

    with pytest.warns(CompressedOptimWarning, match="differ"):
        assert_identical(simulate(2, work))
