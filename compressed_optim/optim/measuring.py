"""Takes the norm of the mean gradient for a script, before the step."""

import math
from typing import TYPE_CHECKING, NamedTuple

from compressed_optim.optim.passes import after_clearing
from compressed_optim.optim.survey import Purpose

if TYPE_CHECKING:
    from compressed_optim.optim.base import DataParallelOptimizer


class Measurement(NamedTuple):
    norm: float | None  # of the mean gradient, if that is known without averaging it
    together: bool  # all ranks have asked, so they can average it


def measure(
    optimizer: "DataParallelOptimizer", numbers: list[int], *, norms: bool
) -> Measurement | None:
    """For a script that clips these tensors. None if DDP would not have averaged them yet."""
    run = optimizer._run
    if run.passes.replaced:
        after_clearing(optimizer)
    passes = run.passes
    if passes.expected and not passes.finished:  # so other ranks may be anywhere
        held = [n for n in numbers if run.parameters.tensors[n].grad is not None]
        if passes.started or not norms or len(run.squared_norms) < len(run.parameters):
            return None
        return Measurement(math.sqrt(run.squared_norms[held].sum()), together=False)
    with optimizer._surveying(Purpose.MEASURE, numbers) as rule:
        _, survey = rule.survey(run.hyperparameters())
        squares = rule.squared_norms(survey) if norms else None
    passes.measured = True
    run.measured_overflow |= not survey.finite.all()
    if survey.alone:
        held_pairs = ((p, p.grad) for p in run.parameters.tensors if p.grad is not None)
        passes.shown = next(held_pairs, None)
    together = survey.measuring.all and not survey.alone
    if squares is None:
        return Measurement(None, together)
    if passes.norm is None:
        passes.norm = math.sqrt(squares.sum() + survey.ignored_squares)
    return Measurement(math.sqrt(squares[numbers].sum() + survey.ignored_squares), together)
