"""Exact steps on the mean gradient."""

from collections.abc import Iterator

import numpy as np

from compressed_optim.kernels.tables import Coefficients, Column, Flags, Scalars, Slices
from compressed_optim.optim.gradient_sum import GradientSum
from compressed_optim.optim.parameters import Floats, Hyperparameters, indices
from compressed_optim.optim.rule import Rule
from compressed_optim.optim.run import Run
from compressed_optim.optim.state_columns import StateColumns
from compressed_optim.optim.survey import Survey, clip_factor
from compressed_optim.optim.trust import Trust


class ExactRule(Rule):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._update = ExactUpdate(run)

    def step(self) -> Flags:
        run, hyper = self.run, self.run.hyperparameters()
        grads, survey = run.survey(hyper)
        if survey.usable:
            run.share.bind(run.state, survey.present)
            self._update.step(grads, survey, run.eased(hyper))
            run.progress.step += 1
        return survey.stepping


class ExactUpdate:
    """AdamW, or with ``trust`` LAMB, for the tensors that a survey says are present."""

    def __init__(self, run: Run, trust: Trust | None = None) -> None:
        self._run, self._share, self._trust = run, run.share, trust
        self._columns = StateColumns(run.share)
        self._sum: GradientSum | None = None

    def step(
        self, grads: Column, survey: Survey, hyper: Hyperparameters, clip: float | None = None
    ) -> None:
        """``clip`` scales the gradients, where the caller knows more of them than the survey."""
        share, present = self._share, survey.present
        for number in indices(present & ~share.holding("exp_avg")):
            for key in ("exp_avg", "exp_avg_sq"):
                share.states[number][key] = share.zeros(number)
        moments = self._columns.shaped("exp_avg"), self._columns.shaped("exp_avg_sq")
        maximum = self._columns.shaped("max_exp_avg_sq")
        steps = share.read("step", np.int64) + 1
        total, arrivals, scale = self._add_up(grads, survey, clip)
        scalars = adam_scalars(hyper, steps, scale)
        with share.writing(survey) as params:
            if self._trust:
                arrivals = iter(list(arrivals))  # a ratio needs all of its tensor
                ratio = self._trust.of_exact_step(survey, hyper, scalars, params, total, *moments)
                scalars = adam_scalars(hyper._replace(lr=hyper.lr * ratio), steps, scale)
            table = Coefficients(scalars)
            for slices in arrivals:
                share.kernels.adamw(slices, table, params, total, *moments, maximum)
        share.write("step", steps, present)

    def _add_up(
        self, grads: Column, survey: Survey, clip: float | None
    ) -> tuple[Column, Iterator[Slices], float]:
        """The sum of the gradients, its slices as they arrive, and what makes it a clipped mean."""
        share, present = self._share, survey.present
        max_norm = self._run.options["max_grad_norm"] if clip is None else 0.0
        if share.peers.world_size == 1:
            scale = clip_factor(survey.sum_of_squares.sum(), max_norm)
            return grads, iter([Slices.whole(grads.sizes, present)]), scale
        if self._sum is None or not np.array_equal(self._sum.present, present):
            self._sum = GradientSum(share, present)
        scale = (1.0 if clip is None else clip) / share.peers.world_size
        return self._sum.column, self._sum.all_reduce(grads, max_norm), scale


def adam_scalars(hyper: Hyperparameters, steps: np.ndarray, scale: float) -> Scalars[Floats]:
    """For each tensor's step number, and gradients that are yet to be multiplied by ``scale``."""
    return Scalars(
        beta1=hyper.beta1,
        momentum_gain=(1 - hyper.beta1) * scale,
        beta2=hyper.beta2,
        variance_gain=(1 - hyper.beta2) * scale**2,
        variance_scale=1 / hyper.correction(hyper.beta2, steps),
        eps=hyper.eps * (1 - hyper.eps_inside_sqrt),
        inner_eps=hyper.eps * hyper.eps_inside_sqrt,
        decay=1 - hyper.lr * hyper.weight_decay,
        lr=hyper.lr / hyper.correction(hyper.beta1, steps),
    )
