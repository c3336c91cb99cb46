"""The format of ``state_dict()``. docs/reference/formats.md describes it.

It is torch's, with a *header* in the first parameter group: tools that shard or convert
optimizer state drop unknown top-level keys, but keep groups whole.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from compressed_optim.params import masters
from compressed_optim.params.flat import Order
from compressed_optim.params.fsdp import FsdpPlacement
from compressed_optim.params.parameters import Groups
from compressed_optim.params.shards import is_sharded
from compressed_optim.rules import host_copy, inner
from compressed_optim.rules.base import Rule
from compressed_optim.rules.progress import Progress
from compressed_optim.rules.spec import Header, Snapshot, TensorState

FORMAT_VERSION = 2
SHARDED_VERSION = 3  # whose tensors are FSDP's shards, and whose header says where each lies
PORTABLE_VERSION = 4  # whose header's rank is a tuple that holds version 2
KEY = "compressed_optim"
BOXES = "boxes"
MASTER = "master"
WARNINGS = "notices"  # for whoever loads it
# Every header has these. torch.distributed.checkpoint refuses files that lack a fresh one's key.
_FIXED = Progress().saved() | {"l2_decay": False, "refresh_cursor": 0.0, "counters": {}}
_PLACE = "rule", "rank", "world_size", "local_rank", "ranks_per_host", "dim_orders"

Saved = dict[str, Any]  # a state dict


def fresh_header(rule: Rule) -> Header:
    """For this rank's state of whole tensors, before the first step."""
    world, progress = rule.placement.world, type(rule.progress)().saved()
    place = rule.family, world.rank, world.world_size, 0, 1, list(rule.placement.parameters.orders)
    return {
        "format_version": FORMAT_VERSION,
        **dict(zip(_PLACE, place, strict=True)),
        **{key: progress.get(key, default) for key, default in _FIXED.items()},
        **rule.header(),
        **(rule.inner.header() if rule.inner else {}),
    }


def own_shard(rule: Rule) -> Header:
    """Which part of the state this rank keeps."""
    (index, count), parameters = rule.placement.shard, rule.placement.parameters
    place = {"local_rank": index, "ranks_per_host": count}
    if not isinstance(rule.placement, FsdpPlacement):
        return place
    boxes = [list(parameters.box(tensor)) for tensor in parameters.tensors]
    return place | {"format_version": SHARDED_VERSION, BOXES: boxes}


def has_our_boxes(header: Header, rule: Rule) -> bool:
    """Or none, if FSDP has not sharded the model."""
    theirs, ours = header.get(BOXES), own_shard(rule).get(BOXES)
    if not (theirs and ours and len(theirs) == len(ours)):
        return theirs == ours
    return all(  # that of a frozen complex parameter may lack the dimension of its pairs
        box == own or (p.is_complex() and box[-1] == (list(p.shape) or [1]))
        for box, own, p in zip(theirs, ours, rule.placement.parameters.tensors, strict=True)
    )


def is_own(header: Header, rule: Rule) -> bool:
    """Whether this rank saved it, from the same place on the same mesh."""
    world = rule.placement.world
    here = world.rank, world.world_size, rule.placement.shards.world_size
    there = header["rank"], header["world_size"], header["ranks_per_host"]
    return here == there and has_our_boxes(header, rule)


def taken(groups: Groups, rule: Rule, more: Header) -> Snapshot:
    """Given a state dict's groups, all that a run needs in order to go on. Nothing is copied."""
    parameters, fresh = rule.placement.parameters, type(rule.progress)().saved()
    progress = {key: value for key, value in rule.progress.saved().items() if value != fresh[key]}
    states = map(rule.state.by_parameter.get, parameters.tensors)
    of_inner, rest = rule.inner.saved() if rule.inner else ({}, {})
    return Snapshot(
        {number: dict(state) for number, state in enumerate(states) if state},
        groups,
        fresh_header(rule) | progress | more | rest | own_shard(rule),
        {n: masters.current(m, parameters.local[n]) for n, m in parameters.masters.items()},
        inner=of_inner,
    )


def parse(saved: Saved, rule: Rule) -> Snapshot:
    """One of our state dicts, whichever rank saved it, on the CPU. The states are not checked."""
    saved, local = own_form(saved), rule.placement.parameters.local
    header, states = read_header(saved), on_cpu(by_number(saved, rule))
    if host_copy.KEY in header:
        header[host_copy.KEY] = on_cpu(header[host_copy.KEY])
    if (count := len(header["dim_orders"])) != len(local):
        raise ValueError(f"the state is of {count} parameters, but there are {len(local)}")
    header["dim_orders"] = [  # that of a frozen complex parameter may lack its pairs' dimension
        order and (*order, *range(len(order), own.dim()))
        for order, own in zip(header["dim_orders"], local, strict=True)
    ]
    kept = {number: state.pop(MASTER) for number, state in states.items() if MASTER in state}
    blank = not header["step"] and header["rank"] is None and not rule.inner
    states, of_inner = split({} if blank else states, rule)
    return Snapshot(
        states,
        [{k: v for k, v in group.items() if k != KEY} for group in saved["param_groups"]],
        header,
        kept,
        [*header.pop(WARNINGS, ())],
        of_inner,
    )


