"""Checks and converts saved state for a rule to go on from, on whichever ranks it now has.

That happens on the CPU, and replaces tensors where it would change them. Only what this rank is to
keep is then copied, to its device.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compressed_optim.checkpoints import reshard, state
from compressed_optim.kernels.wire import ONE_BIT
from compressed_optim.params import flat
from compressed_optim.params.hierarchical import HierarchicalPlacement
from compressed_optim.params.placement import Placement
from compressed_optim.rules import host_copy
from compressed_optim.rules.base import Rule
from compressed_optim.rules.progress import REBUILD_STEPS
from compressed_optim.rules.spec import Snapshot, TensorState, keys_of
from compressed_optim.warnings import warn

_EXACT_RESUME = "For an exact resume, save and load each rank's own state"


class Restored(NamedTuple):
    saved: Snapshot
    placement: Placement
    fallback: Snapshot | None = None  # for when some rank turns out to lack its shard


def restore(original: Snapshot, rule: Rule) -> Restored:
    """Raise if it does not fit. Neither it nor the rule is changed."""
    saved = _checked_copy(original, rule)
    placement, header = _placement_for(saved, rule), dict(saved.header)
    warnings, resharded = list(saved.warnings), saved.shard != placement.shard
    rule.adopt(saved, placement)
    if host_copy.KEY in header and original.shard[1] != placement.shard[1]:  # no rank can use it
        return restore(host_copy.rebuilt(original, rule), rule)
    fallback = Snapshot({}, original.groups, original.header) if host_copy.KEY in header else None
    if resharded and saved.hierarchical:
        # All ranks hear of it in the next statistics, and fall back or rebuild together. Until
        # then, ranks that did get their shard must agree with this one on being in local steps.
        header |= {"lacks_state": bool(header["step"]), "compressing": False}
        header["local_steps"] *= rule.takes_local_steps
        lacking = replace(saved, states={}, header=header, warnings=warnings)
        return Restored(lacking, placement, fallback)
    if saved.header["local_steps"] and not rule.takes_local_steps:
        raise ValueError(
            "the state was saved between two exchanges, when replicas differ, so only ZeroOneAdam "
            "can go on from it. Load it there, call synchronize(), and save it again."
        )
    unused = rule.family_spec.keys() - rule.state_spec.keys()
    saved.states = {n: {k: s[k] for k in s if k not in unused} for n, s in saved.states.items()}
    if resharded:
        saved.states = reshard.cut(saved, rule.state_spec, placement)
    _restart_others_residuals(saved, rule, resharded=resharded)
    return Restored(saved, placement, fallback)


def install(restored: Restored, rule: Rule) -> None:
    """Into a rule whose state is empty. Masters meet the weights only in the next step."""
    parameters = rule.placement.parameters
    parameters.masters = {n: _copy(m, parameters.device) for n, m in restored.saved.masters.items()}
    _install_state(restored.saved, restored.placement, rule)


def _install_state(saved: Snapshot, placement: Placement, rule: Rule) -> None:
    parameters = rule.placement.parameters
    parameters.orders = list(saved.header["dim_orders"])
    for number, own in saved.states.items():
        kept = rule.state.by_parameter[parameters.tensors[number]]
        for key, value in own.items():
            device = rule.home(key) if key in rule.state_spec else parameters.device
            kept[key] = _copy(value, device) if isinstance(value, Tensor) else value
    # A run that resumes has paid for this start too. One that rolls back has counted its own.
    start = rule.progress.bytes_sent if saved.header["step"] and not rule.progress.step else 0
    rule.load(saved.header, placement)
    rule.progress.bytes_sent += start
    rule.state.bind()


def replace_missing_state(rule: Rule, fallback: Snapshot | None) -> None:
    """Some rank lacks its shard, so all give theirs up. Every rank must call it."""
    placement, parameters = rule.placement, rule.placement.parameters
    rule.state.by_parameter.clear()
    copies = [tensor for number in range(len(parameters)) for tensor in parameters.copies(number)]
    placement.equalize(copies)  # local steps may have parted them
    if all(placement.world.gather(fallback is not None)) and fallback:
        saved = restore(host_copy.rebuilt(fallback, rule), rule).saved
    else:
        saved = Snapshot({}, rule.groups, state.fresh_header(rule) | rule.progress.saved())
        saved.forget_phase()
        if rule.inner:
            outlook = "The outer momentum restarts from zero."
        else:
            saved.header["rebuilt_at"] = rule.progress.step + REBUILD_STEPS
            outlook = (
                f"The next {REBUILD_STEPS} steps rebuild the state while the learning rate rises "
                "to its value."
            )
        saved.warnings.append(
            "The optimizer's state was saved in shards, one per rank of a host, and not every rank "
            f"has loaded the shard that it needs. {outlook} {_EXACT_RESUME}, with the same ranks "
            "per host."
        )
    saved.header["bytes_sent"] = rule.progress.bytes_sent
    _install_state(saved, placement, rule)
    warn(saved.warnings[0])


def _placement_for(saved: Snapshot, rule: Rule) -> Placement:
    """A hierarchy that nobody asked for would cost a flat run its residuals."""
    placement = rule.placement.fresh()
    if not isinstance(placement, HierarchicalPlacement) or rule.options.wanted_hierarchy != "auto":
        return placement
    was_flat = not (saved.pooled or saved.hierarchical)
    same_ranks = saved.replicas == placement.world.world_size
    if not (was_flat and same_ranks and saved.header["compressing"]):
        return placement
    saved.warnings.append(
        "The run stays flat, as it was saved. A hierarchy would send less between hosts: to "
        "change over, load it with hierarchical=True."
    )
    return placement.flattened()


def _restart_others_residuals(saved: Snapshot, rule: Rule, *, resharded: bool) -> None:
    header, world = saved.header, rule.placement.world
    moved = resharded or (header["rank"], header["world_size"]) != (world.rank, world.world_size)
    if saved.pooled or not (moved and header["compressing"]):
        return
    reshard.restart(saved.states.values(), rule.state_spec, "zero", "residual")
    restarts = any(entry.on_resize in ("zero", "residual") for entry in rule.state_spec.values())
    effect = "its residuals restart from zero" if restarts else "it goes on with that rank's"
    outlook = "agree from the next exchange" if header["local_steps"] else "stay identical"
    saved.warnings.append(
        f"Rank {world.rank} of {world.world_size} loaded {'a shard of ' * resharded}the state of "
        f"rank {header['rank']} of {header['world_size']}, so {effect}. "
        f"Replicas {outlook}. {_EXACT_RESUME}."
    )


def _checked_copy(saved: Snapshot, rule: Rule) -> Snapshot:
    if (family := saved.header["rule"]) != rule.family:
        raise ValueError(
            f"the state was saved under the {family} rule, and means nothing to the {rule.family} "
            f"rule. Load it into an optimizer whose rule is {family!r}."
        )
    if not state.has_our_boxes(saved.header, rule):
        raise ValueError(
            "the state is of other shards than this rank holds. To change the mesh, use "
            "save_checkpoint or torch.distributed.checkpoint."
        )
    idle = rule.whole_optimizers_keys()  # a saved group may hold one, which never had an effect
    groups = [{k: v for k, v in group.items() if k not in idle} for group in saved.groups]
    copy = Snapshot({}, groups, dict(saved.header), {}, list(saved.warnings))
    rule.adopt_groups(copy)
    if rule.inner:
        copy.inner = rule.inner.checked(replace(saved, warnings=copy.warnings))
    for group, own in zip(copy.groups, rule.groups, strict=True):
        rule.check_group(group | {"params": own["params"]}, rule.options)
    parameters = rule.placement.parameters
    for number, master in saved.masters.items():
        shape, order = parameters.local[number].shape, saved.header["dim_orders"][number]
        name = f"{state.MASTER} of {parameters.labels[number]}"
        copy.masters[number] = _laid_out(master, shape, order, torch.float32, name)
    sizes = saved.sizes(parameters.sizes)
    for number, own in saved.states.items():
        _require_keys(own, rule, parameters.labels[number], compressing=saved.header["compressing"])
        flat_shape = torch.Size([sizes[number]])
        shape = flat_shape if saved.hierarchical else parameters.local[number].shape
        copy.states[number] = {
            key: _checked(value, key, rule, number, shape, saved.order(number))
            for key, value in own.items()
        }
    return copy


def _require_keys(own: TensorState, rule: Rule, label: str, *, compressing: bool) -> None:
    exact, compressed = (keys_of(rule.family_spec, phase) for phase in ("exact", "compressed"))
    stays_exact = not compressing or own.keys() & exact  # as a group with non_freeze does
    needed = {*keys_of(rule.state_spec, "always"), *(exact if stays_exact else compressed)}
    if missing := needed - own.keys():
        raise ValueError(f"the saved state of {label} lacks {', '.join(sorted(missing))}")


def _checked(
    value: Any, key: str, rule: Rule, number: int, shape: tuple[int, ...], order: flat.Order
) -> Any:
    parameters, entry = rule.placement.parameters, rule.family_spec.get(key)
    name = f"{key} of {parameters.labels[number]}"
    if entry is None or entry.kind in ("sum", "sketch"):
        return value
    if entry.kind == "number":
        if torch.is_tensor(value) and value.numel() == 1:  # as a script resets torch's step
            value = value.item()
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise ValueError(f"the saved {name} is {value!r}, but must be a finite number")
        return value
    if entry.kind == "bits":
        return _laid_out(value, (ONE_BIT.size(math.prod(shape)),), None, torch.uint8, name)
    if entry.kind == "other":
        return _laid_out(value, getattr(value, "shape", ()), None, entry.dtype, name)
    dtype = torch.float64 if parameters.doubles[number] else entry.dtype
    return _laid_out(value, shape, order, dtype, name)


def _laid_out(
    saved: object, shape: tuple[int, ...], order: flat.Order, dtype: torch.dtype, name: str
) -> Tensor:
    """On the CPU. Every rank of a host is loading, so it copies nothing that it need not."""
    value = state.require_shape(saved, torch.empty(shape, device="meta"), name).cpu().to(dtype)
    if type(value) is Tensor and flat.arranged(value, order).is_contiguous():
        return value
    return flat.zeros(shape, order, dtype, value.device).copy_(value)


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # or steps could not change it
        return tensor.detach().to(device, copy=True)
