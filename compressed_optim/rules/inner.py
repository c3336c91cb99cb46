"""A torch optimizer that takes a rule's steps for it, and its state as checkpoints hold it.

Saved, a tensor in that state has an element for each of this rank's, and can be averaged and
resharded. Any other value but a number is in a tuple of its own, and is only ever copied.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from compressed_optim.kernels.tables import NARROW_DTYPES, TensorList, among
from compressed_optim.params import shards
from compressed_optim.params.fsdp import FsdpPlacement
from compressed_optim.params.placement import Placement
from compressed_optim.rules.grad_stats import GradStats, clip_factor
from compressed_optim.rules.spec import Header, Snapshot, TensorState

KIND, REST = "inner", "inner_rest"  # in the header: its class, and what belongs to no parameter
_LOST = "lost"  # in place of a tensor's state that no other mesh can use

stepping: WeakSet[Optimizer] = WeakSet()  # for a rule, at this moment


class Inner:
    """It holds whole parameters or FSDP's shards, and the masters in place of 16-bit ones."""

    def __init__(self, optimizer: Optimizer, placement: Placement) -> None:
        self.optimizer, self._parameters = optimizer, placement.parameters
        self._fsdp = placement if isinstance(placement, FsdpPlacement) else None

    def step_on_replica(
        self, placement: Placement, grads: TensorList, stats: GradStats, max_norm: float
    ) -> None:
        """With the gradients of this replica alone, of which ``grads`` are this rank's shards."""
        clip = clip_factor(stats.own_squared_norm, max_norm)
        self.step(placement.unscatter(grads, placement.scattered(stats.stepping)), clip, clip)

    def step(self, given: dict[int, Tensor], factor: float, clip: float) -> None:
        """The ``given`` gradients, times ``factor``, take the place of those tensors' own.

        They are as a rule has them. Any other ``.grad`` is unscaled and clipped where it lies.
        """
        parameters = self._parameters
        tensors, own = parameters.tensors, [p.grad for p in parameters.tensors]
        grads = {number: grad for number, grad in enumerate(own) if grad is not None} | given
        narrow = self._narrow(grads)
        weights = parameters.weights(among(narrow, len(own))) if narrow else None
        with self._standing_in(narrow) as masters:
            for number, grad in grads.items():
                tensor, scale = masters.get(number, tensors[number]), clip * parameters.unscaling
                if number in given:
                    scale = -factor if number in parameters.maximized else factor
                if number in given or number in masters:
                    tensor.grad = grad = _laid_out_as(tensor, grad, own[number])
                if scale != 1:
                    shards.local(grad).mul_(scale)
            stepping.add(self.optimizer)
            try:
                self.optimizer.step()
            finally:
                stepping.discard(self.optimizer)
                for number in given:
                    tensors[number].grad = own[number]
        if weights:
            parameters.store(weights)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """One of the optimizer's own. Torch casts it to the type of what it takes for weights."""
        tensors = self._parameters.tensors
        with self._standing_in(self._narrow(n for n, p in enumerate(tensors) if p.requires_grad)):
            self.optimizer.load_state_dict(state_dict)

    def header(self) -> Header:
        return {KIND: type(self.optimizer).__name__}

    def saved(self) -> tuple[dict[int, TensorState], Header]:
        """Each tensor's state, and any other for the header. They share its memory."""
        saved = dict(self.optimizer.state_dict())
        rest, states = dict(saved.pop("state")), {}
        for key, number in self._numbered(saved.pop("param_groups")):
            if state := rest.pop(key, None):
                states[number] = {k: self._to_saved(number, k, v) for k, v in state.items()}
        return states, {REST: (saved, rest)} if saved or rest else {}

    def checked(self, saved: Snapshot) -> dict[int, TensorState]:
        """A copy of what it holds for this optimizer. It raises if that does not fit."""
        if (theirs := saved.header[KIND]) != (ours := self.header()[KIND]):
            raise ValueError(f"the state is that of {theirs}, but the inner optimizer is {ours}")
        for number, state in saved.inner.items():
            for key, value in state.items():
                if isinstance(value, Tensor) and value.shape != (shape := self._shape(number)):
                    raise ValueError(
                        f"the saved {key} of {self._parameters.labels[number]} has shape "
                        f"{tuple(value.shape)}, but this model needs {tuple(shape)}"
                    )
        kept = {number: state for number, state in saved.inner.items() if _LOST not in state}
        if len(kept) < len(saved.inner):
            saved.warnings.append(
                f"{ours} has state that cannot be cut into other shards, so it starts afresh there."
            )
        return copy.deepcopy(kept)

    def load(self, saved: Snapshot) -> None:
        """What ``checked`` has returned. If the model is sharded, every rank must call it."""
        top, states = copy.deepcopy(saved.header.get(REST, ({}, {})))
        groups = self.optimizer.state_dict()["param_groups"]
        for key, number in self._numbered(groups):
            if state := saved.inner.get(number):
                states[key] = {k: self._from_saved(number, v) for k, v in state.items()}
        self.load_state_dict(top | {"state": states, "param_groups": groups})

    def _numbered(self, saved_groups: list[dict[str, Any]]) -> Iterator[tuple[Any, int]]:
        """The key of each parameter in the optimizer's state dict, and its number."""
        both = saved_groups, self.optimizer.param_groups
        keys, tensors = (chain(*(group["params"] for group in groups)) for groups in both)
        return zip(keys, map(self._parameters.numbers.__getitem__, tensors), strict=True)

    def _shape(self, number: int) -> torch.Size:
        return (self._parameters.local if self._fsdp else self._parameters.tensors)[number].shape

    def _to_saved(self, number: int, key: str, value: Any) -> Any:
        if isinstance(value, int | float):
            return value
        tensor, own = self._parameters.tensors[number], shards.local(value)
        dense = type(own) is Tensor and own.layout is torch.strided and key != "step"
        if dense and value.shape == tensor.shape and (own.is_floating_point() or own.is_complex()):
            plain = self._fsdp and not shards.is_sharded(tensor)
            return self._parameters.box(tensor).cut(own).clone() if plain else own
        if shards.is_sharded(value) and value.shape not in (tensor.shape, own.shape):
            raise TypeError(
                f"cannot save the {key} of {type(self.optimizer).__name__}, which is sharded in "
                "another way than its parameter"
            )
        return (own, value.shape == tensor.shape) if shards.is_sharded(value) else (own,)

    def _from_saved(self, number: int, value: Any) -> Any:
        tensor, device = self._parameters.tensors[number], self._parameters.device
        match value, self._fsdp:
            case (own,), _:
                return own
            case (own, True), FsdpPlacement() as fsdp:
                return fsdp.spread(number, own.to(device))
            case (own, False), _:
                return shards.replicated(own.to(device), tensor)
            case Tensor(), FsdpPlacement() as fsdp:
                return fsdp.like_parameter(number, value.to(device))
            case Tensor(), None if value.stride() != tensor.stride():  # which fused steps overlook
                return torch.empty_like(tensor, dtype=value.dtype).copy_(value)
        return value

    def _narrow(self, numbers: Iterable[int]) -> list[int]:
        """Those with a master. Under FSDP, a plain parameter has one for only some rows."""
        tensors = self._parameters.tensors
        narrow = (number for number in numbers if tensors[number].dtype in NARROW_DTYPES)
        return [n for n in narrow if not self._fsdp or shards.is_sharded(tensors[n])]

    @contextmanager
    def _standing_in(self, numbers: list[int]) -> Iterator[dict[int, Tensor]]:
        """Meanwhile the optimizer holds the masters of these tensors."""
        masters = {number: self._parameters.precise(number).detach() for number in numbers}
        if self._fsdp:
            masters = {number: self._fsdp.spread(number, own) for number, own in masters.items()}
        pairs = {self._parameters.tensors[number]: master for number, master in masters.items()}
        self._replace(pairs)
        try:
            yield masters
        finally:
            self._replace({master: tensor for tensor, master in pairs.items()})

    def _replace(self, pairs: dict[Tensor, Tensor]) -> None:
        state = self.optimizer.state
        for group in self.optimizer.param_groups if pairs else ():
            group["params"][:] = [pairs.get(p, p) for p in group["params"]]
        state.update({new: state.pop(old) for old, new in pairs.items() if old in state})


def is_opaque(state: TensorState) -> bool:
    """Whether a tensor's saved state has more than numbers and a value for each element."""
    held = (value[0] for value in state.values() if isinstance(value, tuple))
    return any(not isinstance(value, Tensor) or value.dim() for value in held)


def common(state: TensorState) -> TensorState:
    """Of a tensor's saved state, that from which any FSDP mesh can go on."""
    return {_LOST: True} if is_opaque(state) else state


def _laid_out_as(tensor: Tensor, grad: Tensor, own: Tensor | None) -> Tensor:
    if own is not None and own.is_sparse:
        return (grad if grad.is_sparse else grad.to_sparse(own.sparse_dim())).to(tensor.dtype)
    if shards.is_sharded(tensor) or grad.stride() == tensor.stride():
        return grad.to(tensor.dtype)
    return torch.empty_like(tensor).copy_(grad)
