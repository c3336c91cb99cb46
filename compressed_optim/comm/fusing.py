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


def broadcast(
    tensors: Iterable[Tensor],
    transport: Transport,
    *,
    source: int = 0,
    device: torch.device | None = None,
) -> None:
    """Give tensors the values of rank ``source``. They travel on ``device``, or on their own."""
    if transport.world_size == 1:
        return
    for batch in fuse({tensor: tensor.nbytes for tensor in tensors if tensor.numel()}):
        # As bytes, because frozen parameters may be of any type.
        fused = torch.cat([_as_bytes(p).to(device) for p in batch])
        if source:  # a transport broadcasts only from rank 0, but a sum of bytes and zeros is exact
            summed = fused.float().mul_(transport.rank == source)
            transport.all_reduce(summed).wait()
            fused = summed.byte()
        else:
            transport.broadcast(fused).wait()
        if transport.rank != source:
            for p, part in zip(batch, fused.split([p.nbytes for p in batch]), strict=True):
                p.detach().copy_(part.clone().view(p.dtype).view(p.shape))


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
