"""The format of ``state_dict()``. docs/checkpoints.md describes it.

It is torch's, with one more entry in the first parameter group: tools that shard or convert
optimizer state drop unknown top-level keys, but keep groups whole.
"""

import copy
from dataclasses import asdict, dataclass, fields
from typing import Any

import torch
from torch import Tensor

from compressed_optim.comm.transport import Transport
from compressed_optim.kernels.wire import ONE_BIT
from compressed_optim.optim import live_state
from compressed_optim.optim.live_state import RESIDUAL
from compressed_optim.optim.options import check_group
from compressed_optim.optim.parameters import Order, Parameters, State
from compressed_optim.optim.progress import Progress

FORMAT_VERSION = 1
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


@dataclass
class Restored:
    groups: list[dict[str, Any]]
    states: dict[Tensor, State]
    orders: list[Order]
    progress: Progress
    notice: str | None = None


def annotate(
    saved: dict[str, Any], parameters: Parameters, progress: Progress, transport: Transport
) -> None:
    """Add to torch's state dict what a run needs in order to go on."""
    saved["state"] = {index: dict(state) for index, state in saved["state"].items() if state}
    saved["param_groups"][0][KEY] = {
        "format_version": FORMAT_VERSION,
        "rank": transport.rank,
        "world_size": transport.world_size,
        "dim_orders": list(parameters.orders),
        **asdict(progress),
    }


def restore(
    saved: dict[str, Any],
    groups: list[dict[str, Any]],
    parameters: Parameters,
    transport: Transport,
    can_compress: bool,
) -> Restored:
    """Check ``saved`` against this optimizer and copy it. Nothing else is changed."""
    run = _read_header(saved)
    ours, theirs = ([len(g["params"]) for g in gs] for gs in (groups, saved["param_groups"]))
    if ours != theirs or len(run["dim_orders"]) != len(parameters):
        raise ValueError(f"the saved groups have {theirs} parameters, but these have {ours}")
    progress = Progress(**{field.name: run[field.name] for field in fields(Progress)})
    if progress.compressing and not can_compress and transport.world_size > 1:
        raise ValueError(
            "the state was saved during compressed steps, when each rank keeps its own variance, "
            "so exact steps on several ranks cannot go on from it. Load it into OneBitAdam."
        )
    orders = [order and tuple(order) for order in run["dim_orders"]]
    restored = Restored([], {}, orders, progress)
    moved = (run["rank"], run["world_size"]) != (transport.rank, transport.world_size)
    target = copy.copy(parameters)
    target.orders = orders

    for group, saved_group in zip(groups, saved["param_groups"], strict=True):
        check_group(saved_group)
        restored.groups.append({key: value for key, value in saved_group.items() if key != KEY})
        for tensor, index in zip(group["params"], saved_group["params"], strict=True):
            if not (entry := saved["state"].get(index)):
                continue
            number = parameters.numbers[tensor]
            state = _copy_state(entry, target, number, _LIVE if progress.compressing else _EXACT)
            if progress.compressing and not can_compress:
                state = live_state.leave(target, number, state, float(saved_group["betas"][0]))
            elif progress.compressing and moved:
                state["residual"].zero_()
            restored.states[tensor] = state

    if progress.compressing and not can_compress:
        progress.compressing = False
        restored.notice = (
            "One rank takes exact steps, but the state was saved during compressed ones. "
            "Its momentum was rebuilt from the last update, and its residuals were dropped."
        )
    elif progress.compressing and moved:
        restored.notice = (
            f"Rank {transport.rank} of {transport.world_size} loaded the state of rank "
            f"{run['rank']} of {run['world_size']}, so its residuals restart from zero. Replicas "
            "stay identical. For an exact resume, save and load each rank's own state."
        )
    return restored


def _read_header(saved: dict[str, Any]) -> dict[str, Any]:
    run: dict[str, Any] | None = (saved.get("param_groups") or [{}])[0].get(KEY)
    if run is None or "state" not in saved:
        raise ValueError("this is not the state_dict() of a compressed-optim optimizer")
    if run.get("format_version") != FORMAT_VERSION:
        raise ValueError(
            f"the state has format version {run.get('format_version')}, but this release reads "
            f"version {FORMAT_VERSION}. Upgrade compressed-optim."
        )
    needed = {"rank", "world_size", "dim_orders", *(field.name for field in fields(Progress))}
    if missing := needed - run.keys():
        raise ValueError(f"the saved state is incomplete: it lacks {', '.join(sorted(missing))}")
    return run


def _copy_state(entry: State, parameters: Parameters, number: int, needed: set[str]) -> State:
    label, size = parameters.labels[number], int(parameters.sizes[number])
    if missing := needed - entry.keys():
        raise ValueError(f"the saved state of {label} lacks {', '.join(sorted(missing))}")
    state = dict(entry)
    for key in entry.keys() & {*_SHAPED, "update_bits"}:
        if key in _SHAPED:
            state[key] = parameters.zeros(number, _SHAPED[key])
        else:
            state[key] = torch.empty(
                ONE_BIT.size(size), dtype=torch.uint8, device=parameters.device
            )
        if entry[key].shape != state[key].shape:
            raise ValueError(
                f"the saved {key} of {label} has shape {tuple(entry[key].shape)}, but this model "
                f"needs {tuple(state[key].shape)}"
            )
        state[key].copy_(entry[key])
    return state
