"""The two-stage exchange, and the pipeline that overlaps its buckets.

A stage is a generator that yields each collective it starts, and resumes once that has finished.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from compressed_optim.comm.layout import Bucket, Layout
from compressed_optim.comm.transport import Pending, Transport
from compressed_optim.kernels.tables import Flags, Slices

Stages = Iterator[Pending]


class Pipeline:
    """Starts each bucket in turn, so that one travels while the next is packed.

    Buckets advance in a fixed rotation, which keeps collectives in the same order on all ranks.
    """

    def __init__(self, buckets: Iterable[Stages]) -> None:
        self._waiting: deque[tuple[Pending, Stages]] = deque()
        for stages in buckets:
            self._resume(stages)

    def advance(self) -> None:
        """Take every bucket through one more stage."""
        for _ in range(len(self._waiting)):
            pending, stages = self._waiting.popleft()
            pending.wait()
            self._resume(stages)

    def finish(self) -> None:
        while self._waiting:
            self.advance()

    def _resume(self, stages: Stages) -> None:
        if (pending := next(stages, None)) is not None:
            self._waiting.append((pending, stages))


class Exchange:
    """A mean in two stages, with the buffers for one layout.

    Every rank sends each chunk to its owner, who averages it and shares the result. All ranks
    then decode the same bytes, so they agree to the last bit.
    """

    def __init__(self, layout: Layout, transport: Transport, device: torch.device) -> None:
        self.layout = layout
        self._transport = transport
        peers = transport.world_size
        self._buffers = [
            torch.zeros(2 * peers + 1, bucket.chunk_bytes, dtype=torch.uint8, device=device)
            for bucket in layout.buckets
        ]

    def start(
        self,
        encode: Callable[[Slices, Tensor], None],
        average: Callable[[Slices, Tensor, Tensor], None],
        decode: Callable[[Slices, Tensor], None],
        chosen: Flags | None = None,
    ) -> Pipeline:
        """Encode and send the chosen tensors. The others keep their place on the wire, unread."""
        transport, peers = self._transport, self._transport.world_size

        def stages(bucket: Bucket, buffer: Tensor) -> Stages:
            message, received, mean = buffer[:peers], buffer[peers:-1], buffer[-1]
            encode(bucket.everything, message.view(-1))
            yield transport.all_to_all(received, message)
            average(bucket.owned, received, mean)
            yield transport.all_gather(message, mean)
            decode(bucket.everything, message.view(-1))

        return Pipeline(
            stages(bucket if chosen is None else bucket.only(chosen), buffer)
            for bucket, buffer in zip(self.layout.buckets, self._buffers, strict=True)
        )
