"""The top level of a config. A key that is left out takes the constructor's default."""

import reprlib
from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from compressed_optim import schedules
from compressed_optim.config.optimizer_params import OPTIMIZERS, OptimizerParams
from compressed_optim.config.sections import OpenSection, Section, suggestion
from compressed_optim.rules.options import NUMBER, Count, NonNegative, Positive, any_case, option
from compressed_optim.schedules.arguments import declared

SCHEDULERS = {
    kind: Section.with_keys(kind, declared(getattr(schedules, kind).__init__).model_fields)
    for kind in schedules.__all__
}
DataType = Annotated[Literal["fp32", "fp16", "bf16"], any_case("fp32", "fp16", "bf16")]
SCALING = "loss_scale", "initial_scale_power", "loss_scale_window"


class Choice(Section):
    """A section whose ``type`` decides which keys its ``params`` take."""

    KINDS: ClassVar[dict[str, Any]]
    type: str

    @field_validator("type", mode="before")
    @classmethod
    def _known(cls, given: object) -> str:
        word = str(given).strip().lower()
        if exact := next((name for name in cls.KINDS if name.lower() == word), None):
            return exact
        problem = f"should be one of {', '.join(cls.KINDS)}, not {reprlib.repr(given)}"
        raise ValueError(problem + _hint(word, cls.KINDS))

    @field_validator("params", mode="plain", check_fields=False)
    @classmethod
    def _of_that_type(cls, given: object, info: ValidationInfo) -> object:
        if "type" not in info.data:  # which has its own error
            return given
        return cls.KINDS[info.data["type"]].model_validate({} if given is None else given)


def _hint(word: str, known: Collection[str]) -> str:
    if word == "lamb" and "OneBitLamb" in known:
        return "; exact LAMB is OneBitLamb with a freeze_step beyond the run"
    close = suggestion(word, known, cutoff=0.75)
    return f"; did you mean {close!r}?" if close else ""


class OptimizerSection(Choice):
    KINDS = OPTIMIZERS
    params: OptimizerParams = Field(None, validate_default=True)
    legacy_fusion: bool | None = None  # for DeepSpeed's engine


class SchedulerSection(Choice):
    KINDS = SCHEDULERS
    params: Section = Field(None, validate_default=True)


class Precision(OpenSection):
    enabled: bool = option(False, "Whether the training loop is to use this precision")


class Fp16(Precision):
    loss_scale: Annotated[float, Field(ge=0, lt=2**127), NUMBER] = option(
        0, "A fixed factor on the loss; 0 is one that adapts to overflows"
    )
    initial_scale_power: Annotated[int, Field(ge=0, le=126), NUMBER] = option(
        16, "An adapting scale starts at 2 to this power"
    )
    loss_scale_window: Annotated[int, Field(ge=1, lt=2**31), NUMBER] = option(
        1000, "It halves at an overflow, and doubles after this many good steps"
    )

    @model_validator(mode="before")
    @classmethod
    def _auto_is_the_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if k not in SCALING or v not in ("auto", None)}

    def in_use(self) -> dict[str, float]:
        """The keys of loss scaling that have an effect."""
        keys = SCALING[:1] if self.loss_scale else SCALING
        return {key: getattr(self, key) for key in keys if self.enabled}

    def scaler_arguments(self) -> dict[str, Any]:
        """A fixed scale must also be handed to each ``update``."""
        if self.loss_scale:
            return {"init_scale": self.loss_scale}
        scale = 2.0**self.initial_scale_power
        return {"init_scale": scale, "growth_interval": self.loss_scale_window}


class Zero(OpenSection):
    stage: Count = option(0, "Must be 0, because ZeRO reduces gradients itself")

    @model_validator(mode="after")
    def _refuse_sharding(self) -> Self:
        if self.stage:
            raise ValueError(
                f"stage {self.stage} cannot work, because ZeRO reduces gradients itself. Set it to "
                "0; to shard a model, the way is FSDP2 within each host"
            )
        return self


class Document(OpenSection):
    optimizer: OptimizerSection
    scheduler: SchedulerSection | None = None
    gradient_clipping: NonNegative | None = option(
        None,
        "Clips the global norm of the mean gradient, as the optimizer's `max_grad_norm`; 0 is off",
        "1.0, unless the script or its framework clips",
    )
    communication_data_type: DataType | None = option(
        None, "The type in which exact steps send float32 gradients", "float32"
    )
    train_batch_size: Positive | None = option(
        None,
        "Samples per step over all ranks: the next two times the number of ranks",
        "the product",
    )
    train_micro_batch_size_per_gpu: Positive | None = option(
        None, "Samples per backward pass on one rank", "from the others"
    )
    gradient_accumulation_steps: Positive | None = option(
        None, "Backward passes per step", "from the others, or 1"
    )
    fp16: Fp16 = Field(default_factory=Fp16)
    bf16: Precision = Field(default_factory=Precision)
    zero_optimization: Zero = Field(default_factory=Zero)
