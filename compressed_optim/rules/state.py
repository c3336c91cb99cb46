"""``optimizer.state`` as a rule sees it: by key, for all tensors at once."""

import operator
from collections.abc import Iterator, MutableMapping
from itertools import compress, repeat
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from compressed_optim.kernels.tables import Flags, TensorList, indices
from compressed_optim.kernels.wire import ONE_BIT
from compressed_optim.params.placement import Placement
from compressed_optim.rules.spec import Spec, TensorState


class State:
    """Of this rank's shards. ``state[number]`` is one tensor's dict."""

    def __init__(self, spec: Spec, placement: Placement) -> None:
        self.by_parameter: MutableMapping[Tensor, TensorState] = {}  # the optimizer's own
        self._spec = spec
        self.place(placement)

    def place(self, placement: Placement) -> None:
        self._placement = placement
        self._states: list[TensorState] = []
        self._lists: dict[str, TensorList] = {}
        self._checked: dict[str, list[Tensor | None]] = {}  # only a script moves their memory

    def bind(self, stepping: Flags | None = None) -> None:
        """Look up each tensor's dict. Those that are stepping get one if they have none."""
        states, tensors = self.by_parameter, self._placement.parameters.tensors
        if stepping is None:
            self._checked = {}
        elif len(self._states) == len(tensors) and all(self._states):
            return
        self._states = [states.get(tensor, {}) for tensor in tensors]
        for number in () if stepping is None else indices(stepping):
            if not self._states[number]:
                self._states[number] = states[tensors[number]]

    def hide(self, chosen: Flags) -> None:
        """Until the next ``bind``, as if these tensors had no state."""
        for number in indices(chosen):
            self._states[number] = {}

    def __getitem__(self, number: int) -> TensorState:
        return self._states[number]

    def holding(self, key: str) -> Flags:
        return np.array([key in state for state in self._states], np.bool_)

    def read(self, key: str, dtype: type = np.float64) -> NDArray[Any]:
        """A number from each tensor's state; zero where there is none."""
        return np.fromiter(self._values(key, 0), dtype, len(self._states))

    def write(self, key: str, values: NDArray[Any], chosen: Flags) -> None:
        pairs = zip(self._states, values.tolist(), strict=True)
        for state, value in compress(pairs, chosen.tolist()):
            state[key] = value

    def zeros(self, key: str, number: int) -> Tensor:
        """A new tensor for this key, as it is declared."""
        entry, placement = self._spec[key], self._placement
        if entry.kind != "bits":
            return placement.zeros(number, entry.dtype)
        length = ONE_BIT.size(int(placement.sizes[number]))
        return torch.zeros(length, dtype=torch.uint8, device=placement.device)

    def create(self, key: str, chosen: Flags, device: torch.device | None = None) -> Flags:
        """Give zeros to the chosen tensors that lack this key, and return those."""
        new = chosen & ~self.holding(key)
        for number in indices(new):
            self._states[number][key] = self.zeros(key, number).to(device)
        return new

    def tensors(self, key: str) -> TensorList:
        """Contiguous views. The list is checked again only if its tensors have changed."""
        if key in self._checked and all(map(operator.is_, self._values(key), self._checked[key])):
            return self._lists[key]
        self._checked.pop(key, None)
        return self._listed(key, list(self._values(key)))

    def check_lists(self) -> None:
        """Check now those that earlier steps have used, so that this step finds them ready."""
        for key in list(self._lists):
            self._listed(key, tensors := list(self._values(key)))
            self._checked[key] = tensors

    def _values(self, key: str, default: object = None) -> Iterator[Any]:
        return map(dict.get, self._states, repeat(key), repeat(default))

    def _listed(self, key: str, tensors: list[Tensor | None]) -> TensorList:
        entry, placement = self._spec[key], self._placement
        if entry.kind != "bits":
            tensors = placement.arranged(tensors)
        last = self._lists.get(key)
        if last is None or last.sizes is not placement.sizes or not last.still_holds(tensors):
            dtype = torch.uint8 if entry.kind == "bits" else entry.dtype
            last = self._lists[key] = TensorList(tensors, placement.sizes, dtype, placement.device)
        return last

    def discard(self, key: str, chosen: Flags) -> None:
        """Remove a key that the chosen tensors have, and let go of its memory."""
        for number in indices(chosen):
            self.take(key, number)

    def take(self, key: str, number: int) -> Tensor:
        """Remove a key from one tensor, and return its value. No list here keeps it alive."""
        self._lists.pop(key, None)
        self._checked.pop(key, None)
        value: Tensor = self._states[number].pop(key)
        return value

    def __getstate__(self) -> dict[str, Any]:
        """A copy must not use our pointers."""
        return vars(self) | {"_states": [], "_lists": {}, "_checked": {}}
