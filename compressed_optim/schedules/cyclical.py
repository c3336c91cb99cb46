"""DeepSpeed's forms of the range test and the single cycle.

Both are from Smith, "A disciplined approach to neural network hyper-parameters" (arXiv 1803.09820).
"""

from torch import Tensor
from torch.optim import Optimizer

from compressed_optim.rules.options import Count, Flag, NonNegative, Positive
from compressed_optim.schedules import arguments
from compressed_optim.schedules.arguments import Iteration, Length, LengthOrZero, Momenta, PerGroup
from compressed_optim.schedules.base import DeepSpeedSchedule, Group, groups
from compressed_optim.warnings import warn

CYCLE_BETA2 = 0.99  # DeepSpeed sets this along with the momentum
_MOMENTUM_CAP = 0.999  # at 1, which DeepSpeed's passes, Adam stops following the gradient
_MIN_MOM, _MAX_MOM = 0.8, 0.9


class LRRangeTest(DeepSpeedSchedule):
    """Raises the learning rate without end, to find where training diverges.

    After ``s`` steps it is ``min_lr·(1 + step_rate·s / step_size)``. A staircase rounds
    ``s / step_size`` down.

    Example::

        scheduler = LRRangeTest(optimizer, lr_range_test_min_lr=1e-5, lr_range_test_step_size=10)

    Args:
        lr_range_test_min_lr: The learning rate to start from.
        lr_range_test_step_size: The steps in one interval.
        lr_range_test_step_rate: The multiple of the first learning rate that each interval adds.
        lr_range_test_staircase: Change the learning rate only between intervals.
    """

    @arguments.checked
    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: PerGroup = 1e-3,
        lr_range_test_step_size: Positive = 2000,
        lr_range_test_step_rate: NonNegative = 1.0,
        lr_range_test_staircase: Flag = False,
        last_batch_iteration: Iteration = -1,
    ) -> None:
        self.min_lr = lr_range_test_min_lr
        self.step_size = lr_range_test_step_size
        self.step_rate = lr_range_test_step_rate
        self.staircase = lr_range_test_staircase
        super().__init__(optimizer, last_batch_iteration)

    def _lr(self, done: int, group: Group) -> float:
        steps = self.first_iteration + 1 + done
        intervals = steps // self.step_size if self.staircase else steps / self.step_size
        return group.pick(self.min_lr) * (1 + self.step_rate * intervals)


