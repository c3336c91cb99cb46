"""The options that every rule has, and the types that rules declare their own with.

A field that has a description is also a key of config files.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    WrapValidator,
)
from torch import Tensor

from compressed_optim.comm.connect import BACKENDS, Backend

FROM_PYTHON = "from Python"  # where, unlike in a config, "3" is no number and "no" is no flag
_NOT_A_NUMBER = "should be a number"


def _number(value: object, parse: Callable[[object], float], info: ValidationInfo) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or (isinstance(value, str) and info.context == FROM_PYTHON):
        raise ValueError(_NOT_A_NUMBER)
    if (parsed := parse(value)) >= 2**63 and isinstance(parsed, int):
        raise ValueError("is too large")
    return parsed


def _flag(value: object, info: ValidationInfo) -> object:
    if isinstance(value, str) and info.context == FROM_PYTHON:
        raise ValueError("should be True or False")
    return value


def any_case(*choices: str | bool) -> BeforeValidator:
    spelling = {str(choice).lower(): choice for choice in choices}
    return BeforeValidator(
        lambda v: spelling.get(v.strip().lower(), v) if isinstance(v, str) else v
    )


def option(default: object, meaning: str, otherwise: str | None = None) -> Any:
    """``otherwise`` describes a default that is no single value."""
    extra: dict[str, Any] = {"$comment": otherwise} if otherwise else {}
    return Field(default, description=meaning, json_schema_extra=extra)


NUMBER = WrapValidator(_number)
NonNegative = Annotated[float, Field(ge=0), NUMBER]
AboveZero = Annotated[float, Field(gt=0), NUMBER]
Beta = Annotated[float, Field(ge=0, lt=1), NUMBER]
Count = Annotated[int, Field(ge=0), NUMBER]
Positive = Annotated[int, Field(ge=1), NUMBER]
Flag = Annotated[bool, BeforeValidator(_flag)]


def most_telling(failure: ValidationError, place: Callable[[Any], object]) -> Any:
    """A value that fits no branch of a union has an error for each. The deepest counts."""
    errors = failure.errors()
    first = [error for error in errors if place(error) == place(errors[0])]
    return max(first, key=lambda error: len(error["loc"]))


class Checked(BaseModel):
    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, arbitrary_types_allowed=True, defer_build=True
    )

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Keys that are not its own are left out. An error begins with the key that is wrong."""
        try:
            return cls.model_validate(dict(given), context=FROM_PYTHON)
        except ValidationError as failure:
            error = most_telling(failure, lambda error: error["loc"][:1])
        problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
        kind = (
            TypeError if error["type"].endswith("_type") or _NOT_A_NUMBER in problem else ValueError
        )
        if not error["loc"]:
            raise kind(problem)
        name = str(error["loc"][0])
        raise kind(f"{name} {problem}, but is {given.get(name)!r}")

    def require_ordered(self, low: str, high: str) -> Self:
        if (least := getattr(self, low)) > (most := getattr(self, high)):
            raise ValueError(f"{low} is {least}, which is more than {high}, {most}")
        return self


class GroupOptions(Checked):
    """What each parameter group may set for itself."""

    lr: NonNegative = option(1e-3, "The learning rate")
    maximize: Flag | None = None


class Options(Checked):
    """What applies to the whole optimizer."""

    max_grad_norm: NonNegative = option(
        0.0,
        "Clips the norm of the mean gradient, or in local steps of a replica's own; 0 is off",
        "`gradient_clipping`",
    )
    comm_backend_name: Annotated[Backend, any_case(*BACKENDS)] = option(
        "auto", "The transport to insist on. `compressed` means `auto`."
    )
    cuda_aware: Flag = option(False, "Hand device buffers to MPI, instead of staging them")
    max_skipped_steps: Count | None = option(
        100, "A longer streak of skipped steps is an error; `null` is no limit"
    )
    drift_check_interval: Count = option(
        128, "The steps between checks that replicas are identical; 0 is off"
    )
    on_drift: Annotated[Literal["repair", "raise"], any_case("repair", "raise")] = option(
        "repair", "If replicas differ: give all the commonest one's values, or stop with an error"
    )
    timeout: Annotated[float, Field(gt=0, lt=10**9), NUMBER] | None = option(
        None,
        "The seconds for which a rank waits without hearing from another",
        "the process group's; MPI: 30 minutes",
    )

    @property
    def wanted_hierarchy(self) -> bool | str:
        """Whether hosts are to be the replicas: True, False or ``"auto"``."""
        return False

    @property
    def exact_steps(self) -> int | None:
        """The most that come before the first compressed one. None if all are exact."""
        return 0

    def steps_per_exchange(self, step: int, replicas: int) -> int:
        """Around the step of this number."""
        return 1

    def unused(self) -> list[str]:
        """Those that were given, and that others leave without effect."""
        return []

    def unlike_deepspeed(self) -> list[str]:
        """What those that were given do here, if DeepSpeed reads them in another way."""
        return []


class AdamOptions(Options):
    """For rules that take exact steps."""

    communication_dtype: Literal[torch.float32, torch.float16, torch.bfloat16] | None = None  # type: ignore[valid-type]


class HierarchicalOptions(Options):
    """For rules that let a host be one replica."""

    hierarchical: Annotated[Literal["auto", True, False], any_case("auto", True, False)] = option(
        "auto",
        "Average exactly within a host, and compress between hosts. `auto` does so when several "
        "hosts hold the same number of ranks, more than one.",
    )

    @property
    def wanted_hierarchy(self) -> bool | str:
        return self.hierarchical


class CompressedOptions(AdamOptions, HierarchicalOptions):
    rule: Annotated[Literal["live", "deepspeed"], any_case("live", "deepspeed")] = option(
        "live",
        "`live` keeps updating the variance; `deepspeed` is the published rule, step for step",
    )
    amsgrad: Literal[False] = option(False, "Only the exact optimizers have it")
