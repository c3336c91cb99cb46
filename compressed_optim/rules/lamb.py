"""LAMB's trust ratio, which sizes each tensor's step by the tensor's own norm."""

from typing import Self

import numpy as np
import torch
from pydantic import model_validator
from torch import Tensor

from compressed_optim.comm.pipeline import Collectives, Returning
from compressed_optim.kernels.interface import SKETCH
from compressed_optim.kernels.reference import ReferenceKernels
from compressed_optim.kernels.tables import Coefficients, Floats, TensorList, indices, upload
from compressed_optim.params.flat import arranged
from compressed_optim.params.fsdp import FsdpPlacement
from compressed_optim.params.placement import Placement
from compressed_optim.rules.adam import MOMENTS, CompressedGroup, Hyperparameters
from compressed_optim.rules.base import Purpose, of_tensor
from compressed_optim.rules.delayed import DelayedOptions, DelayedRule
from compressed_optim.rules.exact import adam_scalars
from compressed_optim.rules.grad_stats import GradStats
from compressed_optim.rules.gradient_sum import Mean
from compressed_optim.rules.options import Checked, NonNegative, option
from compressed_optim.rules.spec import Entry, Snapshot

MEMORY = 0.9
_SQUARES, _POWER = SKETCH, SKETCH + 1


class TrustBounds(Checked):
    max_coeff: NonNegative = option(10.0, "The largest trust ratio")
    min_coeff: NonNegative = option(0.01, "The smallest trust ratio")

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        return self.require_ordered("min_coeff", "max_coeff")


class LambOptions(TrustBounds, DelayedOptions):
    pass


class LambGroup(TrustBounds, CompressedGroup):
    pass


