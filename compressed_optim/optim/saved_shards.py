"""The state dict of a sharded model's optimizer. docs/checkpoints.md describes it.

torch.distributed.checkpoint loads into the keys of a fresh optimizer, and keeps one rank's copy of
whatever is not a DTensor. So the state is saved in two forms. The *common* one is Adam's moments
as DTensors: its keys are the same in every phase, its values on every replica, and it fits any
mesh. A rank's *own* form is what an unsharded optimizer would save, but of shards. It rides in the
common one's header, and counts only if every rank gets its own back.
"""

from typing import Any

import torch
from torch import Tensor

from compressed_optim.comm.transport import gather_json
from compressed_optim.optim import importing, live_state, saved_format, shards
from compressed_optim.optim.exact import MAXIMUM, MOMENTS
from compressed_optim.optim.parameters import Hyperparameters, Order, State
from compressed_optim.optim.progress import Progress
from compressed_optim.optim.run import Run
from compressed_optim.optim.saved_format import (
    BOXES,
    KEY,
    LATE_DROPPED,
    MASTER,
    NOTICES,
    Header,
    Saved,
)
from compressed_optim.optim.sharded_parameters import ShardedParameters

OWN = "own"
SHAPED = (*MOMENTS, MAXIMUM, MASTER)
_KEPT = "step", "skipped_steps", "bytes_sent", "skip_streak", "repairs", "rebuilt_at"

FROM_COMMON = (
    "It was saved during compressed steps, so the run goes on from the momentum and the variance "
    "that replicas had in common, and residuals restart from zero."
)
_NOT_EXACT = "On the same mesh, save_checkpoint and load_checkpoint resume bit for bit."
_IN_WINDOW = "Replicas differed then: call synchronize() before you save the weights."


def common_form(own: Saved, run: Run) -> Saved:
    header, hyper = own["param_groups"][0][KEY], run.hyperparameters()
    states, rest = {}, {}
    for tensor, index in saved_format.indexed(own, run):
        number, state = run.parameters.numbers[tensor], own["state"].get(index, {})
        common = complete(run, number, state, hyper) if tensor.requires_grad else {}
        rest[number] = {
            key: None if key in SHAPED and value is common.get(key) else _on_host(value)
            for key, value in state.items()
        }
        if common:
            states[index] = spread(run, tensor, common)
    notices = ["The state is not each rank's own.", FROM_COMMON, _NOT_EXACT] * header["compressing"]
    notices += [_IN_WINDOW] * bool(header["local_steps"])
    notices += [LATE_DROPPED] * bool(run.progress.late_tensors)
    # In a tuple, which torch.distributed.checkpoint does not take apart.
    outer = common_header(header, run, notices) | {OWN: (header, rest)}
    return saved_format.assemble(states, own["param_groups"], outer)


def own_form(common: Saved, run: Run) -> Saved:
    header, rest = common["param_groups"][0][KEY][OWN]
    states = {}
    for tensor, index in saved_format.indexed(common, run):
        stored = _cut(common["state"].get(index, {}), tensor, run)
        state = rest[run.parameters.numbers[tensor]]
        values = {key: stored.get(key) if value is None else value for key, value in state.items()}
        states[index] = {key: value for key, value in values.items() if value is not None}
    return saved_format.assemble(states, common["param_groups"], header)


def opened(saved: Saved, run: Run) -> Saved:
    """Any state dict, in a form that a rule restores. If sharded, every rank must call it."""
    header = (saved.get("param_groups") or [{}])[0].get(KEY, {})
    if BOXES in header or not (run.mesh or OWN in header):
        return saved
    theirs = header[OWN][0] if OWN in header else None
    fits = bool(theirs and saved_format.is_own(theirs, run))
    if run.mesh and all(gather_json(run.watched, fits, run.device)):
        return own_form(saved, run)
    if not header:
        _require_not_flattened(saved)
        saved = importing.as_ours(saved, run, lambda state, tensor: _cut(state, tensor, run))
        header = saved_format.read_header(saved)
        return fitted(saved["state"], saved["param_groups"], header, run, header[NOTICES])
    header = saved_format.read_header(saved)
    if header["ranks_per_host"] > 1:
        raise ValueError(
            "the state is one rank's slice of a run with two levels, which a sharded model cannot "
            "use. Save that run with save_checkpoint, or call to_adamw_state_dict() there."
        )
    notices = [*header.get(NOTICES, ()), *[FROM_COMMON] * header["compressing"]]
    notices += [LATE_DROPPED] * bool(header["late_tensors"])
    if theirs and (change := change_of_mesh(theirs, run)):
        notices = [change, *(n for n in notices if n in (FROM_COMMON, _IN_WINDOW, LATE_DROPPED))]
    return fitted(_own_moments(saved, header, run), saved["param_groups"], header, run, notices)


def fitted(
    states: dict[Any, State], groups: list[State], header: Header, run: Run, notices: list[str]
) -> Saved:
    """Given the moments of this rank's shards, or of whole tensors if the model has none."""
    header = common_header(header, run, notices)
    return saved_format.assemble(
        states, groups, header | (saved_format.place_of(run) if run.mesh else {})
    )


def common_header(header: Header, run: Run, notices: list[str]) -> Header:
    """That of Adam's moments, which belong to no rank."""
    progress = Progress(**{key: header[key] for key in _KEPT})
    kept = {key: header[key] for key in ("rule", "l2_decay")}
    return saved_format.new_header(run, progress) | kept | {"rank": None, NOTICES: notices}


