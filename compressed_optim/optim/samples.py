"""Sees writes through ``.data``, which leave no trace in a tensor's version counter."""

import torch
from torch import Tensor

AT_LEAST = 256  # elements of each tensor
WIDEST_GAP = 509  # a prime, so that it visits every column; and most rows are longer


class Samples:
    """It keeps evenly spaced elements of some tensors, to compare them later."""

    def __init__(self) -> None:
        self._pointers: list[int] = []
        self._views: list[Tensor] = []
        self._values: Tensor | None = None

    def keep(self, tensors: list[Tensor]) -> None:
        self._values = self._read(tensors) if tensors else None

    def changed(self, tensors: list[Tensor]) -> dict[int, float]:
        """By the place of each that differs from what was kept: the share of it that does."""
        if (before := self._values) is None:
            return {}
        now = self._read(tensors[: len(self._views)])
        if now.shape != before.shape or now.device != before.device or torch.equal(now, before):
            return {}
        same = (now == before) | (now.isnan() & before.isnan())
        parts = enumerate(same.logical_not_().cpu().split([len(view) for view in self._views]))
        return {place: float(part.float().mean()) for place, part in parts if part.any()}

    def _read(self, tensors: list[Tensor]) -> Tensor:
        if (pointers := [tensor.data_ptr() for tensor in tensors]) != self._pointers:
            self._pointers, self._views = pointers, [spaced(tensor) for tensor in tensors]
        return torch.cat(self._views)


def spaced(tensor: Tensor) -> Tensor:
    """A view of evenly spaced elements."""
    if not (tensor.is_floating_point() and tensor.element_size() > 1 and all(tensor.stride())):
        return torch.empty(0, device=tensor.device)
    gap = min(tensor.numel() // AT_LEAST | 1, WIDEST_GAP)
    return tensor.detach().as_strided((-(-tensor.numel() // gap),), (gap,))
