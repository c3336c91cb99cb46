"""The format of ``state_dict()``. docs/checkpoints.md describes it.

It is torch's, with one more entry in the first parameter group: tools that shard or convert
optimizer state drop unknown top-level keys, but keep groups whole.
"""

import copy
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from compressed_optim.comm.slicing import bounds
from compressed_optim.comm.transport import Transport
from compressed_optim.kernels.wire import ONE_BIT
from compressed_optim.optim import live_state
from compressed_optim.optim.live_state import RESIDUAL
from compressed_optim.optim.options import check_group
from compressed_optim.optim.parameters import Order, Parameters, State
from compressed_optim.optim.progress import Progress
from compressed_optim.optim.share import Share

FORMAT_VERSION = 2
KEY = "compressed_optim"

_EXACT = {"step", "exp_avg", "exp_avg_sq"}
_LIVE = {
    *("step", "exp_avg_sq", "denominator", "update_bits", "residual"),
    *("variance_sum", "refreshed_sum"),
}
_SHAPED = {
    "exp_avg": torch.float32,
    "exp_avg_sq": torch.float32,
    "update": torch.float32,
    "denominator": torch.bfloat16,
    "residual": RESIDUAL,
}
_SUMS = {"variance_sum", "refreshed_sum", "local_power", "mean_power"}
_NEW_IN_VERSION_2 = {"local_rank": 0, "ranks_per_host": 1, "lacks_state": False, "rebuilt_at": 0}


@dataclass
class Restored:
    groups: list[dict[str, Any]]
    states: dict[Tensor, State]
    orders: list[Order]
    progress: Progress
    share: Share
    notices: list[str] = field(default_factory=list)


def annotate(saved: dict[str, Any], share: Share, progress: Progress, transport: Transport) -> None:
    """Add to torch's state dict what a run needs in order to go on."""
    saved["state"] = {index: dict(state) for index, state in saved["state"].items() if state}
    saved["param_groups"][0][KEY] = {
        "format_version": FORMAT_VERSION,
        "rank": transport.rank,
        "world_size": transport.world_size,
        "local_rank": share.local_rank,
        "ranks_per_host": share.ranks_per_host,
        "dim_orders": list(share.parameters.orders),
        **asdict(progress),
    }


def is_flat(saved: dict[str, Any], transport: Transport) -> bool:
    """Whether as many ranks as these saved it, while they took compressed steps as equals."""
    run = _read_header(saved)
    same = (run["world_size"], run["ranks_per_host"]) == (transport.world_size, 1)
    return bool(same and run["compressing"])


def restore(
    saved: dict[str, Any],
    groups: list[dict[str, Any]],
    share: Share,
    transport: Transport,
    can_compress: bool,
) -> Restored:
    """Check ``saved`` against this optimizer and copy it. Nothing else is changed."""
    run, parameters = _read_header(saved), share.parameters
    ours, theirs = ([len(g["params"]) for g in gs] for gs in (groups, saved["param_groups"]))
    if ours != theirs or len(run["dim_orders"]) != len(parameters):
        raise ValueError(f"the saved groups have {theirs} parameters, but these have {ours}")
    progress = Progress(**{field.name: run[field.name] for field in fields(Progress)})
    restored = Restored([], {}, [o and tuple(o) for o in run["dim_orders"]], progress, share)
    target = copy.copy(parameters)
    target.orders = restored.orders
    place = run["local_rank"], run["ranks_per_host"]
    sizes = None if place[1] == 1 else bounds(parameters.sizes, place[1])[1][place[0]]

    beta1 = {}
    for group, saved_group in zip(groups, saved["param_groups"], strict=True):
        check_group(saved_group)
        restored.groups.append({key: value for key, value in saved_group.items() if key != KEY})
        for tensor, index in zip(group["params"], saved_group["params"], strict=True):
            if entry := saved["state"].get(index):
                number, needed = parameters.numbers[tensor], _LIVE if run["compressing"] else _EXACT
                size = None if sizes is None else int(sizes[number])
                restored.states[tensor] = _copy_state(entry, target, number, needed, size)
                beta1[tensor] = float(saved_group["betas"][0])

    resliced = place != (share.local_rank, share.ranks_per_host)
    if resliced and sizes is not None:
        # All ranks hear of it in the next survey, and start to rebuild together.
        progress.lacks_state, restored.states = bool(progress.step), {}
        progress.compressing = False
    elif progress.compressing and not can_compress:
        _leave_compression(restored, target, beta1, transport)
    else:
        if resliced:
            restored.states = _own_slices(restored.states, target, share)
        moved = (run["rank"], run["world_size"]) != (transport.rank, transport.world_size)
        if progress.compressing and (moved or resliced):
            for state in restored.states.values():
                state["residual"].zero_()
            restored.notices.append(
                f"Rank {transport.rank} of {transport.world_size} loaded "
                f"{'a slice of ' * resliced}the state of rank {run['rank']} of "
                f"{run['world_size']}, so its residuals restart from zero. Replicas stay "
                "identical. For an exact resume, save and load each rank's own state."
            )
    return restored


