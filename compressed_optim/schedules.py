"""Learning-rate schedulers. Call ``step()`` after each of the optimizer's."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

__all__ = ["WarmupLR"]

Rates = float | Sequence[float]


class WarmupLR(LRScheduler):
    """Raises the rate from a minimum to a maximum, then holds it there.

    Every step gets the rate that DeepSpeed's scheduler of this name gives it. With ``n`` the length
    of the warm-up and ``i`` counting from -1 at the first step, the rate is::

        min + (max - min)·log(i + 1) / log(n)     or, if linear, min + (max - min)·i / n

    So the first two steps take the minimum.

    Example::

        scheduler = WarmupLR(optimizer, warmup_max_lr=3e-3, warmup_num_steps=50)

    Args:
        warmup_min_lr: One rate, or one per parameter group.
        warmup_max_lr: Likewise; by default each group's own rate.
        warmup_num_steps: The length of the warm-up. One counts as two.
        warmup_type: ``"log"`` or ``"linear"``.
        last_batch_iteration: The value of ``i`` to start from.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        if warmup_type not in ("log", "linear"):
            raise ValueError(f"warmup_type must be 'log' or 'linear', not {warmup_type!r}")
        if not warmup_num_steps >= 1:
            raise ValueError(f"warmup_num_steps must be at least 1, but is {warmup_num_steps}")
        self.warmup_min_lr = _checked("warmup_min_lr", warmup_min_lr, optimizer)
        self.warmup_max_lr = warmup_max_lr
        if warmup_max_lr is not None:
            self.warmup_max_lr = _checked("warmup_max_lr", warmup_max_lr, optimizer)
        self.warmup_num_steps = max(2, warmup_num_steps)
        self.warmup_type = warmup_type
        self.first_iteration = last_batch_iteration
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        length = self.warmup_num_steps
        done = min(max(self.first_iteration + self.last_epoch, 0), length)
        share = (
            done / length if self.warmup_type == "linear" else min(math.log(done + 1, length), 1)
        )
        rates: list[float | Tensor] = []
        for number, group in enumerate(self.optimizer.param_groups):
            own = float(group.setdefault("initial_lr", group["lr"]))
            low = _for_group(self.warmup_min_lr, number, default=0.0)
            rates.append(low + (_for_group(self.warmup_max_lr, number, default=own) - low) * share)
        return rates


def _for_group(rates: Rates | None, number: int, default: float) -> float:
    """A group that was added later is beyond the end of a list of rates."""
    if isinstance(rates, Sequence):
        return rates[number] if number < len(rates) else default
    return default if rates is None else rates


def _checked(name: str, rates: Rates, optimizer: Optimizer) -> Rates:
    groups = len(optimizer.param_groups)
    each = rates if isinstance(rates, Sequence) else [rates] * groups
    if len(each) != groups:
        raise ValueError(f"{name} has {len(each)} rates, but there are {groups} parameter groups")
    if not all(0 <= rate < math.inf for rate in each):
        raise ValueError(f"{name} must be finite and not negative, but is {rates}")
    return rates
