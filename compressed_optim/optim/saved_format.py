"""The format of ``state_dict()``. docs/checkpoints.md describes it.

It is torch's, with a *header* in the first parameter group: tools that shard or convert
optimizer state drop unknown top-level keys, but keep groups whole.
"""

import copy
from collections.abc import Iterator
from dataclasses import asdict, fields, replace
from typing import Any

import torch
from torch import Tensor

from compressed_optim.optim import writes
from compressed_optim.optim.live_state import MASK, RESIDUAL
from compressed_optim.optim.parameters import State
from compressed_optim.optim.progress import Progress
from compressed_optim.optim.run import Run

FORMAT_VERSION = 2
SHARDED_VERSION = 3  # whose tensors are shards, and whose header says where each lies
PORTABLE_VERSION = 4  # whose header's rank is a tuple that holds version 2
BOXES = "boxes"
HOST_COPY = "host_copy"
KEY = "compressed_optim"
MASTER = "master"
# A header that is made while loading has this too: what the user is to be told.
NOTICES = "notices"
LATE_DROPPED = (
    "The update that overlap still owed the weights is dropped; synchronize() before saving would "
    "have applied it."
)

# The exact and live rules' state that has a value per element.
SHAPED = {
    "exp_avg": torch.float32,
    "exp_avg_sq": torch.float32,
    "max_exp_avg_sq": torch.float32,
    "update": torch.float32,
    "anchor": torch.float32,
    "denominator": torch.bfloat16,
    "residual": RESIDUAL,
}
PACKED = {"update_bits", "late_bits", MASK}  # and that in the one-bit format
_PROGRESS_IN_VERSION_1 = {"step", "skipped_steps", "compressing", "refresh_cursor", "bytes_sent"}
# Written only if set. torch.distributed.checkpoint refuses files that lack a fresh header's key.
_OPTIONAL = {"late_tensors", "late_lr", "late_decay", "ahead_lr", "has_skipped_alone", "has_masks"}
_OPTIONAL |= {"clamps_by_hand", "widest_window", "no_discards_until"}
_OPTIONAL |= {"clips_by_hand", "discards_routinely", "writes", "write_streaks", "weight_sums"}
_OPTIONAL |= {"resets"}
_NEW_IN_VERSION_2 = {"rule": "live", "local_rank": 0, "ranks_per_host": 1}

Saved = dict[str, Any]
Header = dict[str, Any]


def write(saved: Saved, run: Run) -> None:
    """Add to torch's state dict what a run needs in order to go on."""
    masters, states = run.parameters.saved_masters(), {}
    for tensor, index in indexed(saved, run):
        state = dict(saved["state"].get(index, {}))
        if (master := masters.get(run.parameters.numbers[tensor])) is not None:
            state[MASTER] = master
        # A rank may have no slice of a trained tensor, but torch's set_state_dict needs an entry.
        if state or (tensor.requires_grad and run.share.ranks_per_host > 1):
            states[index] = state
    saved["state"] = states
    progress = replace(run.progress, weight_sums=writes.saved_sums(run))
    saved["param_groups"][0][KEY] = new_header(run, progress) | place_of(run)


def place_of(run: Run) -> Header:
    """Which part of the state this rank keeps."""
    place = {"local_rank": run.share.local_rank, "ranks_per_host": run.share.ranks_per_host}
    if not run.mesh:
        return place
    boxes = [list(run.parameters.box(tensor)) for tensor in run.parameters.tensors]
    return place | {"format_version": SHARDED_VERSION, BOXES: boxes}


def has_our_shards(header: Header, run: Run) -> bool:
    """Or none, if the run has none."""
    theirs, ours = header.get(BOXES), place_of(run).get(BOXES)
    if not (theirs and ours and len(theirs) == len(ours)):
        return theirs == ours
    return all(  # that of a frozen complex parameter may lack the dimension of its pairs
        box == own or (p.is_complex() and box[-1] == (list(p.shape) or [1]))
        for box, own, p in zip(theirs, ours, run.parameters.tensors, strict=True)
    )


def is_own(header: Header, run: Run) -> bool:
    """Whether this rank saved it, from the same place on the same mesh."""
    here = run.transport.rank, run.transport.world_size, run.share.ranks_per_host
    there = header["rank"], header["world_size"], header["ranks_per_host"]
    return here == there and has_our_shards(header, run)


def new_header(run: Run, progress: Progress) -> Header:
    """For this rank's state of whole tensors."""
    return {
        "format_version": FORMAT_VERSION,
        "rule": run.options.get("rule", "live"),
        "l2_decay": run.options.get("l2_decay", False),
        "rank": run.transport.rank,
        "world_size": run.transport.world_size,
        "local_rank": 0,
        "ranks_per_host": 1,
        "dim_orders": list(run.parameters.orders),
        **{key: value for key, value in asdict(progress).items() if value or key not in _OPTIONAL},
    }


def own_form(saved: Saved, *, host_copy: bool = True) -> Saved:
    """Version 2 in place of version 4. Any other state dict is returned as it is."""
    outer = (saved.get("param_groups") or [{}])[0].get(KEY, {})
    if not isinstance(outer.get("rank"), tuple):
        return saved
    header, states = outer["rank"]
    if states is None:
        states = {i: _without_none(state) for i, state in saved["state"].items()}
    else:  # by number, whatever a tool has renamed the parameters to
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        states = {indices[number]: state for number, state in states.items()}
    header = {key: value for key, value in header.items() if host_copy or key != HOST_COPY}
    return saved | assemble(states, saved["param_groups"], header)


def _without_none(state: State) -> State:
    return {key: value for key, value in state.items() if value is not None}


def read_header(saved: Saved) -> Header:
    """As the current version has it."""
    header: Header = saved["param_groups"][0][KEY]
    if isinstance(header.get("rank"), tuple) and header["format_version"] <= PORTABLE_VERSION:
        header = header["rank"][0]
    if (version := header.get("format_version")) not in range(1, PORTABLE_VERSION + 1):
        raise ValueError(
            f"the state has format version {version}, but this release reads versions up to "
            f"{PORTABLE_VERSION}. Upgrade compressed-optim."
        )
    if version == 1:
        header = _NEW_IN_VERSION_2 | header
    needed = {"rank", "world_size", "dim_orders", *_NEW_IN_VERSION_2, *_PROGRESS_IN_VERSION_1}
    if missing := needed - header.keys():
        raise ValueError(f"the saved state is incomplete: it lacks {', '.join(sorted(missing))}")
    return asdict(Progress()) | {"l2_decay": False} | header


def progress_of(header: Header) -> Progress:
    return Progress(**{f.name: copy.deepcopy(header[f.name]) for f in fields(Progress)})


def indexed(saved: Saved, run: Run) -> Iterator[tuple[Tensor, int | str]]:
    """Each parameter, and the key of its state."""
    ours, theirs = ([len(g["params"]) for g in gs] for gs in (run.groups, saved["param_groups"]))
    if ours != theirs:
        raise ValueError(f"the saved groups have {theirs} parameters, but these have {ours}")
    for group, saved_group in zip(run.groups, saved["param_groups"], strict=True):
        yield from zip(group["params"], saved_group["params"], strict=True)


def assemble(states: dict[Any, State], groups: list[dict[str, Any]], header: Header) -> Saved:
    return {"state": states, "param_groups": [groups[0] | {KEY: header}, *groups[1:]]}


def require_shape(saved: Tensor, like: Tensor, name: str) -> None:
    if saved.shape != like.shape:
        raise ValueError(
            f"the saved {name} has shape {tuple(saved.shape)}, but this model needs "
            f"{tuple(like.shape)}"
        )
