"""Remembers the norms that a script may ask for again, so that asking costs no round trip."""

import math
from collections.abc import Callable
from typing import Any
from weakref import ref

import numpy as np
from torch import Tensor

from compressed_optim.guards.status import GroupStatus
from compressed_optim.kernels.tables import Floats


class Norms:
    def __init__(self) -> None:
        self.has_read = False  # since the last step, with get_total_norm
        self.all_read: bool | None = None  # whether all ranks call that; None until any has
        # What get_total_norm gave without asking other ranks, and the call that would ask them.
        self.estimate: tuple[Tensor, Callable[..., Tensor]] | None = None
        self._unasked: dict[int, tuple[object, float]] = {}  # stamps, and squared norms
        self._last_squares: Floats = np.zeros(0)  # of the last step, by tensor
        self._last_used: tuple[Tensor, object] | None = None  # a parameter, and its stamp

    def hear(self, squares: Floats, status: GroupStatus, *, local: bool) -> None:
        """Of a step's statistics."""
        self._last_squares = squares
        if not local and status.read_norm.any and self.all_read is not False:
            self.all_read = status.read_norm.all

    def forget(self) -> None:
        self.estimate, self._unasked = None, {}

    def end_step(self, used: list[Tensor]) -> None:
        held = next((p for p in used if p.grad is not None), None)
        self.has_read, self._last_used = False, None if held is None else (held, _stamp(held))

    def used_by_last_step(self) -> bool:
        return self._last_used is not None and self._last_used[1] == _stamp(self._last_used[0])

    def of_last_step(self, tensors: list[Tensor], numbers: list[int]) -> float | None:
        """If the gradients are still those that it used, as when a script logs their norm."""
        if len(self._last_squares) < len(tensors) or not self.used_by_last_step():
            return None
        return math.sqrt(self._last_squares[numbers].sum())

    def keep_unasked(self, tensors: list[Tensor], asked: list[int], squares: Floats) -> None:
        """A script may clip group by group."""
        others = set(range(len(tensors))).difference(asked)
        self._unasked = {n: (_stamp(tensors[n]), float(squares[n])) for n in others}

    def take_unasked(self, tensors: list[Tensor], numbers: list[int]) -> float | None:
        kept = [(self._unasked.pop(number, None), tensors[number]) for number in numbers]
        found = [each[1] for each, tensor in kept if each and each[0] == _stamp(tensor)]
        return math.sqrt(sum(found)) if len(found) == len(numbers) else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"estimate": None, "_unasked": {}, "_last_used": None}


class _Same:
    """Equal to another of the same living tensor, which it does not keep alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = ref(tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._tensor() is other._tensor() is not None


def _stamp(parameter: Tensor) -> object:
    """It changes with the gradient, unless that is written through ``.data``."""
    grad = parameter.grad
    return None if grad is None else (_Same(grad), 0 if grad.is_inference() else grad._version)
