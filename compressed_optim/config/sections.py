"""What the sections of a config are made of."""

import difflib
from collections.abc import Callable, Iterable
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WrapValidator, model_validator


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    spelling = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower()[:100], spelling, n=1, cutoff=cutoff)
    return spelling[close[0]] if close else None


def _number(value: object, parse: Callable[[object], float]) -> float:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if (parsed := parse(value)) >= 2**63 and isinstance(parsed, int):
        raise ValueError("is too large")
    return parsed


def any_case(*names: str) -> BeforeValidator:
    spelling = {name.lower(): name for name in names}
    return BeforeValidator(
        lambda v: spelling.get(v.strip().lower(), v) if isinstance(v, str) else v
    )


def optional(meaning: str, default: str | None = None) -> Any:
    """A key that may be left out. ``default`` describes a default that is no single value."""
    extra: dict[str, Any] = {"$comment": default} if default else {}
    return Field(None, description=meaning, json_schema_extra=extra)


def required(meaning: str) -> Any:
    return Field(description=meaning)


NUMBER = WrapValidator(_number)
NonNegative = Annotated[float, Field(ge=0), NUMBER]
AboveZero = Annotated[float, Field(gt=0), NUMBER]
Share = Annotated[float, Field(ge=0, le=1), NUMBER]
Beta = Annotated[float, Field(ge=0, lt=1), NUMBER]
Count = Annotated[int, Field(ge=0), NUMBER]
Positive = Annotated[int, Field(ge=1), NUMBER]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True, defer_build=True)
    MISPLACED: ClassVar[dict[str, str]] = {}  # keys that belong elsewhere, and what to do

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, given: Any) -> Any:
        strict = cls.model_config["extra"] == "forbid"
        for key in given if isinstance(given, dict) else ():
            if key in cls.model_fields:
                continue
            if key in cls.MISPLACED:
                raise ValueError(f"unknown key {key!r}; {cls.MISPLACED[key]}")
            # Where other keys are allowed, only a near miss is taken for a misspelling.
            if close := suggestion(key, cls.model_fields, cutoff=0.6 if strict else 0.85):
                raise ValueError(f"unknown key {key!r}; did you mean {close!r}?")
            if strict:
                raise ValueError(f"unknown key {key!r}; the keys are {', '.join(cls.model_fields)}")
        return given

    def arguments(self) -> dict[str, Any]:
        """For the constructor, which has the defaults of the keys that were left out."""
        return self.model_dump(exclude_none=True)


class OpenSection(Section):
    """It may also hold keys for DeepSpeed's engine."""

    model_config = ConfigDict(extra="allow")
