"""One of our optimizers, inside the wrapper that Accelerate puts around it."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from compressed_optim.checkpoints.ranks import Ranks
from compressed_optim.integrations import _rank_states
from compressed_optim.optim import saved_format
from compressed_optim.optim.base import DataParallelOptimizer


class Prepared:
    """It works through the optimizer's hooks, so it hears of a step whoever takes it."""

    wrapper: Any  # the latest AcceleratedOptimizer

    def __init__(self, optimizer: DataParallelOptimizer) -> None:
        self.optimizer, self._run = optimizer, optimizer._run
        self._own_max_norm: float = self._run.options["max_grad_norm"]
        self.checkpoint: Path | None = None  # while the framework loads from it
        self.saved_scaler: dict[str, Any] | None = None  # this rank's own, likewise
        self._max_norm = 0.0  # for the coming step
        self._norm: Tensor | None = None  # what the script holds, for that step to fill in
        self._step_before = 0
        self._forget_traffic()
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)
        optimizer.register_load_state_dict_pre_hook(self._own_state)
        optimizer.register_load_state_dict_post_hook(self._forget_traffic)

    @classmethod
    def of(cls, wrapper: Any) -> "Prepared":
        """An optimizer may be prepared again, but gets its hooks once."""
        attributes = vars(wrapper.optimizer)
        if "_prepared" not in attributes:
            attributes["_prepared"] = cls(wrapper.optimizer)
        prepared: Prepared = attributes["_prepared"]
        prepared.wrapper = wrapper
        return prepared

    def trained(self) -> set[Tensor]:
        return {p for p in self._run.parameters.tensors if p.requires_grad}

    def clip(self, max_norm: float) -> Tensor:
        """Have the next step clip, which saves a round trip. That step fills in the result."""
        self._max_norm = max_norm
        if self._norm is None:
            self._norm = torch.zeros((), device=self._run.device)
        return self._norm

    def synchronize(self) -> None:
        """End local steps, in which loss scales may have parted too."""
        apart, scaler = self._run.progress.local_steps, self.wrapper.scaler
        self.optimizer.synchronize()
        if apart and scaler is not None and scaler.is_enabled():
            ranks = Ranks(self.optimizer, "cannot share the loss scale")
            states = ranks.gather(scaler.state_dict())
            scaler.load_state_dict(min(states, key=lambda state: state["scale"]))

    def take_traffic(self) -> tuple[int, int]:
        """Since the last call: the bytes sent, and the steps times the trained elements."""
        progress, (sent, steps) = self._run.progress, self._reported
        self._forget_traffic()
        size = sum(p.numel() for p in self.trained())
        return progress.bytes_sent - sent, (progress.step - steps) * size

    def _forget_traffic(self, *_: object) -> None:
        self._reported = self._run.progress.bytes_sent, self._run.progress.step

    def _last_norm(self) -> Tensor:
        norm = self._run.grad_norm
        return torch.as_tensor(0.0 if norm is None else norm, dtype=torch.float32).reshape(())

    def _before_step(self, *_: object) -> None:
        self._run.options["max_grad_norm"] = self._max_norm or self._own_max_norm
        self._max_norm, self._step_before = 0.0, self._run.progress.step

    def _after_step(self, *_: object) -> None:
        self._run.options["max_grad_norm"] = self._own_max_norm
        if self._norm is not None:
            self._norm.copy_(self._last_norm())
            self._norm = None
        # Accelerate holds the schedule back if a scaler has not called step(). Ours always does.
        # An overflow in a local step still counts as a step, so that all ranks keep the same rate.
        if self._run.progress.step == self._step_before:
            self.wrapper._accelerate_step_called = False

    def _own_state(self, _: object, first: dict[str, Any]) -> dict[str, Any] | None:
        """What to load in place of rank 0's state, which the framework hands to all."""
        if self.checkpoint is None or saved_format.KEY not in first["param_groups"][0]:
            return None
        own = _rank_states.read(self.optimizer, self.checkpoint)
        # The ranks' files may be left over from an earlier save into the same folder.
        if not own or _step_of(own) != _step_of(first):
            return None
        _rank_states.load_weights(self.optimizer, own)
        self.saved_scaler = own.get("scaler")
        return own


def _step_of(saved: dict[str, Any]) -> int:
    return int(saved_format.read_header(saved)["step"])
