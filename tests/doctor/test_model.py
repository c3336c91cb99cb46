import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from compressed_optim import OneBitAdam
from compressed_optim.cli.doctor import model
from compressed_optim.cli.doctor.model import Link, StepCosts, forecast
from compressed_optim.comm.transports.threads import simulate
from tests.helpers import parameters, take_steps

COSTS = StepCosts(exact=0.01, compressed=0.02)


def test_a_forecast_worked_by_hand():
    link = Link(replicas=2, latency=0.001, bandwidth=1e9)
    times = forecast(10**8, 0.3, COSTS, link)
    assert times.exact == pytest.approx(0.3 + 0.01 + 0.001 + 3.2)
    assert times.overlapped == pytest.approx(0.1 + 0.01 + 0.001 + 3.2)
    assert times.compressed == pytest.approx(0.3 + 0.02 + 0.003 + 0.115625 - 0.015 * 7 / 8)
    nested = forecast(10**8, 0.3, COSTS, link, within_host=Link(4, 0, 1e11))
    fewer_buckets = [0, 0, 0.015 * (7 / 8 - 3 / 4)]
    assert np.subtract(nested, times) == pytest.approx(np.add(0.048, fewer_buckets))


def test_computation_hides_travel_only_with_several_buckets_and_never_the_round_trips():
    link = Link(replicas=2, latency=0.001, bandwidth=1e9)
    assert link.compressed_seconds(10**6, cost=9.0) == link.compressed_seconds(10**6)
    assert link.compressed_seconds(10**8, cost=9.0) == pytest.approx(0.003)


def test_more_replicas_cost_one_more_round_trip_however_many_they_are():
    assert [Link(replicas, 1.0, 1e9).compressed_seconds(0) for replicas in (2, 3, 512)] == [3, 4, 4]


@pytest.mark.parametrize(
    ("size", "latency", "bandwidth", "pays"),
    [
        (10**8, 1e-4, 1e9, "yes"),
        (10**8, 1e-4, 25e9, "without overlap"),
        (10**8, 1e-5, 400e9, "no"),
        (10**4, 0.05, 1e7, "no"),  # slow, but it is the round trips that cost
    ],
)
def test_the_verdict_follows_the_link(size, latency, bandwidth, pays):
    assert forecast(size, 0.3, COSTS, Link(2, latency, bandwidth)).pays == pays


@given(st.integers(1, 10**12), st.integers(2, 512), st.floats(1e-3, 100), st.floats(1e5, 1e12))
def test_a_slower_link_never_lowers_the_time_saved(size, replicas, compute, bandwidth):
    fast, slow = (
        forecast(size, compute, COSTS, Link(replicas, 1e-4, bandwidth / n)) for n in (1, 2)
    )
    assert slow.exact - slow.compressed >= fast.exact - fast.compressed - 1e-9
    assert compute < fast.overlapped <= fast.exact


@pytest.mark.parametrize("replicas", [2, 4])
def test_the_modelled_traffic_is_what_the_optimizer_sends(replicas):
    size, interval = 2**18, 4

    def bits(transport):
        params = parameters([(size,)])
        optimizer = OneBitAdam(
            params, freeze_step=4, refresh_interval=interval, process_group=transport
        )
        take_steps(optimizer, params, 8, transport.rank)
        return optimizer.stats()["bits_per_parameter"]

    measured = simulate(replicas, bits)[0]
    modelled = model.sent_bits(replicas, model.compressed_bits(interval))
    assert measured == pytest.approx(modelled, rel=0.01)
