"""The state dict of an unsharded model's optimizer, in a form that suits any way of saving it.

torch.distributed.checkpoint loads into the keys of a fresh optimizer, and takes each key from any
one rank. It leaves a tuple whole, and puts one, or None, in place of a tensor. So whatever differs
by rank or by phase goes into one tuple, and the keys around it are those of a fresh optimizer.
"""

import inspect
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from compressed_optim.checkpoints import state
from compressed_optim.checkpoints.state import MASTER, Saved
from compressed_optim.kernels.tables import NARROW_DTYPES
from compressed_optim.params.parameters import Groups
from compressed_optim.rules.base import Rule, of_tensor
from compressed_optim.rules.spec import Snapshot, TensorState


def torch_wants_keys(groups: Groups) -> bool:
    """Whether this is the step, at a learning rate of 0, with which torch makes a fresh state.

    Only its caller tells it from a step of training, and only some ranks may be taking it.
    """
    if any(group["lr"] for group in groups):
        return False
    return any(frame.function == "_init_optim_state" for frame in inspect.stack(0))


def add_placeholders(states: dict[Tensor, TensorState], rule: Rule) -> None:
    """In place of that step. torch reads a flattened state by these keys."""
    for number, keys in fresh_keys(rule, rule.replicas.world_size).items():
        if (tensor := rule.placement.parameters.tensors[number]).requires_grad:
            states[tensor].update(dict.fromkeys(keys))


def remove_placeholders(states: dict[Tensor, TensorState]) -> None:
    for tensor in [p for p, own in states.items() if not state.without_none(own)]:
        dict.pop(states, tensor)


def fresh_keys(rule: Rule, replicas: int) -> dict[int, list[str]]:
    """Of each tensor of which this rank has any elements."""
    hyper, sizes = rule.hyperparameters(), rule.placement.parameters.sizes
    return {n: rule.fresh_keys(of_tensor(hyper, n), replicas) for n in sizes.nonzero()[0].tolist()}


def blank(own: Snapshot, rule: Rule) -> Snapshot:
    """Before any step: the masters into which a checkpoint can be loaded."""
    parameters = rule.placement.parameters
    masters = {
        number: parameters.zeros(number).copy_(parameters.local[number].detach())
        for number, tensor in enumerate(parameters.tensors)
        if tensor.requires_grad and tensor.dtype in NARROW_DTYPES
    }
    return replace(own, states={}, masters=masters)


def blank_form(own: Snapshot, rule: Rule) -> Saved:
    """The same, with zeros for the state."""
    parameters, keys = rule.placement.parameters, fresh_keys(rule, rule.replicas.world_size)
    own = replace(blank(own, rule), header=state.fresh_header(rule) | {"rank": None})
    for number, tensor in enumerate(parameters.tensors):
        if tensor.requires_grad:
            dtype = torch.float64 if parameters.doubles[number] else torch.float32
            own.states[number] = {
                key: parameters.zeros(number, dtype)
                if rule.state_spec[key].kind == "elements"
                else 0
                for key in keys.get(number, ())
            }
    return state.as_state_dict(own, rule)


def portable_form(own: Snapshot, rule: Rule) -> Saved:
    """The rank's own form, if all ranks have the same, under the keys of a fresh optimizer."""
    alike = not own.header["compressing"] and own.shard[1] == 1
    entries, fixed = state.entries(own, rule), state.fresh_header(rule).keys()
    outer = dict(entries) if alike else {}
    if rule.options.exact_steps is not None and own.header["step"]:
        hyper = rule.hyperparameters()
        for number, tensor in enumerate(rule.placement.parameters.tensors):
            if tensor.requires_grad or number in entries:  # the keys for any number of ranks
                keys = rule.fresh_keys(of_tensor(hyper, number), 2)
                keys += own.inner.get(number, ())
                keys += [MASTER] * (tensor.dtype in NARROW_DTYPES)
                outer[number] = dict.fromkeys(keys) | outer.get(number, {})
    saved = state.as_state_dict(own, rule)
    same_keys = all(entries.get(n, {}).keys() == each.keys() for n, each in outer.items())
    if alike and same_keys and own.header.keys() == fixed:
        return saved
    # torch.distributed.checkpoint unpickles one rank's on all, and each would fill that GPU.
    inner = own.header | rule.backup(), None if alike else saved["state"]
    header = {key: own.header[key] for key in fixed} | {"format_version": state.PORTABLE_VERSION}
    header["rank"] = tree_map_only(Tensor, Tensor.cpu, inner)
    return state.assemble(outer, own.groups, header, rule)
