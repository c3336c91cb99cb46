"""Fuses small tensors and cuts large ones, so that messages are few and of bounded size."""

from collections.abc import Iterator
from typing import TypeVar

from torch import Tensor

T = TypeVar("T")

FUSED_BYTES = 25 * 2**20
PIECE_BYTES = 2**20  # the most for which a rank waits at once, where it can cut a message


def fuse(nbytes: dict[T, int], limit: int | None = None) -> Iterator[list[T]]:
    """Runs of items that fill one collective each."""
    batch: list[T] = []
    filled = 0
    for item, size in nbytes.items():
        batch.append(item)
        filled += size
        if filled >= (limit or FUSED_BYTES):
            yield batch
            batch, filled = [], 0
    if batch:
        yield batch


def pieces(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    """Views of at most ``limit`` elements. They depend on its shape alone, not on its layout."""
    if tensor.numel() <= limit:
        yield from [tensor] if tensor.numel() else []
    elif rows := limit // tensor[0].numel():
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from pieces(row, limit)
