"""What default options send over a whole run, and the bounded buffers that they do it with."""

from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compressed_optim import AdamW, OneBitAdam, OneBitLamb, ZeroOneAdam
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.rules import gradient_sum, variance_sync
from tests.helpers import assert_identical, flat, parameters, set_gradients, take_steps


def by_step(kind, ranks, steps, **options):
    """Rank 0's stats after each step."""

    def work(transport):
        (p,) = params = parameters([(2**16,)])
        optimizer = kind(params, process_group=transport, **options)
        noise = torch.randn(2**16 + steps, generator=torch.Generator().manual_seed(transport.rank))
        found = []
        for step in range(steps):
            p.grad = noise[step : step + 2**16].clone()
            optimizer.step()
            found.append(optimizer.stats())
        return found

    return simulate(ranks, work)[0]


@pytest.mark.parametrize(
    ("kind", "ranks", "saving"),
    [
        (OneBitAdam, 2, 20),
        (ZeroOneAdam, 2, 50),
        pytest.param(ZeroOneAdam, 8, 40, marks=pytest.mark.slow),
    ],
)
def test_a_thousand_steps_send_a_small_part_of_ddps_bytes(kind, ranks, saving):
    ddp = 1000 * 2 * (ranks - 1) / ranks * 4 * 2**16
    assert by_step(kind, ranks, 1000)[-1]["bytes_sent"] < ddp / saving


@pytest.mark.parametrize(
    ("kind", "options", "steps", "bits"),
    [
        (OneBitAdam, {}, 16, 8),
        (OneBitLamb, {}, 16, 8),
        (ZeroOneAdam, {}, 16, 8),
        (OneBitAdam, {"overlap": True}, 100, 8),
        (OneBitLamb, {"overlap": True}, 100, 8),
        (OneBitAdam, {"overlap": True, "freeze_step": 5}, 5, 32),
        (OneBitAdam, {"communication_dtype": torch.float32}, 16, 32),
        (OneBitAdam, {"freeze_step": 16}, 16, 32),
        (ZeroOneAdam, {"freeze_step": 16}, 16, 32),
        (OneBitAdam, {"freeze_step": 5, "communication_dtype": torch.bfloat16}, 5, 16),
    ],
)
def test_the_warm_up_is_brief_and_in_8_bits_unless_an_option_says_otherwise(
    kind, options, steps, bits
):
    stats = by_step(kind, 2, steps + 2, **options)
    sent = [each["bits_per_parameter"] for each in stats if each["phase"] == "warmup"]
    assert sent == pytest.approx([bits] * steps, rel=0.02)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_the_default_warm_up_is_adamw_but_for_rounding_at_any_scale(scale):
    def moved(kind, transport):
        start = flat(params := parameters())
        optimizer = kind(params, eps=1e-8 * scale, weight_decay=0.1, process_group=transport)
        for step in range(16):
            set_gradients(params, step, transport.rank)
            torch._foreach_mul_([p.grad for p in params], scale)
            optimizer.step()
        return flat(params) - start

    ours, expected = (simulate(3, partial(moved, kind))[0] for kind in (OneBitAdam, AdamW))
    assert 0 < (ours - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("hosts", ["aa", "aabb"])
@pytest.mark.parametrize("kind", [OneBitAdam, ZeroOneAdam, OneBitLamb])
def test_a_non_freeze_group_is_exact_in_the_default_warm_up_too(kind, hosts):
    def work(transport, **options):
        params = parameters()
        groups = [{"params": params[:5], "non_freeze": True}, {"params": params[5:]}]
        take_steps(kind(groups, process_group=transport, **options), params, 18, transport.rank)
        return flat(params[:5])

    runs = work, partial(work, freeze_step=18)
    torch.testing.assert_close(*(simulate(len(hosts), run, hosts=hosts)[0] for run in runs))


def test_a_var_update_scaler_keeps_its_limit_of_128():
    with pytest.warns(UserWarning, match="Unlike in DeepSpeed"):
        given = ZeroOneAdam(parameters([(1,)]), var_update_scaler=8).options
    default = ZeroOneAdam(parameters([(1,)])).options
    assert [given.sync_interval(step) for step in (7, 80, 10**6)] == [1, 10, 128]
    assert [default.sync_interval(step) for step in (7, 80, 10**6)] == [7, 80, 256]


def whole_and_in_parts(hosts, work, module, smallest):
    """Each rank's result, and then the same with many small buckets or rounds."""
    whole = simulate(len(hosts), work, hosts=hosts)
    with mock.patch.object(module, smallest, 1):
        return zip(whole, simulate(len(hosts), work, hosts=hosts), strict=True)


SIZES = st.lists(st.integers(0, 3000), min_size=1, max_size=24).filter(any)
HOSTS = st.sampled_from(["aa", "aaa", "aabb"])


@settings(max_examples=10)
@given(SIZES, HOSTS, st.sampled_from([{}, {"freeze_step": 3, "communication_dtype": torch.half}]))
def test_a_sum_that_reuses_a_few_buffers_is_the_same_to_the_bit(sizes, hosts, options):
    def work(transport):
        params = parameters([(size,) for size in sizes])
        optimizer = OneBitAdam(params, **options, process_group=transport)
        return take_steps(optimizer, params, 3, transport.rank)

    for pair in whole_and_in_parts(hosts, work, gradient_sum, "SMALLEST_BUCKET"):
        assert_identical(pair)


@settings(max_examples=10)
@given(SIZES, HOSTS, st.integers(1, 3))
def test_a_variance_sync_in_rounds_gives_the_same_denominators(sizes, hosts, interval):
    def work(transport):
        params = parameters([(size,) for size in sizes])
        options = {"freeze_step": 1, "refresh_interval": interval}
        optimizer = OneBitAdam(params, **options, process_group=transport)
        take_steps(optimizer, params, 4, transport.rank)
        held = (state["denominator"] for state in optimizer.state.values() if state)
        return flat([torch.zeros(1), *held])

    for pair in whole_and_in_parts(hosts, work, variance_sync, "SMALLEST_ROUND"):
        assert_identical(pair)
