"""compressed-optim train, run as a user runs it."""

import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from compressed_optim.cli.train.model import GPT
from tests.conftest import ROOT
from tests.train.runs import SHORT, call_main, expected_losses, metrics, simulated, write_config

TRAIN = ["-m", "compressed_optim", "train"]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
TORCHRUN += ["--nproc-per-node", "2"]


def python(folder, *arguments):
    command, environment = [sys.executable, *arguments], os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    write_config(folder := tmp_path_factory.mktemp("compared"), steps_per_print=5)
    result = python(folder, *TRAIN, *SHORT, "--compare", "--out", "out")
    assert result.returncode == 0, result.stderr
    return folder, result


def test_a_comparison_shows_both_runs_and_each_warning_once(compared):
    _, result = compared
    assert "2 rank(s) on cpu over gloo" in result.stdout
    assert "reference" not in result.stdout
    assert "hierarchical" not in result.stdout
    assert [line.split()[0] for line in result.stdout.splitlines()[3:6]] == [
        "OneBitAdam",
        "AdamW",
        "Against",
    ]
    assert result.stderr.count("warning:") == result.stderr.count("steps_per_print") == 1
    assert "24/24" in result.stderr
    assert "compressed, " in result.stderr


def test_the_summary_gives_each_runs_time_on_a_slow_link(compared):
    folder, result = compared
    (line,) = (line for line in result.stdout.splitlines() if "100 Mbit/s (modelled)" in line)
    finals = metrics(folder / "out")[23::24]
    ours, exact = (r["seconds"] + 8 * r["bytes_sent"] / 95e6 for r in finals)
    shown = re.search(r"OneBitAdam (\S+) s and AdamW (\S+) s, a speed-up of (\S+)\.", line)
    assert [*map(float, shown.groups())] == pytest.approx([ours, exact, exact / ours], abs=0.051)


def test_it_writes_metrics_a_plot_and_models_that_load(compared):
    out = compared[0] / "out"
    ours, exact = metrics(out)[:24], metrics(out)[24:]
    assert [r["phase"] for r in ours] == ["warmup"] * 8 + ["compressed"] * 16
    assert [r["loss"] for r in ours[:9]] == [r["loss"] for r in exact[:9]]
    assert ours[-1]["loss"] < ours[0]["loss"] - 1
    assert ours[-1]["bytes_sent"] < 0.7 * exact[-1]["bytes_sent"]
    assert (out / "plot.png").read_bytes().startswith(b"\x89PNG")
    for name in ("model.pt", "model-adamw.pt"):
        saved = torch.load(out / name, weights_only=True)
        GPT(**saved["shape"]).load_state_dict(saved["model"])
        assert b" License" in saved["tokens"]


def test_local_ranks_give_the_run_that_launchers_must_give_too(compared):
    assert [r["loss"] for r in metrics(compared[0] / "out")[:24]] == expected_losses()


def test_the_summary_says_when_the_run_is_hierarchical(tmp_path, capsys):
    write_config(tmp_path, train_micro_batch_size_per_gpu=1)
    simulated(tmp_path, hosts="aabb", steps=9, compare=True)
    summary = capsys.readouterr().out
    assert "OneBitAdam ran hierarchically" in summary
    assert "traffic 1/" not in summary  # AdamW's bytes are counted otherwise
    assert "modelled" not in summary


