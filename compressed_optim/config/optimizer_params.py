"""The keys of ``optimizer.params``. The meanings go into the reference pages."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from compressed_optim.comm.connect import BACKENDS, Backend
from compressed_optim.config.sections import (
    NUMBER,
    AboveZero,
    Beta,
    Count,
    NonNegative,
    Positive,
    Section,
    any_case,
    optional,
)

_UNUSED = "For DeepSpeed's engine; it changes nothing here"


class SharedParams(Section):
    MISPLACED: ClassVar = {
        "communication_dtype": "give communication_data_type, at the top level",
        "learning_rate": "did you mean 'lr'?",
    }
    lr: NonNegative | None = optional("The learning rate")
    betas: tuple[Beta, Beta] | None = optional("The decay rates of the momentum and the variance")
    eps: AboveZero | None = optional("Added to the denominator")
    weight_decay: NonNegative | None = optional("How strongly weights are pulled towards zero")
    max_grad_norm: NonNegative | None = optional(
        "Clips the global norm of the mean gradient; 0 is off", "`gradient_clipping`"
    )
    amsgrad: bool | None = optional("Divide by the largest variance so far")
    comm_backend_name: Annotated[Backend, any_case(*BACKENDS)] | None = optional(
        "The transport to insist on. `compressed` means `auto`."
    )
    cuda_aware: bool | None = optional("Hand device buffers to MPI, instead of staging them")
    max_skipped_steps: Count | None = optional(
        "A longer streak of skipped steps is an error; `null` is no limit"
    )
    drift_check_interval: Count | None = optional(
        "The steps between checks that replicas are identical; 0 is off"
    )
    on_drift: Annotated[Literal["repair", "raise"], any_case("repair", "raise")] | None = optional(
        "If replicas differ: give all ranks rank 0's values, or stop with an error"
    )
    timeout: Annotated[float, Field(gt=0, lt=10**9), NUMBER] | None = optional(
        "The seconds that a step waits for other ranks", "the process group's; MPI: 30 minutes"
    )

    def arguments(self) -> dict[str, Any]:
        unlimited = "max_skipped_steps" in self.model_fields_set and self.max_skipped_steps is None
        return super().arguments() | ({"max_skipped_steps": None} if unlimited else {})


class _ExactParams(SharedParams):
    lazy_mode: bool | None = optional("Update only the rows that a sparse gradient has")


class AdamScaleParams(_ExactParams):
    new_param_scale: AboveZero | None = optional("The cap on the factor that lengthens early steps")


class AdamWParams(_ExactParams):
    """For ``Adam`` too. It adds the keys that DeepSpeed's engine takes for the two."""

    adam_w_mode: bool | None = optional(
        "False makes the decay of type `Adam` an L2 penalty. Type `AdamW` always decouples it.",
        "`true`",
    )
    torch_adam: bool | None = optional(
        "As in DeepSpeed, true makes decoupled `weight_decay` default to torch's 0.01", "`false`"
    )
    bias_correction: Literal[True] | None = optional("It is always on", "`true`")
    set_grad_none: bool | None = optional(_UNUSED, "unused")
    fp32_optimizer_states: bool | None = optional(_UNUSED, "unused")
    foreach: bool | None = optional(_UNUSED, "unused")
    fused: bool | None = optional(_UNUSED, "unused")

    @field_validator("bias_correction", mode="before")
    @classmethod
    def _always_corrected(cls, value: object) -> object:
        if value is False:
            raise ValueError("should be true or left out: Adam and AdamW always correct the bias")
        return value

    def arguments(self) -> dict[str, Any]:
        given = super().arguments()
        return {key: value for key, value in given.items() if key in _ExactParams.model_fields}

    def unused(self) -> list[str]:
        fields = type(self).model_fields
        return [
            key for key, value in self if value is not None and fields[key].description == _UNUSED
        ]


_FLAG_OR_AUTO = BeforeValidator(
    lambda v: (
        {"auto": "auto", "true": True, "false": False}.get(v.strip().lower(), v)
        if isinstance(v, str)
        else v
    )
)


class CompressedParams(SharedParams):
    amsgrad: Literal[False] | None = optional("Only the exact optimizers have it")
    rule: Annotated[Literal["live", "deepspeed"], any_case("live", "deepspeed")] | None = optional(
        "`live` keeps updating the variance; `deepspeed` is the published rule, step for step"
    )
    freeze_step: Count | None = optional("The length of the exact warm-up")
    refresh_interval: Positive | None = optional(
        "The steps between refreshes of the shared denominator, under the live rule", "grows to 128"
    )
    hierarchical: Annotated[Literal["auto", True, False], _FLAG_OR_AUTO] | None = optional(
        "Average exactly within a host, and compress between hosts. `auto` does so when several "
        "hosts hold the same number of ranks, more than one."
    )
    bias_correction: bool | None = optional("Correct the moments for starting at zero")
    eps_inside_sqrt: bool | None = optional("Add `eps` to the variance, under the root")


class OneBitAdamParams(CompressedParams):
    overlap: bool | None = optional(
        "Exchange during the next forward and backward passes, and apply each update one step late"
    )


class ZeroOneAdamParams(CompressedParams):
    var_freeze_step: Count | None = optional(
        "No step is local until after this one. Rule `deepspeed` also freezes the variance there."
    )
    var_update_scaler: Positive | None = optional(
        "The step number over this is the interval between refreshes of the denominator. Rule "
        "`deepspeed`: the interval between exact steps doubles after this many of them."
    )
    local_step_scaler: Positive | None = optional(
        "The steps per exchange double after each stretch of this many steps"
    )
    local_step_clipper: Positive | None = optional("The most steps per exchange")


class OneBitLambParams(OneBitAdamParams):
    max_coeff: NonNegative | None = optional("The largest trust ratio")
    min_coeff: NonNegative | None = optional("The smallest trust ratio")
    coeff_beta: Beta | None = optional(
        "The decay rate of the mean trust ratio, which is frozen after warm-up", "unused"
    )
    factor_max: NonNegative | None = optional("The largest factor on that frozen ratio", "unused")
    factor_min: NonNegative | None = optional("The smallest such factor", "unused")
    factor_threshold: NonNegative | None = optional(
        "The share by which the factor may change in a step", "unused"
    )


OPTIMIZERS: dict[str, type[SharedParams]] = {
    "OneBitAdam": OneBitAdamParams,
    "ZeroOneAdam": ZeroOneAdamParams,
    "OneBitLamb": OneBitLambParams,
    "Adam": AdamWParams,
    "AdamW": AdamWParams,
    "AdamScale": AdamScaleParams,
}