def change_of_mesh(header: Header, run: Run) -> str | None:
    now = saved_format.new_header(run, run.progress) | saved_format.place_of(run)
    before, after = _mesh(header), _mesh(now)
    if before == after:
        return None
    return f"The state is from {before}, and the run goes on with {after}."


def moments(state: State, order: Order, number: int, hyper: Hyperparameters) -> State:
    """Adam's state and the master, from only what all peers hold alike."""
    if "denominator" not in state:
        return {key: state[key] for key in ("step", *SHAPED) if key in state}
    own = Hyperparameters(*(field[number] for field in hyper))
    step, shared = state["step"] - state.get("local_steps", 0), state["denominator"].float()
    # A peer's own variance may know nothing of a row that only others have trained.
    inside, outside = (float(own.eps), 0.0) if own.eps_inside_sqrt else (0.0, float(own.eps))
    variance = (shared - outside).clamp_(min=0).square_().sub_(inside).clamp_(min=0)
    # In local steps each peer has its own momentum, but the last exchange's bits are common.
    source = {k: v for k, v in state.items() if k != "update" or "anchor" not in state}
    dims, momentum = order or tuple(range(shared.dim())), torch.empty_like(shared)
    values = live_state.momentum(
        source | {"step": step},
        lambda key: state[key].permute(dims).reshape(-1),
        float(own.beta1 * own.bias_correction),
    )
    momentum.permute(dims).copy_(values.view(momentum.permute(dims).shape))
    live_state.clear_masked(variance.permute(dims), state)  # the denominator's eps was rounded
    variance *= float(own.correction(own.beta2, step))
    master = {MASTER: state[MASTER]} if MASTER in state else {}
    return {"step": step, "exp_avg": momentum, "exp_avg_sq": variance, **master}


def complete(run: Run, number: int, state: State, hyper: Hyperparameters) -> State:
    """The ``moments`` of this rank's shard, with zeros for those that it has yet to get."""
    common = moments(state, None, number, hyper)
    for key in (*MOMENTS, *[MAXIMUM] * bool(hyper.amsgrad[number])):
        if key not in common:
            common[key] = run.parameters.zeros(number)
    # An empty shard counts no steps, and its zero must not be the one that is kept for all.
    return {"step": 0} | common if run.parameters.sizes[number] else common


def spread(run: Run, tensor: Tensor, state: State) -> State:
    parameters = run.parameters
    assert isinstance(parameters, ShardedParameters)
    return state | {key: parameters.spread(tensor, state[key]) for key in SHAPED if key in state}


def in_use(state: State, size: int) -> State:
    """A tensor that is empty here, or has taken no step, keeps only its master."""
    return state if size and state.get("step") else {k: state[k] for k in state.keys() & {MASTER}}


def _on_host(value: Any) -> Any:
    """torch.distributed.checkpoint unpickles one rank's on all, and each would fill that GPU."""
    return value.cpu() if isinstance(value, Tensor) else value


def _require_not_flattened(saved: Saved) -> None:
    """torch puts an empty dict for each key of a running optimizer that it finds no value for."""
    states = saved.get("state", {}).values()
    if any(isinstance(value, dict) for state in states for value in state.values()):
        raise ValueError(
            "the state lacks its header, which flatten_optimizer_state_dict drops. Save and load "
            "without that option."
        )


def _own_moments(saved: Saved, header: Header, run: Run) -> dict[Any, State]:
    states, indices = {}, dict(saved_format.indexed(saved, run))
    hyper = run.parameters.hyperparameters(saved["param_groups"])
    for tensor, index in indices.items():
        number, state = run.parameters.numbers[tensor], saved["state"].get(index, {})
        state = _cut(moments(state, header["dim_orders"][number], number, hyper), tensor, run)
        size = int(run.parameters.sizes[number])
        if size and "exp_avg" in state and "step" not in state:
            raise ValueError(
                f"the state lacks the step count of {run.parameters.labels[number]}, because it "
                "was gathered on a rank whose shard of it is empty. Load the one from rank 0."
            )
        states[index] = in_use(state, size)
    return states


def _cut(state: State, tensor: Tensor, run: Run) -> State:
    parameters, parts = run.parameters, {}
    number, box = parameters.numbers[tensor], parameters.box(tensor)
    for key in state.keys() & SHAPED:
        name, theirs = f"{key} of {parameters.labels[number]}", shards.box_of(value := state[key])
        if theirs.shape != box.shape:
            saved_format.require_shape(value, tensor, name)
        if shards.is_sharded(value) and theirs != box:
            raise ValueError(
                f"the saved {name} is another shard than this rank needs. To change the mesh, use "
                "save_checkpoint or torch.distributed.checkpoint."
            )
        part = shards.local(value) if shards.is_sharded(value) else box.cut(value)
        parts[key] = part.reshape(parameters.local[number].shape)
    return state | parts


def _mesh(header: Header) -> str:
    ranks, count = header["world_size"], header["ranks_per_host"]
    if BOXES not in header:
        return f"an unsharded model on {ranks} rank{'s' * (ranks > 1)}"
    return f"{ranks // count} replica{'s' * (ranks > count)} of {count} shard{'s' * (count > 1)}"
