"""DeepSpeed's three warm-ups. Every step gets the same learning rate as under its engine."""

import math

from torch.optim import Optimizer

from compressed_optim.schedules import arguments
from compressed_optim.schedules.arguments import Fraction, Iteration, Length, PerGroup, WarmupType
from compressed_optim.schedules.base import DeepSpeedSchedule, Group


class _Warmup(DeepSpeedSchedule):
    """A rise at the start of a run.

    Args:
        warmup_num_steps: The length of the rise, ``n``, where one counts as two.
        warmup_type: The shape of the rise.
        total_num_steps: The length of the run, ``T``, warm-up included.
    """

    def __init__(self, optimizer: Optimizer, steps: int, kind: str, last_iteration: int) -> None:
        self.warmup_num_steps = max(2, steps)
        self.warmup_type = kind
        super().__init__(optimizer, last_iteration)

    def _risen(self, iteration: int) -> float:
        """How much of the rise is behind, from 0 to 1."""
        length = self.warmup_num_steps
        done = min(max(iteration, 0), length)
        return done / length if self.warmup_type == "linear" else min(math.log(done + 1, length), 1)


class WarmupLR(_Warmup):
    """Raises the learning rate from a minimum to a maximum, then holds it there.

    With ``n`` the length of the warm-up and ``i`` counting from -1 at the first step, it is::

        min + (max - min)·log(i + 1) / log(n)     or, if linear, min + (max - min)·i / n

    So the first two steps take the minimum.

    Example::

        scheduler = WarmupLR(optimizer, warmup_max_lr=3e-3, warmup_num_steps=50)

    Args:
        warmup_min_lr: The learning rate to start from, ``min``.
        warmup_max_lr: The learning rate to rise to, ``max``; by default each group's ``lr``.
    """

    @arguments.checked
    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: Length = 1000,
        warmup_type: WarmupType = "log",
        last_batch_iteration: Iteration = -1,
    ) -> None:
        self.warmup_min_lr = warmup_min_lr
        self.warmup_max_lr = warmup_max_lr
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)

    def _lr(self, done: int, group: Group) -> float:
        low, high = group.pick(self.warmup_min_lr, 0.0), group.pick(self.warmup_max_lr)
        return low + (high - low) * self._height(self.first_iteration + done)

    def _height(self, iteration: int) -> float:
        return self._risen(iteration)


class WarmupDecayLR(WarmupLR):
    """Raises the learning rate as WarmupLR does, then lowers it in a straight line to the minimum.

    From ``i = n`` on, with ``T`` for ``total_num_steps``, it is::

        min + (max - min)·max(0, (T - i) / (T - n))

    As in DeepSpeed, and unlike WarmupLR, the maximum defaults to 0.001, whatever the optimizer's
    learning rate. In Python, None stands for each group's own.

    Example::

        scheduler = WarmupDecayLR(optimizer, 10_000, warmup_max_lr=3e-4, warmup_num_steps=500)
    """

    @arguments.checked
    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: Length,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = 0.001,
        warmup_num_steps: Length = 1000,
        warmup_type: WarmupType = "log",
        last_batch_iteration: Iteration = -1,
    ) -> None:
        _require_warmup_within(warmup_num_steps, total_num_steps)
        self.total_num_steps = total_num_steps
        rise = warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type
        super().__init__(optimizer, *rise, last_batch_iteration)

    def _height(self, iteration: int) -> float:
        if iteration < self.warmup_num_steps:
            return self._risen(iteration)
        fall = max(1, self.total_num_steps - self.warmup_num_steps)
        return max(0, self.total_num_steps - iteration) / fall

    def length(self) -> int:
        return math.ceil(self.total_num_steps)


class WarmupCosineLR(_Warmup):
    """Raises each group's learning rate to its own ``lr``, then lowers it along half a cosine.

    The first step has a learning rate of 0. Then the fraction of ``lr`` rises from
    ``warmup_min_ratio`` to 1 as in WarmupLR. From ``i = n`` on, with ``T`` for
    ``total_num_steps``, it is::

        cos_min_ratio + (1 - cos_min_ratio)·(1 + cos(π·min(1, (i + 1 - n) / (T - n)))) / 2

    Example::

        scheduler = WarmupCosineLR(optimizer, 10_000, warmup_num_steps=500, cos_min_ratio=0.1)

    Args:
        warmup_min_ratio: The fraction of ``lr`` to start from.
        cos_min_ratio: The fraction of ``lr`` to end at.
    """

    @arguments.checked
    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: Length,
        warmup_min_ratio: Fraction = 0.0,
        warmup_num_steps: Length = 1000,
        cos_min_ratio: Fraction = 0.0001,
        warmup_type: WarmupType = "log",
        last_batch_iteration: Iteration = -1,
    ) -> None:
        _require_warmup_within(warmup_num_steps, total_num_steps)
        self.total_num_steps = total_num_steps
        self.warmup_min_ratio = warmup_min_ratio
        self.cos_min_ratio = cos_min_ratio
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)

    def _lr(self, done: int, group: Group) -> float:
        iteration, rise = self.first_iteration + done, self.warmup_num_steps
        if iteration < 0:
            return 0.0
        if iteration < rise:
            floor, height = self.warmup_min_ratio, self._risen(iteration)
        else:
            fallen = min(1, (iteration + 1 - rise) / max(1, self.total_num_steps - rise))
            floor, height = self.cos_min_ratio, (1 + math.cos(math.pi * fallen)) / 2
        return group.own * (floor + (1 - floor) * height)

    def length(self) -> int:
        return math.ceil(self.total_num_steps)


def _require_warmup_within(warmup: int, total: int) -> None:
    arguments.require_warmup_within("warmup_num_steps", warmup, "total_num_steps", total)
