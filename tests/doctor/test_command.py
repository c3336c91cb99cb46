"""compressed-optim doctor, run as a user runs it."""

import os
import re
import socket

import pytest

from tests.launchers.running import launch, mpiexec, patched
from tests.train.runs import call_main

DOCTOR = ["compressed-optim", "doctor", "--device", "cpu"]
BREAK_THE_KERNELS = """
import torch
from compressed_optim import kernels
type(kernels.select(torch.device("cpu"))).pack = lambda *_: None
"""


def test_as_a_launchers_only_rank_it_lists_and_checks(tmp_path, monkeypatch, capsys):
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "OMP_NUM_THREADS": "1"}.items():
        monkeypatch.setenv(name, value)
    assert call_main(tmp_path, *DOCTOR[1:]).returncode == 0
    output = capsys.readouterr().out
    assert socket.gethostname() in output
    assert "all-reduce: passed" in output
    assert "no link to measure" in output


@pytest.mark.slow
def test_alone_it_lists_checks_measures_and_gives_a_verdict(tmp_path):
    # No link is so slow that a million parameters matter beside an hour's computation.
    question = "--parameters", "1M", "--step-time", "3600"
    result = launch(tmp_path, *DOCTOR, *question, OMP_NUM_THREADS="")
    assert result.returncode == 0, result.stderr
    header, *rows = (line.split() for line in result.stdout.splitlines()[1:4])
    ranks = [dict(zip(header, row, strict=True)) for row in rows]
    assert [(r["rank"], r["host"], r["device"], r["transport"]) for r in ranks] == [
        (rank, socket.gethostname(), "cpu", "gloo") for rank in "01"
    ]
    assert sum(int(r["threads"]) for r in ranks) <= max(os.cpu_count(), 2)
    assert "all-reduce: passed" in result.stdout
    assert re.search(r"latency [\d.]+ ms, bandwidth [\d.]+ [MG]bit/s", result.stdout)
    assert "Modelled, for 1,000,000 parameters" in result.stdout
    assert "Verdict (modelled): compression will not pay" in result.stdout
    assert "warning" not in result.stderr
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_a_faulty_rank_fails_it_here_over_gloo_that_mpi_set_up(tmp_path):
    arguments = [*DOCTOR, "--backend", "gloo"]
    result = mpiexec(tmp_path, arguments, patched(BREAK_THE_KERNELS, *arguments[1:]))
    assert result.returncode == 1, result.stderr
    assert "started by mpiexec" in result.stdout
    assert result.stdout.count(" gloo\n") == 2
    assert "all-reduce: FAILED" in result.stdout
    assert "latency" not in result.stdout


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["--parameters", "124M"], "needs both"),
        (["--step-time", "1"], "needs both"),
        (["--parameters", "lots", "--step-time", "1"], "not 'lots'"),
        (["--parameters", "1B", "--step-time", "1", "--nproc", "1"], "at least two ranks"),
        (["--backend", "mpi"], "no MPI launcher"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, arguments, problem):
    result = call_main(tmp_path, "doctor", *arguments)
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert problem in line


@pytest.mark.gpu
def test_on_a_gpu_it_names_the_device_and_gives_a_verdict(tmp_path):
    question = "--parameters", "124M", "--step-time", "0.1"
    result = launch(tmp_path, *DOCTOR, "--device", "cuda", *question)
    assert result.returncode == 0, result.stderr
    assert "cuda:0 (" in result.stdout
    assert "Verdict (modelled)" in result.stdout
