"""A short form of benchmarks/convergence.py."""

from dataclasses import replace

from benchmarks.losses.small_gpt import Run, final_loss


def test_the_loss_stays_near_adamws_and_would_not_without_error_feedback():
    exact = Run("late rows", steps=320, width=32, lr=6e-3)
    compressed = replace(exact, ranks=4)
    baseline = final_loss(exact)
    assert final_loss(compressed) < 1.015 * baseline
    assert final_loss(replace(compressed, error_feedback=False)) > 1.03 * baseline
