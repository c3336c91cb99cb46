"""Follows a script's backward passes, to tell when it throws their gradients away.

Under DDP all ranks see the same gradients, so a script that skips a bad batch does so on all. Here
one rank may do it alone, and must then take part in the step that the others are taking.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from compressed_optim.optim import shards
from compressed_optim.optim.survey import Purpose

if TYPE_CHECKING:
    from compressed_optim.optim.base import DataParallelOptimizer
    from compressed_optim.optim.run import Run

# Sound gradients that are thrown away in so many steps, each so soon after the last, are a routine.
ROUTINE_STEPS, ROUTINE_GAP = 3, 16


class Measured:
    """Tells when a gradient that was measured has been cleared, however the script does that."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter, grad = parameter, parameter.grad
        self._cleared = cleared = [False]

        def before(_: Tensor) -> None:
            cleared[0] |= _is_clear(parameter)

        def after(_: Tensor) -> None:  # FSDP calls only this one
            cleared[0] |= shards.is_sharded(parameter) and parameter.grad is not grad

        self._hooks = [
            parameter.register_hook(torch.compiler.disable(before)),
            parameter.register_post_accumulate_grad_hook(torch.compiler.disable(after)),
        ]

    def was_cleared(self) -> bool:
        """Before the backward pass that has followed it."""
        return self._cleared[0]

    def is_cleared(self) -> bool:
        return self._cleared[0] or _is_clear(self._parameter)

    def __del__(self) -> None:
        for hook in self._hooks:
            hook.remove()


@dataclass
class Passes:
    """Since the last step, or the last gradients that were thrown away."""

    expected: bool = False  # before that, DDP finished a backward pass
    finished: bool = False  # DDP has finished a backward pass, outside no_sync
    sample: Tensor | None = None  # of that pass's gradients
    skipped: bool = False  # this rank has taken its part in this step, by skipping it
    measured: bool = False  # the script has asked for a norm
    norm: float | None = None  # of all gradients, before the script clipped them
    # What get_total_norm gave without asking other ranks, and the call that would ask them.
    estimate: tuple[Tensor, Callable[..., Tensor]] | None = None
    in_local_step: Measured | None = None
    unasked: dict[int, tuple[Any, float]] = field(default_factory=dict)  # stamps, and squared norms

    def overflowed(self) -> bool:
        sound = self.sample is None or self.sample.isfinite().all()
        return not (sound and math.isfinite(self.norm or 0))


def before_forward(optimizer: "DataParallelOptimizer") -> None:
    passes, tensors = optimizer._run.passes, optimizer._run.parameters.tensors
    watched = passes.in_local_step and passes.in_local_step.is_cleared()
    if watched or (passes.finished and all(map(_is_clear, tensors))):
        after_clearing(optimizer)


def after_clearing(optimizer: "DataParallelOptimizer") -> None:
    """Of gradients that no step has used. The other ranks may be taking that step."""
    run, passes, progress = optimizer._run, optimizer._run.passes, optimizer._run.progress
    if not (passes.finished or passes.measured):
        passes.estimate = None
        return
    if progress.discards_routinely:
        skipping = passes.in_local_step and not math.isfinite(passes.norm or 0)
    elif not optimizer._current_rule().next_is_alone(run.hyperparameters()):
        skipping = passes.finished  # it costs a round trip to find out
    elif not (skipping := passes.in_local_step or passes.overflowed()):
        # No other rank can be asked whether this is the start of a routine.
        skipping = passes.finished and progress.step >= progress.no_discards_until
        progress.no_discards_until = progress.step + ROUTINE_GAP
    if skipping and run.replicas.world_size > 1:
        optimizer._take_step(Purpose.DISCARD)
    else:
        run.passes = Passes(expected=passes.finished)


def count_discard(run: "Run") -> None:
    """All ranks have thrown away sound gradients, which the script had not measured."""
    step = run.progress.step
    recent = run.discards if run.discards and step - max(run.discards) <= ROUTINE_GAP else set()
    run.discards = recent | {step}
    run.progress.discards_routinely |= len(run.discards) >= ROUTINE_STEPS


def _is_clear(parameter: Tensor) -> bool:
    grad = parameter.grad
    return grad is None or not (grad.is_sparse or shards.local(grad).any())
