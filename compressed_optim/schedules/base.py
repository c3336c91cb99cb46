"""What all schedules share: a rate that is a function of the step, and resuming."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from compressed_optim.schedules.arguments import Rates, whole


class Group(NamedTuple):
    number: int
    own: float  # its rate before any schedule changed it

    def pick(self, rates: Rates | None, default: float | None = None) -> float:
        """Its entry. A group that was added later is beyond the end of a list."""
        if isinstance(rates, Sequence):
            rates = rates[self.number] if self.number < len(rates) else None
        if rates is None:
            return self.own if default is None else default
        return rates


def groups(optimizer: Optimizer) -> list[Group]:
    return [
        Group(number, float(group.get("initial_lr", group["lr"])))
        for number, group in enumerate(optimizer.param_groups)
    ]


class Schedule(LRScheduler):
    """A rate never depends on the one before, so no error builds up and any step can be resumed."""

    def _rate(self, done: int, group: Group) -> float:
        """The rate of the step that follows ``done`` others."""
        raise NotImplementedError

    def _length(self) -> int | None:
        """The number of steps in the run, if the arguments say."""
        return None

    def _remarks(self) -> list[str]:
        """Sentences on arguments that have no effect."""
        return []

    def get_lr(self) -> list[float | Tensor]:
        everyone = groups(self.optimizer)
        for group, entries in zip(everyone, self.optimizer.param_groups, strict=True):
            entries.setdefault("initial_lr", group.own)  # if it was added later
        return [self._rate(max(self.last_epoch, 0), group) for group in everyone]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "schedule": self._name(),
            "in_charge": self._in_charge(),
            "base_lrs": [float(rate) for rate in self.base_lrs],
            "_last_lr": [float(rate) for rate in self.get_last_lr()],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the arguments and the position, and give the optimizer the next step's rate."""
        state = dict(state_dict)
        # The first release had only WarmupLR, whose state did not name it.
        saved = state.pop("schedule", "WarmupLR" if "first_iteration" in state else None)
        if saved != self._name():
            raise ValueError(
                f"this is the state of {saved or 'another kind of scheduler'}, not of "
                f"{self._name()}; build the scheduler that saved it"
            )
        # Inside SequentialLR or ChainedScheduler, the rate may be another scheduler's to set.
        in_charge = state.pop("in_charge", self._in_charge())
        super().load_state_dict(state)
        if in_charge:
            self._apply()

    def _name(self) -> str:
        """The name of our class, which a user's may extend."""
        return next(c.__name__ for c in type(self).__mro__ if c.__module__.startswith(__package__))

    def _in_charge(self) -> bool:
        pairs = zip(self.optimizer.param_groups, self.get_last_lr(), strict=False)
        return all(float(group["lr"]) == float(rate) for group, rate in pairs)

    def _apply(self) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate
        self._last_lr = [float(group["lr"]) for group in self.optimizer.param_groups]


class DeepSpeedSchedule(Schedule):
    """Counts as DeepSpeed does, whose ``last_batch_iteration`` is -1 during the first step."""

    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        self.first_iteration = whole("last_batch_iteration", last_batch_iteration, low=-1)
        super().__init__(optimizer)

    @property
    def last_batch_iteration(self) -> int:
        return self.first_iteration + self.last_epoch

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The state may also be that of DeepSpeed's class, which holds only the position."""
        if set(state_dict) != {"last_batch_iteration"}:
            super().load_state_dict(state_dict)
            return
        position = whole("last_batch_iteration", state_dict["last_batch_iteration"], low=-1)
        self.first_iteration, self.last_epoch = -1, position + 1
        self._apply()