@pytest.mark.slow
def test_one_rank_that_accumulates_matches_two_during_warm_up(compared, tmp_path):
    write_config(tmp_path, train_batch_size=16, gradient_accumulation_steps=2)
    result = python(tmp_path, *TRAIN, *SHORT, "--nproc", "1", "--steps", "9", "--compare")
    assert result.returncode == 0, result.stderr
    (out,) = (tmp_path / "runs").iterdir()
    alone, two = ([r["loss"] for r in metrics(path)[:9]] for path in (out, compared[0] / "out"))
    assert alone == pytest.approx(two, rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["--config", "absent.json"], "absent.json: No such file"),
        (["--config", "short.json", "--nproc", "3"], "train_batch_size is 16"),
        (["--config", str(ROOT / "configs" / "adamw.json"), "--compare"], "AdamW already"),
        (["--data", "absent"], "absent: no such file or folder"),
        (["--steps", "0"], "--steps must be at least 1"),
        (["--nproc", "0"], "--nproc must be at least 1"),
        (["--save-every", "-1"], "--save-every must be 0 or more"),
        (["--timeout", "nan"], "--timeout must be above 0"),
        (["--resume"], "no run in runs/ has a checkpoint"),
        (["--resume", "--out", "."], "holds a trained model already"),
        (["--stepz", "3"], "unrecognized arguments: --stepz"),
        (["--local_rank=1"], "is for a launcher to pass"),
        (["--config", "mpi.json"], "no MPI launcher started these ranks"),
        (["--config", "nccl.json", "--device", "cpu"], "NCCL, which cannot serve --device cpu"),
        (["--out", "short.json"], "cannot be used as the output folder"),
        (["--out", "."], "holds a trained model already"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(tmp_path, arguments, problem):
    write_config(tmp_path, train_batch_size=16)
    for backend in ("mpi", "nccl"):
        write_config(tmp_path, f"{backend}.json", {"comm_backend_name": backend})
    (tmp_path / "model.pt").write_text("precious")
    before = sorted(tmp_path.iterdir())
    result = call_main(tmp_path, "train", "--data", str(ROOT / "LICENSE"), *arguments)
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert problem in line
    assert sorted(tmp_path.iterdir()) == before
    assert (tmp_path / "model.pt").read_text() == "precious"


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "transport"), [("1", "nccl"), ("2", "")])
def test_on_gpus_it_learns_and_saves_tensors_that_load_anywhere(tmp_path, ranks, transport):
    write_config(tmp_path)
    result = python(tmp_path, *TRAIN, *SHORT, "--device", "cuda", "--nproc", ranks, "--out", "out")
    assert result.returncode == 0, result.stderr
    assert f"on cuda over {transport}" in result.stdout
    records = metrics(tmp_path / "out")
    assert records[-1]["loss"] < records[0]["loss"] - 1
    saved = torch.load(tmp_path / "out" / "model.pt", weights_only=True)
    assert all(tensor.is_cpu for tensor in saved["model"].values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop", "status", "message"),
    [
        (lambda parent: os.killpg(parent.pid, signal.SIGINT), 130, "interrupted"),  # Ctrl-C
        (lambda parent: parent.terminate(), 143, "It is saved; to go on, add --resume --out out"),
        (lambda parent: parent.kill(), -9, ""),
        (lambda parent: parent.children()[1].kill(), 1, "failed"),
    ],
    ids=["ctrl-c", "terminated", "killed", "a rank is killed"],
)
def test_however_it_is_stopped_no_process_is_left(tmp_path, stop, status, message):
    write_config(tmp_path)
    parent = psutil.Popen(
        [sys.executable, *TRAIN, *SHORT, "--steps", "100000", "--out", "out"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell's background jobs ignore Ctrl-C, and would hand that down.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        log = tmp_path / "out" / "metrics.jsonl"
        while parent.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.1)
        ranks = parent.children(recursive=True)
        assert len(ranks) == 2
        stop(parent)
        _, stderr = parent.communicate(timeout=60)  # returns when the ranks have closed it too
    finally:
        if parent.poll() is None:
            parent.kill()
    assert parent.returncode == status
    assert message in stderr
    assert status == 1 or "Traceback" not in stderr
    _, alive = psutil.wait_procs(ranks, timeout=5)
    assert all(rank.status() == psutil.STATUS_ZOMBIE for rank in alive)


@pytest.mark.slow
def test_the_ddp_example_learns(tmp_path):
    result = python(tmp_path, *TORCHRUN, str(ROOT / "examples" / "ddp.py"))
    assert result.returncode == 0, result.stderr
    assert "CompressedOptimWarning" not in result.stderr
    lines = result.stdout.splitlines()
    assert float(lines[-1].split()[1]) < 0.2 * float(lines[0].split()[1])
    assert "'compressed'" in lines[-1]
