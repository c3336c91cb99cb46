"""Checks on what users pass to an optimizer."""

import math
from numbers import Real
from typing import Any

from torch import Tensor

# Group keys that mean something to torch or DeepSpeed, with the only value that is supported.
_FIXED = {
    "amsgrad": False,
    "bias_correction": True,
    "capturable": False,
    "differentiable": False,
    "eps_inside_sqrt": False,
    "exp_avg_mask": None,
    "maximize": False,
    "non_freeze": False,
}
_WHOLE_OPTIMIZER = ("freeze_step", "max_grad_norm", "refresh_interval")


def number(name: str, value: object, *, below: float = math.inf, zero: bool = True) -> float:
    """``value`` as a float, if it lies in [0, below), or in (0, below) without ``zero``."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) < below or (value == 0 and not zero):
        raise ValueError(f"{name} must be in {'[' if zero else '('}0, {below}), but is {value}")
    return float(value)


def count(name: str, value: object, *, zero: bool = True) -> int:
    checked = number(name, value, zero=zero)
    if not checked.is_integer():
        raise ValueError(f"{name} must be a whole number, but is {value}")
    return int(checked)


def require_one_of(name: str, value: object, *supported: object) -> None:
    if isinstance(value, Tensor) or value not in supported:
        shown = "a tensor" if isinstance(value, Tensor) else repr(value)
        raise ValueError(
            f"{name} is {shown}, which is not supported; use {' or '.join(map(repr, supported))}"
        )


def check_group(group: dict[str, Any]) -> None:
    number("lr", group["lr"])
    number("eps", group["eps"], zero=False)
    number("weight_decay", group["weight_decay"])
    if not hasattr(group["betas"], "__len__") or len(group["betas"]) != 2:
        raise ValueError(f"betas must be two numbers, not {group['betas']!r}")
    for index, beta in enumerate(group["betas"]):
        number(f"betas[{index}]", beta, below=1)
    for name, supported in _FIXED.items():
        require_one_of(name, group.get(name, supported), supported)
    for name in _WHOLE_OPTIMIZER:
        if name in group:
            raise ValueError(f"{name} applies to the whole optimizer, not to a parameter group")
