"""The group key ``exp_avg_mask``, which keeps compression's noise off chosen coordinates."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from compressed_optim.kernels.tables import Floats, TensorList
from compressed_optim.params import complex_pairs
from compressed_optim.params.placement import Placement

_checksums = WeakTensorKeyDictionary()


def checksum(mask: Tensor) -> int:
    """It reads a mask again only if that has been changed."""
    version = 0 if mask.is_inference() else mask._version
    if _checksums.get(mask, (None,))[0] != version:
        values = mask.detach().to("cpu", torch.float32).numpy()
        _checksums[mask] = version, zlib.crc32(values.tobytes() + repr(values.shape).encode())
    return int(_checksums[mask][1])


def any_in(groups: list[dict[str, Any]]) -> bool:
    return any(group.get("exp_avg_mask") is not None for group in groups)


class Masks:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._places: dict[int, tuple[int, Tensor]] = {}  # by tensor: a mask's checksum and zeros

    @contextmanager
    def holding(
        self, groups: list[dict[str, Any]], values: TensorList, decay: Floats
    ) -> Iterator[None]:
        """Whatever the block does to ``values``, masked coordinates end up only decayed."""
        held = []
        for group in groups:
            if (mask := group.get("exp_avg_mask")) is None:
                continue
            for number in map(self._placement.parameters.numbers.__getitem__, group["params"]):
                if (tensor := values.tensors[number]) is not None:
                    flat, places = tensor.view(-1), self._zeros_of(number, mask)
                    held.append((flat, places, flat[places] * decay[number]))
        yield
        for flat, places, decayed in held:
            flat.index_copy_(0, places, decayed)

    def _zeros_of(self, number: int, mask: Tensor) -> Tensor:
        placement, key = self._placement, checksum(mask)
        if number not in self._places or self._places[number][0] != key:
            parameter = placement.parameters.tensors[number]
            whole = complex_pairs.expanded((mask == 0).to(placement.device), parameter)
            self._places[number] = key, placement.shard_of(number, whole).nonzero().view(-1)
        return self._places[number][1]
