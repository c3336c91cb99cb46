"""The optimizer's state, as columns for the kernels."""

import torch
from torch import Tensor

from compressed_optim.kernels.tables import Column
from compressed_optim.optim.parameters import Parameters


class StateColumns:
    """Columns of the optimizer's state, checked again only if their tensors have changed."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._last: dict[str, Column] = {}

    def shaped(self, key: str, dtype: torch.dtype = torch.float32) -> Column:
        """State that has each parameter's shape."""
        parameters = self._parameters
        tensors = [state.get(key) for state in parameters.states]
        if any(parameters.orders):
            tensors = [t if t is None else parameters.arranged(n, t) for n, t in enumerate(tensors)]
        return self._column(key, tensors, dtype)

    def packed(self, key: str) -> Column:
        """State in the one-bit format."""
        return self._column(key, [state.get(key) for state in self._parameters.states], torch.uint8)

    def discard(self, key: str, number: int) -> None:
        """Remove a tensor from the state, and let go of its memory."""
        del self._parameters.states[number][key]
        self._last.pop(key, None)

    def _column(self, key: str, tensors: list[Tensor | None], dtype: torch.dtype) -> Column:
        last, sizes = self._last.get(key), self._parameters.sizes
        if last is None or last.sizes is not sizes or not last.still_holds(tensors):
            self._last[key] = Column(tensors, sizes, dtype, self._parameters.device)
        return self._last[key]
