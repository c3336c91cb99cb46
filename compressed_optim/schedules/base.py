"""What all schedules share: a learning rate that is a function of the step, and resuming."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from compressed_optim.rules.options import Checked
from compressed_optim.schedules.arguments import Iteration, PerGroup


class Group(NamedTuple):
    number: int
    own: float  # its learning rate before any schedule changed it

    def pick(self, lrs: PerGroup | None, default: float | None = None) -> float:
        """Its entry. A group that was added later is beyond the end of a list."""
        if isinstance(lrs, list):
            lrs = lrs[self.number] if self.number < len(lrs) else None
        if lrs is None:
            return self.own if default is None else default
        return lrs


def groups(optimizer: Optimizer) -> list[Group]:
    return [
        Group(number, float(group.get("initial_lr", group["lr"])))
        for number, group in enumerate(optimizer.param_groups)
    ]


class Schedule(LRScheduler):
    """No learning rate depends on the one before, so no error builds up and any step can resume."""

    def _lr(self, done: int, group: Group) -> float:
        """The learning rate of the step that follows ``done`` others."""
        raise NotImplementedError

    def length(self) -> int | None:
        """The number of steps in the run, if the arguments say."""
        return None

    def remarks(self) -> list[str]:
        """Sentences on arguments that have no effect."""
        return []

    def get_lr(self) -> list[float | Tensor]:
        everyone = groups(self.optimizer)
        for group, entries in zip(everyone, self.optimizer.param_groups, strict=True):
            entries.setdefault("initial_lr", group.own)  # if it was added later
        return [self._lr(max(self.last_epoch, 0), group) for group in everyone]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "schedule": self._name(),
            "in_charge": self._in_charge(),
            "base_lrs": [float(lr) for lr in self.base_lrs],
            "_last_lr": [float(lr) for lr in self.get_last_lr()],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the arguments and the position, and set the next step's learning rate."""
        state = dict(state_dict)
        saved = state.pop("schedule", None)
        if saved != self._name():
            raise ValueError(
                f"this is the state of {saved or 'another kind of scheduler'}, not of "
                f"{self._name()}; build the scheduler that saved it"
            )
        # Inside SequentialLR or ChainedScheduler, another scheduler may set the learning rate.
        in_charge = state.pop("in_charge")
        super().load_state_dict(state)
        if in_charge:
            self._apply()

    def _name(self) -> str:
        """The name of our class, which a user's may extend."""
        return next(c.__name__ for c in type(self).__mro__ if c.__module__.startswith(__package__))

    def _in_charge(self) -> bool:
        pairs = zip(self.optimizer.param_groups, self.get_last_lr(), strict=False)
        return all(float(group["lr"]) == float(lr) for group, lr in pairs)

    def _apply(self) -> None:
        for group, lr in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(lr)
            else:
                group["lr"] = lr
        self._last_lr = [float(group["lr"]) for group in self.optimizer.param_groups]


class _DeepSpeedState(Checked):
    last_batch_iteration: Iteration


class DeepSpeedSchedule(Schedule):
    """Counts as DeepSpeed does, whose ``last_batch_iteration`` is -1 during the first step.

    Args:
        last_batch_iteration: Where to start: the number of steps done, less one.
    """

    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        self.first_iteration = last_batch_iteration
        super().__init__(optimizer)

    @property
    def last_batch_iteration(self) -> int:
        return self.first_iteration + self.last_epoch

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The state may also be that of DeepSpeed's class, which holds only the position."""
        if set(state_dict) != {"last_batch_iteration"}:
            super().load_state_dict(state_dict)
            return
        position = _DeepSpeedState.of(state_dict).last_batch_iteration
        self.first_iteration, self.last_epoch = -1, position + 1
        self._apply()
