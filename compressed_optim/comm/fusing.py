"""Fuses full-precision tensors, so that collectives do not grow in number with them."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from compressed_optim.comm.transport import Transport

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


def broadcast(tensors: Iterable[Tensor], transport: Transport) -> None:
    """Give tensors rank 0's values."""
    if transport.world_size > 1:
        for batch in fuse({tensor: tensor.nbytes for tensor in tensors if tensor.numel()}):
            _broadcast_fused(batch, transport)


def _broadcast_fused(tensors: list[Tensor], transport: Transport) -> None:
    # As bytes, because frozen parameters may be of any type.
    fused = torch.cat([_as_bytes(p) for p in tensors])
    transport.broadcast(fused).wait()
    if transport.rank:
        for p, part in zip(tensors, fused.split([p.nbytes for p in tensors]), strict=True):
            p.detach().copy_(part.clone().view(p.dtype).view(p.shape))


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
