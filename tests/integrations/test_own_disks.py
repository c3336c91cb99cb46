from functools import partial

import pytest

from tests.helpers import assert_identical, on_gloo
from tests.integrations import own_disks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    return on_gloo(2, partial(own_disks.on_rank, tmp_path_factory.mktemp("disks")))


@pytest.fixture(params=["transformers", "accelerate", "deepspeed", "lightning"])
def ranks(request, launched):
    return [rank[request.param] for rank in launched]


@pytest.mark.parametrize("case", ["ab", "ba"])
def test_with_all_files_it_resumes_as_from_a_shared_disk(ranks, case):
    assert_identical([ranks[0]["shared"][0], *(rank[case][0] for rank in ranks)])
    assert [rank[case][2] for rank in ranks] == [[], []]


@pytest.mark.parametrize("case", ["xb", "sb"])
def test_the_second_hosts_disk_resumes_an_empty_host_or_a_stale_one(ranks, case):
    assert_identical([rank[case][0] for rank in ranks])
    weights, step, warned, _ = ranks[0][case]
    assert step == ranks[0]["shared"][1]
    assert (weights - ranks[0]["shared"][0]).abs().mean() < 0.01
    assert "has no files of ranks [0]" in " ".join(warned)


@pytest.mark.parametrize("case", ["ax", "fetched alone"])
def test_the_run_keeps_its_identity_on_whichever_disk_is_left(ranks, case):
    assert_identical([rank[case][0] for rank in ranks])
    assert [rank[case][3] for rank in ranks] == [ranks[0]["ab"][3]] * 2


def test_each_disk_keeps_as_many_checkpoints(ranks):
    first, second = (rank["kept"] for rank in ranks)
    assert len(first) == len(second)


def test_two_runs_are_an_error(ranks):
    assert all("checkpoints of two different runs" in rank["two runs"] for rank in ranks)
