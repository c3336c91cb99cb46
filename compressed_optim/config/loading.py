"""Checks a config, and says in one line what is wrong with it."""

import functools
import os
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import ValidationError

from compressed_optim.config.misplaced import refuse_misplaced
from compressed_optim.config.optimizer_params import OptimizerParams
from compressed_optim.config.reading import ConfigError, normalised, read_file
from compressed_optim.config.schema import SCALING, Document
from compressed_optim.config.syntax import JSON_SPELLING
from compressed_optim.rules.options import most_telling

Source = str | os.PathLike[str] | Mapping[str, Any]

DATA_TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_MAY_BE_AUTO = ("optimizer.params.comm_backend_name", "optimizer.params.hierarchical")
_SWITCHES = {"fp16": "enabled", "bf16": "enabled", "zero_optimization": "stage"}
_TORCH_WEIGHT_DECAY = 0.01
DEFAULT_CLIPPING = 1.0  # DeepSpeed's


class Batches(NamedTuple):
    micro_batch_size: int | None
    accumulation_steps: int


@dataclass(frozen=True)
class Config:
    name: str  # for messages
    document: Document  # as written
    optimizer: str  # the class that it means
    params: OptimizerParams  # with what other keys imply
    default_max_norm: float  # 0 if it says anything on clipping. It yields to a script's own.

    def batches(self, world_size: int | None) -> Batches:
        """Complete DeepSpeed's rule: total = micro-batch * accumulation * ranks.

        Without a world size, only check that some number of ranks would fit.
        """
        total = self.document.train_batch_size
        micro = self.document.train_micro_batch_size_per_gpu
        steps = self.document.gradient_accumulation_steps
        if total is None:
            return Batches(micro, steps or 1)
        given = (micro or 1) * (steps or 1) * (world_size or 1)
        if total % given or (micro and steps and world_size and total != given):
            raise ConfigError(
                f"{self.name}: train_batch_size is {total}, which cannot be "
                f"train_micro_batch_size_per_gpu ({micro or 'any'}) times "
                f"gradient_accumulation_steps ({steps or 'any'}) times "
                + (f"{world_size} rank(s)" if world_size else "any number of ranks")
            )
        if world_size is None:
            return Batches(micro, steps or 1)
        micro = micro or total // given
        return Batches(micro, total // (micro * world_size))

    def precisions(self) -> list[str]:
        return [name for name in ("fp16", "bf16") if getattr(self.document, name).enabled]

    def engine_keys(self) -> list[str]:
        """The keys that only DeepSpeed's engine would read."""
        document = self.document
        keys = [*(document.model_extra or ()), *(document.model_fields_set & {"zero_optimization"})]
        keys += [
            f"{n}.{key}" for n in self.precisions() for key in getattr(document, n).model_extra
        ]
        if document.fp16.enabled:
            idle = document.fp16.model_fields_set - set(document.fp16.in_use())
            keys += [f"fp16.{key}" for key in SCALING if key in idle]
        if document.optimizer.legacy_fusion is not None:
            keys.append("optimizer.legacy_fusion")
        keys += [f"optimizer.params.{key}" for key in self.params.unused()]
        return [key if key.isprintable() else repr(key) for key in keys]


def load_config(
    source: Source,
    overrides: Mapping[str, Any] | None = None,
    *,
    auto: Mapping[str, Any] | None = None,
) -> Config:
    """``overrides`` replace entries of ``optimizer.params``.

    ``auto`` has values for keys that say "auto", by paths such as ``optimizer.params.lr``.
    """
    name = "config" if isinstance(source, Mapping) else os.fspath(source)
    try:
        raw = normalised(dict(source) if isinstance(source, Mapping) else read_file(Path(source)))
        if not isinstance(raw, dict):
            raise ConfigError("should be a JSON object with an 'optimizer' section")
        raw.pop("$schema", None)  # for editors
        if "bfloat16" in raw and "bf16" not in raw:  # DeepSpeed's older name
            raw["bf16"] = raw.pop("bfloat16")
        if isinstance(zero := raw.get("zero_optimization"), bool):  # and its older form
            raw["zero_optimization"] = {"stage": int(zero)}
        _override(raw, dict(overrides or {}))
        _fill_auto(raw, auto or {})
        document = _validate(raw)
        kind, params = _optimizer(document)
        silent = "gradient_clipping" not in raw and "max_grad_norm" not in params.model_fields_set
        return Config(name, document, kind, params, DEFAULT_CLIPPING if silent else 0.0)
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None


def _override(raw: dict[str, Any], overrides: dict[str, Any]) -> None:
    if "max_grad_norm" in overrides:
        raw.pop("gradient_clipping", None)
    if "communication_dtype" in overrides:
        dtype = overrides.pop("communication_dtype")
        names = (name for name, known in DATA_TYPES.items() if known is dtype)
        raw["communication_data_type"] = next(names, dtype)
    section = raw.get("optimizer")
    if isinstance(section, dict) and isinstance(params := section.get("params") or {}, dict):
        section["params"] = params | overrides


def _fill_auto(raw: dict[str, Any], values: Mapping[str, Any]) -> None:
    unfilled = []
    for section, key, path in _auto_keys(raw):
        if path in values:
            section[key] = values[path]
        elif _needs_a_value(path):
            unfilled.append(path)
    if unfilled:
        raise ConfigError(f'give values in place of "auto" for {", ".join(unfilled)}')


def _auto_keys(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[Any, str, str]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _auto_keys(value, f"{prefix}{key}.")
        elif isinstance(value, str) and value == "auto":
            yield section, key, prefix + key


def _needs_a_value(path: str) -> bool:
    top, _, inner = path.partition(".")
    if inner and top in _SWITCHES:  # the rest of these sections may be "auto"
        return inner == _SWITCHES[top]
    return top in Document.model_fields and path not in _MAY_BE_AUTO


def _optimizer(document: Document) -> tuple[str, OptimizerParams]:
    kind, params = document.optimizer.type, document.optimizer.params
    given = params.model_dump(exclude_none=True)
    if kind == "Adam" and given.get("adam_w_mode", True):
        kind = "AdamW"
    # In DeepSpeed's configs there is no decay by default, for AdamW too.
    weight_decay = _TORCH_WEIGHT_DECAY if kind == "AdamW" and given.get("torch_adam") else 0.0
    implied = {"weight_decay": given.get("weight_decay", weight_decay)}
    if clipping := document.gradient_clipping:
        if (own := given.get("max_grad_norm")) and own != clipping:
            raise ConfigError(
                f"gradient_clipping is {clipping}, but optimizer.params.max_grad_norm is {own}; "
                "keep one"
            )
        implied["max_grad_norm"] = clipping
    return kind, params.model_copy(update=implied)


def _validate(raw: dict[str, Any]) -> Document:
    refuse_misplaced(raw)
    try:
        return Document.model_validate(raw)
    except ValidationError as failure:
        error = most_telling(failure, functools.partial(_path, raw))
    problem = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if error["type"] == "missing":
        problem = "is incomplete" if isinstance(error["input"], list | tuple) else "is missing"
    elif error["type"] in ("model_type", "dict_type"):
        problem = "should be a section in braces"
    elif error["type"] in ("tuple_type", "too_long"):
        problem = f"should be a list of two numbers, not {reprlib.repr(error['input'])}"
    elif error["type"] != "value_error":
        problem += f", not {reprlib.repr(error['input'])}"
    if isinstance(word := error["input"], str) and (word := word.rstrip(", ")) in JSON_SPELLING:
        problem += f"; {word} is Python's spelling, so write {JSON_SPELLING[word]}"
    raise ConfigError(f"{path}: {problem}" if (path := _path(raw, error)) else problem)


def _path(raw: Any, error: Any) -> str:
    keys, missing = [], error["type"] == "missing"
    for part in error["loc"]:  # which also names the branches of unions
        if isinstance(part, str) and (missing or (isinstance(raw, dict) and part in raw)):
            keys.append(part)
            raw = raw.get(part) if isinstance(raw, dict) else None
    return ".".join(keys)
