"""Lets a script reset moments as it would in torch, by removing a parameter's state.

In compressed steps the state may hold a pending update, or the place from which replicas
parted. So the next step takes the state back, settles that, and only then drops it.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from compressed_optim.guards.base import Guard
from compressed_optim.rules.base import Rule
from compressed_optim.rules.spec import TensorState

_HOW = (
    "In compressed steps the momentum is kept as bits, so a parameter's state has no exp_avg to "
    "read or assign. To reset the moments, call optimizer.state.clear() on every rank, or for one "
    "parameter use `del optimizer.state[p]` or `optimizer.state[p] = {}`. To read them, call "
    "optimizer.to_adamw_state_dict()."
)


class _Entry(dict[str, Any]):
    def __init__(self, values: TensorState, owner: "States", tensor: Tensor) -> None:
        super().__init__(values)
        self._owner, self._tensor = owner, tensor

    def __missing__(self, key: str) -> Any:
        raise KeyError(f"{key}. {_HOW}" if key == "exp_avg" and self._owner.compressing else key)

    def clear(self) -> None:
        self._owner.removed.setdefault(self._tensor, dict(self))
        super().clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class States(defaultdict[Tensor, TensorState]):
    """``optimizer.state``, which remembers what has been removed from it."""

    def __init__(self, states: Mapping[Tensor, TensorState]) -> None:
        super().__init__(dict, {p: _Entry(state, self, p) for p, state in states.items()})
        self.removed: dict[Tensor, TensorState] = {}
        self.cleared = self.compressing = False

    def __missing__(self, tensor: Tensor) -> TensorState:
        super().__setitem__(tensor, _Entry({}, self, tensor))
        return self[tensor]

    def __setitem__(self, tensor: Tensor, state: TensorState) -> None:
        if not state or ("denominator" in self.get(tensor, ()) and "denominator" not in state):
            self.pop(tensor, None)
        super().__setitem__(tensor, state)

    def __delitem__(self, tensor: Tensor) -> None:
        self.pop(tensor, None)  # in a hierarchy, a rank may hold no shard of it

    def pop(self, tensor: Tensor, default: Any = None) -> Any:
        self.removed.setdefault(tensor, dict(self.get(tensor, {})))
        return super().pop(tensor, default)

    def clear(self) -> None:
        for tensor in list(self):
            self.pop(tensor)
        self.cleared = True

    def settled(self, *, compressing: bool) -> None:
        """After the optimizer's own work, none of which is a reset."""
        self.removed, self.cleared, self.compressing = {}, False, compressing

    def copy(self) -> defaultdict[Tensor, TensorState]:  # type: ignore[override]
        return defaultdict(dict, self)

    __copy__ = copy  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())


class Resets(Guard):
    SAVED: ClassVar = {"resets": []}
    resets: list[int]  # the tensors whose state the next step drops

    def follow(
        self, states: Mapping[Tensor, TensorState], rule: Rule
    ) -> tuple[States, list[Tensor]]:
        """Given ``optimizer.state``: what that is to be, and the parameters removed from it."""
        if not isinstance(states, States):  # a new optimizer's, a copy's, or the script's own
            before = rule.state.by_parameter
            cleared = before is not states and not states
            states = States(states)
            lost = {p: state for p, state in before.items() if state and not states.get(p)}
            states.removed, states.cleared = lost | getattr(before, "removed", {}), cleared
        rule.state.by_parameter = states
        return states, rule.placement.parameters.tensors if states.cleared else list(states.removed)

    def defer(self, states: States, removed: list[Tensor], rule: Rule) -> None:
        """In compressed steps, put what was removed back until the next step."""
        numbers, kept, assigned = rule.placement.parameters.numbers, states.removed, False
        states.settled(compressing=rule.progress.compressing)
        if not rule.progress.compressing:
            return
        for tensor in filter(numbers.__contains__, removed):
            assigned |= "denominator" in (state := kept.get(tensor, {})) and bool(
                states.get(tensor)
            )
            states.update({tensor: _Entry(state, states, tensor)})
            self.resets = sorted({*self.resets, numbers[tensor]})
        for state in states.values():
            if "exp_avg" in state and "denominator" in state:
                assigned = True
                del state["exp_avg"]
        if assigned:
            raise ValueError(f"The script assigned a momentum, which was not used. {_HOW}")
