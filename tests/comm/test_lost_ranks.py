"""The timeout is 1.5 s, where Gloo's and MPI's own are half an hour."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT

RANK = [sys.executable, "-m", "tests.comm.losing_a_rank"]
STEPS = [2, 2, 6, 12, 6, 6]  # ZeroOneAdam's local steps go on until it needs the other rank


def assert_names(errors, steps):
    for error, step in zip(errors, steps, strict=True):
        assert f"rank 0 lost touch with rank 1 in step {step}:" in error


def test_over_gloo_a_rank_that_stalls_or_dies_makes_the_other_raise_and_exit(tmp_path):
    ranks = [subprocess.Popen([*RANK, tmp_path, str(rank)], cwd=ROOT) for rank in range(2)]
    try:
        assert [rank.wait(timeout=120) for rank in ranks] == [0, -9]
    finally:
        for rank in ranks:
            rank.kill()
    errors = (tmp_path / "errors").read_text().splitlines()
    assert_names(errors, [*STEPS, 6])
    building_saving_and_loading = (tmp_path / "others").read_text()
    assert building_saving_and_loading.count("rank 0 lost touch with rank 1: it has died") == 3
    assert ["Timed out" in error for error in errors] == [True] * 6 + [False]


@pytest.mark.slow
def test_over_mpi_a_rank_that_stalls_makes_the_other_raise_and_ends_the_job(tmp_path):
    mpiexec = [Path(sys.executable).with_name("mpiexec"), "-n", "2"]
    result = subprocess.run([*mpiexec, *RANK, tmp_path, "mpi"], cwd=ROOT, timeout=120)
    assert result.returncode
    assert_names((tmp_path / "errors").read_text().splitlines(), STEPS)
