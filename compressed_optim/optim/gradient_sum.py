"""The exact sum of the peers' gradients."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.fusing import fuse
from compressed_optim.kernels.interface import SKETCH
from compressed_optim.kernels.tables import Column, Flags, Slices
from compressed_optim.kernels.wire import FLOAT32
from compressed_optim.optim.parameters import indices
from compressed_optim.optim.share import Share

ALIGNMENT = 4  # elements: a GPU's widest loads need 16 bytes


class _Bucket(NamedTuple):
    buffer: Tensor
    placed: Slices  # in the buffer
    slices: Slices


class GradientSum:
    """Room for the sum of the present gradients. Each rank's own are left alone."""

    def __init__(self, share: Share, present: Flags) -> None:
        self.present, self._share = present, share
        sizes, device = share.sizes, share.device
        self._buckets: list[_Bucket] = []
        views: list[Tensor | None] = [None] * len(sizes)
        for numbers in fuse({number: 4 * int(sizes[number]) for number in indices(present)}):
            counts = sizes[numbers]
            padded = counts + -counts % ALIGNMENT
            starts = padded.cumsum() - padded
            buffer = torch.zeros(int(starts[-1] + counts[-1]), dtype=torch.float32, device=device)
            for number, start, count in zip(numbers, starts.tolist(), counts.tolist(), strict=True):
                views[number] = buffer.narrow(0, start, count)
            rows = np.stack([numbers, np.zeros_like(counts), counts, 4 * starts], axis=1)
            slices = Slices.whole(sizes, np.isin(np.arange(len(sizes)), numbers))
            self._buckets.append(_Bucket(buffer, Slices(rows, sizes, FLOAT32), slices))
        self.column = Column(views, sizes, torch.float32, device)

    def all_reduce(self, grads: Column, max_norm: float) -> Iterator[Slices]:
        """Yield the slices of each bucket as its sum arrives, with the mean clipped to a norm."""
        share, sent = self._share, []
        for bucket in self._buckets:
            share.kernels.collect(bucket.placed, grads, bucket.buffer.view(torch.uint8))
            sent.append(share.peers.all_reduce(bucket.buffer))
        factor = None
        if max_norm:  # nothing can move until the whole norm is known
            for pending in sent:
                pending.wait()
            factor = self._clip_factor(max_norm)
        for bucket, pending in zip(self._buckets, sent, strict=True):
            if factor is None:
                pending.wait()
            else:
                bucket.buffer.mul_(factor)
            yield bucket.slices

    def _clip_factor(self, max_norm: float) -> Tensor:
        """It stays on the device, which the step has waited for once already."""
        share = self._share
        squares = share.of_every_share(share.kernels.survey(self.column, seed=0))[:, :, SKETCH]
        norm = squares.double().sum().sqrt_().view(1) / share.peers.world_size
        factor = (max_norm / (norm + 1e-6)).clamp_(max=1).float()
        share.peers.broadcast(factor).wait()  # torch rounds differently on other processors
        return factor
