"""The exact sum of the peers' gradients."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.fusing import fuse
from compressed_optim.comm.transport import Pending, SumInParts
from compressed_optim.kernels.interface import SKETCH
from compressed_optim.kernels.tables import Column, Flags, Slices
from compressed_optim.optim.float_copies import make_room
from compressed_optim.optim.parameters import Floats, indices
from compressed_optim.optim.share import Share

FLOAT16_EXPONENT = 15  # sums stay below 2^15, half of where float16 ends


class _Bucket(NamedTuple):
    buffer: Tensor
    placed: Slices  # in the buffer
    slices: Slices
    numbers: list[int]


class GradientSum:
    """Room for the sum of the present gradients. Each rank's own are left alone.

    They travel in the optimizer's ``communication_dtype``, and are added in float32.
    """

    def __init__(self, share: Share, present: Flags) -> None:
        self.present, self._share = present, share
        self.clip: Tensor | None = None  # what the last sum was multiplied by, if anything
        self.norm: Tensor | None = None  # of that mean before it was clipped
        sizes, device = share.sizes, share.device
        self._buckets: list[_Bucket] = []
        views: list[Tensor | None] = [None] * len(sizes)
        for numbers in fuse({number: 4 * int(sizes[number]) for number in indices(present)}):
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
        share = self._share
        wanted = share.parameters.options["communication_dtype"]
        dtype = wanted if share.peers.world_size > 1 else None
        gains = self._float16_gains(grads, sum_of_squares) if dtype is torch.float16 else None
        sent: list[Pending] = []
        for bucket in self._buckets:
            share.kernels.collect(bucket.placed, grads, bucket.buffer.view(torch.uint8))
            if gains is not None:
                self._multiply(bucket, gains)
            if dtype is None or dtype is torch.float32:
                sent.append(share.peers.all_reduce(bucket.buffer))
            else:
                sent.append(SumInParts(share.peers, bucket.buffer, dtype))
        arrivals, self.clip = self._arrivals(sent, gains), None
        if max_norm:  # nothing can move until the whole norm is known
            arrivals = iter(list(arrivals))
            self.clip = self._clip_factor(max_norm, others)
        for bucket in arrivals:
            if self.clip is not None:
                bucket.buffer.mul_(self.clip.float())
            yield bucket.slices

    def _arrivals(self, sent: list[Pending], gains: Floats | None) -> Iterator[_Bucket]:
        for pending in sent:
            if isinstance(pending, SumInParts):
                pending.add_own_part()
        for bucket, pending in zip(self._buckets, sent, strict=True):
            pending.wait()
            if gains is not None:
                self._multiply(bucket, 1 / gains)
            yield bucket

    def _float16_gains(self, grads: Column, sum_of_squares: Floats | None) -> Floats:
        """For each tensor, the largest power of two that cannot make its sum overflow."""
        share = self._share
        if sum_of_squares is None:
            squares = share.kernels.survey(grads, seed=0)[:, SKETCH].contiguous()
            share.peers.all_reduce(squares).wait()
            sum_of_squares = squares.cpu().numpy().astype(np.float64) / share.peers.world_size
        unseen = share.sizes * float(np.finfo(np.float32).tiny)  # squares may have underflowed
        _, exponents = np.frexp(share.peers.world_size * np.sqrt(sum_of_squares + unseen))
        gains: Floats = np.ldexp(1.0, FLOAT16_EXPONENT - exponents)
        return gains

    def _multiply(self, bucket: _Bucket, factors: Floats) -> None:
        views = [self.column[number] for number in bucket.numbers]
        torch._foreach_mul_(views, factors[bucket.numbers].tolist())

    def _clip_factor(self, max_norm: float, others: Tensor | float) -> Tensor:
        """It stays on the device, which the step has waited for once already."""
        share = self._share
        squares = share.of_every_share(share.kernels.survey(self.column, seed=0))[:, :, SKETCH]
        norm = (squares.double().sum() + others).sqrt_().view(1) / share.peers.world_size
        self.norm = norm
        factor: Tensor = (max_norm / (norm + 1e-6)).clamp_(max=1)
        share.peers.broadcast(factor).wait()  # torch rounds differently on other processors
        return factor
