"""Follows a script's backward passes, to tell when it throws their gradients away.

Under DDP all ranks see the same gradients, so a script that skips a bad batch does so on all. Here
one rank may do it alone, and must then take part in the step that the others are taking.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from compressed_optim.optim.survey import Purpose

if TYPE_CHECKING:
    from compressed_optim.optim.base import DataParallelOptimizer


@dataclass
class Passes:
    """Since the last step, or the last gradients that were thrown away."""

    expected: bool = False  # before that, DDP finished a backward pass
    started: bool = False  # DDP has begun a forward pass
    finished: bool = False  # DDP has finished a backward pass, outside no_sync
    measured: bool = False  # the script has asked for a norm
    norm: float | None = None  # of all gradients, before the script clipped them
    shown: tuple[Tensor, Tensor] | None = (
        None  # in a local step: a parameter, and what was measured
    )
    skipped: bool = False  # this rank has taken its part in this step, by skipping it

    @property
    def replaced(self) -> bool:
        """Whether the gradients that were measured in a local step are gone."""
        return self.shown is not None and self.shown[0].grad is not self.shown[1]


def before_forward(optimizer: "DataParallelOptimizer") -> None:
    passes, tensors = optimizer._run.passes, optimizer._run.parameters.tensors
    if passes.finished and all(p.grad is None for p in tensors):
        after_clearing(optimizer)
    optimizer._run.passes.started = True


def after_clearing(optimizer: "DataParallelOptimizer") -> None:
    """Of gradients that no step has used. The other ranks may be taking that step."""
    run, passes = optimizer._run, optimizer._run.passes
    bad = passes.shown and not math.isfinite(passes.norm or 0)
    if bad or ((passes.finished or passes.shown) and not run.progress.discards_routinely):
        if run.replicas.world_size > 1:
            optimizer._take_step(Purpose.DISCARD)
    elif passes.finished or passes.measured:
        run.passes = Passes(expected=passes.finished)