def _leave_compression(
    restored: Restored, parameters: Parameters, beta1: dict[Tensor, float], transport: Transport
) -> None:
    if transport.world_size > 1:
        raise ValueError(
            "the state was saved during compressed steps, when each rank keeps its own variance, "
            "so exact steps on several ranks cannot go on from it. Load it into OneBitAdam."
        )
    for tensor, state in restored.states.items():
        number = parameters.numbers[tensor]
        restored.states[tensor] = live_state.leave(parameters, number, state, beta1[tensor])
    restored.progress.compressing = False
    restored.notices.append(
        "One rank takes exact steps, but the state was saved during compressed ones. "
        "Its momentum was rebuilt from the last update, and its residuals were dropped."
    )


def _own_slices(
    states: dict[Tensor, State], parameters: Parameters, share: Share
) -> dict[Tensor, State]:
    """Cut this rank's slices out of the state of whole tensors."""
    starts, counts = (t[share.local_rank] for t in bounds(parameters.sizes, share.ranks_per_host))
    slices = {}
    for tensor, state in states.items():
        number = parameters.numbers[tensor]
        start, count = int(starts[number]), int(counts[number])
        if not count:
            continue
        slices[tensor] = part = dict(state)
        for key in state.keys() & _SHAPED:
            part[key] = parameters.arranged(number, state[key]).view(-1)[start:][:count].clone()
        if "update_bits" in state:
            bits = state["update_bits"][ONE_BIT.size(start) :]
            part["update_bits"] = bits[: ONE_BIT.size(count)].clone()
        # Peers must agree on these, so they cannot come from each one's own variance.
        for key in state.keys() & _SUMS:
            part[key] = state[key] * count / int(parameters.sizes[number])
    return slices


def _read_header(saved: dict[str, Any]) -> dict[str, Any]:
    run: dict[str, Any] | None = (saved.get("param_groups") or [{}])[0].get(KEY)
    if run is None or "state" not in saved:
        raise ValueError("this is not the state_dict() of a compressed-optim optimizer")
    if (version := run.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"the state has format version {version}, but this release reads versions up to "
            f"{FORMAT_VERSION}. Upgrade compressed-optim."
        )
    if version == 1:
        run = _NEW_IN_VERSION_2 | run
    needed = {"rank", "world_size", "dim_orders", *_NEW_IN_VERSION_2}
    if missing := (needed | {field.name for field in fields(Progress)}) - run.keys():
        raise ValueError(f"the saved state is incomplete: it lacks {', '.join(sorted(missing))}")
    return run


def _copy_state(
    entry: State, parameters: Parameters, number: int, needed: set[str], slice_size: int | None
) -> State:
    label, device = parameters.labels[number], parameters.device
    size = int(parameters.sizes[number]) if slice_size is None else slice_size
    if missing := needed - entry.keys():
        raise ValueError(f"the saved state of {label} lacks {', '.join(sorted(missing))}")
    state = dict(entry)
    for key in entry.keys() & {*_SHAPED, "update_bits"}:
        if key not in _SHAPED:
            state[key] = torch.empty(ONE_BIT.size(size), dtype=torch.uint8, device=device)
        elif slice_size is None:
            state[key] = parameters.zeros(number, _SHAPED[key])
        else:
            state[key] = torch.empty(size, dtype=_SHAPED[key], device=device)
        if entry[key].shape != state[key].shape:
            raise ValueError(
                f"the saved {key} of {label} has shape {tuple(entry[key].shape)}, but this model "
                f"needs {tuple(state[key].shape)}"
            )
        state[key].copy_(entry[key])
    return state
