"""Decays with PaddlePaddle's names, arguments and values."""

import bisect
import itertools
import math

from torch.optim import Optimizer

from compressed_optim.rules.options import AboveZero, Count, Flag, NonNegative, Positive
from compressed_optim.schedules import arguments
from compressed_optim.schedules.arguments import PerGroup
from compressed_optim.schedules.base import Group, Schedule, groups


class Pow2DecayWithLinearWarmup(Schedule):
    """Raises the learning rate in a straight line, then lowers it along a parabola to ``end_lr``.

    At step ``s``, counting from 1, with ``n`` for ``warmup_steps`` and ``T`` for ``total_steps``::

        base_lr·s / n                                      up to n
        end_lr + (base_lr - end_lr)·((T - s) / (T - n))²   up to T, and end_lr from there

    Example::

        scheduler = Pow2DecayWithLinearWarmup(optimizer, warmup_steps=100, total_steps=2000)

    Args:
        warmup_steps: The length of the rise.
        total_steps: The length of the run, warm-up included.
        base_lr: The learning rate at the top; by default each group's ``lr``.
        end_lr: The learning rate to end at.
    """

    @arguments.checked
    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: Count,
        total_steps: Positive,
        base_lr: PerGroup | None = None,
        end_lr: PerGroup = 0.0,
    ) -> None:
        self.warmup_steps, self.total_steps = warmup_steps, total_steps
        arguments.require_warmup_within("warmup_steps", warmup_steps, "total_steps", total_steps)
        self.base_lr = base_lr
        _require_falling(base_lr, end_lr, optimizer)
        self.end_lr = end_lr
        super().__init__(optimizer)

    def _lr(self, done: int, group: Group) -> float:
        step, high, low = done + 1, group.pick(self.base_lr), group.pick(self.end_lr, 0.0)
        if step <= self.warmup_steps:
            return high * step / self.warmup_steps
        left = max(0, self.total_steps - step) / max(1, self.total_steps - self.warmup_steps)
        return low + (high - low) * left**2

    def length(self) -> int:
        return self.total_steps


class NoamDecay(Schedule):
    """Raises the learning rate in a straight line, then lowers it as the inverse root of the step.

    At step ``s``, counting from 1, it is::

        learning_rate·min(s^-0.5, s·warmup_steps^-1.5) / sqrt(d_model)

    So ``learning_rate`` is a factor near 1, and not the peak. The schedule is from Vaswani et al.,
    "Attention Is All You Need" (arXiv 1706.03762).

    Example::

        scheduler = NoamDecay(optimizer, d_model=512, warmup_steps=4000)

    Args:
        d_model: The width of the model.
        warmup_steps: The length of the rise.
        learning_rate: A factor on the whole schedule.
    """

    @arguments.checked
    def __init__(
        self,
        optimizer: Optimizer,
        d_model: Positive,
        warmup_steps: Positive,
        learning_rate: PerGroup = 1.0,
    ) -> None:
        self.d_model = d_model
        self.warmup_steps = warmup_steps
        self.learning_rate = learning_rate
        super().__init__(optimizer)

    def _lr(self, done: int, group: Group) -> float:
        step = done + 1
        shape = min(1, step / self.warmup_steps) / math.sqrt(max(step, self.warmup_steps))
        return group.pick(self.learning_rate, 1.0) * shape / math.sqrt(self.d_model)


class PiecewiseDecay(Schedule):
    """Holds each of ``values`` in turn, and moves to the next after each of ``boundaries`` steps.

    Each value is one learning rate, or a list with one per parameter group.

    Example::

        scheduler = PiecewiseDecay(optimizer, boundaries=[500, 800], values=[1e-3, 1e-4, 1e-5])

    Args:
        boundaries: The numbers of steps after which the learning rate changes.
        values: The learning rates, one more than there are boundaries.
    """

    @arguments.checked
    def __init__(
        self, optimizer: Optimizer, boundaries: list[Count], values: list[PerGroup]
    ) -> None:
        self.boundaries, self.values = boundaries, values
        for value in values:
            arguments.require_one_per_group("values", value, optimizer)
        for earlier, later in itertools.pairwise(self.boundaries):
            if earlier >= later:
                raise ValueError(f"boundaries must increase, but {later} follows {earlier}")
        if len(values) != len(boundaries) + 1:
            raise ValueError(
                f"values must have one entry more than boundaries, but has {len(values)} against "
                f"{len(boundaries)}"
            )
        super().__init__(optimizer)

    def _lr(self, done: int, group: Group) -> float:
        return group.pick(self.values[bisect.bisect_right(self.boundaries, done)])


class _PeriodicDecay(Schedule):
    """Scales the learning rate by a function of ``s / decay_steps``, where ``s`` steps are done.

    Args:
        learning_rate: The learning rate to start from; by default each group's ``lr``.
        gamma: Sets how fast the learning rate falls; by default ``decay_rate``.
        decay_rate: Another name for ``gamma``, so give only one of the two; by default ``gamma``.
        decay_steps: The steps in one period.
        staircase: Change the learning rate only between periods.
    """

    _FASTEST = math.inf

    @arguments.checked
    def __init__(
        self,
        optimizer: Optimizer,
        learning_rate: PerGroup | None = None,
        gamma: NonNegative | None = None,
        *,
        decay_rate: NonNegative | None = None,
        decay_steps: Positive = 1,
        staircase: Flag = False,
    ) -> None:
        if (gamma is None) == (decay_rate is None):
            raise ValueError("give either gamma or decay_rate, which are two names for one number")
        name, value = ("decay_rate", decay_rate) if gamma is None else ("gamma", gamma)
        self.gamma = value or 0.0
        if self.gamma > self._FASTEST:
            raise ValueError(f"{name} should be at most {self._FASTEST}, but is {value}")
        self.learning_rate = learning_rate
        self.decay_steps = decay_steps
        self.staircase = staircase
        super().__init__(optimizer)

    def _lr(self, done: int, group: Group) -> float:
        periods = done // self.decay_steps if self.staircase else done / self.decay_steps
        return group.pick(self.learning_rate) * self._factor(periods)

    def _factor(self, periods: float) -> float:
        raise NotImplementedError


