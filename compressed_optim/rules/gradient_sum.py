"""The exact sum of the replicas' gradients."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm import fusing
from compressed_optim.comm.group import Group
from compressed_optim.comm.pipeline import Collectives, Pipeline, Returning, sum_in_parts
from compressed_optim.comm.transports.base import Pending
from compressed_optim.kernels.interface import SKETCH
from compressed_optim.kernels.tables import Flags, Floats, Slices, TensorList, among, indices
from compressed_optim.kernels.wire import Ints
from compressed_optim.params.flat import make_room, room_needed
from compressed_optim.params.placement import Placement

SHORT_RANGE = torch.float16, torch.float8_e5m2
LARGEST_EXPONENT = 15  # their sums stay below 2^15, about half of where they end
BUCKETS = 16  # their edges are not DDP's, and small ones wait less for its next
SMALLEST_BUCKET = 2**20
STREAMED_SHARE = 8  # a streamed sum has room for one bucket in so many


def batches_of(sizes: Ints, chosen: Flags) -> list[list[int]]:
    """The tensors that share each bucket, in the order in which a backward pass finishes them."""
    nbytes = {number: 4 * int(sizes[number]) for number in reversed(indices(chosen))}
    limit = min(max(sum(nbytes.values()) // BUCKETS, SMALLEST_BUCKET), fusing.FUSED_BYTES)
    return list(fusing.fuse(nbytes, limit))


def _room(buckets: list[int]) -> int:
    """Two buckets keep the link busy, and are the least unless they could both be huge."""
    huge = max(sum(buckets) // STREAMED_SHARE, fusing.FUSED_BYTES // 4)
    least = 1 if sum(size > huge for size in buckets) > 1 else 2
    return min(max(len(buckets) // STREAMED_SHARE, least), len(buckets))


class Mean(NamedTuple):
    """The mean gradient is ``total`` times ``scale``."""

    total: TensorList
    scale: float
    # A bucket's slices may be read once it has finished: if streamed, only until the next begins.
    buckets: list[tuple[Iterable[Pending], Slices]]
    clip: Tensor | float = 1.0  # what clipping has multiplied it by
    norm: Tensor | None = None  # before that, if it was taken. A step need not wait for a GPU's.

    def arrive(self) -> Collectives:
        for travelling, _ in self.buckets:
            yield from travelling


class _Bucket(NamedTuple):
    buffer: Tensor
    placed: Slices  # in the buffer
    slices: Slices
    numbers: list[int]
    views: list[Tensor]
    narrow: Tensor | None  # room for it in the type that travels


class GradientSum:
    """Room for the sum of the present gradients. Each rank's own are left alone.

    They travel as ``dtype``, and are added in float32. ``batches`` says which share a bucket.
    A ``streamed`` sum has room for only a few buckets at a time, and so cannot tell its norm.
    """

    def __init__(
        self,
        placement: Placement,
        present: Flags,
        dtype: torch.dtype | None,
        streamed: bool,
        batches: list[list[int]] | None = None,
    ) -> None:
        self._placement, self._replicas = placement, placement.replicas
        self._asked = present.tobytes(), dtype, streamed
        self._dtype = dtype if dtype and self._replicas.world_size > 1 else torch.float32
        sizes, device = placement.sizes, placement.device
        self._buckets: list[_Bucket] = []
        self._sent: list[tuple[Pipeline, _Bucket]] = []
        self._gains: Floats | None = None
        views: list[Tensor | None] = [None] * len(sizes)
        asked = batches or batches_of(placement.parameters.sizes, present)
        batches = [sorted(number for number in batch if present[number]) for batch in asked]
        needed = [room_needed(sizes[numbers]) for numbers in batches]
        # By whole tensors, so that all ranks of a host choose alike.
        whole = [int(placement.parameters.sizes[batch].sum()) for batch in asked]
        self.streamed, self.room = streamed, _room(whole) if streamed else len(batches)
        memory = [
            torch.zeros(max(needed[first :: self.room]), dtype=torch.float32, device=device)
            for first in range(self.room)
        ]
        ranks, kept = self._replicas.world_size, streamed and self._dtype is not torch.float32
        narrow = [
            m.new_empty(2 * (len(m) + ranks), dtype=self._dtype) if kept else None for m in memory
        ]
        for index, numbers in enumerate(batches):
            buffer, placed = make_room(sizes, numbers, views, device, memory[index % self.room])
            slices = Slices.whole(sizes, among(numbers, len(sizes)))
            own = [view for number in numbers if (view := views[number]) is not None]
            self._buckets.append(
                _Bucket(buffer, placed, slices, numbers, own, narrow[index % self.room])
            )
        self._total = TensorList(views, sizes, torch.float32, device)

    def is_for(self, present: Flags, dtype: torch.dtype | None, streamed: bool) -> bool:
        return self._asked == (present.tobytes(), dtype, streamed)

    def start(self, grads: TensorList, sum_of_squares: Floats) -> Collectives:
        """Send what there is room for. ``sum_of_squares`` is that of the gradient statistics."""
        yield from self.discard()  # what a step that raised has left behind
        self.fit_to_range(sum_of_squares)
        for index in range(self.room):
            self.send(index, grads)

    def fit_to_range(self, sum_of_squares: Floats) -> None:
        """Send each tensor times the largest power of two that cannot make its sum overflow."""
        if self._dtype in SHORT_RANGE:
            unseen = self._placement.sizes * float(np.finfo(np.float32).tiny)  # squares underflow
            _, exponents = np.frexp(self._replicas.world_size * np.sqrt(sum_of_squares + unseen))
            self._gains = np.ldexp(1.0, LARGEST_EXPONENT - exponents)

    def send(self, index: int, grads: TensorList) -> None:
        """Start on one bucket."""
        bucket, stages = self._buckets[index], []
        if bucket.numbers:  # or this rank has no shard of them
            self._placement.kernels.collect(bucket.placed, grads, bucket.buffer.view(torch.uint8))
            stages = [_travel(bucket, self._replicas, self._dtype, self._gains)]
        self._sent.append((Pipeline(stages), bucket))

    def stream(self, grads: TensorList) -> Returning[Mean]:
        """Once its room is full. Each of the other buckets is sent when one has been read."""

        def travelling(index: int) -> Collectives:
            if index and index - 1 + self.room < len(self._buckets):
                self.send(index - 1 + self.room, grads)
            yield from self._sent[index][0]

        buckets = enumerate(self._buckets)
        return (yield from self.mean())._replace(
            buckets=[(travelling(index), bucket.slices) for index, bucket in buckets]
        )

    def mean(self, max_norm: float = 0.0, others: Tensor | float = 0.0) -> Returning[Mean]:
        """Once every bucket has been sent. ``others`` is the squared norm of any other sum."""
        if self._dtype is not torch.float32:  # all start their second stage before any is used
            for travelling, _ in self._sent:
                yield from travelling.advance()
        scale = 1 / self._replicas.world_size
        mean = Mean(self._total, scale, [(sent, bucket.slices) for sent, bucket in self._sent])
        if not max_norm:
            return mean
        yield from mean.arrive()  # nothing can move until the whole norm is known
        norm = (self._squares().sum() + others).sqrt_().view(1) / self._replicas.world_size
        clip: Tensor = (max_norm / (norm + 1e-6)).clamp_(max=1)
        yield self._replicas.broadcast(clip)  # torch rounds differently on other processors
        for _, bucket in self._sent:
            bucket.buffer.mul_(clip.float())
        return mean._replace(clip=clip, norm=norm)

    def discard(self) -> Collectives:
        """Let what was sent arrive, and forget it."""
        yield from (yield from self.mean()).arrive()
        self._sent = []

    def squared_norms(self) -> Returning[Tensor]:
        """Of each whole tensor's mean."""
        yield from (yield from self.mean()).arrive()
        squares = self._squares().sum(dim=0) / self._replicas.world_size**2
        yield self._replicas.broadcast(squares)  # as for the clip factor
        return squares

    def scale(self, factors: Floats) -> None:
        """Multiply each tensor's sum, which must have arrived."""
        for _, bucket in self._sent:
            _multiply(bucket, factors)

    def _squares(self) -> Tensor:
        own = self._placement.kernels.statistics(self._total, seed=0)
        return self._placement.shards.stack(own)[:, :, SKETCH].double()


def _travel(
    bucket: _Bucket, replicas: Group, dtype: torch.dtype, gains: Floats | None
) -> Collectives:
    if gains is not None:
        _multiply(bucket, gains)
    if dtype is torch.float32:
        yield replicas.all_reduce(bucket.buffer)
    else:
        yield from sum_in_parts(replicas, bucket.buffer, dtype, bucket.narrow)
    if gains is not None:
        _multiply(bucket, 1 / gains)


def _multiply(bucket: _Bucket, factors: Floats) -> None:
    if bucket.numbers:
        torch._foreach_mul_(bucket.views, factors[bucket.numbers].tolist())
