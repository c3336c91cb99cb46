"""The keys that a config may hold. A key that is left out takes the constructor's default."""

import difflib
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from compressed_optim.comm.connect import BACKENDS, Backend


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    close = difflib.get_close_matches(word.lower()[:100], list(known), n=1, cutoff=cutoff)
    return close[0] if close else None


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _any_case(*names: str) -> BeforeValidator:
    spelling = {name.lower(): name for name in names}
    return BeforeValidator(
        lambda v: spelling.get(v.strip().lower(), v) if isinstance(v, str) else v
    )


_NUMBER = BeforeValidator(_not_a_flag)
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
Beta = Annotated[float, Field(ge=0, lt=1), _NUMBER]
Count = Annotated[int, Field(ge=0), _NUMBER]
Positive = Annotated[int, Field(ge=1), _NUMBER]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, given: Any) -> Any:
        strict = cls.model_config["extra"] == "forbid"
        for key in given if isinstance(given, dict) else ():
            if key in cls.model_fields:
                continue
            # Where other keys are allowed, only a near miss is taken for a misspelling.
            if close := suggestion(key, cls.model_fields, cutoff=0.6 if strict else 0.85):
                raise ValueError(f"unknown key {key!r}; did you mean {close!r}?")
            if strict:
                raise ValueError(f"unknown key {key!r}; the keys are {', '.join(cls.model_fields)}")
        return given

    def arguments(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


class OpenSection(Section):
    """It may also hold keys for DeepSpeed's engine."""

    model_config = ConfigDict(extra="allow")


class AdamWParams(Section):
    lr: NonNegative | None = None
    betas: tuple[Beta, Beta] | None = None
    eps: Annotated[float, Field(gt=0), _NUMBER] | None = None
    weight_decay: NonNegative = 0.0  # as in DeepSpeed's configs, for AdamW too
    max_grad_norm: NonNegative | None = None
    amsgrad: Literal[False] | None = None
    comm_backend_name: Annotated[Backend, _any_case(*BACKENDS)] | None = None
    cuda_aware: bool | None = None


class OneBitAdamParams(AdamWParams):
    freeze_step: Count | None = None
    refresh_interval: Positive | None = None
    rule: Literal["live"] | None = None
    hierarchical: Literal["auto", True, False] | None = None
    bias_correction: Literal[True] | None = None
    eps_inside_sqrt: Literal[False] | None = None


PARAMS: dict[str, type[AdamWParams]] = {"OneBitAdam": OneBitAdamParams, "AdamW": AdamWParams}


class OptimizerSection(Section):
    type: Annotated[Literal["OneBitAdam", "AdamW"], _any_case(*PARAMS)]
    params: dict[str, Any] = Field(default_factory=dict)  # checked against PARAMS[type]


class WarmupLRParams(Section):
    warmup_min_lr: NonNegative | list[NonNegative] | None = None
    warmup_max_lr: NonNegative | list[NonNegative] | None = None
    warmup_num_steps: Positive | None = None
    warmup_type: Annotated[Literal["log", "linear"], _any_case("log", "linear")] | None = None
    last_batch_iteration: Annotated[int, Field(ge=-1), _NUMBER] | None = None


class SchedulerSection(Section):
    type: Annotated[Literal["WarmupLR"], _any_case("WarmupLR")]
    params: WarmupLRParams = WarmupLRParams()


class Precision(OpenSection):
    enabled: bool = False


class Zero(OpenSection):
    stage: Count = 0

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
    gradient_clipping: NonNegative | None = None
    train_batch_size: Positive | None = None
    train_micro_batch_size_per_gpu: Positive | None = None
    gradient_accumulation_steps: Positive | None = None
    fp16: Precision = Precision()
    bf16: Precision = Precision()
    zero_optimization: Zero = Zero()
