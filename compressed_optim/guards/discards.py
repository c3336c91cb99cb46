"""Follows a script's backward passes, to tell when it throws their gradients away.

Under DDP all ranks see the same gradients, so a script that skips a bad batch does so on all. Here
one rank may do it alone, and must then take part in the step that the others are taking.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from compressed_optim.guards.base import Guard
from compressed_optim.params import shards
from compressed_optim.rules.base import Rule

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
    in_local_step: Measured | None = None

    def overflowed(self) -> bool:
        sound = self.sample is None or self.sample.isfinite().all()
        return not (sound and math.isfinite(self.norm or 0))

    def cleared_in_local_step(self) -> bool:
        return self.in_local_step is not None and self.in_local_step.is_cleared()

    def cleared(self, parameters: list[Tensor]) -> bool:
        """Before a forward pass: whether the script has cleared them without ``zero_grad()``."""
        return self.cleared_in_local_step() or (self.finished and all(map(_is_clear, parameters)))


class Discards(Guard):
    SAVED: ClassVar = {"no_discards_until": 0, "discards_routinely": False}
    no_discards_until: int  # in local steps, where sound gradients were lately thrown away
    discards_routinely: bool  # the script throws gradients away as a part of its steps

    def __init__(self) -> None:
        super().__init__()
        self.passes = Passes()
        self._steps: set[int] = set()  # recent ones in which all ranks threw gradients away

    def is_a_skip(self, rule: Rule) -> bool:
        """Whether unused gradients that were just cleared stand for a step that others may take."""
        passes, step = self.passes, rule.progress.step
        if self.discards_routinely:
            skipping = passes.in_local_step and not math.isfinite(passes.norm or 0)
        elif not rule.next_is_local(rule.hyperparameters()):
            skipping = passes.finished  # it costs a round trip to find out
        elif not (skipping := passes.in_local_step or passes.overflowed()):
            # No other rank can be asked whether this is the start of a routine.
            skipping = passes.finished and step >= self.no_discards_until
            self.no_discards_until = step + ROUTINE_GAP
        return bool(skipping) and rule.placement.weight_replicas.world_size > 1

    def count(self, step: int) -> None:
        """All ranks have thrown away sound gradients, which the script had not measured."""
        recent = self._steps if self._steps and step - max(self._steps) <= ROUTINE_GAP else set()
        self._steps = recent | {step}
        self.discards_routinely |= len(self._steps) >= ROUTINE_STEPS

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"passes": Passes()}


def _is_clear(parameter: Tensor) -> bool:
    grad = parameter.grad
    return grad is None or not (grad.is_sparse or shards.local(grad).any())
