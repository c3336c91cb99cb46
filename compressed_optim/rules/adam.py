"""What all the rules that descend from Adam share: its options, and the exact mean gradient."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from compressed_optim.comm.pipeline import Returning
from compressed_optim.kernels.tables import Flags, Floats, TensorList, indices
from compressed_optim.params.flat import Order
from compressed_optim.params.placement import Placement
from compressed_optim.params.shards import is_sharded
from compressed_optim.rules.base import Measure, Rule
from compressed_optim.rules.early_sum import EarlySum
from compressed_optim.rules.grad_stats import GradStats
from compressed_optim.rules.gradient_sum import GradientSum, Mean
from compressed_optim.rules.options import (
    AboveZero,
    AdamOptions,
    Beta,
    Flag,
    GroupOptions,
    NonNegative,
    Options,
    option,
)
from compressed_optim.rules.spec import Header, Snapshot, TensorState

MOMENTS = "exp_avg", "exp_avg_sq"
MAXIMUM = "max_exp_avg_sq"
# Group keys that mean something to torch or DeepSpeed, with their value where they have no use.
_NEUTRAL = dict.fromkeys(("amsgrad", "differentiable", "eps_inside_sqrt", "lazy_mode"), False)
_NEUTRAL |= {"non_freeze": False, "bias_correction": True}
_ONLY_OURS = "non_freeze", "min_coeff", "max_coeff", "bias_correction", "eps_inside_sqrt"


class AdamGroup(GroupOptions):
    betas: tuple[Beta, Beta] = option(
        (0.9, 0.999), "The decay rates of the momentum and the variance"
    )
    eps: AboveZero = option(1e-8, "Added to the denominator")
    weight_decay: NonNegative = option(0.0, "How strongly weights are pulled towards zero")
    decoupled_weight_decay: Flag | None = None


class CompressedGroup(AdamGroup):
    bias_correction: Flag = True
    eps_inside_sqrt: Flag = False
    non_freeze: Flag = False
    exp_avg_mask: Tensor | None = None


class Hyperparameters(NamedTuple):
    """By tensor. Flags are 0 or 1, and what a rule has no use for is 0."""

    lr: Floats
    beta1: Floats
    beta2: Floats
    eps: Floats
    weight_decay: Floats
    # A group takes these from the optimizer's options, unless it has its own.
    bias_correction: Floats
    eps_inside_sqrt: Floats
    non_freeze: Floats
    min_coeff: Floats
    max_coeff: Floats
    amsgrad: Floats
    lazy_mode: Floats
    new_param_scale: Floats
    maximize: Floats
    l2_decay: Floats  # weight decay joins the gradient

    def correction(self, beta: Floats, steps: NDArray[Any] | int) -> Floats:
        """What a moving average is divided by, after so many steps."""
        correction: Floats = 1 - beta**steps * self.bias_correction
        return correction

    def momentum_gain(self, steps: NDArray[Any] | int) -> Floats:
        """The newest gradient's weight in the corrected momentum, in the step of this number."""
        return (1 - self.beta1) / self.correction(self.beta1, steps)


