"""Loss scaling, with one decision for all ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState

from compressed_optim.optim.base import DataParallelOptimizer
from compressed_optim.optim.run import Run


class GradScaler(torch.amp.GradScaler):
    """torch's ``GradScaler``, with the same arguments, whose scale is the same on all ranks.

    An overflow on any rank makes all ranks skip the step and lower the scale. In ZeroOneAdam's
    local steps a rank does both alone, and at the next exchange all take the lowest scale. The
    optimizer unscales and clips, so there is no need for ``unscale_``, and float16 parameters work.

    Example::

        scaler = GradScaler("cuda")
        with torch.autocast("cuda", torch.float16):
            loss = model(batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    """

    _may_differ = True  # between ranks
    # Since the last update:
    _stepped_alone = False
    _lowest: Tensor | None = None  # scale and growth count of any rank

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> float | None:
        if not (self._enabled and isinstance(optimizer, DataParallelOptimizer)):
            return super().step(optimizer, *args, **kwargs)
        if any(value is not None for value in (*args, *kwargs.values())):
            raise RuntimeError("Closure use is not currently supported if GradScaler is enabled.")
        record, run = self._per_optimizer_states[id(optimizer)], optimizer._run
        if record["stage"] is OptState.STEPPED:
            raise RuntimeError("step() has already been called since the last update().")
        if self._scale is None:  # a rank may have had nothing to scale yet
            self._lazy_init_scale_growth_tracker(run.device)
        scale, _ = self._check_scale_growth_tracker("step")

        # As torch hands them to its fused optimizers. The survey finds overflows by itself.
        unscaled = record["stage"] is OptState.UNSCALED
        found = [flag.to(scale.device) for flag in record["found_inf_per_device"].values()]
        handed = {"grad_scale": None if unscaled else scale, "found_inf": sum(found)}
        skipped_before = run.progress.skipped_steps
        vars(optimizer).update(handed)
        try:
            optimizer.step()
        finally:
            for name in handed:
                delattr(optimizer, name)

        overflow = torch.full_like(scale, run.progress.skipped_steps > skipped_before)
        record["stage"], record["found_inf_per_device"] = OptState.STEPPED, {scale.device: overflow}
        self._stepped_alone |= run.stepped_alone
        if self._may_differ and self._lowest is None and not run.stepped_alone:
            self._lowest = self._lowest_of_all(run)
        return None

    def update(self, new_scale: float | Tensor | None = None) -> None:
        if self._lowest is not None:  # only now, when all optimizers have used this rank's scale
            scale, tracker = self._check_scale_growth_tracker("update")
            scale.copy_(self._lowest[0])
            tracker.copy_(self._lowest[1])
        self._may_differ = self._stepped_alone or (self._may_differ and self._lowest is None)
        self._stepped_alone, self._lowest = False, None
        super().update(new_scale)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._may_differ = True

    def _lowest_of_all(self, run: Run) -> Tensor:
        scale, tracker = self._check_scale_growth_tracker("step")
        own = torch.stack([scale.double(), tracker.double()]).to(run.device)
        everyone = own.new_empty(run.transport.world_size, 2)
        with run.naming_the_step():
            run.watched.all_gather(everyone, own).wait()
        return everyone.amin(dim=0)
