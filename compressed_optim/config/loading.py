"""Checks a config, and says in one line what is wrong with it."""

import os
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from compressed_optim.config.reading import ConfigError, normalised, read_file
from compressed_optim.config.schema import PARAMS, AdamWParams, Document, Section

Source = str | os.PathLike[str] | Mapping[str, Any]
S = TypeVar("S", bound=Section)

_MAY_BE_AUTO = ("optimizer.params.comm_backend_name", "optimizer.params.hierarchical")


class Batches(NamedTuple):
    micro_batch_size: int | None
    accumulation_steps: int


@dataclass(frozen=True)
class Config:
    name: str  # for messages
    document: Document
    optimizer: str
    params: AdamWParams

    def batches(self, world_size: int) -> Batches:
        """Complete DeepSpeed's rule: total = micro-batch * accumulation * ranks."""
        total = self.document.train_batch_size
        micro = self.document.train_micro_batch_size_per_gpu
        steps = self.document.gradient_accumulation_steps
        if total is None:
            return Batches(micro, steps or 1)
        given = (micro or 1) * (steps or 1) * world_size
        if total % given or (micro and steps and total != given):
            raise ConfigError(
                f"{self.name}: train_batch_size is {total}, which cannot be "
                f"train_micro_batch_size_per_gpu ({micro or 'any'}) times "
                f"gradient_accumulation_steps ({steps or 'any'}) times {world_size} rank(s)"
            )
        micro = micro or total // given
        return Batches(micro, total // (micro * world_size))

    def precisions(self) -> list[str]:
        return [name for name in ("fp16", "bf16") if getattr(self.document, name).enabled]

    def engine_keys(self) -> list[str]:
        """The keys that only DeepSpeed's engine would read."""
        document = self.document
        scaling = [
            f"{n}.{key}" for n in self.precisions() for key in getattr(document, n).model_extra
        ]
        zero = document.model_fields_set & {"zero_optimization"}
        return [*(document.model_extra or ()), *zero, *scaling]


def load_config(source: Source, overrides: Mapping[str, Any] | None = None) -> Config:
    """``overrides`` replace entries of ``optimizer.params``."""
    name = "config" if isinstance(source, Mapping) else os.fspath(source)
    try:
        raw = normalised(dict(source) if isinstance(source, Mapping) else read_file(Path(source)))
        return _check(name, raw, dict(overrides or {}))
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None


def _check(name: str, raw: Any, overrides: dict[str, Any]) -> Config:
    if not isinstance(raw, dict):
        raise ConfigError("should be a JSON object with an 'optimizer' section")
    replaced = [f"optimizer.params.{key}" for key in overrides]
    if "max_grad_norm" in overrides:
        raw.pop("gradient_clipping", None)
    used = {key: value for key, value in raw.items() if key in Document.model_fields}
    for key, read in (("fp16", "enabled"), ("bf16", "enabled"), ("zero_optimization", "stage")):
        if isinstance(used.get(key), dict):  # the rest of these sections is for DeepSpeed's engine
            used[key] = {read: used[key].get(read)}
    if auto := [key for key in _auto_keys(used) if key not in (*replaced, *_MAY_BE_AUTO)]:
        raise ConfigError(f'give values in place of "auto" for {", ".join(auto)}')

    document = _validate(Document, raw, ())
    kind = document.optimizer.type
    params = _validate(PARAMS[kind], document.optimizer.params | overrides, ("optimizer", "params"))
    if (clipping := document.gradient_clipping) is not None:
        if params.max_grad_norm and clipping and params.max_grad_norm != clipping:
            raise ConfigError(
                f"gradient_clipping is {clipping}, but optimizer.params.max_grad_norm is "
                f"{params.max_grad_norm}; keep one"
            )
        params = params.model_copy(update={"max_grad_norm": clipping or params.max_grad_norm})
    return Config(name, document, kind, params)


def _auto_keys(section: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _auto_keys(value, f"{prefix}{key}.")
        elif isinstance(value, str) and value == "auto":
            yield prefix + key


def _validate(model: type[S], raw: Any, prefix: tuple[str, ...]) -> S:
    try:
        return model.model_validate(raw)
    except ValidationError as failure:
        error = failure.errors()[0]
    path, within = list(prefix), raw
    for part in error["loc"]:  # which also names the branches of unions
        if isinstance(within, dict) and (part in within or error["type"] == "missing"):
            path, within = [*path, str(part)], within.get(part)
    problem = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if error["type"] == "missing":
        problem = "is incomplete" if isinstance(within, list) else "is missing"
    elif error["type"] in ("model_type", "dict_type"):
        problem = "should be a section in braces"
    elif error["type"] != "value_error":
        problem += f", not {reprlib.repr(error['input'])}"
    raise ConfigError(f"{'.'.join(path)}: {problem}" if path else problem)
