"""Trains the parameters on DDP's ignore list, of which each rank has its own."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from compressed_optim.guards import averaging
from compressed_optim.params.parameters import Groups, Parameters
from compressed_optim.rules.base import Rule
from compressed_optim.rules.grad_stats import clip_factor
from compressed_optim.rules.spec import Header

KEY = "ignored"  # in the header of a state dict: their numbers, and their own state dict


class Ignored:
    """It holds a second optimizer, on this rank alone, with a group for each such parameter."""

    def __init__(self) -> None:
        self.numbers: list[int] = []
        self.optimizer: Any = None

    @classmethod
    def loaded(cls, header: Header, rule: Rule, alone: Callable[[Groups], Any]) -> "Ignored":
        """``alone`` builds that optimizer."""
        ignored = cls()
        if KEY in header:
            ignored.numbers, state = header[KEY]
            ignored.optimizer = alone(ignored._groups(rule))
            ignored.optimizer.load_state_dict(state)
        return ignored

    def saved(self) -> Header:
        return {KEY: (self.numbers, self.optimizer.state_dict())} if self.numbers else {}

    def follow(self, rule: Rule, alone: Callable[[Groups], Any]) -> None:
        """Take on any new ones, with the moments that ``rule`` has loaded for them."""
        parameters, older = rule.placement.parameters, self.optimizer
        if len(parameters.ignored) == len(self.numbers):
            return
        self.numbers = sorted(parameters.ignored)
        self.optimizer = alone(self._groups(rule))
        for tensor in map(parameters.tensors.__getitem__, self.numbers):
            state = rule.state.by_parameter.pop(tensor, None) or (older and older.state.get(tensor))
            if state and "exp_avg" in state and state["exp_avg"].shape == tensor.shape:
                self.optimizer.state[tensor] = state
        rule.state.bind()

    def reset(self, tensors: list[Tensor]) -> None:
        for tensor in tensors if self.numbers else ():
            self.optimizer.state.pop(tensor, None)

    def squared_norm(self, parameters: Parameters, counted: list[int] | None) -> float:
        """Of this rank's gradients, without their loss scale."""
        tensors = [parameters.tensors[n] for n in self.numbers if counted is None or n in counted]
        grads = [tensor.grad for tensor in tensors if tensor.grad is not None]
        return averaging.squared_norm(grads) * parameters.unscaling**2 if grads else 0.0

    def step(self, rule: Rule, max_norm: float) -> None:
        """After the step of ``rule``, with its learning rates, clipping and loss scale."""
        if self.numbers:
            self.optimizer.param_groups = self._groups(rule)
            clip = clip_factor(float(rule.grad_norm or 0) ** 2, max_norm)
            own = self.optimizer.placement.parameters
            own.grad_scale = rule.placement.parameters.grad_scale / clip
            self.optimizer.take_step()

    def _groups(self, rule: Rule) -> Groups:
        parameters = rule.placement.parameters
        homes = {n: rule.groups[parameters.group_numbers[n]] for n in self.numbers}
        return [
            {key: value for key, value in group.items() if key != "param_names"}
            | {"params": [parameters.tensors[number]]}
            for number, group in homes.items()
        ]


class SteppedByInner(Ignored):
    """An inner optimizer steps them with all others, so they only have to count in the norm."""

    def saved(self) -> Header:
        return {}

    def follow(self, rule: Rule, alone: Callable[[Groups], Any]) -> None:
        self.numbers = sorted(rule.placement.parameters.ignored)

    def step(self, rule: Rule, max_norm: float) -> None:
        pass
