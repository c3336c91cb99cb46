"""Short forms of benchmarks/losses/scenarios.py."""

from dataclasses import replace

import pytest

from benchmarks.losses.small_gpt import Run, final_loss

# They set the warm-up, so that most of their few steps are compressed whatever its default.
SHORT = Run(ranks=2, steps=64, width=16, batch=4, lr=0.01, freeze_step=8)
LONGER = Run("late rows", ranks=4, steps=320, width=32, lr=6e-3, freeze_step=40)


@pytest.mark.parametrize(
    "run",
    [pytest.param(SHORT, id="short"), pytest.param(LONGER, id="longer", marks=pytest.mark.slow)],
)
def test_the_loss_stays_near_adamws_and_would_not_without_error_feedback(run):
    baseline = final_loss(run.baseline())
    assert final_loss(run) < 1.015 * baseline
    assert final_loss(replace(run, error_feedback=False)) > 1.03 * baseline
