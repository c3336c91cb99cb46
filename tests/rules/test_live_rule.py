"""Compressed steps against the formulas in docs/algorithms.md."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compressed_optim import OneBitAdam
from compressed_optim.comm import buckets
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.kernels import wire
from tests.helpers import assert_identical, flat, gradient, parameters, set_gradients, take_steps


def snapshot(p, state):
    values = {k: v.float().clone() if torch.is_tensor(v) else v for k, v in state.items()}
    if "update_bits" in state:
        values["u"] = wire.decode(state["update_bits"], p.numel())
    return values | {"p": p.detach().clone()}


def one_bit(x):
    return torch.cat([b.sign() * b.square().mean().sqrt() for b in x.split(1024)])


@pytest.mark.parametrize(("step", "growth"), [(4, 1), (9, 1), (9, 2), (9, 100)])  # 4 is the first
def test_a_compressed_step_follows_the_formulas(step, growth):
    ranks, size, lr, beta1, beta2, decay = 3, 3072, 0.01, 0.8, 0.95, 0.1

    def train(transport):
        (p,) = params = parameters([(size,)])
        settings = {"betas": (beta1, beta2), "weight_decay": decay, "refresh_interval": 1}
        optimizer = OneBitAdam(params, lr, freeze_step=3, **settings, process_group=transport)
        take_steps(optimizer, params, step - 1, transport.rank)
        before = snapshot(p, optimizer.state[p])
        p.grad = growth * gradient(size, 0, step, transport.rank)
        optimizer.step()
        return before, snapshot(p, optimizer.state[p])

    before, after = zip(*simulate(ranks, train), strict=True)
    shared, c = before[0], 1 - beta2**step
    if "u" in shared:
        d, u = shared["denominator"], shared["u"]
    else:
        d = (shared["exp_avg_sq"] / (1 - beta2**3)).sqrt() + 1e-8
        d, u = d.bfloat16().float(), shared["exp_avg"] / (1 - beta1**3) / d
    r = after[0]["local_power"] / after[0]["mean_power"]
    g = growth * torch.stack([gradient(size, 0, step, rank) for rank in range(ranks)])
    v = beta2 * torch.stack([s["exp_avg_sq"] for s in before]) + (1 - beta2) * g**2 / r
    refreshed = shared.get("refreshed_sum") or shared["exp_avg_sq"].sum() / (1 - beta2**3)
    assert d.square().sum().item() == pytest.approx(float(refreshed), rel=0.01)
    level = (v.mean(0) / c).sum() / refreshed
    shrink, stale = min(level**-0.5, 1), level > 2
    assert stale == (growth == 100)
    if stale:
        d, u, shrink = after[0]["denominator"], shrink * u, 1
    gain = (1 - beta1) / (1 - beta1**step)
    x = (1 - gain) * u + gain * g / torch.maximum(d, (v / (c * ranks)).sqrt())
    x += torch.stack([s.get("residual", torch.zeros(size)) for s in before])
    sent = torch.stack([one_bit(row) for row in x])
    owner = torch.arange(size) // 1024 == torch.arange(ranks)[:, None]
    total = torch.where(owner, x, sent).sum(0)
    u = one_bit(total) / ranks

    slack = 1e-3 if step == 4 else 1e-6  # Adam's momentum passes through the float16 residual

    def close(key, expected, tolerance):
        actual = torch.stack([state[key] for state in after])
        torch.testing.assert_close(actual, expected.expand_as(actual), atol=slack, rtol=tolerance)

    close("exp_avg_sq", v, 1e-5)
    close("u", u, 1e-5)
    close("p", shared["p"] * (1 - lr * decay) - lr * shrink * u, 1e-6)
    close("residual", torch.where(owner, total - ranks * u, x - sent), 1e-3)
    close("denominator", (v.mean(0) / c).sqrt() + 1e-8, 1e-2)
    assert after[0]["variance_sum"] == pytest.approx(v.mean(0).sum().item(), rel=1e-4)


def after_steps(ranks, steps, grad_at, look, size=20_000, **options):
    """``look(optimizer, state)`` on rank 0, after steps on one tensor."""

    def train(transport):
        (p,) = parameters([(size,)])
        optimizer = OneBitAdam([p], **{"freeze_step": 10} | options, process_group=transport)
        for step in range(steps):
            p.grad = grad_at(step, transport.rank)
            optimizer.step()
        return look(optimizer, optimizer.state[p])

    return simulate(ranks, train)[0]


def ratio(_, state):
    return state["local_power"] / state["mean_power"]


def test_the_noise_ratio_is_one_ranks_power_over_the_means():
    # Half of each gradient's power is shared: 2 / (1 + 1/4).
    measured = after_steps(4, 150, lambda step, rank: gradient(20_000, 0, step, rank), ratio)
    assert measured == pytest.approx(1.6, rel=0.1)


def test_one_spike_does_not_take_over_the_noise_ratio():
    def spiky(step, rank):
        return gradient(20_000, 0, step, rank) * (1e4 if (step, rank) == (140, 0) else 1)

    assert after_steps(4, 150, spiky, ratio) == pytest.approx(1.6, rel=0.2)


def test_a_jump_in_the_gradients_syncs_the_variance_at_once():
    def jumping(step, rank):
        return gradient(20_000, 0, step, rank) * (1000 if step == 50 else 1)

    def look(optimizer, state):
        return state["denominator"].float().median(), optimizer.stats()["bits_per_parameter"]

    calm, calm_bits = after_steps(2, 50, jumping, look, refresh_interval=20)
    jumped, bits = after_steps(2, 51, jumping, look, refresh_interval=20)
    assert jumped > 50 * calm
    assert calm_bits < 3 < 17 < bits


def test_a_coordinate_whose_first_gradient_comes_late_takes_an_ordinary_step():
    def train(transport):
        (p,) = parameters([(2048,)])
        optimizer = OneBitAdam([p], 0.01, freeze_step=5, process_group=transport)
        start = p.detach().clone()
        for step in range(40):
            p.grad = gradient(2048, 0, step, transport.rank)
            p.grad[7] = 1.0 if step >= 30 else 0.0
            optimizer.step()
        return (start - p.detach())[7]

    assert 0.02 < simulate(2, train)[0] < 0.3


def test_clipping_in_compressed_steps_bounds_what_a_spike_adds_to_the_variance():
    def spiky(step, rank):
        return gradient(20_000, 0, step, rank) * (1000 if step == 30 else 1)

    def norm(_, state):
        return (state["exp_avg_sq"].sum() / (1 - 0.999**31)).sqrt()

    assert after_steps(2, 31, spiky, norm, max_grad_norm=2.0) == pytest.approx(2.0, rel=0.15)
    assert after_steps(2, 31, spiky, norm) > 10_000


@given(
    sizes=st.lists(st.integers(1, 30_000), min_size=1, max_size=4),
    interval=st.integers(1, 12),
    start=st.integers(1, 12),
)
def test_variance_syncs_cover_everything_once_per_interval_in_equal_parts(sizes, interval, start):
    def train(transport):
        params = [torch.nn.Parameter(torch.zeros(size)) for size in sizes]
        options = {"freeze_step": 1, "refresh_interval": interval, "betas": (0.9, 0.0)}
        optimizer = OneBitAdam(params, **options, process_group=transport)
        seen = []
        for step in range(start + 3 * interval + 2):
            for p in params:  # so that a block's denominator changes whenever it is synced
                p.grad = torch.full_like(p, 0.9**step * (1 + transport.rank))
            optimizer.step()
            if step > start:
                seen.append(flat(optimizer.state[p]["denominator"] for p in params).clone())
        return torch.stack(seen).diff(dim=0) != 0

    synced = simulate(2, train)[0]
    # Rounding of the cursor can move the very last block into the next round.
    assert (synced.sum(dim=0) != 3).sum() <= wire.BLOCK
    firsts = torch.cat([torch.arange(size) % wire.BLOCK == 0 for size in sizes])
    blocks = synced[:, firsts].sum(dim=1)
    assert blocks.max() - blocks.min() <= 3  # turns have a block for each of the two owners


def test_the_interval_is_half_of_the_steps_up_to_256():
    steps = [1, 3, 4, 100, 511, 512, 10**6]
    intervals = list(map(OneBitAdam(parameters([(1,)])).options.sync_interval, steps))
    assert intervals == [1, 1, 2, 50, 255, 256, 256]


def test_results_do_not_depend_on_the_bucket_size(monkeypatch):
    def train(transport):
        params = parameters([(40_000,), (5,), (3000, 7)])
        optimizer = OneBitAdam(params, freeze_step=2, process_group=transport)
        return take_steps(optimizer, params, 30, transport.rank), transport.collectives

    one, few_collectives = simulate(3, train)[0]
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1000)
    monkeypatch.setattr(buckets, "MIN_CHUNK_BYTES", 1)
    many, more_collectives = simulate(3, train)[0]
    assert more_collectives > 3 * few_collectives
    assert_identical([one, many])


def test_the_count_of_collectives_does_not_grow_with_the_tensors():
    def collectives(tensors):
        def train(transport):
            params = parameters([(2**18 // tensors,)] * tensors)
            optimizer = OneBitAdam(params, freeze_step=2, process_group=transport)
            take_steps(optimizer, params, 5, transport.rank)
            return transport.collectives

        return simulate(2, train)[0]

    assert collectives(512) == collectives(2)


@pytest.mark.parametrize("ranks", [2, 5])
def test_traffic_and_state_follow_the_formulas(ranks):
    size, interval = 2**20, 32

    def train(transport):
        params = parameters([(size // 2,), (512, 1024)])
        optimizer = OneBitAdam(
            params, freeze_step=2, refresh_interval=interval, process_group=transport
        )
        set_gradients(params, 0, transport.rank)
        sent = []
        for _ in range(3 + interval):
            optimizer.step()
            sent.append(optimizer.stats()["bytes_sent"])
        held = [v for s in optimizer.state.values() for v in s.values() if torch.is_tensor(v)]
        return sent, sum(v.nbytes for v in held)

    sent, state_bytes = simulate(ranks, train)[0]
    share = 2 * (ranks - 1) / ranks
    assert 8 * sent[0] / size == pytest.approx(share * 32, rel=0.01)
    bits = 8 * (sent[-1] - sent[2]) / interval / size
    assert bits == pytest.approx(share * (33 / 32 + 16 / interval), rel=0.04)
    assert state_bytes / size == pytest.approx(8.13, abs=0.01)
