"""The keys of ``scheduler.params``. The meanings go into the reference pages."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from compressed_optim.config.sections import (
    NUMBER,
    AboveZero,
    Beta,
    Count,
    NonNegative,
    Positive,
    Section,
    Share,
    any_case,
    optional,
    required,
)

Rates = NonNegative | list[NonNegative]
Momenta = Beta | list[Beta]
_OWN = "each group's `lr`"


class SchedulerParams(Section):
    RATE: ClassVar[str | None] = "learning_rate"  # the key that takes the place of lr


class _DeepSpeedParams(SchedulerParams):
    last_batch_iteration: Annotated[int, Field(ge=-1), NUMBER] | None = optional(
        "Where to start: the number of steps done, less one"
    )


class _WarmupParams(_DeepSpeedParams):
    warmup_num_steps: Positive | None = optional("The length of the rise, `n`. One counts as two.")
    warmup_type: Annotated[Literal["log", "linear"], any_case("log", "linear")] | None = optional(
        "The shape of the rise"
    )


class WarmupLRParams(_WarmupParams):
    RATE = "warmup_max_lr"
    warmup_min_lr: Rates | None = optional("The rate to start from, `min`")
    warmup_max_lr: Rates | None = optional("The rate to rise to, `max`", _OWN)


class WarmupDecayLRParams(WarmupLRParams):
    total_num_steps: Positive = required("The length of the run, `T`, warm-up included")


class WarmupCosineLRParams(_WarmupParams):
    RATE = None
    total_num_steps: Positive = required("The length of the run, `T`, warm-up included")
    warmup_min_ratio: Share | None = optional("The share of `lr` to start from")
    cos_min_ratio: Share | None = optional("The share of `lr` to end at")


class OneCycleParams(_DeepSpeedParams):
    RATE = "cycle_max_lr"
    cycle_min_lr: Rates = required("The rate at both ends of the cycle")
    cycle_max_lr: Rates = required("The rate at the top")
    cycle_first_step_size: Positive | None = optional("The length of the rise")
    cycle_second_step_size: Count | None = optional("The length of the fall", "as the rise")
    cycle_first_stair_count: Count | None = optional("Rise in this many stairs; 0 is smooth")
    cycle_second_stair_count: Count | None = optional("Fall in this many stairs", "as the rise")
    decay_step_size: Count | None = optional("The unit of time after the cycle; 0 turns decay off")
    decay_lr_rate: NonNegative | None = optional("How fast the rate falls after the cycle")
    cycle_momentum: bool | None = optional("Whether to set `betas` too")
    cycle_min_mom: Momenta | None = optional("The momentum at the top of the cycle")
    cycle_max_mom: Momenta | None = optional("The momentum at both ends")
    decay_mom_rate: NonNegative | None = optional("How fast the momentum grows after the cycle")


class LRRangeTestParams(_DeepSpeedParams):
    RATE = "lr_range_test_min_lr"
    lr_range_test_min_lr: Rates | None = optional("The rate to start from")
    lr_range_test_step_size: Positive | None = optional("The steps in one interval")
    lr_range_test_step_rate: NonNegative | None = optional(
        "The multiple of the starting rate that each interval adds"
    )
    lr_range_test_staircase: bool | None = optional("Change the rate only between intervals")


class Pow2Params(SchedulerParams):
    RATE = "base_lr"
    warmup_steps: Count = required("The length of the rise")
    total_steps: Positive = required("The length of the run, warm-up included")
    base_lr: Rates | None = optional("The rate at the top", _OWN)
    end_lr: Rates | None = optional("The rate to end at")


class NoamParams(SchedulerParams):
    d_model: Positive = required("The width of the model")
    warmup_steps: Positive = required("The length of the rise")
    learning_rate: Rates | None = optional("A factor on the whole schedule")


class PiecewiseParams(SchedulerParams):
    RATE = "values"
    boundaries: list[Count] = required("The numbers of steps after which the rate changes")
    values: list[Rates] = required("The rates, one more than there are boundaries")


class _DecayParams(SchedulerParams):
    learning_rate: Rates | None = optional("The rate to start from", _OWN)


class RateDecayParams(_DecayParams):
    gamma: NonNegative | None = optional("Sets how fast the rate falls", "give one of the two")
    decay_rate: NonNegative | None = optional("Another name for `gamma`", "give one of the two")
    decay_steps: Positive | None = optional("The steps in one period")
    staircase: bool | None = optional("Change the rate only between periods")


class PolynomialParams(_DecayParams):
    decay_steps: Positive = required("The length of the fall")
    end_lr: Rates | None = optional("The rate to end at")
    power: AboveZero | None = optional("1 is a straight line")
    cycle: bool | None = optional("Start another, lower fall after each `decay_steps`")


class CosineParams(_DecayParams):
    step_each_epoch: Positive = required("The steps in one epoch")
    epochs: Positive = required("The length of the fall")


SCHEDULERS: dict[str, type[SchedulerParams]] = {
    "WarmupLR": WarmupLRParams,
    "WarmupDecayLR": WarmupDecayLRParams,
    "WarmupCosineLR": WarmupCosineLRParams,
    "OneCycle": OneCycleParams,
    "LRRangeTest": LRRangeTestParams,
    "Pow2DecayWithLinearWarmup": Pow2Params,
    "NoamDecay": NoamParams,
    "PiecewiseDecay": PiecewiseParams,
    "NaturalExpDecay": RateDecayParams,
    "ExponentialDecay": RateDecayParams,
    "InverseTimeDecay": RateDecayParams,
    "PolynomialDecay": PolynomialParams,
    "CosineDecay": CosineParams,
}
