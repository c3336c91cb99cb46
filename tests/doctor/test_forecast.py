import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compressed_optim.cli.doctor import schedule
from compressed_optim.cli.doctor.forecast import Forecast, StepCosts, Workload, forecast, recommend
from compressed_optim.cli.doctor.model import Link
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.config.optimizer_params import CLASSES, COMPRESSED, DILOCO
from compressed_optim.rules.local_steps import LocalStepsOptions
from tests.helpers import parameters

COSTS = StepCosts(exact=0.01, compressed=0.02)


def test_a_forecast_worked_by_hand(monkeypatch):
    """Ten exact steps, 100 that each exchange, and 200 in windows of two."""
    options = LocalStepsOptions(
        freeze_step=10,
        var_freeze_step=10,
        local_step_scaler=100,
        local_step_clipper=2,
        refresh_interval=50,
        communication_dtype=torch.float16,
    )
    monkeypatch.setattr(schedule, "default_options", lambda _: options)
    size, link = 102_400, Link(replicas=2, latency=0.001, bandwidth=8e6)  # 1 MB per second
    runs = forecast(Workload(size, 0.3, 310), link, COSTS)
    sent = 311 * 4 * size
    assert runs["DDP"] == pytest.approx((310 * 0.312 + sent / 1e6, sent - 2 * size))
    sent = (4 + 10 * 2) * size + 200 * 13_200 + 300 / 50 * schedule.VARIANCE_SYNC.size(size)
    seconds = 10 * 0.313 + 300 * 0.32 + 200 * 0.003 + sent / 1e6
    assert runs["ZeroOneAdam"] == pytest.approx((seconds, sent - 2 * size))


def test_in_a_hierarchy_every_step_also_averages_within_the_host():
    workload, link = Workload(10**5, 0.3, 1000), Link(2, 0.001, 1e9)
    flat, nested = (forecast(workload, link, COSTS, within) for within in (None, Link(4, 0, 1e9)))
    for name, (seconds, sent) in flat.items():
        assert nested[name] == pytest.approx((seconds + 4.8, sent))


@pytest.mark.parametrize("name", [*COMPRESSED, DILOCO])
def test_stretches_are_the_steps_one_by_one(name):
    options = schedule.default_options(name)
    paces = (schedule.Pace.at(step, options, 4) for step in range(options.exact_steps + 1, 20_001))
    expected = [(len(list(steps)), pace) for pace, steps in itertools.groupby(paces)]
    assert list(schedule.stretches(options, 20_000, 4)) == expected


def test_a_run_too_long_to_walk_through_costs_what_its_late_steps_do():
    size, steps = 10**6, 10**12
    late = schedule.Pace.at(steps, schedule.default_options("OneBitAdam"), 2)
    run = forecast(Workload(size, 0.3, steps), Link(2, 0.001, 1e9))["OneBitAdam"]
    assert run.bytes_sent == pytest.approx(steps * late.exchange_size(size))


@pytest.mark.parametrize(
    ("seconds", "best"),
    [
        ((100, 97, 90, 1, 85), "DDP"),
        ((100, 50, 46, 1, 44), "OneBitAdam"),
        ((100, 50, 40, 1, 39), "ZeroOneAdam"),
        ((100, 120, 70, 1, 68), "ZeroOneAdam"),
        ((100, 50, 40, 1, 30), "OneBitDiLoCo"),
    ],
)
def test_a_small_gain_does_not_decide(seconds, best):
    names = "DDP", "OneBitAdam", "ZeroOneAdam", "OneBitLamb", "OneBitDiLoCo"
    assert recommend({n: Forecast(s, 0) for n, s in zip(names, seconds, strict=True)}) == best


@given(st.integers(1, 10**12), st.integers(2, 512), st.floats(1e-3, 100), st.floats(1e5, 1e12))
def test_a_slower_link_never_shortens_a_run(size, replicas, step_time, bandwidth):
    workload = Workload(size, step_time, 300)
    fast, slow = (forecast(workload, Link(replicas, 1e-4, bandwidth / n)) for n in (1, 2))
    for name in fast:
        assert 300 * step_time < fast[name].seconds <= slow[name].seconds * (1 + 1e-12)


@pytest.mark.parametrize(
    ("name", "replicas", "steps"),
    [("OneBitAdam", 3, 300), ("OneBitLamb", 2, 200), ("ZeroOneAdam", 2, 800), (DILOCO, 2, 2400)],
)
def test_the_forecast_traffic_is_what_the_optimizer_sends(name, replicas, steps):
    size = 3 * 2**16

    def sent(transport):
        (p,), random = parameters([(size,)]), torch.Generator().manual_seed(transport.rank)
        optimizer = CLASSES[name]([p], process_group=transport)
        noise = torch.randn(size + steps, generator=random)
        for step in range(steps):
            p.grad = noise[step : step + size].clone()
            optimizer.step()
        return optimizer.stats()["bytes_sent"]

    link = Link(replicas, 0.0, 1e9)
    start, whole = (forecast(Workload(size, 1.0, n), link)[name].bytes_sent for n in (0, steps))
    assert simulate(replicas, sent)[0] == pytest.approx(whole - start, rel=0.02)
