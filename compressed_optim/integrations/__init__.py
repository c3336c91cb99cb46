"""Adapters for other frameworks. Each is imported, and imports its framework, when first used."""

import importlib
from types import ModuleType

_ADAPTERS = ("accelerate", "deepspeed", "fsdp", "lightning", "torchft", "transformers")


def __getattr__(name: str) -> ModuleType:
    if name not in _ADAPTERS:
        raise AttributeError(f"there is no integration {name!r}; there are {', '.join(_ADAPTERS)}")
    return importlib.import_module(f"{__name__}.{name}")