class AdamRule(Rule):
    options: AdamOptions
    group_options: AdamGroup
    family: ClassVar[str] = "live"
    hyper_type = Hyperparameters
    streams_sums: ClassVar[bool] = False  # to save memory, in exact steps that need no norm

    early: EarlySum

    def restart(self, placement: Placement) -> None:
        # A rank may be loading alone. It must send what the others expect, to tell them so.
        armed = hasattr(self, "early") and self.early.is_armed()
        if armed and type(placement) is type(self.placement):
            placement = self.placement
        else:
            self.early = EarlySum(placement, self.state, self.options.communication_dtype)
        self.gradient_sum: GradientSum | None = None
        allowed = self.declared("group_options").model_fields
        defaults = {"bias_correction": True, **dict(self.options)}
        self._optional = [  # the key of each in a group, if this rule reads it, and its default
            (name if name in allowed else None, defaults.get(name))
            for name in Hyperparameters._fields[5:-1]
        ]
        super().restart(placement)

    def mean_gradient(
        self,
        grads: TensorList,
        stats: GradStats,
        max_norm: float,
        others: Tensor | float = 0.0,
        dtype: torch.dtype | None = None,
    ) -> Returning[Mean]:
        """The exact mean of the present gradients, clipped. Its buckets may still be travelling.

        Args:
            others: The squared norm of the sum of any other gradients that count in the norm.
            dtype: In which they travel, if not in the options' ``communication_dtype``.
        """
        streamed = self.streams_sums and not max_norm
        if self.early.applies(self.attached) and self.next_is_exact():
            summed = yield from self.early.take(stats, streamed=streamed)
        else:
            wanted = stats.present, dtype or self.options.communication_dtype, streamed
            if not (self.gradient_sum and self.gradient_sum.is_for(*wanted)):
                self.gradient_sum = None  # frees its memory first
                self.gradient_sum = GradientSum(self.placement, *wanted)
            summed = self.gradient_sum
            yield from summed.start(grads, stats.sum_of_squares)
        others = others + stats.other_squares * self.replicas.world_size**2
        mean = yield from (
            summed.stream(grads) if summed.streamed else summed.mean(max_norm, others)
        )
        self.grad_norm = self.grad_norm if mean.norm is None else mean.norm
        return mean

    def stop_exact_steps(self) -> None:
        """Free their buffers."""
        self.gradient_sum = None
        self.early.close()

    def require_never_compressed(self, found: Flags) -> None:
        for number in indices(found):
            raise ValueError(
                f"{self.placement.parameters.labels[number]} has taken compressed steps, so its "
                "group can no longer become non_freeze"
            )

    def end_step(self, stats: GradStats) -> None:
        self.early.end_step(self.attached)

    @classmethod
    def check_group(cls, group: dict[str, Any], options: Options) -> None:
        super().check_group(group, options)
        allowed = cls.declared("group_options").model_fields
        for name, neutral in (_NEUTRAL | {"exp_avg_mask": None, "new_param_scale": None}).items():
            value = group.get(name, neutral)
            if name not in allowed and (isinstance(value, Tensor) or value != neutral):
                raise ValueError(
                    f"{name} is set for a group, but this optimizer does not support it"
                )
        for name in group.keys() & {"freeze_step", "refresh_interval"}:
            raise ValueError(f"{name} applies to the whole optimizer, not to a parameter group")
        _has_l2_decay(group, options)  # for its error
        if (mask := group.get("exp_avg_mask")) is not None:
            _check_mask(mask, group["params"], binary=cls.family == "live")

    def group_values(self, group: dict[str, Any]) -> list[float]:
        usual = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
        optional = (group.get(key, default) or 0 for key, default in self._optional)  # type: ignore[arg-type]
        return [*map(float, (*usual, *optional)), _has_l2_decay(group, self.options)]

    def statistics(self, hyper: Hyperparameters, measure: Measure) -> tuple[TensorList, GradStats]:
        self.early.check()
        return measure(())

    def squared_norms(self, stats: GradStats, *, together: bool) -> Floats | None:
        estimates = super().squared_norms(stats, together=together)
        exactly = estimates is stats.squared_norms and together and self.next_is_exact()
        return self.early.measure(stats) if exactly else estimates

    def offer(self, numbers: list[int]) -> None:
        self.early.offer(numbers)

    @contextmanager
    def scaling(self, factors: Floats) -> Iterator[None]:
        with self.early.scaling(factors):
            yield

    def header(self) -> Header:
        return {"l2_decay": getattr(self.options, "l2_decay", False)}

    def replicated(self, state: TensorState) -> list[Tensor]:
        return list(self.moments(state).values()) if "exp_avg" in state else []

    def moments(self, state: TensorState) -> TensorState:
        return {key: state[key] for key in (*MOMENTS, MAXIMUM) if key in state}

    def for_adamw(self, state: TensorState, order: Order, hyper: Any) -> TensorState:
        """The moments with which torch's AdamW goes on from this replica's state of a tensor."""
        return self.moments(state)

    def adopt_groups(self, saved: Snapshot) -> None:
        """They may be another optimizer's."""
        allowed = self.declared("group_options").model_fields
        for number, (group, own) in enumerate(zip(saved.groups, self.groups, strict=True)):
            for key in ("amsgrad", "lazy_mode"):
                if (before := bool(group.pop(key, False))) != bool(own.get(key)):
                    saved.warnings.append(
                        f"Group {number} was saved with {key}={before}, and goes on with this "
                        f"optimizer's {key}={not before}."
                    )
            for key in {"exp_avg_mask", "non_freeze", "new_param_scale"} - allowed.keys():
                group.pop(key, None)
            for key in own.keys() & {*_ONLY_OURS, "new_param_scale"}:
                group.setdefault(key, own[key])
            # The mask as in DeepSpeed: a run's next stage may use more rows.
            group |= {k: own[k] for k in own.keys() & {"amsgrad", "lazy_mode", "exp_avg_mask"}}
        decays = any(group["weight_decay"] for group in saved.groups)
        if decays and (coupled := saved.header["l2_decay"]) != self.header()["l2_decay"]:
            kinds = "decoupled", "an L2 penalty"
            saved.warnings.append(
                f"Weight decay was {kinds[coupled]} in the saved run, and is "
                f"{kinds[not coupled]} now."
            )


def _has_l2_decay(group: dict[str, Any], options: Options) -> bool:
    default = vars(options).get("l2_decay")  # only the exact optimizers have it
    if (decoupled := group.get("decoupled_weight_decay")) is None:
        return bool(default)
    if default is None and not decoupled and group["weight_decay"]:
        raise ValueError(
            "decoupled_weight_decay is False, but the compressed optimizers decay weights only as "
            "AdamW does. Leave it out, and add any L2 penalty to the loss."
        )
    return default is not None and not decoupled


def _check_mask(mask: Tensor, params: list[Tensor], *, binary: bool) -> None:
    if is_sharded(mask):
        raise TypeError("exp_avg_mask is sharded, but must be whole: pass its full_tensor()")
    for p in params:
        try:
            mask.expand(p.shape)
        except RuntimeError:
            raise ValueError(
                f"exp_avg_mask has shape {tuple(mask.shape)}, which does not fit a parameter of "
                f"shape {tuple(p.shape)} in its group"
            ) from None
    if not torch.all((mask == 0) | (mask == 1) if binary else mask.isfinite()):
        raise ValueError(f"exp_avg_mask must hold only {'0 and 1' if binary else 'finite values'}")
