"""A run's state as torch's AdamW keeps it."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.fusing import fuse
from compressed_optim.comm.slicing import bounds
from compressed_optim.comm.transport import gather_json
from compressed_optim.notices import notify
from compressed_optim.optim import live_state, pairs, saved_shards, shards
from compressed_optim.optim.parameters import Hyperparameters, State
from compressed_optim.optim.run import Run

_MOMENTS = "exp_avg", "exp_avg_sq"
_ONLY_OURS = {"bias_correction", "eps_inside_sqrt", "exp_avg_mask", "non_freeze", "lazy_mode"}
_ONLY_OURS |= {"new_param_scale", "min_coeff", "max_coeff"}


@torch.no_grad()
def to_adamw(run: Run) -> dict[str, Any]:
    """The same state dict on every rank, all of which must call it. The run is left as it was."""
    parameters, hyper = run.parameters, run.hyperparameters()
    steps = _steps(run)
    numbers = steps.nonzero()[0].tolist()
    published = run.options.get("rule") == "deepspeed"
    if run.mesh:
        states = {n: _of_shards(run, n, hyper) for n in numbers}
    elif run.share.ranks_per_host > 1 or (run.progress.compressing and not published):
        states = _averaged(run, numbers)
    else:
        states = {n: _copied(run.state[parameters.tensors[n]]) for n in numbers}
    for number, state in states.items():
        if published and run.progress.compressing:  # the variance is frozen, and as it was used
            state["exp_avg"] = live_state.bounded(state["exp_avg"], state["exp_avg_sq"])
            # AdamW is going to divide by these.
            for key, beta in zip(_MOMENTS, (hyper.beta1, hyper.beta2), strict=True):
                state[key] *= 1 - float(beta[number]) ** int(steps[number])
        if parameters.tensors[number].is_complex():
            state |= {key: pairs.as_complex(t) for key, t in state.items()}
        state["step"] = torch.tensor(float(steps[number]), device="cpu")

    if lacking := _lacking(run):
        notify(
            f"torch's AdamW has no {' or '.join(lacking)}, so it will take other steps than "
            f"{run.name} did. Check the learning rate and the weight decay."
        )
    defaults = torch.optim.AdamW([torch.zeros(0)]).defaults
    groups = [
        defaults
        | {k: copy.deepcopy(v) for k, v in group.items() if k not in {*_ONLY_OURS, "params"}}
        | {"params": [parameters.numbers[tensor] for tensor in group["params"]]}
        for group in run.groups
    ]
    return {"state": states, "param_groups": groups}


def _steps(run: Run) -> np.ndarray:
    """By tensor, whichever rank keeps its state. DeepSpeed's rules count only the run's steps."""
    states = [run.state.get(tensor) for tensor in run.parameters.tensors]
    own = [state.get("step", run.progress.step) if state else 0 for state in states]
    everyone = gather_json(run.watched, None if run.progress.lacks_state else own, run.device)
    if None in everyone and all(gather_json(run.watched, bool(run.fall_back), run.device)):
        run.replace_missing_state()
        return _steps(run)
    if None in everyone:
        raise RuntimeError(
            f"rank {everyone.index(None)} lacks its slice of the state. Take some steps first, "
            "which rebuild it."
        )
    steps: np.ndarray = np.array(everyone, np.int64).max(axis=0)
    return steps


def _copied(state: State) -> State:
    return {key: state[key].clone() for key in (*_MOMENTS, "max_exp_avg_sq") if key in state}


def _of_shards(run: Run, number: int, hyper: Hyperparameters) -> State:
    """Sharded as the parameter is."""
    tensor = run.parameters.tensors[number]
    own = _copied(saved_shards.complete(run, number, run.state.get(tensor, {}), hyper))
    state = saved_shards.spread(run, tensor, own)
    if shards.is_sharded(tensor):
        return state
    return {key: value.full_tensor().view(pairs.shape(tensor)) for key, value in state.items()}


def _averaged(run: Run, numbers: list[int]) -> dict[int, State]:
    """Each rank puts its part into zeros, so one sum both gathers slices and averages peers."""
    parameters, share, hyper = run.parameters, run.share, run.hyperparameters()
    starts = bounds(parameters.sizes, share.ranks_per_host)[0][share.local_rank]
    beta1 = hyper.beta1 * hyper.bias_correction
    states: dict[int, State] = {}
    for batch in fuse({number: 8 * int(parameters.sizes[number]) for number in numbers}):
        sizes = parameters.sizes[batch].tolist()
        fused = torch.zeros(len(_MOMENTS), sum(sizes), dtype=torch.float32, device=run.device)
        for number, rows in zip(batch, fused.split(sizes, dim=1), strict=True):
            if state := run.state.get(parameters.tensors[number]):
                own = _flat_moments(run, number, state, float(beta1[number]))
                rows.narrow(1, int(starts[number]), own.shape[1]).copy_(own)
        run.watched.all_reduce(fused.div_(share.peers.world_size)).wait()
        for number, rows in zip(batch, fused.split(sizes, dim=1), strict=True):
            states[number] = {key: parameters.zeros(number) for key in _MOMENTS}
            for whole, row in zip(states[number].values(), rows, strict=True):
                parameters.arranged(number, whole).view(-1).copy_(row)
    return states


def _flat_moments(run: Run, number: int, state: State, beta1: float) -> Tensor:
    def flat(key: str) -> Tensor:
        tensor: Tensor = state[key]
        whole = run.share.ranks_per_host == 1
        return run.parameters.arranged(number, tensor).reshape(-1) if whole else tensor

    momentum = flat("exp_avg") if "exp_avg" in state else live_state.momentum(state, flat, beta1)
    return torch.stack([momentum, flat("exp_avg_sq")])


def _lacking(run: Run) -> list[str]:
    hyper = run.hyperparameters()
    used = {
        "trust ratio": "max_coeff" in run.options,
        "weight decay in the gradient": (hyper.l2_decay * hyper.weight_decay).any(),
        "exp_avg_mask": any(group.get("exp_avg_mask") is not None for group in run.groups),
        "eps_inside_sqrt": hyper.eps_inside_sqrt.any(),
        "lazy_mode": hyper.lazy_mode.any(),
        "new_param_scale": hyper.new_param_scale.any(),
    }
    return [name for name, is_used in used.items() if is_used]
