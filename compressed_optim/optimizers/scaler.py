"""Makes torch's ``GradScaler`` take one decision for all ranks, when it steps our optimizers.

An overflow on any rank makes all ranks skip the step and lower the scale. In local steps a rank
does both alone, and at the next exchange all take the lowest scale. With any other optimizer the
scaler is as it was. ``compressed_optim.GradScaler`` is the same class.

Call ``unscale_`` before you clip, as always. Without that call, the step makes a float32 copy of
the gradients. It leaves float16 gradients scaled, and the clipping functions allow for that.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler, OptState

from compressed_optim.optimizers.base import DataParallelOptimizer

__all__ = ["GradScaler"]

Method = Callable[..., Any]


def _around(name: str) -> Callable[[Method], None]:
    """A scaler sees only this rank's overflows, and torch has no hook to tell it of others."""

    def install(ours: Method) -> None:
        theirs = getattr(GradScaler, name)
        setattr(GradScaler, name, wraps(theirs)(lambda *args, **kw: ours(theirs, *args, **kw)))

    return install


@_around("unscale_")
def _unscale(theirs: Method, self: GradScaler, optimizer: Any) -> None:
    inner = getattr(optimizer, "_optimizer", optimizer)  # of a LightningOptimizer
    if not (self._enabled and isinstance(inner, DataParallelOptimizer)):
        theirs(self, optimizer)
        return
    record, parameters = _record(self, optimizer, inner), inner.placement.parameters
    if not any(p.dtype is torch.float16 and p.grad is not None for p in parameters.tensors):
        theirs(self, optimizer)
        return
    # float16 could not hold the results. The optimizer divides as it reads, for a norm too.
    scale, _ = self._check_scale_growth_tracker("unscale_")
    parameters.grad_scale = float(scale)
    record["found_inf_per_device"] = {scale.device: torch.zeros_like(scale)}


@_around("step")
def _step(theirs: Method, self: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    inner = getattr(optimizer, "_optimizer", optimizer)
    if not (self._enabled and isinstance(inner, DataParallelOptimizer)):
        return theirs(self, optimizer, *args, **kwargs)
    if any(args) or kwargs.pop("closure", None):
        raise RuntimeError("Closure use is not currently supported if GradScaler is enabled.")
    record, guard = _record(self, optimizer, inner), inner.guards.overflow
    if record["stage"] is OptState.STEPPED:
        raise RuntimeError("step() has already been called since the last update().")
    scale, tracker = self._check_scale_growth_tracker("step")

    # The optimizer finds overflows by itself, but for those that clipping has hidden.
    found = [flag.to(scale.device) for flag in record["found_inf_per_device"].values()]
    parameters, progress = inner.placement.parameters, inner.rule.progress
    parameters.loss_scale, guard.scaler_overflowed = float(scale), bool(sum(found))
    skipped_before = progress.skipped_steps
    before = parameters.grad_scale
    parameters.grad_scale = 1.0 if record["stage"] is OptState.UNSCALED else parameters.loss_scale
    try:
        optimizer.step(**kwargs)
    finally:
        parameters.grad_scale, guard.scaler_overflowed = before, None
    overflow = torch.full_like(scale, progress.skipped_steps > skipped_before)
    record["stage"], record["found_inf_per_device"] = OptState.STEPPED, {scale.device: overflow}
    if guard.scales_may_differ and guard.stepped_together:
        own = torch.stack([scale.double(), tracker.double()]).to(parameters.device)
        record["lowest"] = inner.placement.world.stack(own).amin(dim=0)
        guard.scales_may_differ = False
    return None


@_around("update")
def _update(theirs: Method, self: GradScaler, *args: Any, **kwargs: Any) -> None:
    for record in self._per_optimizer_states.values() if self._enabled else ():
        if (ours := record.get("ours")) is None:
            continue
        ours.placement.parameters.grad_scale = 1.0
        scale, tracker = self._check_scale_growth_tracker("update")
        if record["stage"] is not OptState.STEPPED and ours.guards.overflow.measured_overflow:
            record["found_inf_per_device"] = {scale.device: torch.ones_like(scale)}
        if "lowest" in record:  # only now, when all optimizers have used this rank's scale
            scale.copy_(record["lowest"][0])
            tracker.copy_(record["lowest"][1])
    theirs(self, *args, **kwargs)


def _record(scaler: GradScaler, optimizer: object, ours: DataParallelOptimizer) -> dict[str, Any]:
    """What the scaler keeps of an optimizer until its next update."""
    if scaler._scale is None:  # a rank may have had nothing to scale yet
        scaler._lazy_init_scale_growth_tracker(ours.placement.device)
    record = scaler._per_optimizer_states[id(optimizer)]
    if "ours" not in record:
        record["ours"], ours.guards.overflow.measured_overflow = ours, False
    return record