class LambRule(DelayedRule):
    """``clip(|p| / |u + weight_decay·p|, min_coeff, max_coeff)``, or 1 if either norm is zero.

    The norm of a compressed ``u`` includes the compression's noise, which would shorten the steps.
    So compressed steps follow a sketch of the momentum as it would be uncompressed. The sketch is
    linear, and its signs are fixed, so each step's part of it can ride on the gradient statistics.
    """

    options: LambOptions
    group_options: LambGroup
    streams_sums = False
    state_spec = {
        "update_sketch": Entry("sketch", "replicated", "sometimes"),
        "update_power": Entry("sum", "replicated", "sometimes"),
    }

    def setup(self) -> None:
        super().setup()
        self._seed = self.placement.shards.rank
        self._last: list[float] = []

    def trust_ratios(self) -> list[float]:
        return list(self._last)

    def for_exact_step(
        self, params: TensorList, mean: Mean, stats: GradStats, hyper: Hyperparameters
    ) -> Returning[Hyperparameters]:
        yield from mean.arrive()  # a ratio needs all of its tensor
        state, kernels, steps = self.state, self.kernels, self.state.read("step", np.int64) + 1
        values = params if params.mirror is None else self.placement.reading(stats.present)
        unit = adam_scalars(hyper, steps, mean.scale)._replace(
            lr=1 / hyper.correction(hyper.beta1, steps), l2=hyper.weight_decay
        )
        momentum, variance = map(state.tensors, MOMENTS)
        direction = kernels.adamw_statistics(
            Coefficients(unit), values, mean.total, momentum, variance, self._seed
        )
        rows = torch.cat([direction, kernels.statistics(values, self._seed)[:, SKETCH:]], dim=1)
        sums = self.placement.shards.stack(rows).cpu().double().numpy()
        own = sums[self.placement.shards.rank]
        # For the first compressed step.
        state.write("update_sketch", own[:, :SKETCH], stats.present)
        state.write("update_power", own[:, SKETCH], stats.present)
        return self._trusting(hyper, sums[:, :, -1].sum(0), sums[:, :, SKETCH].sum(0), stats)

    def compressed_step(
        self, grads: TensorList, stats: GradStats, hyper: Hyperparameters, clip: float
    ) -> Collectives:
        state = self.state
        known = stats.present & state.holding("denominator")
        sketch = np.zeros((len(known), SKETCH))
        for number in indices(known):
            sketch[number] = state[number].get("update_sketch", 0.0)
        fresh = clip * stats.extras[self.placement.shards.rank, :, :SKETCH]
        sketch += hyper.momentum_gain(state.read("step") + 1)[:, None] * (fresh - sketch)
        power = self._power()
        state.write("update_sketch", sketch, known)
        state.write("update_power", power + (1 - MEMORY) * ((sketch**2).sum(1) - power), known)
        # From the statistics alone, which even a rank with no shard of a tensor has.
        squares, power = stats.extras[:, :, [_SQUARES, _POWER]].sum(axis=0).T
        hyper = self._trusting(hyper, squares, power + hyper.weight_decay**2 * squares, stats)
        yield from super().compressed_step(grads, stats, hyper, clip)

    def extras(self, grads: TensorList, purpose: Purpose) -> Tensor | None:
        """This replica's normalised gradient, and what it knows of each norm."""
        if (others := super().extras(grads, purpose)) is None:
            return None
        state, kernels = self.state, self.kernels
        c = self.scalars(self.hyperparameters(), grads.held, state.read("step", np.int64) + 1)
        variance, denominator = state.tensors("exp_avg_sq"), state.tensors("denominator")
        sketch = kernels.update_statistics(
            Coefficients(c), grads, variance, denominator, self._seed
        )
        trained = [p.requires_grad or p.grad is not None for p in self.placement.parameters.tensors]
        squares = kernels.statistics(self.placement.reading(np.array(trained)), self._seed)
        power = upload(self._power().astype(np.float32)[:, None], squares.device)
        return torch.cat([sketch[:, :SKETCH], squares[:, SKETCH:], power, others], dim=1)

    def fresh_keys(self, hyper: Hyperparameters, replicas: int) -> list[str]:
        return [*super().fresh_keys(hyper, replicas), "update_sketch", "update_power"]

    def adopt(self, saved: Snapshot, placement: Placement) -> None:
        """Warm-start the norms from Adam's moments."""
        super().adopt(saved, placement)
        if saved.hierarchical or not self.can_compress(placement):
            return
        parameters, table = placement.parameters, self.hyperparameters(saved.groups)
        directions: list[Tensor | None] = [None] * len(parameters)
        for number, state in saved.states.items():
            if "exp_avg" in state and state["step"] and "update_power" not in state:
                hyper = of_tensor(table, number)
                first = hyper.correction(hyper.beta1, state["step"])
                second = hyper.correction(hyper.beta2, state["step"])
                eps = hyper.eps**0.5 if hyper.eps_inside_sqrt else hyper.eps
                direction = state["exp_avg"] / first / ((state["exp_avg_sq"] / second).sqrt() + eps)
                directions[number] = arranged(direction, saved.order(number)).contiguous()
        tensors = TensorList(directions, parameters.sizes, torch.float32, torch.device("cpu"))
        seed = self._seed if isinstance(placement, FsdpPlacement) else 0
        for number, row in enumerate(ReferenceKernels().statistics(tensors, seed).tolist()):
            if tensors.held[number]:
                saved.states[number] |= {"update_sketch": row[:SKETCH], "update_power": row[SKETCH]}

    def _power(self) -> Floats:
        """A tensor with no history counts as in Adam's first step, where each entry is 1 or -1."""
        known = self.state.holding("update_power")
        return np.where(known, self.state.read("update_power"), self.placement.sizes)

    def _trusting(
        self, hyper: Hyperparameters, squares: Floats, power: Floats, stats: GradStats
    ) -> Hyperparameters:
        with np.errstate(divide="ignore", invalid="ignore"):
            clipped = np.fmin(np.fmax(np.sqrt(squares / power), hyper.min_coeff), hyper.max_coeff)
        ratio = np.where((squares > 0) & (power > 0), clipped, 1.0)
        self._last += [1.0] * (len(ratio) - len(self._last))
        self._last = np.where(stats.stepping, ratio, self._last).tolist()
        return hyper._replace(lr=hyper.lr * ratio)
