"""A run's state as torch's AdamW keeps it."""

import copy

import numpy as np
import torch

from compressed_optim.checkpoints import fsdp_state
from compressed_optim.checkpoints.state import Saved
from compressed_optim.comm.fusing import fuse
from compressed_optim.comm.sharding import bounds
from compressed_optim.params import complex_pairs, flat, masks, shards
from compressed_optim.params.fsdp import FsdpPlacement
from compressed_optim.rules.adam import MOMENTS, AdamRule, Hyperparameters
from compressed_optim.rules.base import Rule, of_tensor
from compressed_optim.rules.spec import TensorState
from compressed_optim.warnings import warn

_ONLY_OURS = {"bias_correction", "eps_inside_sqrt", "exp_avg_mask", "non_freeze", "lazy_mode"}
_ONLY_OURS |= {"new_param_scale", "min_coeff", "max_coeff"}


def lacks_state(rule: Rule, *, can_fall_back: bool) -> bool:
    """Whether any rank lacks its shard. It raises unless all ranks can stand in for that."""
    reports = rule.placement.world.gather([rule.progress.lacks_state, can_fall_back])
    lacking, able = zip(*reports, strict=True)
    if any(lacking) and not all(able):
        raise RuntimeError(
            f"rank {lacking.index(True)} lacks its shard of the state. Take some steps first, "
            "which rebuild it."
        )
    return any(lacking)


def to_adamw(rule: Rule, name: str) -> Saved:
    """The same state dict on every rank, all of which must call it. The run is left as it was."""
    if not isinstance(rule, AdamRule):
        raise TypeError(f"{name} does not keep Adam's moments, so AdamW cannot go on from it")
    placement, parameters, hyper = rule.placement, rule.placement.parameters, rule.hyperparameters()
    everything = range(len(parameters))
    # DeepSpeed's rules count only the run's steps.
    own = [rule.state[n].get("step", rule.progress.step) * bool(rule.state[n]) for n in everything]
    steps = np.array(placement.world.gather(own), np.int64).max(axis=0)
    numbers = steps.nonzero()[0].tolist()
    differing = rule.progress.compressing and rule.state_spec["exp_avg_sq"].on_resize == "mean"
    if isinstance(placement, FsdpPlacement):
        states = {number: _of_shards(rule, number, hyper) for number in numbers}
    elif placement.shards.world_size > 1 or differing:
        states = _averaged(rule, numbers, hyper)
    else:
        states = {number: _cloned(_moments(rule, number, hyper)) for number in numbers}
    for number, state in states.items():
        if parameters.tensors[number].is_complex():
            state |= {key: complex_pairs.as_complex(tensor) for key, tensor in state.items()}
        state["step"] = torch.tensor(float(steps[number]), device="cpu")

    if lacking := _lacking(rule, hyper):
        warn(
            f"torch's AdamW has no {' or '.join(lacking)}, so it will take other steps than "
            f"{name} did. Check the learning rate and the weight decay."
        )
    defaults = torch.optim.AdamW([torch.zeros(0)]).defaults
    groups = [
        defaults
        | {k: copy.deepcopy(v) for k, v in group.items() if k not in {*_ONLY_OURS, "params"}}
        | {"params": [parameters.numbers[tensor] for tensor in group["params"]]}
        for group in rule.groups
    ]
    return {"state": states, "param_groups": groups}


def _moments(rule: AdamRule, number: int, hyper: Hyperparameters) -> TensorState:
    return rule.for_adamw(
        rule.state[number], rule.placement.order(number), of_tensor(hyper, number)
    )


def _cloned(state: TensorState) -> TensorState:
    return {key: tensor.clone() for key, tensor in state.items()}


def _of_shards(rule: AdamRule, number: int, hyper: Hyperparameters) -> TensorState:
    """Sharded as the parameter is."""
    tensor = rule.placement.parameters.tensors[number]
    own = rule.moments(fsdp_state.complete(rule.state[number], number, rule, hyper))
    state = fsdp_state.spread(_cloned(own), number, rule)
    if shards.is_sharded(tensor):
        return state
    return {key: t.full_tensor().view(complex_pairs.shape(tensor)) for key, t in state.items()}


def _averaged(rule: AdamRule, numbers: list[int], hyper: Hyperparameters) -> dict[int, TensorState]:
    """Each rank puts its part into zeros, so one sum both gathers shards and averages replicas."""
    placement, parameters = rule.placement, rule.placement.parameters
    starts = bounds(parameters.sizes, placement.shards.world_size)[0][placement.shards.rank]
    states: dict[int, TensorState] = {}
    for batch in fuse({number: 8 * int(parameters.sizes[number]) for number in numbers}):
        sizes = parameters.sizes[batch].tolist()
        fused = torch.zeros(len(MOMENTS), sum(sizes), dtype=torch.float32, device=placement.device)
        parts = dict(zip(batch, fused.split(sizes, dim=1), strict=True))
        for number in filter(rule.state.__getitem__, batch):
            own = _moments(rule, number, hyper)
            for key, row in zip(MOMENTS, parts[number], strict=True):
                values = flat.arranged(own[key], placement.order(number)).reshape(-1)
                row.narrow(0, int(starts[number]), len(values)).copy_(values)
        placement.world.all_reduce(fused.div_(placement.replicas.world_size)).wait()
        for number, rows in parts.items():
            shape, order = parameters.local[number].shape, parameters.orders[number]
            wholes = (flat.unflattened(row, shape, order) for row in rows)
            states[number] = dict(zip(MOMENTS, wholes, strict=True))
    return states


def _lacking(rule: AdamRule, hyper: Hyperparameters) -> list[str]:
    used = {
        "trust ratio": hasattr(rule.options, "max_coeff"),
        "weight decay in the gradient": (hyper.l2_decay * hyper.weight_decay).any(),
        "exp_avg_mask": masks.any_in(rule.groups),
        "eps_inside_sqrt": hyper.eps_inside_sqrt.any(),
        "lazy_mode": hyper.lazy_mode.any(),
        "new_param_scale": hyper.new_param_scale.any(),
    }
    return [name for name, is_used in used.items() if is_used]
