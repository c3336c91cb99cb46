"""OneBitLamb under the live rule."""

import copy

import pytest
import torch

from compressed_optim import OneBitLamb
from compressed_optim.comm.transports.threads import simulate
from tests.helpers import assert_identical, flat, gradient, parameters, take_steps

SHAPES = [(), (7,), (40, 60), (5000,), (0,)]
LR, DECAY = 0.02, 0.1


def weights():
    params = parameters(SHAPES)
    params[1].data.zero_()  # as biases start
    params[2].data.mul_(0.02)
    return params


def lamb(ranks, steps, low=0.01, high=10.0):
    """As in the paper, in float64. Returns the parameters and the ratios after each step."""
    params = [p.detach().double() for p in weights()]
    moments = [[0, 0] for _ in params]
    history = []
    for t in range(1, steps + 1):
        ratios = []
        for n, (p, state) in enumerate(zip(params, moments, strict=True)):
            g = sum(gradient(p.shape, n, t - 1, r).double() for r in range(ranks)) / ranks
            state[:] = 0.9 * state[0] + 0.1 * g, 0.999 * state[1] + 0.001 * g * g
            u = state[0] / (1 - 0.9**t) / ((state[1] / (1 - 0.999**t)).sqrt() + 1e-8) + DECAY * p
            ratios.append(float((p.norm() / u.norm()).clamp(low, high)) if p.any() else 1.0)
            p -= LR * ratios[-1] * u
        history.append((flat(params).float(), ratios))
    return history


def start(transport, group=None, **options):
    params = weights()
    groups = [{"params": params, **(group or {})}]
    return params, OneBitLamb(groups, LR, weight_decay=DECAY, process_group=transport, **options)


def train(transport, steps, **options):
    params, optimizer = start(transport, **options)
    return take_steps(optimizer, params, steps, transport.rank)[-1], optimizer.get_lamb_coeffs()


@pytest.mark.parametrize("hosts", ["a", "aaa", "aabb"])
@pytest.mark.parametrize(
    "options",
    [{}, {"min_coeff": 0.1, "max_coeff": 0.5}, {"group": {"min_coeff": 0.1, "max_coeff": 0.5}}],
)
def test_exact_steps_are_lamb(hosts, options):
    results = simulate(len(hosts), lambda t: train(t, 8, freeze_step=8, **options), hosts=hosts)
    expected, ratios = lamb(len(hosts), 8, *(0.1, 0.5) if options else ())[-1]
    assert_identical([final for final, _ in results])
    torch.testing.assert_close(results[0][0], expected, atol=1e-5, rtol=0)
    assert all(own == pytest.approx(ratios, rel=1e-4) for _, own in results)


@pytest.mark.parametrize("hosts", ["aaa", "aabb"])
@pytest.mark.parametrize("freeze_step", [0, 10])
def test_compressed_steps_estimate_the_ratio_that_has_no_compression_noise(hosts, freeze_step):
    results = simulate(len(hosts), lambda t: train(t, 60, freeze_step=freeze_step), hosts=hosts)
    assert_identical([final for final, _ in results])
    assert all(ratios == results[0][1] for _, ratios in results)
    expected, ratios = lamb(len(hosts), 60)[-1]
    assert results[0][1][2:4] == pytest.approx(
        ratios[2:4], rel=0.35
    )  # 16 floats are a coarse guide
    begin = flat(weights())
    assert torch.cosine_similarity(results[0][0] - begin, expected - begin, dim=0) > 0.95


def test_the_step_of_a_tensor_grows_with_its_norm():
    def work(transport, factor):
        (p,) = parameters([(4000,)])
        p.data.mul_(factor)
        optimizer = OneBitLamb([p], 1e-3, freeze_step=2, process_group=transport)
        history = take_steps(optimizer, [p], 20, transport.rank)
        return (history[-1] - history[-2]).norm()

    small, large = (simulate(2, lambda t, f=f: work(t, f))[0] for f in (0.1, 1))
    assert large / small == pytest.approx(10, rel=0.01)


@pytest.mark.parametrize("hosts", ["aa", "aabb"])
@pytest.mark.parametrize("stop", [3, 4, 9])
def test_a_resumed_run_is_bit_identical(hosts, stop):
    def work(transport):
        params, optimizer = start(transport, freeze_step=4)
        take_steps(optimizer, params, stop, transport.rank)
        twins, resumed = start(transport, freeze_step=4)
        for twin, p in zip(twins, params, strict=True):
            twin.data.copy_(p)
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        runs = (optimizer, params), (resumed, twins)
        assert_identical([take_steps(*run, range(stop, 15), transport.rank) for run in runs])

    simulate(len(hosts), work, hosts=hosts)


def test_bounds_in_the_wrong_order_are_refused():
    with pytest.raises(ValueError, match=r"min_coeff is 2\.0, which is more than max_coeff"):
        start(None, min_coeff=2, max_coeff=1)
    with pytest.raises(ValueError, match="more than max_coeff"):
        start(None, {"max_coeff": 0.001})