class NaturalExpDecay(_PeriodicDecay):
    """Lowers the learning rate as ``learning_rate·exp(-gamma·s / decay_steps)``, after ``s`` steps.

    A staircase rounds ``s / decay_steps`` down. ``decay_rate`` is another name for ``gamma``.

    Example::

        scheduler = NaturalExpDecay(optimizer, decay_rate=0.5, decay_steps=1000, staircase=True)
    """

    def _factor(self, periods: float) -> float:
        return math.exp(-self.gamma * periods)


class ExponentialDecay(_PeriodicDecay):
    """Lowers the learning rate as ``learning_rate·gamma^(s / decay_steps)``, after ``s`` steps.

    A staircase rounds ``s / decay_steps`` down. ``decay_rate`` is another name for ``gamma``.

    Example::

        scheduler = ExponentialDecay(optimizer, gamma=0.999)
    """

    _FASTEST = 1

    def _factor(self, periods: float) -> float:
        return math.pow(self.gamma, periods)


class InverseTimeDecay(_PeriodicDecay):
    """After ``s`` steps, the learning rate is ``learning_rate / (1 + gamma·s / decay_steps)``.

    A staircase rounds ``s / decay_steps`` down. ``decay_rate`` is another name for ``gamma``.

    Example::

        scheduler = InverseTimeDecay(optimizer, gamma=0.01)
    """

    def _factor(self, periods: float) -> float:
        return 1 / (1 + self.gamma * periods)


class PolynomialDecay(Schedule):
    """Lowers the learning rate to ``end_lr`` along a power of the steps that are left.

    After ``s`` steps it is::

        end_lr + (learning_rate - end_lr)·(1 - min(s, T) / T)^power

    ``T`` is ``decay_steps``. With ``cycle`` it is the first multiple of that to reach ``s``, so the
    learning rate jumps part of the way back each time that it has come down.

    Example::

        scheduler = PolynomialDecay(optimizer, decay_steps=2000, end_lr=0.0)

    Args:
        learning_rate: The learning rate to start from; by default each group's ``lr``.
        decay_steps: The length of the fall.
        end_lr: The learning rate to end at.
        power: 1 is a straight line.
        cycle: Start another, lower fall after each ``decay_steps``.
    """

    @arguments.checked
    def __init__(
        self,
        optimizer: Optimizer,
        learning_rate: PerGroup | None = None,
        *,
        decay_steps: Positive,
        end_lr: PerGroup = 0.0001,
        power: AboveZero = 1.0,
        cycle: Flag = False,
    ) -> None:
        self.learning_rate = learning_rate
        self.decay_steps = decay_steps
        _require_falling(learning_rate, end_lr, optimizer)
        self.end_lr = end_lr
        self.power = power
        self.cycle = cycle
        super().__init__(optimizer)

    def _lr(self, done: int, group: Group) -> float:
        cycles = max(1, math.ceil(done / self.decay_steps)) if self.cycle else 1
        left = max(0, 1 - done / (cycles * self.decay_steps))
        high, low = group.pick(self.learning_rate), group.pick(self.end_lr, 0.0)
        return low + (high - low) * math.pow(left, self.power)


class CosineDecay(Schedule):
    """Lowers the learning rate once an epoch, along half a cosine.

    After ``s`` steps it is::

        learning_rate·(1 + cos(π·floor(s / step_each_epoch) / epochs)) / 2

    The cosine goes on, so after the last epoch the learning rate rises again.

    Example::

        scheduler = CosineDecay(optimizer, step_each_epoch=len(loader), epochs=10)

    Args:
        learning_rate: The learning rate to start from; by default each group's ``lr``.
        step_each_epoch: The steps in one epoch.
        epochs: The length of the fall.
    """

    @arguments.checked
    def __init__(
        self,
        optimizer: Optimizer,
        learning_rate: PerGroup | None = None,
        *,
        step_each_epoch: Positive,
        epochs: Positive,
    ) -> None:
        self.learning_rate = learning_rate
        self.step_each_epoch = step_each_epoch
        self.epochs = epochs
        super().__init__(optimizer)

    def _lr(self, done: int, group: Group) -> float:
        angle = math.pi * (done // self.step_each_epoch) / self.epochs
        return group.pick(self.learning_rate) * (1 + math.cos(angle)) / 2

    def length(self) -> int:
        return self.step_each_epoch * self.epochs


def _require_falling(start: PerGroup | None, end_lr: PerGroup, optimizer: Optimizer) -> None:
    for group in groups(optimizer):
        if (low := group.pick(end_lr)) > (high := group.pick(start)):
            raise ValueError(
                f"end_lr ({low}) is above the learning rate that parameter group {group.number} "
                f"decays from ({high}); lower it, or give a list with one per group"
            )
