"""The two-stage exchange, with which one bit per element gives a mean on any number of ranks."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from compressed_optim.comm.buckets import Bucket
from compressed_optim.comm.pipeline import Collectives, Pipeline
from compressed_optim.comm.transports.base import Transport
from compressed_optim.kernels.jobs import Received
from compressed_optim.kernels.tables import Flags


class _Buffers(NamedTuple):
    message: Tensor  # first as this rank sends it, then as the owners share it
    chunks: Tensor  # the same memory, with a row per rank
    received: Tensor
    mean: Tensor

    @classmethod
    def within(cls, memory: Tensor, ranks: int) -> "_Buffers":
        chunks, received, mean = memory.view(2 * ranks + 1, -1).split_with_sizes([ranks, ranks, 1])
        return cls(chunks.view(-1), chunks, received, mean.view(-1))


def buffer_bytes(buckets: list[Bucket], ranks: int) -> list[int]:
    return [(2 * ranks + 1) * bucket.chunk_bytes for bucket in buckets]


class Exchange:
    """A mean in two stages, with the buffers for some buckets.

    Every rank sends each chunk to its owner, who averages it and shares the result. All ranks
    then decode the same bytes, so they agree to the last bit.
    """

    def __init__(
        self,
        buckets: list[Bucket],
        transport: Transport,
        device: torch.device,
        memory: Tensor | None = None,
    ) -> None:
        """Exchanges that never run side by side can share their ``memory``."""
        self.buckets, self._transport = buckets, transport
        sizes = buffer_bytes(buckets, transport.world_size)
        if memory is None:
            memory = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        self.payload = 2 * (transport.world_size - 1) * sum(b.chunk_bytes for b in buckets)
        parts = memory[: sum(sizes)].split_with_sizes(sizes)
        self._buffers = [_Buffers.within(part, transport.world_size) for part in parts]

    def start(
        self,
        encode: Callable[[Bucket, Tensor], None],
        average: Callable[[Bucket, Tensor, Received], None],
        decode: Callable[[Bucket, Tensor], None],
        chosen: Flags | None = None,
    ) -> Pipeline:
        """Encode and send the chosen tensors. The others keep their place on the wire, unread."""

        def encoded(bucket: Bucket, buffers: _Buffers) -> Collectives:
            encode(bucket, buffers.message)  # out here, or the stages would keep gradients alive
            return stages(bucket, buffers)

        def stages(bucket: Bucket, buffers: _Buffers) -> Collectives:
            message, chunks, received, mean = buffers
            yield self._transport.all_to_all(received, chunks)
            average(bucket, mean, Received(received, self._transport.rank))
            yield self._transport.all_gather(chunks, mean)
            decode(bucket, message)

        for buffers in self._buffers:
            self._transport.expect(buffers.received)
            # An owner's mean replaces the chunk that was sent to it, which by then has arrived.
            self._transport.expect(buffers.chunks)
        started = (
            encoded(bucket if chosen is None else bucket.only(chosen), buffers)
            for bucket, buffers in zip(self.buckets, self._buffers, strict=True)
        )
        return Pipeline(started, self.payload)
