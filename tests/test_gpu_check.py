import psutil
import pytest
import torch

from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check.__main__ import Stage

HANGS = """
import subprocess, sys, time
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"]).pid)
time.sleep(99)
"""


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "OUT", tmp_path)
    monkeypatch.setattr(gpu_check, "PYTHON", tmp_path / "environment" / "bin" / "python")
    gpu_check.make_environment()
    return tmp_path / "report.md"


def test_a_stage_that_fails_or_hangs_stops_no_other_and_leaves_no_process(report):
    stages = [
        Stage("Hangs", 2, [["-c", HANGS]]),
        Stage("Fails", 60, [["-c", "1 / 0"]]),
        Stage("Imports", 60, [["-c", "import psutil; print('from the outer Python')"]]),
    ]
    assert not gpu_check.check(stages, "Title")
    text = report.read_text()
    for part in "Hangs | TIMED OUT", "Fails | FAILED", "ZeroDivisionError", "Imports | passed":
        assert part in text
    orphan = int(report.with_name("hangs.log").read_text())
    assert not psutil.pid_exists(orphan) or psutil.Process(orphan).status() == "zombie"
    assert gpu_check.check(stages[2:], "Title")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_the_report_says_so_and_nothing_passes(report):
    assert not gpu_check.check(gpu_check.stages("cuda"), "Title")
    assert "sees no GPU" in report.read_text()
    assert "| Tests | not run |" in report.read_text()
