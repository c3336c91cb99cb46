"""ZeroOneAdam under the live rule."""

import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compressed_optim import OneBitAdam, ZeroOneAdam
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.warnings import CompressedOptimWarning
from tests.conftest import slow
from tests.helpers import assert_identical, flat, parameters, set_gradients, take_steps

pytestmark = pytest.mark.filterwarnings("ignore:Unlike in DeepSpeed")

# Steps 1 to 3 are exact. Exchanges follow at 4, 5, 6, 8, 12, 16 and so on.
OPTIONS = {"lr": 0.01, "weight_decay": 0.1, "freeze_step": 3, "var_freeze_step": 4}
OPTIONS |= {"local_step_scaler": 2, "local_step_clipper": 4}
HOSTS = pytest.mark.parametrize("hosts", ["aaa", "aabb"])


def start(transport, shapes=None, **options):
    params = parameters(*[shapes] if shapes else [])
    return params, ZeroOneAdam(params, **OPTIONS | options, process_group=transport)


def on(hosts, work):
    return simulate(len(hosts), work, hosts=hosts)


def test_the_steps_per_exchange_double_up_to_the_clipper():
    given = OPTIONS | {"local_step_scaler": 10, "local_step_clipper": 6}
    options = ZeroOneAdam(parameters([(1,)]), **given).options
    steps = [1, 14, 15, 24, 25, 34, 35, 10**9]
    assert [options.steps_per_exchange(step, 2) for step in steps] == [1, 1, 2, 2, 4, 4, 6, 6]


def test_local_steps_call_no_collective_and_exchanges_leave_replicas_identical():
    def work(transport):
        params, optimizer = start(transport, max_grad_norm=5)
        rows = []
        for step in range(16):
            before = transport.collectives
            weights = take_steps(optimizer, params, [step], transport.rank)[0]
            stats = optimizer.stats()
            assert (transport.collectives == before) == (stats["phase"] == "local")
            assert (stats["bits_per_parameter"] == 0) == (stats["phase"] == "local")
            rows.append((stats["phase"][0], weights))
        return rows

    by_step = list(zip(*simulate(3, work), strict=True))
    assert "".join(ranks[0][0] for ranks in by_step) == "wwwccclclllclllc"
    for (phase, first), *others in by_step:
        assert all(torch.equal(first, weights) == (phase != "l") for _, weights in others)


@HOSTS
def test_with_one_step_per_exchange_it_is_one_bit_adam(hosts):
    def work(transport):
        params, optimizer = start(transport, local_step_clipper=1, refresh_interval=4)
        twins = parameters()
        options = {"weight_decay": 0.1, "freeze_step": 3, "refresh_interval": 4}
        plain = OneBitAdam(twins, 0.01, **options, process_group=transport)
        runs = (optimizer, params), (plain, twins)
        assert_identical([take_steps(*run, 12, transport.rank) for run in runs])

    on(hosts, work)


@HOSTS
@pytest.mark.parametrize("window", [4, *slow([16])])
def test_it_finds_the_minimum_of_the_mean_of_losses_that_differ_by_rank(hosts, window):
    targets = torch.randn(len(hosts), 3000, generator=torch.Generator().manual_seed(0)) * 0.3 + 1

    def work(transport):
        (p,), optimizer = start(transport, [(3000,)], local_step_clipper=window, weight_decay=0)
        for step in range(500):
            optimizer.param_groups[0]["lr"] = 0.03 * (1 - step / 500) ** 2
            p.grad = p.detach() - targets[transport.rank]
            optimizer.step()
        optimizer.synchronize()
        return p.detach()

    finals = on(hosts, work)
    assert_identical(finals)
    assert (finals[0] - targets.mean(0)).square().mean().sqrt() < 0.07  # each is 0.25 off


def test_four_steps_per_exchange_send_under_0_4_bits_per_parameter():
    def work(transport):
        params, optimizer = start(transport, [(2**17,)], refresh_interval=128)
        take_steps(optimizer, params, 16, transport.rank)
        before = optimizer.stats()["bytes_sent"]
        for _ in range(128):
            optimizer.step()
        return 8 * (optimizer.stats()["bytes_sent"] - before) / 128 / 2**17

    assert simulate(2, work) == pytest.approx([1.03 / 4 + 16 / 128] * 2, rel=0.02)


