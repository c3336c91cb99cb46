"""Checks on what users pass to an optimizer."""

import math
from collections.abc import Container, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from compressed_optim.optim.shards import is_sharded

# Torch's hints choose among its implementations of one rule, so they change nothing here.
_HINTS = "foreach", "fused", "capturable"
TORCH_KEYWORDS = (*_HINTS, "maximize", "differentiable", "decoupled_weight_decay")
# Group keys that mean something to torch or DeepSpeed, with their value where they have no use.
_FIXED = {
    "amsgrad": False,
    "bias_correction": True,
    "differentiable": False,
    "eps_inside_sqrt": False,
    "exp_avg_mask": None,
    "lazy_mode": False,
    "non_freeze": False,
}
_WHOLE_OPTIMIZER = (
    *("freeze_step", "max_grad_norm", "refresh_interval", "var_freeze_step", "var_update_scaler"),
    *("local_step_scaler", "local_step_clipper", "coeff_beta", "factor_max", "factor_min"),
    *("factor_threshold", "communication_dtype", "max_skipped_steps", "drift_check_interval"),
)
_COMMUNICATION_DTYPES = (None, torch.float32, torch.float16, torch.bfloat16)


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


def flag(name: str, value: object) -> bool:
    require_one_of(name, value, True, False)
    return bool(value)


def require_ordered(values: Mapping[str, Any], low: str, high: str) -> None:
    if values[low] > values[high]:
        raise ValueError(f"{low} is {values[low]}, which is more than {high}, {values[high]}")


def require_one_of(name: str, value: object, *supported: object) -> None:
    if isinstance(value, Tensor) or value not in supported:
        shown = "a tensor" if isinstance(value, Tensor) else repr(value)
        raise ValueError(
            f"{name} is {shown}, which is not supported; use {' or '.join(map(repr, supported))}"
        )


def common(given: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's options, with those that all of them have checked."""
    require_one_of("communication_dtype", given["communication_dtype"], *_COMMUNICATION_DTYPES)
    require_one_of("on_drift", given["on_drift"], "repair", "raise")
    checked: dict[str, Any] = {
        "max_grad_norm": number("max_grad_norm", given["max_grad_norm"] or 0),
        "drift_check_interval": count("drift_check_interval", given["drift_check_interval"]),
    }
    if given["max_skipped_steps"] is not None:
        checked["max_skipped_steps"] = count("max_skipped_steps", given["max_skipped_steps"])
    if given["timeout"] is not None:
        checked["timeout"] = number("timeout", given["timeout"], below=10**9, zero=False)
    return given | checked


def take_torch_keywords(given: dict[str, Any]) -> dict[str, Any]:
    """Remove them from a constructor's arguments, and return those that groups are to hold.

    A group holds none at its usual value: torch.distributed.checkpoint would miss it in a file.
    """
    taken = {name: given.pop(name) for name in TORCH_KEYWORDS if name in given}
    usual = {"maximize": False, "differentiable": False, "decoupled_weight_decay": True}
    return {
        name: not value
        for name, value in usual.items()
        if taken.get(name) is not None and flag(name, taken[name]) != value
    }


def has_l2_decay(group: dict[str, Any], options: dict[str, Any]) -> bool:
    """Whether the group's weight decay joins the gradient."""
    if (decoupled := group.get("decoupled_weight_decay")) is None:
        return bool(options.get("l2_decay"))
    if "l2_decay" in options:
        return not decoupled
    if not decoupled and group["weight_decay"]:
        raise ValueError(
            "decoupled_weight_decay is False, but the compressed optimizers decay weights only as "
            "AdamW does. Leave it out, and add any L2 penalty to the loss."
        )
    return False


def check_group(group: dict[str, Any], allowed: Container[str], options: dict[str, Any]) -> None:
    """``allowed`` are the further keys that the optimizer, with these options, reads."""
    number("lr", group["lr"])
    number("eps", group["eps"], zero=False)
    number("weight_decay", group["weight_decay"])
    if not hasattr(group["betas"], "__len__") or len(group["betas"]) != 2:
        raise ValueError(f"betas must be two numbers, not {group['betas']!r}")
    for index, beta in enumerate(group["betas"]):
        number(f"betas[{index}]", beta, below=1)
    for name, supported in _FIXED.items():
        if name not in allowed:
            require_one_of(name, group.get(name, supported), supported)
        elif name in group and isinstance(supported, bool):
            flag(name, group[name])
    for name in ("maximize", "decoupled_weight_decay"):
        if group.get(name) is not None:
            flag(name, group[name])
    has_l2_decay(group, options)  # for its error
    for name in _WHOLE_OPTIMIZER:
        if name in group and (name in options or name in _WHOLE_OPTIMIZER[:3]):
            raise ValueError(f"{name} applies to the whole optimizer, not to a parameter group")
    if "new_param_scale" in allowed:
        number("new_param_scale", group["new_param_scale"], zero=False)
    elif "new_param_scale" in group:
        raise ValueError("new_param_scale is set for a group, but only AdamScale has a use for it")
    if "max_coeff" in allowed:
        bounds = {key: number(key, (options | group)[key]) for key in ("min_coeff", "max_coeff")}
        require_ordered(bounds, *bounds)
    if (mask := group.get("exp_avg_mask")) is not None:
        _check_mask(mask, group["params"], binary=options["rule"] == "live")


def _check_mask(mask: object, params: list[Tensor], *, binary: bool) -> None:
    if not isinstance(mask, Tensor):
        raise TypeError(f"exp_avg_mask must be a tensor, not {type(mask).__name__}")
    if is_sharded(mask):
        raise TypeError("exp_avg_mask is sharded, but must be whole: pass its full_tensor()")
    for p in params:
        try:
            mask.expand(p.shape)
        except RuntimeError:
            raise ValueError(
                f"exp_avg_mask has shape {tuple(mask.shape)}, which does not fit a parameter of "
                f"shape {tuple(p.shape)} in its group"
            ) from None
    if not torch.all((mask == 0) | (mask == 1) if binary else mask.isfinite()):
        raise ValueError(f"exp_avg_mask must hold only {'0 and 1' if binary else 'finite values'}")
