"""Mends clipping that a script has written by hand, on its ``.grad`` tensors.

Each rank then scales or clamps its own gradients, which biases their mean. Samples from the
backward pass show what it did. The step takes that back, and does it to the mean instead.
"""

import math
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from compressed_optim.comm.transport import gather_by_replica, gather_json
from compressed_optim.optim import averaging, shards
from compressed_optim.optim.samples import spaced
from compressed_optim.optim.survey import Survey

if TYPE_CHECKING:
    from compressed_optim.optim.run import Run

# Until a script is seen to clip, only these steps are watched. Gradients are largest early on.
FIRST_STEPS, INTERVAL = 16, 32
TOLERANCE = 0.01  # bfloat16 rounds by less


class HandClipping:
    def __init__(self) -> None:
        self.factor: float | None = None  # of this rank's gradients, if all were scaled alike
        self.bounds: dict[int, float] = {}  # of those that were clamped
        self.max_norm = 0.0  # what the script meant to clip this step to
        self._hooks: list[RemovableHandle] = []
        self._whole = False  # a clamp can be taken back only from whole copies
        self._kept: dict[Tensor, Tensor] = {}

    def watch(self, run: "Run") -> None:
        """Get ready for the backward passes of the next step."""
        progress, self.factor, self.bounds, self.max_norm = run.progress, None, {}, 0.0
        self._kept.clear()
        seen = progress.clips_by_hand or progress.clamps_by_hand
        due = seen or progress.step < FIRST_STEPS or not progress.step % INTERVAL
        if not due or self._whole != progress.clamps_by_hand:
            self._stop()
        if due and not self._hooks and run.share.peers.world_size > 1:
            self._whole = progress.clamps_by_hand
            keep = torch.compiler.disable(partial(_keep, self._kept, self._whole))
            trained = (p for p in run.parameters.tensors if p.requires_grad and p.is_leaf)
            self._hooks = [p.register_post_accumulate_grad_hook(keep) for p in trained]

    def compare(self, run: "Run") -> None:
        """Before a step: find the ``factor`` or the ``bounds``, apart from any loss scale."""
        if not self._kept or run.passes.measured:
            return
        unscaled, pairs = run.parameters.grad_scale / run.loss_scale, {}
        for p, old in self._kept.items():
            if (new := _part(p, self._whole)) is not None and new.numel() == old.numel() > 0:
                pairs[run.parameters.numbers[p]] = old.mul_(unscaled), new
        if pairs and not self._whole:
            olds, news = (
                torch.cat(each).cpu().double() for each in zip(*pairs.values(), strict=True)
            )
            factor = float(news @ olds / (olds @ olds))
            if factor > 0 and _close(factor * olds, news):
                self.factor = factor
                return
        for number, (old, new) in pairs.items():
            bound = float(new.abs().max())
            if 0 < (1 + TOLERANCE) * bound < float(old.abs().max()) and _close(
                old.clamp(-bound, bound), new
            ):
                self.bounds[number] = bound * run.parameters.unscaling

    def mend(self, run: "Run", survey: Survey) -> bool:
        """All ranks must call it. Returns whether it has changed the gradients."""
        if survey.clamped:
            return self._clamp_the_mean(run)
        unsure = not survey.same_factors or (survey.scaled and run.progress.clips_by_hand)
        return bool(unsure) and self._clip_the_mean(run)

    def __del__(self) -> None:
        self._stop()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return HandClipping, ()

    def _clip_the_mean(self, run: "Run") -> bool:
        grads = [shards.local(p.grad) for p in run.parameters.tensors if p.grad is not None]
        squares = averaging.squared_norm(grads) * run.parameters.unscaling**2
        report = self.factor, squares
        replicas = gather_by_replica(run.watched, run.replicas.world_size, report, run.device)
        everyone = [(each[0][0], math.sqrt(sum(part for _, part in each))) for each in replicas]
        own, self.factor = everyone[run.replicas.rank][0], None
        known = [(factor, norm) for factor, norm in everyone if factor]
        common = max((factor for factor, _ in known), default=1.0)  # a script may divide all alike
        clipped = [norm for factor, norm in known if factor < (1 - TOLERANCE) * common]
        limit = max(clipped, default=run.progress.clips_by_hand)
        if limit and all(math.isclose(norm, limit, rel_tol=TOLERANCE) for _, norm in known):
            common = max(common, 1.0)  # every rank has clipped
        elif not clipped:
            return False
        if own and grads:
            torch._foreach_mul_(grads, common / own)
        self.max_norm = run.progress.clips_by_hand = limit
        run.default_max_norm = 0.0
        return True

    def _clamp_the_mean(self, run: "Run") -> bool:
        everyone = gather_json(run.watched, [*self.bounds.items()], run.device)
        bounds, tensors = (
            dict(sorted(pair for own in everyone for pair in own)),
            run.parameters.tensors,
        )
        restorable, run.progress.clamps_by_hand = run.progress.clamps_by_hand, True
        run.default_max_norm = 0.0
        if not restorable:
            return False
        for number in self.bounds if self._whole else ():
            if (grad := _part(tensors[number], whole=True)) is not None:
                grad.copy_(self._kept[tensors[number]])
        averaging.for_script(run, [*bounds], "Clamping gradients")
        for number, bound in bounds.items():
            if (grad := _part(tensors[number], whole=True)) is not None:
                grad.clamp_(-bound * run.parameters.grad_scale, bound * run.parameters.grad_scale)
        self.bounds = {}
        return True

    def _stop(self) -> None:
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
