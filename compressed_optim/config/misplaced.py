"""Tells a key that stands in the wrong section where it belongs."""

from typing import Any

from compressed_optim.config.optimizer_params import OPTIMIZERS
from compressed_optim.config.reading import ConfigError
from compressed_optim.config.schema import SCHEDULERS, Document

_CHOICES: dict[str, dict[str, Any]] = {"optimizer": OPTIMIZERS, "scheduler": SCHEDULERS}
_PRECISIONS_AND_ZERO = "fp16", "bf16", "zero_optimization"
_TOP_LEVEL = {*Document.model_fields, "bfloat16"}
# The commonest of the engine's. Beside a type or among its params, any of them is an error anyway.
_ENGINE = {"steps_per_print", "wall_clock_breakdown", "prescale_gradients", "tensorboard"}


def refuse_misplaced(raw: dict[str, Any]) -> None:
    """A brace that closes too late does this, and an open section would hide the key."""
    for name in _PRECISIONS_AND_ZERO:
        _refuse(name, raw.get(name), _TOP_LEVEL, "at the top level")
    for name, kinds in _CHOICES.items():
        if isinstance(section := raw.get(name), dict):
            _refuse(name, section, _TOP_LEVEL | _ENGINE, "at the top level")
            params = section.get("params")
            _refuse(f"{name}.params", params, _TOP_LEVEL | _ENGINE, "at the top level")
            keys = {key for kind in kinds.values() for key in kind.model_fields}
            _refuse(name, section, keys, f"in {name}.params")


def _refuse(path: str, section: object, keys: set[str], home: str) -> None:
    for key in section if isinstance(section, dict) else ():
        if key in keys:
            raise ConfigError(f"{path}: unknown key {key!r}; it belongs {home}")