def split(
    entries: dict[int, TensorState], rule: Rule
) -> tuple[dict[int, TensorState], dict[int, TensorState]]:
    """Each tensor's entry as the rule's part and an inner optimizer's. Neither is ever empty."""
    parts: tuple[dict[int, TensorState], dict[int, TensorState]] = {}, {}
    for number, entry in entries.items():
        for key, value in entry.items():
            parts[is_inners(key, rule)].setdefault(number, {})[key] = value
    return parts


def is_inners(key: str, rule: Rule) -> bool:
    return rule.inner is not None and key != MASTER and key not in rule.state_spec


def common_state(entry: TensorState, order: Order, hyper: Any, rule: Rule) -> TensorState:
    """Of one tensor's entry, that from which any FSDP mesh can go on, with its master."""
    of_inner = inner.common({key: value for key, value in entry.items() if is_inners(key, rule)})
    master = {MASTER: entry[MASTER]} if MASTER in entry else {}
    own = {key: value for key, value in entry.items() if not is_inners(key, rule)}
    return rule.common_state(own, order, hyper) | of_inner | master


def as_state_dict(saved: Snapshot, rule: Rule) -> Saved:
    header = saved.header | ({WARNINGS: saved.warnings} if saved.warnings else {})
    return assemble(entries(saved, rule), saved.groups, header, rule)


def entries(saved: Snapshot, rule: Rule) -> dict[int, TensorState]:
    """Each tensor's state with its master, and that of an inner optimizer."""
    found = {}
    for number, tensor in enumerate(rule.placement.parameters.tensors):
        master = {MASTER: saved.masters[number]} if number in saved.masters else {}
        whole = saved.inner.get(number, {}) | master
        # A rank may have no shard of a trained tensor, but torch's set_state_dict needs an entry.
        if number in saved.states or whole or (tensor.requires_grad and saved.shard[1] > 1):
            found[number] = saved.states.get(number, {}) | whole
    return found


def assemble(
    states: Mapping[int, TensorState], groups: Groups, header: Header, rule: Rule
) -> Saved:
    keys = _keys(groups, rule)
    return _with_header({keys[number]: state for number, state in states.items()}, groups, header)


def by_number(saved: Saved, rule: Rule) -> dict[int, TensorState]:
    """A shallow copy of each tensor's entry, which is empty if it has none."""
    keys = _keys(saved["param_groups"], rule)
    return {number: dict(saved["state"].get(key, {})) for number, key in keys.items()}


def header_in(saved: Saved) -> Header:
    """As it stands. Another optimizer's state dict has an empty one."""
    groups = saved.get("param_groups") if "state" in saved else None
    header: Header = groups[0].get(KEY, {}) if groups else {}
    return header


def read_header(saved: Saved) -> Header:
    """A checked copy of that of the rank's own form."""
    header = header_in(own_form(saved))
    if (version := header.get("format_version")) not in range(FORMAT_VERSION, PORTABLE_VERSION + 1):
        raise ValueError(
            f"the state has format version {version}, but this release reads versions "
            f"{FORMAT_VERSION} to {PORTABLE_VERSION}. A later one needs a newer compressed-optim."
        )
    if missing := {*_PLACE, *_FIXED} - header.keys() - {"l2_decay"}:
        raise ValueError(f"the saved state is incomplete: it lacks {', '.join(sorted(missing))}")
    return {"l2_decay": False} | header


def own_form(saved: Saved, *, backup: bool = True) -> Saved:
    """Version 2 in place of version 4. Any other state dict is returned as it is."""
    outer = header_in(saved)
    if not isinstance(outer.get("rank"), tuple) or outer["format_version"] > PORTABLE_VERSION:
        return saved
    header, states = outer["rank"]
    if states is None:
        states = {key: without_none(state) for key, state in saved["state"].items()}
    else:  # by place, whatever a tool has renamed the parameters to
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        states = {keys[place]: state for place, state in states.items()}
    header = {key: value for key, value in header.items() if backup or key != host_copy.KEY}
    return saved | _with_header(states, saved["param_groups"], header)


def on_cpu(saved: Any) -> Any:
    """Where state is converted, since a device may have room for no more than one shard of it."""
    return tree_map_only(Tensor, lambda t: t if is_sharded(t) else t.cpu(), saved)


def without_none(state: TensorState) -> TensorState:
    return {key: value for key, value in state.items() if value is not None}


def require_shape(saved: object, like: Tensor, name: str) -> Tensor:
    if not isinstance(saved, Tensor):
        raise ValueError(f"the saved {name} is a {type(saved).__name__}, but must be a tensor")
    if saved.shape != like.shape:
        raise ValueError(
            f"the saved {name} has shape {tuple(saved.shape)}, but this model needs "
            f"{tuple(like.shape)}"
        )
    return saved


def _keys(groups: Groups, rule: Rule) -> dict[int, int | str]:
    """That of each tensor's entry in a state dict with these groups."""
    ours, theirs = ([len(group["params"]) for group in each] for each in (rule.groups, groups))
    if ours != theirs:
        raise ValueError(f"the saved groups have {theirs} parameters, but these have {ours}")
    return {
        rule.placement.parameters.numbers[tensor]: key
        for own, group in zip(rule.groups, groups, strict=True)
        for tensor, key in zip(own["params"], group["params"], strict=True)
    }


def _with_header(states: dict[Any, TensorState], groups: Groups, header: Header) -> Saved:
    return {"state": states, "param_groups": [groups[0] | {KEY: header}, *groups[1:]]}
