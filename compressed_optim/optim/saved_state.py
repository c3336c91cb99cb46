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
from compressed_optim.kernels.wire import ONE_BIT
from compressed_optim.optim import live_state
from compressed_optim.optim.live_state import RESIDUAL
from compressed_optim.optim.parameters import Order, Parameters, State
from compressed_optim.optim.progress import Progress
from compressed_optim.optim.run import Run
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
    "max_exp_avg_sq": torch.float32,
    "update": torch.float32,
    "anchor": torch.float32,
    "denominator": torch.bfloat16,
    "residual": RESIDUAL,
}
_SUMS = {"variance_sum", "refreshed_sum", "local_power", "mean_power", "update_power"}
_NEW_IN_VERSION_2 = {"rule": "live", "local_rank": 0, "ranks_per_host": 1} | {
    key: value
    for key, value in asdict(Progress()).items()
    if key not in ("step", "skipped_steps", "compressing", "refresh_cursor", "bytes_sent")
}


@dataclass
class Restored:
    groups: list[dict[str, Any]]
    states: dict[Tensor, State]
    orders: list[Order]
    progress: Progress
    share: Share
    notices: list[str] = field(default_factory=list)


def annotate(saved: dict[str, Any], run: Run) -> None:
    """Add to torch's state dict what a run needs in order to go on."""
    saved["state"] = {index: dict(state) for index, state in saved["state"].items() if state}
    saved["param_groups"][0][KEY] = {
        "format_version": FORMAT_VERSION,
        "rule": run.options.get("rule", "live"),
        "rank": run.transport.rank,
        "world_size": run.transport.world_size,
        "local_rank": run.share.local_rank,
        "ranks_per_host": run.share.ranks_per_host,
        "dim_orders": list(run.parameters.orders),
        **asdict(run.progress),
    }


def read(saved: dict[str, Any], run: Run) -> tuple[dict[str, Any], Restored]:
    """The header, and all that any rule restores. The states are neither checked nor copied."""
    header = _read_header(saved)
    ours, theirs = ([len(g["params"]) for g in gs] for gs in (run.groups, saved["param_groups"]))
    if ours != theirs or len(header["dim_orders"]) != len(run.parameters):
        raise ValueError(f"the saved groups have {theirs} parameters, but these have {ours}")
    if header["rule"] != (rule := run.options.get("rule", "live")):
        raise ValueError(
            f"the state was saved under the {header['rule']} rule, and means nothing to the {rule} "
            f"rule. Load it into an optimizer with rule={header['rule']!r}."
        )
    progress = Progress(**{f.name: copy.copy(header[f.name]) for f in fields(Progress)})
    orders = [order and tuple(order) for order in header["dim_orders"]]
    restored = Restored([], {}, orders, progress, run.new_share(sliced=True))
    for group, saved_group in zip(run.groups, saved["param_groups"], strict=True):
        restored.groups.append({key: value for key, value in saved_group.items() if key != KEY})
        _keep_own_options(restored, group)
        if "rule" not in run.options:  # exact steps have no use for these
            for key in ("exp_avg_mask", "non_freeze"):
                restored.groups[-1].pop(key, None)
        if "exp_avg_mask" in group:  # as in DeepSpeed: a run's next stage may use more rows
            restored.groups[-1]["exp_avg_mask"] = group["exp_avg_mask"]
        for tensor, index in zip(group["params"], saved_group["params"], strict=True):
            if entry := saved["state"].get(index):
                restored.states[tensor] = entry
    return header, restored


