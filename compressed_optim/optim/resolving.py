"""Checks a compressed optimizer's options, and fills in the defaults of the rule that it uses."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from compressed_optim.optim import options

RULES = ("live", "deepspeed")
UNUSED = None


class Option(NamedTuple):
    check: Callable[[str, Any], Any]
    live: Any  # the default under each rule
    deepspeed: Any


class Resolved(NamedTuple):
    values: dict[str, Any]  # None where the rule has no use for an option
    exact_steps: int  # before the first compressed one
    remarks: list[str]


_positive = partial(options.count, zero=False)
_fraction = partial(options.number, below=1)

COMMON = {
    "freeze_step": Option(options.count, 100, 100_000),
    "refresh_interval": Option(_positive, None, UNUSED),  # by default it grows
    "bias_correction": Option(options.flag, True, UNUSED),
    "eps_inside_sqrt": Option(options.flag, False, UNUSED),
}
ADAM = COMMON | {"overlap": Option(options.flag, False, UNUSED)}
ZERO_ONE = COMMON | {
    "freeze_step": Option(options.count, 100, UNUSED),
    "var_freeze_step": Option(options.count, 200, 100_000),
    "var_update_scaler": Option(_positive, 8, 16),
    "local_step_scaler": Option(_positive, 200, 32_678),
    "local_step_clipper": Option(_positive, 4, 16),
}
LAMB = ADAM | {
    "max_coeff": Option(options.number, 10.0, 10.0),
    "min_coeff": Option(options.number, 0.01, 0.01),
    "coeff_beta": Option(_fraction, UNUSED, 0.9),
    "factor_max": Option(options.number, UNUSED, 4.0),
    "factor_min": Option(options.number, UNUSED, 0.5),
    "factor_threshold": Option(options.number, UNUSED, 0.1),
}

# By option and value (None for any), what the live rule does that DeepSpeed does not.
_READ_DIFFERENTLY = {
    ("var_freeze_step", None): "var_freeze_step only delays local steps (the variance stays alive)",
    ("var_update_scaler", None): "var_update_scaler divides the step number to give the steps "
    "between refreshes of the variance",
    ("eps_inside_sqrt", True): "eps_inside_sqrt takes effect",
}


def resolve(table: dict[str, Option], given: dict[str, Any]) -> Resolved:
    """An option that is None has not been given. Those outside ``table`` pass through."""
    values = dict(given)
    values["rule"] = rule = "live" if given.get("rule") is None else given["rule"]
    options.require_one_of("rule", rule, *RULES)
    options.require_one_of("amsgrad", given.get("amsgrad") or False, False)
    values["hierarchical"] = _hierarchical(given.get("hierarchical"), rule)
    unused, different = [], []
    for name, option in table.items():
        values[name] = default = getattr(option, rule)
        if given.get(name) is None:
            continue
        value = option.check(name, given[name])
        if default is UNUSED and (name, rule) != ("refresh_interval", "live"):
            # False asks for just what DeepSpeed's rules do.
            unused += [name] if value is not False else []
            continue
        values[name] = value
        remark = _READ_DIFFERENTLY.get((name, None)) or _READ_DIFFERENTLY.get((name, value))
        different += [remark] if remark and rule == "live" else []
    if values.get("var_update_scaler") and values["refresh_interval"]:
        unused += ["var_update_scaler"] if given.get("var_update_scaler") is not None else []
    for low, high in (("min_coeff", "max_coeff"), ("factor_min", "factor_max")):
        if values.get(low) is not None:
            options.require_ordered(values, low, high)

    remarks = [f"The {rule} rule leaves these unused: {', '.join(unused)}."] if unused else []
    if different:
        remarks.append(f"Unlike in DeepSpeed, {'; '.join(different)}.")
    return Resolved(values, _exact_steps(values), remarks)


def _hierarchical(wanted: object, rule: str) -> bool | str:
    wanted = "auto" if wanted is None else wanted
    options.require_one_of("hierarchical", wanted, "auto", True, False)
    if rule == "live":
        return "auto" if wanted == "auto" else bool(wanted)
    if wanted != "auto" and wanted:
        raise ValueError("hierarchical is True, but DeepSpeed's rules have one level; drop it")
    return False


def published_warmup(values: dict[str, Any]) -> int:
    """The steps that DeepSpeed's rules take before the variance freezes.

    DeepSpeed spends its first count on setting up, and first looks at its threshold after a step.
    """
    zero_one = "var_freeze_step" in values
    return max(int(values["var_freeze_step"] if zero_one else values["freeze_step"] - 1), 1)


def group_remarks(groups: list[dict[str, Any]], rule: str) -> list[str]:
    """On keys of parameter groups that the rule does not read."""
    keys = ("bias_correction", "eps_inside_sqrt") if rule == "deepspeed" else ()
    unused = ", ".join(key for key in keys if any(group.get(key) for group in groups))
    return [f"The {rule} rule leaves these group keys unused: {unused}."] if unused else []


def _exact_steps(values: dict[str, Any]) -> int:
    if values["rule"] == "live":
        return int(values["freeze_step"])
    if "var_freeze_step" in values:  # until the interval between exact steps first doubles
        scaler: int = values["var_update_scaler"]
        return min(scaler + (scaler % 2 == 0), published_warmup(values))
    return published_warmup(values)
