"""Fuses full-precision tensors, so that collectives do not grow in number with them."""

from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")

FUSED_BYTES = 25 * 2**20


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
