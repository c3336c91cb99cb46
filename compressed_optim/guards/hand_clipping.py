"""Mends clipping that a script has written by hand, on its ``.grad`` tensors.

Each rank then scales or clamps its own gradients, which biases their mean. Samples from the
backward pass show what it did. The step takes that back, and does it to the mean instead.
"""

import math
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from compressed_optim.guards import averaging
from compressed_optim.guards.base import Guard
from compressed_optim.guards.misuse import Misuse
from compressed_optim.guards.samples import spaced
from compressed_optim.guards.status import GroupStatus
from compressed_optim.params import shards
from compressed_optim.params.parameters import Parameters
from compressed_optim.params.placement import Placement
from compressed_optim.rules.base import Rule

# Until a script is seen to clip, only these steps are watched. Gradients are largest early on.
FIRST_STEPS, INTERVAL = 16, 32
TOLERANCE = 0.01  # bfloat16 rounds by less


class HandClipping(Guard):
    SAVED: ClassVar = {"clips_by_hand": 0.0, "clamps_by_hand": False}
    clips_by_hand: float  # the norm to which the script clips each rank's own gradients
    clamps_by_hand: bool

    def __init__(self) -> None:
        super().__init__()
        self.factor: float | None = None  # of this rank's gradients, if all were scaled alike
        self.bounds: dict[int, float] = {}  # of those that were clamped
        self.max_norm = 0.0  # what the script meant to clip this step to
        self._hooks: list[RemovableHandle] = []
        self._whole = False  # a clamp can be taken back only from whole copies
        self._kept: dict[Tensor, Tensor] = {}

    @property
    def seen(self) -> bool:
        return bool(self.clips_by_hand or self.clamps_by_hand)

    def watch(self, rule: Rule) -> None:
        """Get ready for the backward passes of the next step."""
        step, self.factor, self.bounds, self.max_norm = rule.progress.step, None, {}, 0.0
        self._kept.clear()
        due = self.seen or step < FIRST_STEPS or not step % INTERVAL
        if not due or self._whole != self.clamps_by_hand:
            self.stop()
        averaged = rule.replicas.world_size > 1 and not rule.all_steps_are_local
        if due and averaged and not self._hooks:
            self._whole = self.clamps_by_hand
            keep = torch.compiler.disable(partial(_keep, self._kept, self._whole))
            tensors = rule.placement.parameters.tensors
            trained = (p for p in tensors if p.requires_grad and p.is_leaf)
            self._hooks = [p.register_post_accumulate_grad_hook(keep) for p in trained]

    def compare(self, parameters: Parameters) -> None:
        """Before a step: find the ``factor`` or the ``bounds``, apart from any loss scale."""
        unscaled, pairs = parameters.grad_scale / parameters.loss_scale, {}
        for p, old in self._kept.items():
            if (new := _part(p, self._whole)) is not None and new.numel() == old.numel() > 0:
                pairs[parameters.numbers[p]] = old.mul_(unscaled), new
        if pairs and not self._whole:
            before, after = zip(*pairs.values(), strict=True)
            olds, news = torch.cat(before).cpu().double(), torch.cat(after).cpu().double()
            factor = float(news @ olds / (olds @ olds))
            if factor > 0 and _close(factor * olds, news):
                self.factor = factor
                return
        for number, (old, new) in pairs.items():
            bound = float(new.abs().max())
            is_lower = 0 < (1 + TOLERANCE) * bound < float(old.abs().max())
            if is_lower and _close(old.clamp(-bound, bound), new):
                self.bounds[number] = bound * parameters.unscaling

    def mend(self, rule: Rule, status: GroupStatus, misuse: Misuse) -> bool:
        """All ranks must call it. Returns whether it has changed the gradients."""
        if status.clamped:
            return self._clamp_the_mean(rule, misuse)
        unsure = not status.same_factors or (status.scaled and self.clips_by_hand)
        return bool(unsure) and self._clip_the_mean(rule.placement)

    def __del__(self) -> None:
        self.stop()

    def __reduce__(self) -> tuple[Any, ...]:
        return HandClipping, (), self.saved()

    def _clip_the_mean(self, placement: Placement) -> bool:
        parameters = placement.parameters
        grads = [shards.local(p.grad) for p in parameters.tensors if p.grad is not None]
        squares = averaging.squared_norm(grads) * parameters.unscaling**2
        replicas = placement.gather_by_replica((self.factor, squares))
        everyone = [(each[0][0], math.sqrt(sum(part for _, part in each))) for each in replicas]
        own, self.factor = everyone[placement.weight_replicas.rank][0], None
        known = [(factor, norm) for factor, norm in everyone if factor]
        common = max((factor for factor, _ in known), default=1.0)  # a script may divide all alike
        clipped = [norm for factor, norm in known if factor < (1 - TOLERANCE) * common]
        limit = max(clipped, default=self.clips_by_hand)
        if limit and all(math.isclose(norm, limit, rel_tol=TOLERANCE) for _, norm in known):
            common = max(common, 1.0)  # every rank has clipped
        elif not clipped:
            return False
        if own and grads:
            torch._foreach_mul_(grads, common / own)
        self.max_norm = self.clips_by_hand = limit
        return True

    def _clamp_the_mean(self, rule: Rule, misuse: Misuse) -> bool:
        parameters = rule.placement.parameters
        everyone = rule.placement.world.gather([*self.bounds.items()])
        bounds, tensors = dict(sorted(pair for own in everyone for pair in own)), parameters.tensors
        restorable, self.clamps_by_hand = self.clamps_by_hand, True
        if not restorable:
            return False
        for number in self.bounds if self._whole else ():
            if (grad := _part(tensors[number], whole=True)) is not None:
                grad.copy_(self._kept[tensors[number]])
        averaging.for_script(rule, misuse, [*bounds], "Clamping gradients")
        for number, bound in bounds.items():
            if (grad := _part(tensors[number], whole=True)) is not None:
                grad.clamp_(-bound * parameters.grad_scale, bound * parameters.grad_scale)
        self.bounds = {}
        return True

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _close(expected: Tensor, found: Tensor) -> bool:
    return bool((found - expected).abs().max() <= TOLERANCE * found.abs().max())


def _keep(kept: dict[Tensor, Tensor], whole: bool, parameter: Tensor) -> None:
    if (part := _part(parameter, whole)) is not None:
        kept[parameter] = part.clone()


def _part(parameter: Tensor, whole: bool) -> Tensor | None:
    if (grad := parameter.grad) is None or grad.is_sparse or grad.is_complex():
        return None
    return shards.local(grad).detach() if whole else spaced(shards.local(grad))
