"""Checks and copies a state dict for a run to go on from, on whichever ranks it now has."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compressed_optim.comm.slicing import bounds
from compressed_optim.kernels.wire import ONE_BIT, Ints
from compressed_optim.notices import notify
from compressed_optim.optim import (
    importing,
    live_state,
    priming,
    saved_copy,
    saved_format,
    saved_slices,
)
from compressed_optim.optim.parameters import Order, Parameters, State
from compressed_optim.optim.progress import Progress
from compressed_optim.optim.run import Run
from compressed_optim.optim.saved_format import (
    FORMAT_VERSION,
    HOST_COPY,
    KEY,
    MASTER,
    SHAPED,
    Header,
    Saved,
)
from compressed_optim.optim.saved_format import write as annotate
from compressed_optim.optim.share import Share

__all__ = ["FORMAT_VERSION", "KEY", "Restored", "annotate", "moved", "read", "restore"]

_EXACT = {"step", "exp_avg", "exp_avg_sq"}
_LIVE = {
    *("step", "exp_avg_sq", "denominator", "update_bits", "residual"),
    *("variance_sum", "refreshed_sum"),
}

_COMPRESSED_GROUP_KEYS = {
    "non_freeze",
    "min_coeff",
    "max_coeff",
    "bias_correction",
    "eps_inside_sqrt",
}


@dataclass
class Restored:
    groups: list[dict[str, Any]]
    states: dict[Tensor, State]
    orders: list[Order]
    progress: Progress
    share: Share
    notices: list[str] = field(default_factory=list)
    masters: dict[int, Tensor] = field(default_factory=dict)
    host_copy: dict[str, Any] | None = None
    fall_back: Callable[[Run], None] | None = None  # for when some rank lacks its slice


def read(saved: Saved, run: Run) -> tuple[Header, Restored]:
    """The header, and all that any rule restores. The states are neither checked nor copied."""
    saved = importing.as_ours(saved, run)
    header, indices = saved_format.read_header(saved), dict(saved_format.indexed(saved, run))
    if (count := len(header["dim_orders"])) != len(run.parameters):
        raise ValueError(f"the state is of {count} parameters, but there are {len(run.parameters)}")
    if header["rule"] != (rule := run.options.get("rule", "live")):
        raise ValueError(
            f"the state was saved under the {header['rule']} rule, and means nothing to the {rule} "
            f"rule. Load it into an optimizer with rule={header['rule']!r}."
        )
    if not saved_format.has_our_shards(header, run):
        raise ValueError(
            "the state is of other shards than this rank holds. To change the mesh, use "
            "save_checkpoint or torch.distributed.checkpoint."
        )
    orders = [  # that of a frozen complex parameter may lack the dimension of its pairs
        order and (*order, *range(len(order), own.dim()))
        for order, own in zip(header["dim_orders"], run.parameters.local, strict=True)
    ]
    progress, share = saved_format.progress_of(header), run.new_share(sliced=True)
    restored = Restored([], {}, orders, progress, share, [*header.get(saved_format.NOTICES, ())])
    for group, saved_group in zip(run.groups, saved["param_groups"], strict=True):
        restored.groups.append({key: value for key, value in saved_group.items() if key != KEY})
        _keep_own_options(restored, group)
        for key in group.keys() & _COMPRESSED_GROUP_KEYS:  # another optimizer has not saved them
            restored.groups[-1].setdefault(key, group[key])
        if "rule" not in run.options:  # exact steps have no use for these
            for key in ("exp_avg_mask", "non_freeze"):
                restored.groups[-1].pop(key, None)
        if "exp_avg_mask" in group:  # as in DeepSpeed: a run's next stage may use more rows
            restored.groups[-1]["exp_avg_mask"] = group["exp_avg_mask"]
    decays = any(group["weight_decay"] for group in restored.groups)
    if decays and (coupled := header["l2_decay"]) != run.options.get("l2_decay", False):
        kinds = ("decoupled", "an L2 penalty")
        restored.notices.append(
            f"Weight decay was {kinds[coupled]} in the saved run, and is {kinds[not coupled]} now."
        )
    for tensor, index in indices.items():
        entry, number = dict(saved["state"].get(index, {})), run.parameters.numbers[tensor]
        if MASTER in entry:
            restored.masters[number] = master = entry.pop(MASTER)
            saved_format.require_shape(
                master, run.parameters.local[number], f"{MASTER} of {run.parameters.labels[number]}"
            )
        if entry and (progress.step or header["rank"] is not None):  # or it is a blank
            restored.states[tensor] = entry
    if not progress.step:
        progress.counters = {}
    return header, restored


def moved(header: Header, run: Run) -> bool:
    """Whether the residuals are another rank's. Pooled state has no rank, and no residuals."""
    here = run.transport.rank, run.transport.world_size
    return header["rank"] is not None and (header["rank"], header["world_size"]) != here


