import pytest

from compressed_optim.cli.doctor.model import Link

LINK = Link(replicas=2, latency=0.001, bandwidth=8e8)  # 100 MB per second


def test_backward_hides_an_all_reduce_but_never_its_last_bucket():
    assert LINK.exact_seconds(4e8) == pytest.approx(0.002 + 4)
    assert LINK.exact_seconds(4e8, step_time=1.0) == pytest.approx(0.002 + 3.5)
    assert LINK.exact_seconds(4e8, step_time=99.0) == pytest.approx(0.002 + 25 * 2**20 / 1e8)
    assert LINK.exact_seconds(1e6, step_time=99.0) == LINK.exact_seconds(1e6)


def test_computation_hides_travel_only_with_several_buckets_and_never_the_round_trips():
    assert LINK.compressed_seconds(1e5, cost=9.0) == LINK.compressed_seconds(1e5)
    assert LINK.compressed_seconds(1e7, cost=9.0) == pytest.approx(0.003)


def test_more_replicas_cost_one_more_round_trip_however_many_they_are():
    assert [Link(replicas, 1.0, 1e9).compressed_seconds(0) for replicas in (2, 3, 512)] == [3, 4, 4]
