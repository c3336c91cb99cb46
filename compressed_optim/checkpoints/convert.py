"""Reads the state dict of torch's Adam or AdamW, or of DeepSpeed's 1-bit optimizers."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from compressed_optim.checkpoints import state
from compressed_optim.checkpoints.state import MASTER, Saved
from compressed_optim.params.complex_pairs import as_real
from compressed_optim.rules.adam import MAXIMUM, MOMENTS
from compressed_optim.rules.base import Rule
from compressed_optim.rules.spec import Snapshot, TensorState

_TORCH_STATE = {"step", *MOMENTS, MAXIMUM, MASTER}
# Keys of groups that choose among torch's implementations, or that DeepSpeed never reads.
_UNUSED = {"foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay"}
_UNUSED |= {"bias_correction", "max_grad_norm", "exp_avg_mask"}


def imported(
    theirs: Saved, rule: Rule, cut: Callable[[TensorState, int], TensorState] = lambda own, _: own
) -> Snapshot:
    """Nothing is changed. ``cut`` gives this rank's shard of a tensor's state."""
    source, parameters = _source(theirs), rule.placement.parameters
    pairs = zip(theirs["param_groups"], rule.groups, strict=False)
    saved = Snapshot({}, [_group(*pair, rule) for pair in pairs], state.fresh_header(rule))
    for number, entry in state.by_number(theirs, rule).items():
        real = {k: as_real(v) if isinstance(v, Tensor) else v for k, v in entry.items()}
        entry = state.on_cpu(cut(real, number))
        master = entry.pop(MASTER, None)
        if master is not None and parameters.tensors[number].element_size() == 2:
            saved.masters[number] = master
        step = int(entry.get("step", 0)) - (source != "torch")  # DeepSpeed spends one on setting up
        saved.header["step"] = max(saved.header["step"], step)  # even if all our shards are empty
        if entry and parameters.sizes[number]:
            _check(entry, parameters.local[number], parameters.labels[number])
            if step > 0:
                saved.states[number] = entry | {"step": step}
    saved.warnings = _on_decay(theirs, coupled=saved.header["l2_decay"])
    if any(entry.get("lrs") for entry in saved.states.values()):
        saved.warnings.append(
            "DeepSpeed saved this state between two exchanges, when each rank has its own weights "
            "and momentum. Every rank must load the same weights. The momentum restarts from zero."
        )
        for entry in saved.states.values():
            entry["exp_avg"] = torch.zeros_like(entry["exp_avg"])
    saved.header["compressing"] = _has_frozen(saved.states.values())
    rule.adopt_foreign(source, saved)
    return saved


def _source(saved: Saved) -> str:
    """Either torch, or the name of DeepSpeed's optimizer."""
    group = (saved.get("param_groups") or [{}])[0] if "state" in saved else {}
    keys = {key for entry in saved.get("state", {}).values() for key in entry}
    if {"betas", "eps", "amsgrad"} <= group.keys() and keys <= _TORCH_STATE:
        return "torch"
    if {"betas", "eps", "bias_correction", "max_grad_norm"} <= group.keys():
        if "max_coeff" not in group:
            return "ZeroOneAdam" if "var_interval" in keys else "OneBitAdam"
        if "lamb_coeff_freeze" in keys or not keys:
            return "OneBitLamb"
    raise ValueError(
        "this is not the state_dict() of a compressed-optim optimizer, of torch's Adam or AdamW, "
        "or of one of DeepSpeed's 1-bit optimizers. If it is a whole checkpoint, pass the part "
        "that has the keys 'state' and 'param_groups'."
    )


def _has_frozen(states: Collection[TensorState]) -> bool:
    """Whether DeepSpeed has taken steps that left the variance as it was."""
    if any("var_interval" in entry for entry in states):
        return any(
            max(entry["var_interval"], entry["local_step_interval"]) > 1
            or entry["local_step_counter"] > 0
            for entry in states
        )
    # OneBitAdam's set-up leaves residuals behind on all but the last tensor of each group.
    return bool(states) and all(e.keys() & {"worker_error", "scaling_coeff"} for e in states)


def _group(theirs: dict[str, Any], own: dict[str, Any], rule: Rule) -> dict[str, Any]:
    unused = _UNUSED | (
        {"min_coeff", "max_coeff"} - rule.declared("group_options").model_fields.keys()
    )
    if not (theirs.get("maximize") or "maximize" in own):
        unused.add("maximize")
    return own | {key: value for key, value in theirs.items() if key not in unused}


def _check(entry: TensorState, tensor: Tensor, label: str) -> None:
    if missing := {"step", *MOMENTS} - entry.keys():
        raise ValueError(f"the saved state of {label} lacks {', '.join(sorted(missing))}")
    for key in MOMENTS:
        if not state.require_shape(entry[key], tensor, f"{key} of {label}").isfinite().all():
            raise ValueError(f"the saved {key} of {label} is not finite")


def _on_decay(saved: Saved, *, coupled: bool) -> list[str]:
    kinds = "decoupled", "added to the gradient"
    for group in saved["param_groups"]:
        # Only torch's groups have amsgrad, and before 2.6 they do not say how they decay.
        decoupled = group.get("decoupled_weight_decay", None if "amsgrad" in group else True)
        if group["weight_decay"] and decoupled is coupled:
            return [f"The weight decay was {kinds[not coupled]}, and is now {kinds[coupled]}."]
    return []
