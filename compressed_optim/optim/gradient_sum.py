"""The exact sum of the peers' gradients."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm import fusing
from compressed_optim.comm.transport import Pending, SumInParts
from compressed_optim.kernels.interface import SKETCH
from compressed_optim.kernels.tables import Column, Flags, Slices
from compressed_optim.kernels.wire import Ints
from compressed_optim.optim.float_copies import make_room
from compressed_optim.optim.parameters import Floats, indices
from compressed_optim.optim.share import Share

FLOAT16_EXPONENT = 15  # sums stay below 2^15, half of where float16 ends
BUCKETS = 16  # their edges are not DDP's, and small ones wait less for its next
SMALLEST_BUCKET = 2**20


def batches_of(sizes: Ints, chosen: Flags) -> list[list[int]]:
    """The tensors that share each bucket, in the order in which a backward pass finishes them."""
    nbytes = {number: 4 * int(sizes[number]) for number in reversed(indices(chosen))}
    limit = min(max(sum(nbytes.values()) // BUCKETS, SMALLEST_BUCKET), fusing.FUSED_BYTES)
    return list(fusing.fuse(nbytes, limit))


class _Bucket(NamedTuple):
    buffer: Tensor
    placed: Slices  # in the buffer
    slices: Slices
    numbers: list[int]


class GradientSum:
    """Room for the sum of the present gradients. Each rank's own are left alone.

    They travel in the optimizer's ``communication_dtype``, and are added in float32.
    """

    def __init__(
        self, share: Share, present: Flags, batches: list[list[int]] | None = None
    ) -> None:
        """``batches`` says which tensors share a bucket."""
        self.present, self._share = present, share
        self.clip: Tensor | None = None  # what the last sum was multiplied by, if anything
        self.norm: Tensor | None = None  # of that mean before it was clipped
        sizes, device = share.sizes, share.device
        self._buckets: list[_Bucket] = []
        views: list[Tensor | None] = [None] * len(sizes)
        self._sent: list[tuple[_Bucket, Pending | None]] = []  # None once it has arrived
        self._gains: Floats | None = None
        for batch in batches or batches_of(share.parameters.sizes, present):
            numbers = sorted(number for number in batch if present[number])
            buffer, placed = make_room(sizes, numbers, views, device)
            slices = Slices.whole(sizes, np.isin(np.arange(len(sizes)), numbers))
            self._buckets.append(_Bucket(buffer, placed, slices, numbers))
        self.column = Column(views, sizes, torch.float32, device)

    def all_reduce(
        self,
        grads: Column,
        max_norm: float,
        sum_of_squares: Floats | None = None,
        others: Tensor | float = 0.0,
    ) -> Iterator[Slices]:
        """Yield the slices of each bucket as its sum arrives, with the mean clipped to a norm.

        Args:
            sum_of_squares: The survey's, which saves float16 a pass and a wait.
            others: The squared norm of the sum of any other gradients that count in the norm.
        """
        self.discard()  # what a step that raised has left behind would be applied twice
        if self._dtype is torch.float16 and sum_of_squares is None:
            squares = self._share.kernels.survey(grads, seed=0)[:, SKETCH].contiguous()
            self._share.peers.all_reduce(squares).wait()
            sum_of_squares = squares.cpu().numpy().astype(np.float64) / self._share.peers.world_size
        if sum_of_squares is not None:
            self.fit_to_float16(sum_of_squares)
        for index in range(len(self._buckets)):
            self.send(index, grads)
        return self.arrivals(max_norm, others)

    def fit_to_float16(self, sum_of_squares: Floats) -> None:
        """Send each tensor times the largest power of two that cannot make its sum overflow."""
        if self._dtype is torch.float16:
            share = self._share
            unseen = share.sizes * float(np.finfo(np.float32).tiny)  # squares may have underflowed
            _, exponents = np.frexp(share.peers.world_size * np.sqrt(sum_of_squares + unseen))
            self._gains = np.ldexp(1.0, FLOAT16_EXPONENT - exponents)

    def send(self, index: int, grads: Column) -> None:
        """Start on one bucket."""
        share, bucket = self._share, self._buckets[index]
        if not bucket.numbers:  # this share has no slice of them
            return
        share.kernels.collect(bucket.placed, grads, bucket.buffer.view(torch.uint8))
        if self._gains is not None:
            self._multiply(bucket, self._gains)
        if self._dtype is torch.float32:
            self._sent.append((bucket, share.peers.all_reduce(bucket.buffer)))
        else:
            self._sent.append((bucket, SumInParts(share.peers, bucket.buffer, self._dtype)))

    def arrivals(self, max_norm: float, others: Tensor | float = 0.0) -> Iterator[Slices]:
        """The rest of ``all_reduce``, once every bucket has been sent."""
        arrivals, self.clip = self._arrivals(), None
        if max_norm:  # nothing can move until the whole norm is known
            arrivals = iter(list(arrivals))
            self.clip = self._clip_factor(max_norm, others)
        for bucket in arrivals:
            if self.clip is not None:
                bucket.buffer.mul_(self.clip.float())
            yield bucket.slices

    def discard(self) -> None:
        """Wait for what was sent, which nothing will read."""
        list(self._arrivals())

    def squared_norms(self) -> Tensor:
        """Of each whole tensor's sum. It waits for that, which ``arrivals`` can still yield."""
        self._sent = [(bucket, None) for bucket in self._arrivals()]
        return self._squares().sum(dim=0)

    def scale(self, factors: Floats) -> None:
        """Multiply each tensor's sum, which must have arrived."""
        for bucket, _ in self._sent:
            self._multiply(bucket, factors)

    @property
    def _dtype(self) -> torch.dtype:
        wanted: torch.dtype | None = self._share.parameters.options["communication_dtype"]
        return wanted if wanted and self._share.peers.world_size > 1 else torch.float32

    def _arrivals(self) -> Iterator[_Bucket]:
        sent, self._sent = self._sent, []
        for _, pending in sent:
            if isinstance(pending, SumInParts):
                pending.add_own_part()
        for bucket, pending in sent:
            if pending is not None:
                pending.wait()
                if self._gains is not None:
                    self._multiply(bucket, 1 / self._gains)
            yield bucket

    def _squares(self) -> Tensor:
        rows = self._share.of_every_share(self._share.kernels.survey(self.column, seed=0))
        return rows[:, :, SKETCH].double()

    def _multiply(self, bucket: _Bucket, factors: Floats) -> None:
        views = [self.column[number] for number in bucket.numbers]
        torch._foreach_mul_(views, factors[bucket.numbers].tolist())

    def _clip_factor(self, max_norm: float, others: Tensor | float) -> Tensor:
        """It stays on the device, which the step has waited for once already."""
        share = self._share
        norm = (self._squares().sum() + others).sqrt_().view(1) / share.peers.world_size
        self.norm = norm
        factor: Tensor = (max_norm / (norm + 1e-6)).clamp_(max=1)
        share.peers.broadcast(factor).wait()  # torch rounds differently on other processors
        return factor