class OneCycle(DeepSpeedSchedule):
    """Takes the learning rate up and down once in straight lines, and the momentum down and up.

    ``x`` steps after the cycle, with ``y = x / decay_step_size``, the learning rate is
    ``cycle_min_lr / (1 + decay_lr_rate·y)`` and the momentum is
    ``cycle_max_mom·(1 + decay_mom_rate·y)``, up to 0.999.

    As in DeepSpeed, cycling the momentum replaces both of a group's ``betas``, the second with
    0.99, and the first step has ``cycle_min_mom``.

    Example::

        scheduler = OneCycle(optimizer, 1e-4, 1e-3, cycle_first_step_size=400)

    Args:
        cycle_min_lr: The learning rate at both ends of the cycle.
        cycle_max_lr: The learning rate at the top.
        decay_lr_rate: How fast the learning rate falls after the cycle.
        cycle_first_step_size: The length of the rise.
        cycle_second_step_size: The length of the fall; by default as the rise.
        cycle_first_stair_count: Rise in this many stairs; 0 is smooth.
        cycle_second_stair_count: Fall in this many stairs; by default as the rise.
        decay_step_size: The unit of time after the cycle; 0 turns decay off.
        cycle_momentum: Whether to set ``betas`` too.
        cycle_min_mom: The momentum at the top of the cycle.
        cycle_max_mom: The momentum at both ends.
        decay_mom_rate: How fast the momentum grows after the cycle.
    """

    @arguments.checked
    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: PerGroup,
        cycle_max_lr: PerGroup,
        decay_lr_rate: NonNegative = 0.0,
        cycle_first_step_size: Length = 2000,
        cycle_second_step_size: LengthOrZero | None = None,
        cycle_first_stair_count: Count = 0,
        cycle_second_stair_count: Count | None = None,
        decay_step_size: LengthOrZero = 0,
        cycle_momentum: Flag = True,
        cycle_min_mom: Momenta = _MIN_MOM,
        cycle_max_mom: Momenta = _MAX_MOM,
        decay_mom_rate: NonNegative = 0.0,
        last_batch_iteration: Iteration = -1,
    ) -> None:
        self.min_lr, self.max_lr = cycle_min_lr, cycle_max_lr
        self.rise = cycle_first_step_size
        self.fall = self.rise if cycle_second_step_size is None else cycle_second_step_size
        self.stairs_up = self.stairs_down = cycle_first_stair_count
        if cycle_second_stair_count is not None:
            self.stairs_down = cycle_second_stair_count
        self.decay_step_size = decay_step_size
        self.decay_lr_rate, self.decay_mom_rate = decay_lr_rate, decay_mom_rate
        self.cycle_momentum = cycle_momentum
        self.min_mom, self.max_mom = cycle_min_mom, cycle_max_mom
        super().__init__(optimizer, last_batch_iteration)
        if remarks := self.remarks():
            warn(f"OneCycle: {' '.join(remarks)}")

    def get_lr(self) -> list[float | Tensor]:
        # As in torch's OneCycleLR: this is the one method that every way of stepping calls.
        if self.cycle_momentum and "betas" in self.optimizer.defaults:
            steps = self.first_iteration + 1 + max(self.last_epoch, 0)
            for group in groups(self.optimizer):
                betas = self._momentum(steps, group), CYCLE_BETA2
                self.optimizer.param_groups[group.number]["betas"] = betas
        return super().get_lr()

    def _lr(self, done: int, group: Group) -> float:
        steps = self.first_iteration + 1 + done
        low, high = group.pick(self.min_lr, 0.0), group.pick(self.max_lr)
        decay = 1 + self.decay_lr_rate * self._decay_intervals(steps)
        return (low + (high - low) * self._height(steps)) / decay

    def _momentum(self, steps: int, group: Group) -> float:
        low, high = group.pick(self.min_mom, _MIN_MOM), group.pick(self.max_mom, _MAX_MOM)
        if steps == 0:
            return low
        cycled = high - (high - low) * self._height(steps)
        growth = 1 + self.decay_mom_rate * self._decay_intervals(steps)
        return min(cycled * growth, max(cycled, _MOMENTUM_CAP))

    def _height(self, steps: int) -> float:
        """From 0 at both ends of the cycle to 1 at its top."""
        if steps >= self.rise + self.fall:
            return 0.0
        if steps <= self.rise:
            distance, length, stairs = float(steps), self.rise, self.stairs_up
        else:
            distance, length, stairs = self.rise + self.fall - steps, self.fall, self.stairs_down
        return distance * stairs // length / stairs if stairs else distance / length

    def _decay_intervals(self, steps: int) -> float:
        beyond = max(0, steps - self.rise - self.fall)
        return beyond / self.decay_step_size if self.decay_step_size else 0.0

    def remarks(self) -> list[str]:
        remarks = []
        if (self.decay_lr_rate or self.decay_mom_rate) and not self.decay_step_size:
            remarks.append("decay_lr_rate and decay_mom_rate are unused without decay_step_size.")
        if self.cycle_momentum and "betas" not in self.optimizer.defaults:
            remarks.append("cycle_momentum is unused, because the optimizer has no betas.")
        chosen = (self.min_mom, self.max_mom, self.decay_mom_rate) != (_MIN_MOM, _MAX_MOM, 0)
        if chosen and not self.cycle_momentum:
            remarks.append(
                "cycle_min_mom, cycle_max_mom and decay_mom_rate are unused without cycle_momentum."
            )
        return remarks