def restore(saved: dict[str, Any], run: Run, *, can_compress: bool) -> Restored:
    """Check the state of an exact or a live rule, and copy it. Nothing else is changed."""
    header, restored = read(saved, run)
    progress, transport = restored.progress, run.transport
    target = copy.copy(run.parameters)
    target.orders = restored.orders
    place = header["local_rank"], header["ranks_per_host"]
    sizes = None if place[1] == 1 else bounds(target.sizes, place[1])[1][place[0]]
    exact = {
        p for group in saved["param_groups"] if group.get("non_freeze") for p in group["params"]
    }
    for group, saved_group in zip(run.groups, saved["param_groups"], strict=True):
        for tensor, index in zip(group["params"], saved_group["params"], strict=True):
            if entry := saved["state"].get(index):
                number = target.numbers[tensor]
                needed = _LIVE if progress.compressing and index not in exact else _EXACT
                size = None if sizes is None else int(sizes[number])
                if not group.get("amsgrad"):
                    entry = {key: value for key, value in entry.items() if key != "max_exp_avg_sq"}
                restored.states[tensor] = _copy_state(entry, target, number, needed, size)

    flat = progress.compressing and sizes is None and header["world_size"] == transport.world_size
    if flat and run.levels and run.options["hierarchical"] == "auto":
        restored.share = run.new_share(sliced=False)  # slices would drop the residuals
        restored.notices.append(
            "The run goes on with one level, as it was saved. Two would send less between "
            "hosts: to change over, load it with hierarchical=True."
        )
    resliced = place != (restored.share.local_rank, restored.share.ranks_per_host)
    if progress.compressing and not can_compress and transport.world_size > 1:
        raise ValueError(
            "the state was saved during compressed steps, when each rank keeps its own variance, "
            "so exact steps on several ranks cannot go on from it. Load it into OneBitAdam."
        )
    if resliced and sizes is not None:
        # All ranks hear of it in the next survey, and start to rebuild together.
        progress.lacks_state, restored.states = bool(progress.step), {}
        progress.compressing, progress.local_steps = False, 0
    elif progress.compressing and not can_compress:
        _leave_compression(restored, target)
    else:
        if "local_step_clipper" not in run.options:
            _leave_local_steps(restored)
        if resliced:
            restored.states = _own_slices(restored.states, target, restored.share)
        moved = (header["rank"], header["world_size"]) != (transport.rank, transport.world_size)
        if progress.compressing and (moved or resliced):
            for state in restored.states.values():
                state.get("residual", torch.empty(0)).zero_()
            restored.notices.append(
                f"Rank {transport.rank} of {transport.world_size} loaded "
                f"{'a slice of ' * resliced}the state of rank {header['rank']} of "
                f"{header['world_size']}, so its residuals restart from zero. Replicas stay "
                "identical. For an exact resume, save and load each rank's own state."
            )
    return restored


def _keep_own_options(restored: Restored, own: dict[str, Any]) -> None:
    """Mend the last group, which may be from an older release or from another optimizer."""
    number, saved = len(restored.groups) - 1, restored.groups[-1]
    for key in ("amsgrad", "lazy_mode"):
        if (before := bool(saved.pop(key, False))) != bool(own.get(key)):
            restored.notices.append(
                f"Group {number} was saved with {key}={before}, and goes on with this "
                f"optimizer's {key}={not before}."
            )
        if key in own:
            saved[key] = own[key]
    if "new_param_scale" in own:
        saved.setdefault("new_param_scale", own["new_param_scale"])
    else:
        saved.pop("new_param_scale", None)


def _leave_local_steps(restored: Restored) -> None:
    if restored.progress.local_steps:
        raise ValueError(
            "the state was saved between two exchanges, when replicas differ, so only ZeroOneAdam "
            "can go on from it. Load it there, call synchronize(), and save it again."
        )
    for state in restored.states.values():
        state.pop("anchor", None)


def _leave_compression(restored: Restored, parameters: Parameters) -> None:
    hyper = parameters.hyperparameters(restored.groups)
    for tensor, state in restored.states.items():
        if "denominator" in state:
            number = parameters.numbers[tensor]
            beta1 = float(hyper.beta1[number] * hyper.bias_correction[number])
            restored.states[tensor] = live_state.leave(parameters, number, state, beta1)
    old = restored.progress
    restored.progress = Progress(old.step, old.skipped_steps, bytes_sent=old.bytes_sent)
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
        if "update_sketch" in state:
            fraction = (count / int(parameters.sizes[number])) ** 0.5
            part["update_sketch"] = [value * fraction for value in state["update_sketch"]]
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
            dtype = torch.float64 if parameters.doubles[number] else _SHAPED[key]
            state[key] = parameters.zeros(number, dtype)
        else:
            state[key] = torch.empty(size, dtype=_SHAPED[key], device=device)
        if entry[key].shape != state[key].shape:
            raise ValueError(
                f"the saved {key} of {label} has shape {tuple(entry[key].shape)}, but this model "
                f"needs {tuple(state[key].shape)}"
            )
        state[key].copy_(entry[key])
    return state
