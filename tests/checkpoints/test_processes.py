"""Real ranks over Gloo, with real kills. Set KILL_AT_EVERY_LINE for the long form."""

import os
import subprocess
import sys

import pytest
import torch

from tests.checkpoints.runs import UNLIKE_DEEPSPEED, Job, assert_same, on
from tests.conftest import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(f"ignore:{UNLIKE_DEEPSPEED}")]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    root = tmp_path_factory.mktemp("processes")
    command = [sys.executable, "-m", "tests.checkpoints.processes", root]
    command += ["--every-line"] * ("KILL_AT_EVERY_LINE" in os.environ)
    subprocess.run(command, cwd=ROOT, check=True, timeout=600)
    return torch.load(root / "report.pt")


def test_a_kill_at_any_moment_of_a_save_leaves_the_old_checkpoint_or_the_new_one(report):
    """Each attempt goes on from what the last one left, so together they make one run."""
    outcomes, final = report["kills"]["outcomes"], report["kills"]["final"]
    assert len(outcomes) > 12
    assert {(victim, gain) for victim, gain, _ in outcomes} >= {(0, 0), (0, 1), (1, 0)}
    assert not any("cannot load" in str(results) for _, _, results in outcomes)
    steps = 1 + sum(gain for _, gain, _ in outcomes) + 2
    assert_same(final, on("aa", lambda transport: Job(transport, "local").train(steps).snapshot()))
    assert report["kills"]["files"] == 6  # no debris


def test_a_write_that_fails_on_one_rank_raises_on_all_and_keeps_the_old_checkpoint(report):
    for message, step, same_files in report["full disk"]:
        assert "(rank 1): [Errno 27] File too large" in message
        assert (step, same_files) == (4, True)


def test_a_subgroup_resumes_whether_or_not_the_model_is_wrapped_in_ddp(report):
    for never_stopped, plain, wrapped in report["subgroup"][1:]:
        assert_same(plain, never_stopped)
        assert_same(wrapped, never_stopped)
