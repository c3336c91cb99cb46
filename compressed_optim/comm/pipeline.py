"""Generators that yield each collective they start, and the ways to drive them."""

from collections import deque
from collections.abc import Generator, Iterable
from typing import TypeVar

import torch
from torch import Tensor

from compressed_optim.comm.transports.base import Pending, Transport

T = TypeVar("T")

# It yields each collective that it has started, and is resumed once that has finished.
Returning = Generator[Pending, None, T]
Collectives = Returning[None]


def drive(collectives: Returning[T]) -> T:
    """Wait for each in turn, and return what the generator does."""
    while True:
        try:
            pending = next(collectives)
        except StopIteration as end:
            result: T = end.value
            return result
        pending.wait()


class Pipeline:
    """Starts each bucket in turn, so that one travels while the next is packed.

    ``yield from`` finishes it. Buckets advance in a fixed rotation, which keeps collectives in the
    same order on all ranks. The sum of two pipelines has the buckets of both, in one rotation.
    """

    def __init__(self, buckets: Iterable[Collectives] = (), payload: int = 0) -> None:
        self.payload = payload  # the bytes that this rank will have sent by the end
        self._waiting: deque[tuple[Pending, Collectives]] = deque()
        for stages in buckets:
            self._resume(stages)

    def __add__(self, other: "Pipeline") -> "Pipeline":
        both = Pipeline(payload=self.payload + other.payload)
        both._waiting = self._waiting + other._waiting
        return both

    def __iter__(self) -> Collectives:
        while self._waiting:
            yield from self.advance()

    def advance(self) -> Collectives:
        """Take every bucket through one more stage."""
        for _ in range(len(self._waiting)):
            pending, stages = self._waiting.popleft()
            yield pending
            self._resume(stages)

    def wait(self) -> None:
        drive(iter(self))

    def _resume(self, stages: Collectives) -> None:
        if (pending := next(stages, None)) is not None:
            self._waiting.append((pending, stages))


def sum_in_parts(
    transport: Transport, values: Tensor, dtype: torch.dtype, room: Tensor | None = None
) -> Collectives:
    """An all-reduce of flat ``values`` that travel as ``dtype``, which no transport need know.

    Each rank adds up a part, in the type of ``values`` and in rank order, and sends it to all.
    ``room`` is flat memory of that type, for twice ``values`` and twice the number of ranks.
    """
    ranks, count = transport.world_size, len(values)
    each = -(-count // ranks)
    room = values.new_empty(2 * ranks * each, dtype=dtype) if room is None else room
    parts, received = room[: 2 * ranks * each].view(2, ranks, each)
    flat = parts.view(-1)
    flat[:count], flat[count:] = values, 0
    yield transport.all_to_all(received.view(torch.uint8), parts.view(torch.uint8))
    own, *others = received
    total, widened = values[:each].copy_(own), values[each : 2 * each]
    widened = widened if len(widened) == each else torch.empty_like(total)
    for row in others:  # adding two types would allocate, if torch can do it at all
        total += row if row.dtype == total.dtype else widened.copy_(row)
    yield transport.all_gather(parts.view(torch.uint8), own.copy_(total).view(torch.uint8))
    values.copy_(flat[:count])