def restore(saved: Saved, run: Run, *, can_compress: bool) -> Restored:
    """Check the state of an exact or a live rule, and copy it. Nothing else is changed."""
    header, restored = read(saved, run)
    progress, transport = restored.progress, run.transport
    target = copy.copy(run.parameters)
    target.orders = restored.orders
    place = header["local_rank"], header["ranks_per_host"]
    sizes = None if run.mesh or place[1] == 1 else bounds(target.sizes, place[1])[1][place[0]]
    _copy_states(restored, target, sizes, run)
    _require_late_bits(restored, target, target.sizes if sizes is None else sizes)
    if progress.compressing and not can_compress and restored.share.peers.world_size > 1:
        raise ValueError(
            "the state was saved during compressed steps, when each rank keeps its own variance, "
            "so exact steps on several ranks cannot go on from it. Load it into OneBitAdam, and "
            "call to_adamw_state_dict() there."
        )

    has_residuals = progress.compressing and header["rank"] is not None
    flat = has_residuals and sizes is None and header["world_size"] == transport.world_size
    if flat and run.levels and run.options["hierarchical"] == "auto":
        restored.share = run.new_share(sliced=False)  # slices would drop the residuals
        restored.notices.append(
            "The run goes on with one level, as it was saved. Two would send less between "
            "hosts: to change over, load it with hierarchical=True."
        )
    resliced = place != (restored.share.local_rank, restored.share.ranks_per_host)
    if HOST_COPY in header:
        if place[1] != restored.share.ranks_per_host:  # no rank can use a slice
            return restore(saved_copy.whole_form(saved, run), run, can_compress=can_compress)
        restored.host_copy = header[HOST_COPY]
        groups = [dict(group) for group in saved["param_groups"]]
        restored.fall_back = partial(_fall_back, saved_format.assemble({}, groups, header))
    if resliced and sizes is not None:
        # All ranks hear of it in the next survey, and fall back or start to rebuild together.
        progress.lacks_state, restored.states = bool(progress.step), {}
        progress.compressing = False
        # Until then, ranks that did get their slice must agree with us on being in a window.
        progress.local_steps *= "local_step_clipper" in run.options
    elif progress.compressing and not can_compress:
        _leave_compression(restored, target, pooled=header["rank"] is None)
    else:
        if "local_step_clipper" not in run.options:
            _leave_local_steps(restored)
        if can_compress and sizes is None:
            hyper, peers = target.hyperparameters(restored.groups), restored.share.peers.world_size
            priming.prime(restored.states, target, hyper, run, peers)
        if resliced:
            restored.states = saved_slices.cut(restored.states, target, restored.share)
        if has_residuals and (moved(header, run) or resliced):
            for state in restored.states.values():
                state.get("residual", torch.empty(0)).zero_()
            restored.notices.append(
                f"Rank {transport.rank} of {transport.world_size} loaded "
                f"{'a slice of ' * resliced}the state of rank {header['rank']} of "
                f"{header['world_size']}, so its residuals restart from zero. Replicas stay "
                "identical. For an exact resume, save and load each rank's own state."
            )
    return restored


