"""Checks on a schedule's arguments. They return plain numbers, which ``weights_only`` can load."""

import math
from collections.abc import Sequence
from typing import Any, SupportsFloat

from torch.optim import Optimizer

PerGroup = float | Sequence[float]


def real(name: str, value: object, low: float = 0, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, SupportsFloat):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not (math.isfinite(value) and low <= float(value) <= high):
        allowed = f"finite and at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {allowed}, but is {value}")
    return float(value)


def whole(name: str, value: object, low: int = 1) -> int:
    if (checked := real(name, value, low)) % 1:
        raise ValueError(f"{name} must be a whole number, but is {value}")
    return int(checked)


def flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def per_group(name: str, value: Any, optimizer: Optimizer) -> PerGroup:
    if isinstance(value, str) or not isinstance(value, Sequence):
        return real(name, value)
    if len(value) != (groups := len(optimizer.param_groups)):
        raise ValueError(f"{name} has {len(value)} values, but there are {groups} parameter groups")
    return [real(name, entry) for entry in value]


def per_group_or_own(name: str, value: PerGroup | None, optimizer: Optimizer) -> PerGroup | None:
    return None if value is None else per_group(name, value, optimizer)


def require_warmup_within(warmup_name: str, warmup: float, total_name: str, total: float) -> None:
    if warmup > total:
        raise ValueError(
            f"{warmup_name} ({warmup:.15g}) is more than {total_name} ({total:.15g}), so the "
            "warm-up would never end"
        )
