"""Takes the norm of the mean gradient for a script, before the step."""

import math
from typing import TYPE_CHECKING, NamedTuple
from weakref import ref

import numpy as np
from torch import Tensor

from compressed_optim.optim.passes import Measured, after_clearing
from compressed_optim.optim.run import Run
from compressed_optim.optim.survey import Purpose

if TYPE_CHECKING:
    from compressed_optim.optim.base import DataParallelOptimizer


class Measurement(NamedTuple):
    norm: float | None  # of the mean gradient, if that is known without averaging it
    together: bool = False  # all ranks have asked, so they can average it
    alone: bool = False  # in a local step


def measure(
    optimizer: "DataParallelOptimizer", numbers: list[int], *, norms: bool
) -> Measurement | None:
    """For a script that clips these tensors. None if DDP would not have averaged them yet."""
    run, tensors = optimizer._run, optimizer._run.parameters.tensors
    if run.passes.in_local_step and run.passes.in_local_step.was_cleared():
        finished, sample = run.passes.finished, run.passes.sample  # of the new gradients
        after_clearing(optimizer)
        run.passes.finished, run.passes.sample = finished, sample
    passes = run.passes
    if passes.expected and not passes.finished:  # so other ranks may be anywhere
        return None
    known = [passes.unasked.pop(number, None) for number in numbers]  # as it clips group by group
    found = [
        each[1]
        for n, each in zip(numbers, known, strict=True)
        if each and each[0] == stamp(tensors[n])
    ]
    if norms and len(found) == len(numbers):
        return Measurement(math.sqrt(sum(found)), alone=passes.in_local_step is not None)

    with optimizer._surveying(Purpose.MEASURE, numbers) as rule:
        _, survey = rule.survey(run.hyperparameters())
        squares = rule.squared_norms(survey) if norms else None
    passes.measured = True
    run.measured_overflow |= not survey.finite.all()
    if survey.alone and not used_by_last_step(run):
        largest = np.argsort(survey.mean_squared_norms)[::-1].tolist()  # a NaN comes first
        held = (
            p for p in map(tensors.__getitem__, largest) if p.requires_grad and p.grad is not None
        )
        passes.in_local_step = next(map(Measured, held), None)
    together = survey.measuring.all and not survey.alone
    if squares is None:
        return Measurement(None, together, survey.alone)
    if passes.norm is None:
        passes.norm = math.sqrt(squares.sum() + survey.ignored_squares)
    if survey.measuring.all and not run.parameters.ignored:
        others = set(range(len(tensors))).difference(numbers)
        passes.unasked = {n: (stamp(tensors[n]), float(squares[n])) for n in others}
    norm = math.sqrt(squares[numbers].sum() + survey.ignored_squares)
    return Measurement(norm, together, survey.alone)


def of_last_step(run: Run, numbers: list[int]) -> Measurement | None:
    """If the gradients are still those that it used, as when a script logs their norm."""
    if len(run.squared_norms) < len(run.parameters) or not used_by_last_step(run):
        return None
    return Measurement(math.sqrt(run.squared_norms[numbers].sum()))


def note_step(run: Run) -> None:
    held = next((p for p in run.parameters.tensors if p.grad is not None), None)
    run.last_used = None if held is None else (held, stamp(held))


def used_by_last_step(run: Run) -> bool:
    return run.last_used is not None and run.last_used[1] == stamp(run.last_used[0])


class _Same:
    """Equal to another of the same living tensor, which it does not keep alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = ref(tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._tensor() is other._tensor() is not None


def stamp(parameter: Tensor) -> object:
    """It changes with the gradient, unless that is written through ``.data``."""
    grad = parameter.grad
    return None if grad is None else (_Same(grad), 0 if grad.is_inference() else grad._version)