def _fall_back(saved: Saved, run: Run) -> None:
    restored = restore(saved_copy.whole_form(saved, run), run, can_compress=True)
    for tensor, state in restored.states.items():
        run.state[tensor].update(state)
    run.progress = restored.progress
    notify(restored.notices[0])


def _copy_states(restored: Restored, target: Parameters, sizes: Ints | None, run: Run) -> None:
    """``sizes`` are those of the saved slices, if it is slices that were saved."""
    for group, saved_group in zip(run.groups, restored.groups, strict=True):
        for tensor in filter(restored.states.__contains__, dict.fromkeys(group["params"])):
            entry, number = restored.states[tensor], target.numbers[tensor]
            # An exact optimizer's groups no longer say which of them were non_freeze.
            exact = saved_group.get("non_freeze") if "rule" in run.options else "exp_avg" in entry
            live = restored.progress.compressing and not exact
            if not group.get("amsgrad"):
                entry.pop("max_exp_avg_sq", None)
            size = None if sizes is None else int(sizes[number])
            needed = _LIVE if live else _EXACT
            restored.states[tensor] = _copy_state(entry, target, number, needed, size)


def _require_late_bits(restored: Restored, target: Parameters, sizes: Ints) -> None:
    for number in restored.progress.late_tensors:
        if sizes[number] and "late_bits" not in restored.states.get(target.tensors[number], ()):
            raise ValueError(
                f"the saved state of {target.labels[number]} lacks late_bits, the update that it "
                "is owed. torch's set_state_dict drops the state of a frozen parameter, so call "
                "synchronize() before you freeze one and save."
            )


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


def _leave_compression(restored: Restored, parameters: Parameters, *, pooled: bool) -> None:
    hyper = parameters.hyperparameters(restored.groups)
    for tensor, state in restored.states.items():
        if "denominator" in state:
            number = parameters.numbers[tensor]
            beta1 = float(hyper.beta1[number] * hyper.bias_correction[number])
            restored.states[tensor] = exact = live_state.leave(parameters, number, state, beta1)
            if pooled:  # the mean residual would have joined the momentum
                owed = state["residual"].float() * state["denominator"]
                if "anchor" in state:  # there it counted once for each step of a window
                    owed *= parameters.options.get("local_step_clipper", 1) * (1 - beta1)
                live_state.clear_masked(parameters.arranged(number, owed), state)
                exact["exp_avg"] += owed * (1 - beta1 ** state["step"])
    old = restored.progress
    restored.progress = Progress(
        old.step, old.skipped_steps, bytes_sent=old.bytes_sent, repairs=old.repairs
    )
    restored.notices.append(
        "One rank takes exact steps, but the state was saved during compressed ones. "
        "Its momentum was rebuilt from the last update"
        + (" and the residuals." if pooled else ", and its residuals were dropped.")
    )
    restored.notices += [saved_format.LATE_DROPPED] * bool(old.late_tensors)


def _copy_state(
    entry: State, parameters: Parameters, number: int, needed: set[str], slice_size: int | None
) -> State:
    label, device = parameters.labels[number], parameters.device
    size = int(parameters.sizes[number]) if slice_size is None else slice_size
    if missing := needed - entry.keys():
        raise ValueError(f"the saved state of {label} lacks {', '.join(sorted(missing))}")
    state = dict(entry)
    for key in entry.keys() & {*SHAPED, *saved_format.PACKED}:
        if key not in SHAPED:
            state[key] = torch.empty(ONE_BIT.size(size), dtype=torch.uint8, device=device)
        elif slice_size is None:
            dtype = torch.float64 if parameters.doubles[number] else SHAPED[key]
            state[key] = parameters.zeros(number, dtype)
        else:
            state[key] = torch.empty(size, dtype=SHAPED[key], device=device)
        saved_format.require_shape(entry[key], state[key], f"{key} of {label}")
        state[key].copy_(entry[key])
    return state
