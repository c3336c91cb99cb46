"""Exact steps on the mean of dense gradients."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from compressed_optim.kernels.tables import Coefficients, Column, Scalars, Slices
from compressed_optim.optim.early_sum import EarlySum
from compressed_optim.optim.gradient_sum import GradientSum
from compressed_optim.optim.parameters import Floats, Hyperparameters, State, indices
from compressed_optim.optim.run import Run
from compressed_optim.optim.share import Share
from compressed_optim.optim.state_columns import StateColumns
from compressed_optim.optim.survey import Survey, clip_factor
from compressed_optim.optim.trust import Trust

MOMENTS = "exp_avg", "exp_avg_sq"
MAXIMUM = "max_exp_avg_sq"
# Coefficients hold a clip factor's square and its inverse. A smaller one goes into the gradients.
SMALLEST_FOLDED_CLIP = 2.0**-30


class ExactUpdate:
    """Adam, or with ``trust`` LAMB, for the tensors that a survey says are present."""

    def __init__(self, run: Run, trust: Trust | None = None) -> None:
        self._run, self._share, self._trust = run, run.share, trust
        self._columns = StateColumns(run.share)
        self._sum: GradientSum | None = None

    def step(
        self,
        grads: Column,
        survey: Survey,
        hyper: Hyperparameters,
        clip: float | None = None,
        others: Tensor | float = 0.0,
        early: EarlySum | None = None,
    ) -> Tensor | float:
        """Returns what the mean gradient was clipped by.

        Args:
            clip: Scales the gradients, where the caller knows more of them than the survey.
            others: The squared norm of the sum of any other gradients that count in the norm.
            early: What may have sent the gradients already.
        """
        share, present = self._share, survey.present
        momentum, maximum = self._columns.shaped("exp_avg"), self._columns.shaped(MAXIMUM)
        if unready := indices(present & (~momentum.held | (maximum.held != hyper.amsgrad))):
            for number in unready:
                prepare(share.states[number], share, number, amsgrad=bool(hyper.amsgrad[number]))
            momentum, maximum = self._columns.shaped("exp_avg"), self._columns.shaped(MAXIMUM)
        moments = momentum, self._columns.shaped("exp_avg_sq")
        steps = share.read("step", np.int64) + 1
        others = others + survey.ignored_squares * share.peers.world_size**2
        summed: GradientSum | None
        if early and early.applies:
            summed, folded = early.take(survey), 1.0
            arrivals = summed.arrivals(self._run.max_norm, others)
        else:
            summed, arrivals, folded = self._add_up(grads, survey, clip, others)
        total = summed.column if summed else grads
        scale = folded / share.peers.world_size
        scalars = adam_scalars(hyper, steps, scale)
        with share.writing(survey, fused=True) as params:
            if self._trust:
                arrivals = iter(list(arrivals))  # a ratio needs all of its tensor
                values = params if params.mirror is None else share.reading(present)
                ratio = self._trust.of_exact_step(survey, hyper, scalars, values, total, *moments)
                scalars = adam_scalars(hyper._replace(lr=hyper.lr * ratio), steps, scale)
            table = Coefficients(scalars)
            for slices in arrivals:
                share.kernels.adamw(slices.only(present), table, params, total, *moments, maximum)
        share.write("step", steps, present)
        if summed is None or summed.clip is None:
            return folded
        self._run.grad_norm = summed.norm
        return summed.clip

    def _add_up(
        self, grads: Column, survey: Survey, clip: float | None, others: Tensor | float
    ) -> tuple[GradientSum | None, Iterator[Slices], float]:
        """The sum, unless ``grads`` will do; its slices as they arrive; the clipping it lacks."""
        share, present = self._share, survey.present
        max_norm = self._run.max_norm if clip is None else 0.0
        folded = 1.0 if clip is None else clip
        if share.peers.world_size == 1:
            factor = clip_factor(survey.mean_squared_norms.sum() + float(others), max_norm)
            if factor >= SMALLEST_FOLDED_CLIP:
                return None, iter([Slices.whole(grads.sizes, present)]), folded * factor
        if self._sum is None or not np.array_equal(self._sum.present, present):
            self._sum = GradientSum(share, present)
        arrivals = self._sum.all_reduce(grads, max_norm, survey.sum_of_squares, others)
        return self._sum, arrivals, folded


def prepare(
    state: State, share: Share, number: int, dtype: torch.dtype = torch.float32, *, amsgrad: bool
) -> None:
    """Give a tensor the state that its next step needs, and no more."""
    if "exp_avg" not in state:
        state.update({key: share.zeros(number, dtype) for key in MOMENTS})
    if not amsgrad:
        state.pop(MAXIMUM, None)
    elif MAXIMUM not in state:
        state[MAXIMUM] = share.zeros(number, dtype).copy_(state["exp_avg_sq"])


def as_adam(hyper: Hyperparameters, steps: np.ndarray) -> Hyperparameters:
    """The rate and ``eps`` with which Adam takes AdamScale's step."""
    if not hyper.new_param_scale.any():
        return hyper
    power = hyper.beta2**steps
    boost = np.minimum(1 / (1 - np.sqrt(power)), hyper.new_param_scale)
    return hyper._replace(lr=hyper.lr * boost, eps=hyper.eps / np.sqrt(1 - power))


def adam_scalars(hyper: Hyperparameters, steps: np.ndarray, scale: float) -> Scalars[Floats]:
    """For each tensor's step number, and gradients that are yet to be multiplied by ``scale``."""
    hyper = as_adam(hyper, steps)
    l2 = hyper.weight_decay * hyper.l2_decay
    return Scalars(
        beta1=hyper.beta1,
        momentum_gain=(1 - hyper.beta1) * scale,
        beta2=hyper.beta2,
        variance_gain=(1 - hyper.beta2) * scale**2,
        variance_scale=1 / hyper.correction(hyper.beta2, steps),
        eps=hyper.eps * (1 - hyper.eps_inside_sqrt),
        inner_eps=hyper.eps * hyper.eps_inside_sqrt,
        decay=1 - hyper.lr * (hyper.weight_decay - l2),
        lr=hyper.lr / hyper.correction(hyper.beta1, steps),
        l2=l2 / (scale or 1),
    )
