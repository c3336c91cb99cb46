"""Exact AdamW on the mean gradient."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.fusing import fuse
from compressed_optim.comm.transport import Transport
from compressed_optim.kernels.interface import SKETCH, Kernels
from compressed_optim.kernels.tables import Coefficients, Column, Flags, Scalars, Slices
from compressed_optim.optim.parameters import Hyperparameters, Parameters, indices
from compressed_optim.optim.state_columns import StateColumns
from compressed_optim.optim.survey import Survey, clip_factor


class ExactRule:
    def __init__(self, parameters: Parameters, kernels: Kernels, transport: Transport) -> None:
        self._parameters, self._kernels, self._transport = parameters, kernels, transport
        self._columns = StateColumns(parameters)
        self._sum: _GradientSum | None = None

    def step(self, grads: Column, survey: Survey, hyper: Hyperparameters, max_norm: float) -> None:
        parameters, present, peers = self._parameters, survey.present, self._transport.world_size
        for number in indices(present & ~parameters.holding("exp_avg")):
            for key in ("exp_avg", "exp_avg_sq"):
                parameters.states[number][key] = parameters.zeros(number)
        momentum, variance = map(self._columns.shaped, ("exp_avg", "exp_avg_sq"))
        steps = parameters.read("step", np.int64) + 1

        if peers == 1:
            total, arrivals = grads, iter([Slices.whole(grads.sizes, present)])
            squared_norm = survey.sum_of_squares.sum()
        else:
            if self._sum is None or not np.array_equal(self._sum.present, present):
                self._sum = _GradientSum(parameters, present)
            total, arrivals = self._sum.column, self._sum.all_reduce(grads, self._transport)
            squared_norm = 0.0
            if max_norm:  # nothing can move until the whole norm is known
                arrivals = iter(list(arrivals))
                squares = self._kernels.survey(total, seed=0).cpu().numpy()[:, SKETCH]
                squared_norm = squares.sum(dtype=np.float64) / peers**2

        scale = clip_factor(squared_norm, max_norm) / peers
        scalars = Scalars(
            beta1=hyper.beta1,
            momentum_gain=(1 - hyper.beta1) * scale,
            beta2=hyper.beta2,
            variance_gain=(1 - hyper.beta2) * scale**2,
            variance_scale=1 / (1 - hyper.beta2**steps),
            share=np.ones(len(steps)),
            eps=hyper.eps,
            decay=1 - hyper.lr * hyper.weight_decay,
            lr=hyper.lr / (1 - hyper.beta1**steps),
        )
        table = Coefficients(scalars)
        with parameters.writing(present) as params:
            for slices in arrivals:
                self._kernels.adamw(slices, table, params, total, momentum, variance)
        parameters.write("step", steps, present)


class _Bucket(NamedTuple):
    buffer: Tensor
    numbers: list[int]
    slices: Slices


class _GradientSum:
    """Room for the sum over ranks of the present gradients. Each rank's own are left alone."""

    def __init__(self, parameters: Parameters, present: Flags) -> None:
        self.present = present
        sizes, device = parameters.sizes, parameters.device
        self._buckets: list[_Bucket] = []
        views: list[Tensor | None] = [None] * len(parameters)
        for numbers in fuse({number: 4 * int(sizes[number]) for number in indices(present)}):
            buffer = torch.empty(int(sizes[numbers].sum()), dtype=torch.float32, device=device)
            for number, view in zip(numbers, buffer.split(sizes[numbers].tolist()), strict=True):
                views[number] = view
            members = np.isin(np.arange(len(sizes)), numbers)
            self._buckets.append(_Bucket(buffer, numbers, Slices.whole(sizes, members)))
        self.column = Column(views, sizes, torch.float32, device)

    def all_reduce(self, grads: Column, transport: Transport) -> Iterator[Slices]:
        """Send every bucket, and yield the slices of each as its sum arrives."""
        sent = []
        for bucket in self._buckets:
            parts = [
                bucket.buffer.new_zeros(int(grads.sizes[number]))
                if (grad := grads.tensors[number]) is None
                else grad.view(-1)
                for number in bucket.numbers
            ]
            torch.cat(parts, out=bucket.buffer)
            sent.append(transport.all_reduce(bucket.buffer))
        for bucket, pending in zip(self._buckets, sent, strict=True):
            pending.wait()
            yield bucket.slices
