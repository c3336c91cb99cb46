"""Adam on the exact mean of dense gradients."""

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.pipeline import Collectives, Pipeline, Returning
from compressed_optim.kernels.tables import (
    Coefficients,
    Floats,
    Scalars,
    Slices,
    TensorList,
    indices,
)
from compressed_optim.params.flat import Order, arranged
from compressed_optim.params.placement import Placement
from compressed_optim.rules import moments
from compressed_optim.rules.adam import MAXIMUM, MOMENTS, AdamRule, Hyperparameters
from compressed_optim.rules.base import of_tensor
from compressed_optim.rules.grad_stats import GradStats, clip_factor
from compressed_optim.rules.gradient_sum import Mean
from compressed_optim.rules.spec import Entry, Snapshot, TensorState

# Coefficients hold a clip factor's square and its inverse. A smaller one goes into the gradients.
SMALLEST_FOLDED_CLIP = 2.0**-30


class ExactRule(AdamRule):
    state_spec = {
        "step": Entry("number", "max"),  # in local steps, a replica may have had no gradient
        "exp_avg": Entry("elements", "replicated", when="exact"),
        "exp_avg_sq": Entry("elements", "mean"),
        MAXIMUM: Entry("elements", "replicated", when="sometimes"),
    }

    def step(
        self, grads: TensorList, stats: GradStats, hyper: Hyperparameters, max_norm: float
    ) -> Collectives:
        mean = yield from self.mean_gradient(grads, stats, max_norm)
        yield from self.adam_step(mean, stats, hyper)

    def mean_gradient(
        self,
        grads: TensorList,
        stats: GradStats,
        max_norm: float,
        others: Tensor | float = 0.0,
        dtype: torch.dtype | None = None,
    ) -> Returning[Mean]:
        """A single replica's gradients are not copied."""
        if self.replicas.world_size == 1:
            clip = clip_factor(stats.own_squared_norm + float(others), max_norm)
            if clip >= SMALLEST_FOLDED_CLIP:
                return Mean(
                    grads, clip, [(Pipeline(), Slices.whole(grads.sizes, stats.present))], clip
                )
        return (yield from super().mean_gradient(grads, stats, max_norm, others, dtype))

    def adam_step(self, mean: Mean, stats: GradStats, hyper: Hyperparameters) -> Collectives:
        """Each bucket steps as it arrives."""
        state, present = self.state, stats.present
        momentum, maximum = state.tensors("exp_avg"), state.tensors(MAXIMUM)
        for number in indices(present & (~momentum.held | (maximum.held != hyper.amsgrad))):
            self.prepare(state[number], number, amsgrad=bool(hyper.amsgrad[number]))
        kept = [state.tensors(key) for key in (*MOMENTS, MAXIMUM)]
        steps = state.read("step", np.int64) + 1
        with self.placement.writing(stats.stepping, fused=True) as params:
            hyper = yield from self.for_exact_step(params, mean, stats, hyper)
            table = Coefficients(adam_scalars(hyper, steps, mean.scale))
            for travelling, slices in mean.buckets:
                yield from travelling
                self.kernels.adamw(slices.only(present), table, params, mean.total, *kept)
        state.write("step", steps, present)

    def for_exact_step(
        self, params: TensorList, mean: Mean, stats: GradStats, hyper: Hyperparameters
    ) -> Returning[Hyperparameters]:
        """A subclass may give each tensor a learning rate of its own."""
        yield from ()
        return hyper

    def prepare(
        self, state: TensorState, number: int, dtype: torch.dtype = torch.float32, *, amsgrad: bool
    ) -> None:
        """Give a tensor the state that its next step needs, and no more."""
        if "exp_avg" not in state:
            state.update({key: self.placement.zeros(number, dtype) for key in MOMENTS})
        if not amsgrad:
            state.pop(MAXIMUM, None)
        elif MAXIMUM not in state:
            state[MAXIMUM] = state["exp_avg_sq"].clone()

    def next_is_exact(self) -> bool:
        return True

    def phase(self) -> str:
        return "exact"

    def can_compress(self, placement: Placement) -> bool:
        return False

    def fresh_keys(self, hyper: Hyperparameters, replicas: int) -> list[str]:
        return super().fresh_keys(hyper, replicas) + [MAXIMUM] * bool(hyper.amsgrad)

    def common_state(self, state: TensorState, order: Order, hyper: Hyperparameters) -> TensorState:
        if "denominator" in state:
            return moments.common_moments(state, order, hyper)
        return self.moments(state) | {key: state[key] for key in state.keys() & {"step"}}

    def for_adamw(self, state: TensorState, order: Order, hyper: Hyperparameters) -> TensorState:
        compressed = "denominator" in state
        return moments.own_moments(state, order, hyper) if compressed else self.moments(state)

    def adopt_foreign(self, source: str, saved: Snapshot) -> None:
        if saved.header["compressing"]:  # until then, DeepSpeed's moments are Adam's
            hyper = self.hyperparameters(saved.groups)
            for number, state in saved.states.items():
                state |= moments.from_frozen(state, state["step"], of_tensor(hyper, number))
        saved.header["compressing"] = False
        for number, state in saved.states.items():
            saved.states[number] = self.moments(state) | {"step": state["step"]}

    def adopt(self, saved: Snapshot, placement: Placement) -> None:
        hyper = self.hyperparameters(saved.groups)
        for number, state in saved.states.items():
            if not hyper.amsgrad[number]:
                state.pop(MAXIMUM, None)
        if not saved.header["compressing"] or self.can_compress(placement):
            return
        if placement.replicas.world_size > 1:
            raise ValueError(
                "the state was saved during compressed steps, when each rank keeps its own "
                "variance, so exact steps on several ranks cannot go on from it. Load it into "
                "OneBitAdam, and call to_adamw_state_dict() there."
            )
        for number, state in saved.states.items():
            if "denominator" in state:
                saved.states[number] = self._exact_state(saved, number, of_tensor(hyper, number))
        saved.warnings.append(
            "One rank takes exact steps, but the state was saved during compressed ones. "
            "Its momentum was rebuilt from the last update"
            + (" and the residuals." if saved.pooled else ", and its residuals were dropped.")
        )
        saved.warnings += [moments.PENDING_DROPPED] * (moments.PENDING_TENSORS in saved.header)
        saved.forget_phase()

    def _exact_state(self, saved: Snapshot, number: int, hyper: Hyperparameters) -> TensorState:
        state, order = saved.states[number], saved.order(number)
        exact = moments.own_moments(state, order, hyper) | {"step": state["step"]}
        if not saved.pooled:
            return exact
        unsent = state["residual"].float() * state["denominator"]  # would have joined the momentum
        if "anchor" in state:  # there it counted once for each step of a window
            window = self.options.steps_per_exchange(saved.header["step"], saved.replicas)
            unsent *= window * float(hyper.correction(hyper.beta1, 1))
        moments.clear_masked(arranged(unsent, order), state)
        exact["exp_avg"] += unsent * float(hyper.correction(hyper.beta1, state["step"]))
        return exact


def as_adam(hyper: Hyperparameters, steps: np.ndarray) -> Hyperparameters:
    """The learning rate and ``eps`` with which Adam takes AdamScale's step."""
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
