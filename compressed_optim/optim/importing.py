"""Turns the state dict of torch's Adam or AdamW, or of DeepSpeed's 1-bit optimizers, into ours."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compressed_optim.optim import fp16_wrappers, live_state, pairs, saved_format
from compressed_optim.optim.parameters import State
from compressed_optim.optim.progress import Progress
from compressed_optim.optim.published import importing as published
from compressed_optim.optim.run import Run
from compressed_optim.optim.saved_format import MASTER, Saved

_MOMENTS = "exp_avg", "exp_avg_sq"
_TORCH_STATE = {"step", *_MOMENTS, "max_exp_avg_sq", MASTER}
# Keys of groups that choose among torch's implementations, or that DeepSpeed never reads.
_UNUSED = {"foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay"}
_UNUSED |= {"bias_correction", "max_grad_norm", "exp_avg_mask"}


def as_ours(
    saved: Saved, run: Run, cut: Callable[[State, Tensor], State] = lambda state, _: dict(state)
) -> Saved:
    """``saved`` itself, if it is ours. Nothing is changed. ``cut`` gives a shard's state."""
    saved = fp16_wrappers.unwrapped(saved, run.groups)
    first = (saved.get("param_groups") or [{}])[0] if "state" in saved else {}
    if saved_format.KEY in first:
        return saved
    source = _source(first, list(saved.get("state", {}).values()))
    groups = [
        _group(theirs, own, run)
        for theirs, own in zip(saved["param_groups"], run.groups, strict=False)
    ]
    indices = dict(saved_format.indexed(saved, run))
    states: dict[Tensor, State] = {}
    masters: dict[Tensor, Tensor] = {}
    progress = Progress()
    for tensor, index in indices.items():
        entry = saved["state"].get(index, {})
        entry = entry | {key: pairs.as_real(t) for key, t in entry.items() if isinstance(t, Tensor)}
        entry, number = cut(entry, tensor), run.parameters.numbers[tensor]
        if (master := entry.pop(MASTER, None)) is not None and tensor.element_size() == 2:
            masters[tensor] = master
        # DeepSpeed spends its first count on setting up.
        step = int(entry.get("step", 0)) - (source != "torch")
        progress.step = max(progress.step, step)  # even if this rank's shards are all empty
        if entry and run.parameters.sizes[number]:
            _check(entry, run.parameters.local[number], run.parameters.labels[number])
            if step > 0:
                states[tensor] = entry | {"step": step}

    notices = _on_decay(saved, run)
    if any(state.get("lrs") for state in states.values()):
        notices.append(
            "DeepSpeed saved this state between two exchanges, when each rank has its own weights "
            "and momentum. Every rank must load the same weights. The momentum restarts from zero."
        )
        states = {p: s | {"exp_avg": torch.zeros_like(s["exp_avg"])} for p, s in states.items()}
    if run.options.get("rule") == "deepspeed":
        states = published.convert(source, states, progress, run)
    elif source != "torch" and published.frozen(states):  # until then, the moments are Adam's
        states = _with_bias_correction(states, groups, run)
    states |= {p: states.get(p, {}) | {MASTER: master} for p, master in masters.items()}
    header = saved_format.new_header(run, progress) | {saved_format.NOTICES: notices}
    return saved_format.assemble({indices[p]: s for p, s in states.items()}, groups, header)


def _source(group: dict[str, Any], states: list[State]) -> str:
    """Either torch, or the name of DeepSpeed's optimizer."""
    keys = {key for state in states for key in state}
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


def _group(theirs: dict[str, Any], own: dict[str, Any], run: Run) -> dict[str, Any]:
    unused = _UNUSED | ({"min_coeff", "max_coeff"} - run.options.keys())
    if not (theirs.get("maximize") or "maximize" in own):
        unused.add("maximize")
    return own | {key: value for key, value in theirs.items() if key not in unused}


def _check(entry: State, tensor: Tensor, label: str) -> None:
    if missing := {"step", *_MOMENTS} - entry.keys():
        raise ValueError(f"the saved state of {label} lacks {', '.join(sorted(missing))}")
    for key in _MOMENTS:
        saved_format.require_shape(entry[key], tensor, f"{key} of {label}")
        if not entry[key].isfinite().all():
            raise ValueError(f"the saved {key} of {label} is not finite")


def _on_decay(saved: Saved, run: Run) -> list[str]:
    kinds, coupled = ("decoupled", "added to the gradient"), bool(run.options.get("l2_decay"))
    for group in saved["param_groups"]:
        # Only torch's groups have amsgrad, and before 2.6 they do not say how they decay.
        decoupled = group.get("decoupled_weight_decay", None if "amsgrad" in group else True)
        if group["weight_decay"] and decoupled is coupled:
            return [f"The weight decay was {kinds[not coupled]}, and is now {kinds[coupled]}."]
    return []


def _with_bias_correction(
    states: dict[Tensor, State], groups: list[dict[str, Any]], run: Run
) -> dict[Tensor, State]:
    """Moments that, once corrected, give the steps that DeepSpeed was taking.

    The true correction of a frozen variance depends on when it froze, which is not saved.
    """
    hyper, converted = run.parameters.hyperparameters(groups), {}
    steps = np.array([states.get(p, {}).get("step", 0) for p in run.parameters.tensors])
    first, second = hyper.correction(hyper.beta1, steps), hyper.correction(hyper.beta2, steps)
    for tensor, state in states.items():
        number, variance = run.parameters.numbers[tensor], state["exp_avg_sq"].float()
        converted[tensor] = {
            "step": state["step"],
            "exp_avg": live_state.bounded(state["exp_avg"], variance) * first[number],
            "exp_avg_sq": variance * second[number],
        }
    return converted
