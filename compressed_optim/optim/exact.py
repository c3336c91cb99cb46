"""Exact AdamW on the mean gradient."""

import numpy as np

from compressed_optim.kernels.tables import Coefficients, Column, Scalars, Slices
from compressed_optim.optim.gradient_sum import GradientSum
from compressed_optim.optim.parameters import Hyperparameters, indices
from compressed_optim.optim.share import Share
from compressed_optim.optim.state_columns import StateColumns
from compressed_optim.optim.survey import Survey, clip_factor


class ExactRule:
    def __init__(self, share: Share) -> None:
        self._share = share
        self._columns = StateColumns(share)
        self._sum: GradientSum | None = None

    def step(self, grads: Column, survey: Survey, hyper: Hyperparameters, max_norm: float) -> None:
        share, present, peers = self._share, survey.present, self._share.peers.world_size
        for number in indices(present & ~share.holding("exp_avg")):
            for key in ("exp_avg", "exp_avg_sq"):
                share.states[number][key] = share.zeros(number)
        momentum, variance = map(self._columns.shaped, ("exp_avg", "exp_avg_sq"))
        steps = share.read("step", np.int64) + 1

        if peers == 1:
            total, arrivals = grads, iter([Slices.whole(grads.sizes, present)])
            scale = clip_factor(survey.sum_of_squares.sum(), max_norm)
        else:
            if self._sum is None or not np.array_equal(self._sum.present, present):
                self._sum = GradientSum(share, present)
            total, arrivals = self._sum.column, self._sum.all_reduce(grads, max_norm)
            scale = 1 / peers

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
        with share.writing(survey) as params:
            for slices in arrivals:
                share.kernels.adamw(slices, table, params, total, momentum, variance)
        share.write("step", steps, present)