@given(
    sizes=st.lists(st.integers(0, 3000), min_size=1, max_size=4),
    hosts=st.sampled_from(["aa", "aaa", "aabb"]),
    steps=st.integers(7, 17),
    seed=st.integers(0, 2**31),
)
@pytest.mark.filterwarnings("ignore:.* skipped step")
def test_synchronize_makes_replicas_agree_whatever_was_missing_or_overflowed(
    sizes, hosts, steps, seed
):
    random = torch.Generator().manual_seed(seed)
    shape = steps, len(hosts), len(sizes)
    missing = torch.rand(shape, generator=random) < 0.4
    missing[:7, :, 0] = True  # so that a tensor starts during local steps
    broken = torch.rand(shape, generator=random) < 0.03

    def work(transport):
        params, optimizer = start(transport, [(n,) for n in [*sizes, 5]], max_grad_norm=20)
        for step in range(steps):
            set_gradients(params, step, transport.rank)
            for n, p in enumerate(params[:-1]):
                p.grad *= torch.nan if broken[step, transport.rank, n] else 1
                p.grad = None if missing[step, transport.rank, n] else p.grad
            optimizer.step()
        optimizer.synchronize()
        sent = optimizer.stats()["bytes_sent"]
        optimizer.synchronize()
        assert optimizer.stats()["bytes_sent"] == sent
        return flat(params)

    finals = on(hosts, work)
    assert_identical(finals)
    begin = flat(parameters([(n,) for n in [*sizes, 5]]))
    assert (finals[0] - begin).abs().max() < 0.01 * steps * 6


def test_a_rank_skips_a_local_step_alone():
    def work(transport):
        params, optimizer = start(transport)
        before = take_steps(optimizer, params, 9, transport.rank)[-1]
        params[-1].grad[0] = torch.inf if transport.rank else 0
        optimizer.step()
        assert torch.equal(flat(params), before) == bool(transport.rank)
        assert optimizer.stats()["skipped_steps"] == transport.rank
        return take_steps(optimizer, params, [10, 11], transport.rank)[-1]

    with pytest.warns(CompressedOptimWarning, match="Rank 1 skipped step 10"):
        assert_identical(simulate(2, work))


def test_a_spike_is_clipped_in_a_local_step():
    def work(transport, max_norm):
        params, optimizer = start(transport, [(2000,)], max_grad_norm=max_norm)
        take_steps(optimizer, params, 9, transport.rank)
        before = optimizer.state[params[0]]["exp_avg_sq"].sum()
        params[0].grad *= 100
        optimizer.step()
        return optimizer.state[params[0]]["exp_avg_sq"].sum() / before

    assert max(simulate(2, lambda transport: work(transport, 60))) < 1.5
    assert min(simulate(2, lambda transport: work(transport, 0))) > 100


def test_a_rate_of_zero_moves_nothing_and_weights_that_are_loaded_between_windows_stay():
    def work(transport):
        params, optimizer = start(transport)
        take_steps(optimizer, params, 12, transport.rank)
        for p in params:
            p.data.fill_(3)
        optimizer.param_groups[0]["lr"] = 0
        return take_steps(optimizer, params, range(12, 20), transport.rank)

    assert all((history == 3).all() for history in simulate(2, work))


def saved_at(transport, stop):
    params, optimizer = start(transport)
    take_steps(optimizer, params, stop, transport.rank)
    torch.save(([p.detach() for p in params], optimizer.state_dict()), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def go_on(transport, saved, steps):
    params, optimizer = start(transport)
    for p, value in zip(params, saved[0], strict=True):
        p.data.copy_(value)
    optimizer.load_state_dict(saved[1])
    take_steps(optimizer, params, steps, transport.rank)
    optimizer.synchronize()
    return flat(params)


@HOSTS
@pytest.mark.parametrize("stop", [5, 7, 10, 12])
def test_a_resumed_run_is_bit_identical_even_between_exchanges(hosts, stop):
    resumed = on(hosts, lambda t: go_on(t, saved_at(t, stop), range(stop, 18)))
    assert_identical(resumed + on(hosts, lambda t: go_on(t, saved_at(t, 1), range(1, 18))))


@pytest.mark.parametrize(("before", "after"), [("aa", "aaa"), ("aa", "a"), ("aabb", "aabb")])
@pytest.mark.filterwarnings("ignore::compressed_optim.warnings.CompressedOptimWarning")
def test_all_ranks_can_go_on_from_rank_0s_state_between_exchanges(before, after):
    saved = on(before, lambda transport: saved_at(transport, 10))
    weights = [saved[rank % len(before)][0] for rank in range(len(after))]
    assert_identical(on(after, lambda t: go_on(t, (weights[t.rank], saved[0][1]), range(10, 15))))


def test_one_bit_adam_takes_over_only_from_replicas_that_agree():
    def work(transport, stop):
        _, state = saved_at(transport, stop)
        params = parameters()
        optimizer = OneBitAdam(params, process_group=transport)
        optimizer.load_state_dict(state)
        assert not any("anchor" in state for state in optimizer.state.values())
        return take_steps(optimizer, params, 3, transport.rank)

    assert_identical(simulate(2, lambda transport: work(transport, 12)))
    with pytest.raises(ValueError, match=r"call synchronize\(\)"):
        simulate(2, lambda transport: work(transport, 10))


def test_a_rate_that_differed_in_one_local_step_raises_at_the_exchange():
    def work(transport):
        params, optimizer = start(transport)
        for step in range(12):
            optimizer.param_groups[0]["lr"] = 0 if transport.rank and step == 9 else 0.01
            take_steps(optimizer, params, [step], transport.rank)

    with pytest.raises(
        ValueError, match="ranks differ in lr or weight_decay during the last local"
    ):
        simulate(2, work)
