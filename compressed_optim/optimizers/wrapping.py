"""What the optimizers have in common whose steps a torch optimizer takes."""

from typing import Any

from torch.optim import Optimizer

from compressed_optim.checkpoints import state
from compressed_optim.checkpoints.state import Saved
from compressed_optim.guards.resets import States
from compressed_optim.optimizers.base import DataParallelOptimizer
from compressed_optim.optimizers.ignored import SteppedByInner
from compressed_optim.params.parameters import Groups
from compressed_optim.rules.base import Rule
from compressed_optim.rules.inner import Inner


class WrappingOptimizer(DataParallelOptimizer):
    """Its ``param_groups`` and ``state`` are those of ``inner``. The rule keeps its own apart."""

    _IGNORED = SteppedByInner

    def __init__(self, inner: Optimizer, rule: type[Rule], /, **options: Any) -> None:
        self.inner = inner
        super().__init__(inner.param_groups, rule, inner.defaults, **options)
        self.rule.inner = Inner(inner, self.placement)
        self._keep_state({})
        if inner.state:  # for the masters of 16-bit parameters, it must be in float32
            self._driver.load_state_dict(inner.state_dict())

    @property
    def param_groups(self) -> Groups:
        return self.inner.param_groups

    @param_groups.setter
    def param_groups(self, groups: Groups) -> None:
        if hasattr(self, "rule"):  # torch's constructor would empty them
            self.inner.param_groups = groups

    @property
    def state(self) -> Any:
        return self.inner.state

    @state.setter
    def state(self, states: Any) -> None:
        if hasattr(self, "rule"):
            self.inner.state = states

    def state_dict(self) -> Saved:
        """This rank's state, with the inner optimizer's. It calls no collective."""
        self.rule.replicas.wait_for_background()
        return super().state_dict()

    def load_state_dict(self, state_dict: Saved) -> None:
        """Go on from a ``state_dict()``, or give the inner optimizer one of its own kind."""
        self.rule.replicas.wait_for_background()
        if state.header_in(state_dict):
            super().load_state_dict(state_dict)
        else:
            self._driver.load_state_dict(state_dict)

    def to_adamw_state_dict(self) -> Saved:
        raise TypeError(
            "the moments are those of the inner optimizer: take optimizer.inner.state_dict()"
        )

    def __getstate__(self) -> dict[str, Any]:
        self.rule.replicas.wait_for_background()
        return super().__getstate__() | {"inner": self.inner}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({k: v for k, v in state.items() if k not in ("state", "param_groups")})
        self.param_groups = state["param_groups"]

    @property
    def _driver(self) -> Inner:
        assert self.rule.inner
        return self.rule.inner

    def _append(self, group: dict[str, Any]) -> None:
        if hasattr(self, "rule"):
            self.rule.replicas.wait_for_background()
            self.inner.add_param_group(group)

    def _follow_state(self) -> States:
        """A script that resets the inner optimizer's state does so on its own rank."""
        states = self.rule.state.by_parameter
        assert isinstance(states, States)
        return states

    def _keep_state(self, states: Any) -> States:
        kept = self.rule.state.by_parameter = States(states)
        return kept

    def _make_keys(self) -> None:
        with self.working():
            self._driver.step({}, 1.0, 1.0)
