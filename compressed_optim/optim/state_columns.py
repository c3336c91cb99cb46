"""The optimizer's state, as columns for the kernels."""

import torch
from torch import Tensor

from compressed_optim.kernels.tables import Column
from compressed_optim.optim.share import Share


class StateColumns:
    """Columns of the optimizer's state, checked again only if their tensors have changed."""

    def __init__(self, share: Share) -> None:
        self._share = share
        self._last: dict[str, Column] = {}

    def shaped(self, key: str, dtype: torch.dtype = torch.float32) -> Column:
        """State that has a value per element."""
        tensors = self._share.arranged([state.get(key) for state in self._share.states])
        return self._column(key, tensors, dtype)

    def packed(self, key: str) -> Column:
        """State in the one-bit format."""
        return self._column(key, [state.get(key) for state in self._share.states], torch.uint8)

    def discard(self, key: str, number: int) -> None:
        """Remove a tensor from the state, and let go of its memory."""
        del self._share.states[number][key]
        self._last.pop(key, None)

    def _column(self, key: str, tensors: list[Tensor | None], dtype: torch.dtype) -> Column:
        last, sizes = self._last.get(key), self._share.sizes
        if last is None or last.sizes is not sizes or not last.still_holds(tensors):
            self._last[key] = Column(tensors, sizes, dtype, self._share.device)
        return self._last[key]
