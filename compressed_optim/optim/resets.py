"""Lets a script reset moments as it would in torch, by removing a parameter's state.

In compressed steps the state may hold an update that is owed, or the place from which replicas
parted. So the next step takes the state back, settles that, and only then drops it.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from compressed_optim.optim.parameters import State

if TYPE_CHECKING:
    from compressed_optim.optim.base import DataParallelOptimizer
    from compressed_optim.optim.rule import Rule

_HOW = (
    "In compressed steps the momentum is kept as bits, so a parameter's state has no exp_avg to "
    "read or assign. To reset the moments, call optimizer.state.clear() on every rank, or for one "
    "parameter use `del optimizer.state[p]` or `optimizer.state[p] = {}`. To read them, call "
    "optimizer.to_adamw_state_dict()."
)


class _Entry(dict[str, Any]):
    def __init__(self, values: State, owner: "States", tensor: Tensor) -> None:
        super().__init__(values)
        self._owner, self._tensor = owner, tensor

    def __missing__(self, key: str) -> Any:
        raise KeyError(f"{key}. {_HOW}" if key == "exp_avg" and self._owner.compressing else key)

    def clear(self) -> None:
        self._owner.removed.setdefault(self._tensor, dict(self))
        super().clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class States(defaultdict[Tensor, State]):
    """``optimizer.state``, which remembers what has been removed from it."""

    def __init__(self, states: Mapping[Tensor, State]) -> None:
        super().__init__(dict, {p: _Entry(state, self, p) for p, state in states.items()})
        self.removed: dict[Tensor, State] = {}
        self.cleared = self.compressing = False

    def __missing__(self, tensor: Tensor) -> State:
        super().__setitem__(tensor, _Entry({}, self, tensor))
        return self[tensor]

    def __setitem__(self, tensor: Tensor, state: State) -> None:
        if not state or ("denominator" in self.get(tensor, ()) and "denominator" not in state):
            self.pop(tensor, None)
        super().__setitem__(tensor, state)

    def __delitem__(self, tensor: Tensor) -> None:
        self.pop(tensor, None)  # with two levels, a rank may hold no slice of it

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

    def copy(self) -> defaultdict[Tensor, State]:  # type: ignore[override]
        return defaultdict(dict, self)

    __copy__ = copy  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())


def note(optimizer: "DataParallelOptimizer") -> States:
    """Note in the progress what the script has removed. It calls no collective."""
    run, states = optimizer._run, optimizer.state
    if not isinstance(states, States):  # a new optimizer's, a copy's, or the script's own
        before = run.state
        cleared = before is not states and not states
        optimizer.state = states = States(states)
        lost = {p: state for p, state in before.items() if state and not states.get(p)}
        states.removed, states.cleared = lost | getattr(before, "removed", {}), cleared
    run.state, progress = states, run.progress
    if run.wants_blank and not progress.step:  # see saved_portable.show_keys
        for tensor in [p for p, state in states.items() if state.get("exp_avg", 0) is None]:
            del states[tensor]
    removed = states.removed
    if states.cleared:
        removed = {p: removed.get(p, {}) for p in run.parameters.tensors}
    states.settled(compressing=progress.compressing)
    if own := optimizer._ignored:
        for tensor in removed:
            own.optimizer.state.pop(tensor, None)
    if not progress.compressing:
        return states
    assigned = False
    for tensor, state in removed.items():
        if tensor in run.parameters.numbers:
            assigned |= "denominator" in state and bool(states.get(tensor))
            states.update({tensor: _Entry(state, states, tensor)})
            progress.resets = sorted({*progress.resets, run.parameters.numbers[tensor]})
    for state in states.values():
        if "exp_avg" in state and "denominator" in state:
            assigned = True
            del state["exp_avg"]
    if assigned:
        raise ValueError(f"The script assigned a momentum, which was not used. {_HOW}")
    return states


def carry_out(optimizer: "DataParallelOptimizer") -> "Rule":
    """Before a step, on every rank. Returns the rule that takes over."""
    run, rule = optimizer._run, optimizer._current_rule()
    rule.check_ranks()
    rule.synchronize()
    frozen = run.options["rule"] == "deepspeed"
    for tensor in (run.parameters.tensors[number] for number in run.progress.resets):
        if not frozen:
            run.state.pop(tensor, None)
        elif state := run.state.get(tensor):
            state["exp_avg"].zero_()
    if frozen:
        run.notify_once(
            "reset",
            "Only the momentum was reset: DeepSpeed's rule cannot learn its variance again.",
        )
    run.progress.resets, optimizer._rule = [], None
    optimizer._current_rule().early = rule.early
    return optimizer._current_rule()
