"""Sees writes through ``.data``, which leave no trace in a tensor's version counter."""

import sys

import torch
from torch import Tensor

AT_LEAST = 32  # elements of each tensor
WITHIN_ROWS = 509  # a gap that most rows are longer than; a prime, so that it visits every column
_ROUNDING = 2**-7  # a bfloat16 parameter jumps by so much, however little its master moves


class Samples:
    """It keeps evenly spaced elements of some tensors, to compare them later."""

    def __init__(self) -> None:
        self._widest_gap = sys.maxsize
        self._pointers: list[int] = []
        self._views: list[Tensor] = []
        self._values: Tensor | None = None

    def keep(self, tensors: list[Tensor], *, within_rows: bool) -> None:
        """Each element costs a cache miss."""
        self._widest_gap = WITHIN_ROWS if within_rows else sys.maxsize
        self._values = self._read(tensors) if tensors else None

    def changed(self, tensors: list[Tensor], by: float = 0.0) -> dict[int, float]:
        """By the place of each that differs ``by`` more than so much: the part of it that does."""
        if (before := self._values) is None:
            return {}
        now = self._read(tensors[: len(self._views)])
        if now.shape != before.shape or now.device != before.device:
            return {}
        limit = before.abs().mul_(_ROUNDING).add_(by) if by else 0
        if not (differing := (now - before).abs_() > limit).any():
            return {}
        parts = enumerate(differing.cpu().split([len(view) for view in self._views]))
        return {place: float(part.float().mean()) for place, part in parts if part.any()}

    def _read(self, tensors: list[Tensor]) -> Tensor:
        if (pointers := [tensor.data_ptr() for tensor in tensors]) != self._pointers:
            self._pointers, self._views = pointers, [spaced(t, self._widest_gap) for t in tensors]
        return torch.cat(self._views)


def spaced(tensor: Tensor, widest_gap: int = WITHIN_ROWS) -> Tensor:
    """A view of evenly spaced elements."""
    if not (tensor.is_floating_point() and tensor.element_size() > 1 and all(tensor.stride())):
        return torch.empty(0, device=tensor.device)
    gap = min(tensor.numel() // AT_LEAST | 1, widest_gap)
    return tensor.detach().as_strided((-(-tensor.numel() // gap),), (gap,))
