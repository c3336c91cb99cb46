"""LAMB's trust ratio, which sizes each tensor's step by the tensor's own norm."""

import numpy as np
import torch
from torch import Tensor

from compressed_optim.kernels.interface import SKETCH
from compressed_optim.kernels.tables import Coefficients, Column, Scalars, upload
from compressed_optim.optim.parameters import Floats, Hyperparameters, indices
from compressed_optim.optim.share import Share
from compressed_optim.optim.state_columns import StateColumns
from compressed_optim.optim.survey import Survey

MEMORY = 0.9
_SQUARES, _POWER = SKETCH, SKETCH + 1


class Trust:
    """``clip(|p| / |u + weight_decay·p|, min_coeff, max_coeff)``, or 1 if either norm is zero.

    The norm of a compressed ``u`` includes the compression's noise, which would shorten the steps.
    So compressed steps follow a sketch of the momentum as it would be uncompressed. The sketch is
    linear, and its signs are fixed, so each step's share of it can ride on the survey.
    """

    def __init__(self, share: Share) -> None:
        self._share, self._columns = share, StateColumns(share)
        self._seed = share.local_rank
        self.last: list[float] = []

    def of_exact_step(
        self,
        survey: Survey,
        hyper: Hyperparameters,
        scalars: Scalars[Floats],
        params: Column,
        grads: Column,
        momentum: Column,
        variance: Column,
    ) -> Floats:
        share, present = self._share, survey.present
        steps = share.read("step") + 1
        unit = scalars._replace(lr=1 / hyper.correction(hyper.beta1, steps), l2=hyper.weight_decay)
        direction = share.kernels.survey_adamw(
            Coefficients(unit), params, grads, momentum, variance, self._seed
        )
        squares = share.kernels.survey(params, self._seed)[:, SKETCH:]
        sums = share.of_every_share(torch.cat([direction, squares], dim=1)).cpu().double().numpy()
        own = sums[share.local_rank]
        share.write("update_sketch", own[:, :SKETCH], present)  # for the first compressed step
        share.write("update_power", own[:, SKETCH], present)
        return self._ratio(sums[:, :, -1].sum(0), sums[:, :, SKETCH].sum(0), survey, hyper)

    def extras(self, grads: Column, scalars: Scalars[Floats]) -> Tensor:
        """For the survey: this peer's normalised gradient, and what it knows of each norm."""
        share, run = self._share, self._share.kernels
        variance = self._columns.shaped("exp_avg_sq")
        denominator = self._columns.shaped("denominator", torch.bfloat16)
        sketch = run.survey_update(Coefficients(scalars), grads, variance, denominator, self._seed)
        trained = [p.requires_grad or p.grad is not None for p in share.parameters.tensors]
        squares = run.survey(share.reading(np.array(trained)), self._seed)[:, SKETCH:]
        power = upload(self._power().astype(np.float32)[:, None], squares.device)
        return torch.cat([sketch[:, :SKETCH], squares, power], dim=1)

    def of_compressed_step(self, survey: Survey, hyper: Hyperparameters, clip: float) -> Floats:
        share = self._share
        known = survey.present & share.holding("denominator")
        sketch = np.zeros((len(known), SKETCH))
        for number in indices(known):
            sketch[number] = share.states[number].get("update_sketch", 0.0)
        fresh = clip * survey.extras[share.local_rank, :, :SKETCH]
        sketch += (1 - hyper.beta1[:, None]) * (fresh - sketch)
        power = self._power()
        share.write("update_sketch", sketch, known)
        share.write("update_power", power + (1 - MEMORY) * ((sketch**2).sum(1) - power), known)
        # From the survey alone, which even a rank with no slice of a tensor has.
        squares, power = survey.extras[:, :, [_SQUARES, _POWER]].sum(axis=0).T
        return self._ratio(squares, power + hyper.weight_decay**2 * squares, survey, hyper)

    def _power(self) -> Floats:
        """A tensor with no history counts as in Adam's first step, where each entry is 1 or -1."""
        share = self._share
        return np.where(share.holding("update_power"), share.read("update_power"), share.sizes)

    def _ratio(self, squares: Floats, power: Floats, survey: Survey, h: Hyperparameters) -> Floats:
        usable = (squares > 0) & (power > 0)
        with np.errstate(divide="ignore", invalid="ignore"):
            clipped = np.fmin(np.fmax(np.sqrt(squares / power), h.min_coeff), h.max_coeff)
        self.last += [1.0] * (len(usable) - len(self.last))
        ratio = np.where(usable, clipped, 1.0)
        self.last = np.where(survey.stepping, ratio, self.last).tolist()
        return ratio
