"""What the sections of a config are made of."""

import difflib
from collections.abc import Iterable
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator
from pydantic.fields import FieldInfo


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    spelling = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower()[:100], spelling, n=1, cutoff=cutoff)
    return spelling[close[0]] if close else None


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True, defer_build=True)
    MISPLACED: ClassVar[dict[str, str]] = {}  # keys that belong elsewhere, and what to do

    @classmethod
    def with_keys(cls, name: str, fields: dict[str, FieldInfo]) -> type[Self]:
        """A key that has a default may be null, and is None if it is left out."""
        keys: dict[str, Any] = {}
        for key, field in fields.items():
            kind = field.rebuild_annotation()
            optional = Field(
                None, description=field.description, json_schema_extra=field.json_schema_extra
            )
            keys[key] = (kind, ...) if field.is_required() else (kind | None, optional)
        section = create_model(f"{name}Params", __base__=cls, __module__=__name__, **keys)
        globals()[section.__name__] = section  # where pickle looks for it, to send a job to ranks
        return section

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
