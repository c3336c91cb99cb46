"""compressed-optim doctor, run as a user runs it."""

import json
import os
import re
import socket

import pytest

from compressed_optim import cli
from tests.launchers.running import launch, mpiexec, patched
from tests.train.runs import call_main

DOCTOR = ["compressed-optim", "doctor", "--device", "cpu"]
RUN = ["--parameters", "1B", "--step-time", "1.5s"]
PLAN = [*RUN, "--bandwidth", "50Mbit"]
BREAK_THE_KERNELS = """
import torch
from compressed_optim import kernels
type(kernels.select(torch.device("cpu"))).pack = lambda *_: None
"""


@pytest.fixture
def planned(tmp_path, monkeypatch, capsys):
    monkeypatch.delattr(cli, "start")  # a plan starts no ranks

    def lines(*arguments):
        assert call_main(tmp_path, "doctor", *PLAN, *arguments).returncode == 0
        return capsys.readouterr().out.splitlines()

    return lines


def table(lines):
    names = "DDP", "OneBitAdam", "ZeroOneAdam", "OneBitLamb"
    return [next(line.split() for line in lines if line.startswith(f"{name} ")) for name in names]


def test_a_plan_gives_the_hours_and_gigabytes_of_whole_runs(planned):
    lines = planned("--latency", "20ms", "--hosts", "4", "--steps", "1k")
    assert any(line.startswith("Modelled") and "1,000 steps" in line for line in lines)
    ddp, *ours = table(lines)
    assert ddp[1:3] == ["281", "6,003"]  # 6 GB a step and 3 at the start, at 47.5 Mbit/s
    assert all(float(row[1]) < 281 / 4 for row in ours)
    assert [row[-1] for row in (ddp, ours[0])] == ["16.4", "17.1"]  # GB of memory


@pytest.mark.parametrize(
    "change", ["--latency=1s", "--hosts=8", "--steps=50k", "--device=cpu", "--step-time=5"]
)
def test_each_option_changes_the_plan(planned, change):
    assert table(planned(change)) != table(planned())


@pytest.mark.parametrize(
    ("bandwidth", "best", "kind"),
    [
        ("400Gbit", "DDP", "AdamW"),
        ("10Gbit", "OneBitAdam", "OneBitAdam"),
        ("50Mbit", "OneBitDiLoCo", "OneBitDiLoCo"),
    ],
)
def test_a_plan_ends_with_a_config_that_passes_the_check(planned, tmp_path, bandwidth, best, kind):
    *lines, config = planned("--bandwidth", bandwidth)
    assert any(line.startswith(f"Recommended: {best}.") for line in lines)
    assert json.loads(config)["optimizer"]["type"] == kind
    (tmp_path / "config.json").write_text(config)
    result = call_main(tmp_path, "check", "config.json", "--steps", "10000")
    assert result.returncode == 0
    assert "warning" not in result.stderr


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
    assert "a whole run of 10,000 steps" in result.stdout
    assert "Recommended: DDP" in result.stdout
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
        (["--steps", "100"], "needs both"),
        (["--bandwidth", "1Gbit"], "needs both"),
        ([*RUN, "--hosts", "4"], "add --bandwidth"),
        ([*RUN, "--latency", "20ms"], "add --bandwidth"),
        ([*RUN, "--bandwidth", "50MB"], "bits or bytes"),
        ([*PLAN, "--hosts", "0"], "--hosts must be at least 2"),
        ([*PLAN, "--latency", ""], "--latency must be"),
        ([*PLAN, "--steps", "0"], "--steps must be"),
        ([*PLAN, "--nproc", "4"], "cannot go with --nproc"),
        ([*PLAN, "--backend", "gloo"], "cannot go with"),
        ([*PLAN, "--cuda-aware"], "cannot go with"),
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


@pytest.mark.slow
def test_connected_ranks_refuse_a_described_link(tmp_path):
    result = mpiexec(tmp_path, [*DOCTOR, *PLAN], [*DOCTOR, *PLAN])
    assert result.returncode == 2
    assert result.stderr.count("plan a run without ranks") == 1


@pytest.mark.gpu
def test_on_a_gpu_it_names_the_device_and_gives_a_verdict(tmp_path):
    question = "--parameters", "124M", "--step-time", "0.1"
    result = launch(tmp_path, *DOCTOR, "--device", "cuda", *question)
    assert result.returncode == 0, result.stderr
    assert "cuda:0 (" in result.stdout
    assert "Recommended: " in result.stdout
