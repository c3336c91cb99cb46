"""The state dict of an unsharded model's optimizer, in a form that suits any way of saving it.

torch.distributed.checkpoint loads into the keys of a fresh optimizer, and takes each key from any
one rank. It leaves a tuple whole, and puts one, or None, in place of a tensor. So whatever differs
by rank or by phase goes into one tuple, and the keys around it are those of a fresh optimizer.
"""

import inspect
from collections.abc import MutableMapping

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from compressed_optim.kernels.tables import NARROW_DTYPES
from compressed_optim.optim import saved_format
from compressed_optim.optim.exact import MAXIMUM, MOMENTS
from compressed_optim.optim.parameters import State
from compressed_optim.optim.progress import Progress
from compressed_optim.optim.published.restoring import Layout
from compressed_optim.optim.rule import Rule
from compressed_optim.optim.run import Groups
from compressed_optim.optim.saved_format import HOST_COPY, KEY, MASTER, Saved


def torch_wants_keys(groups: Groups) -> bool:
    """Whether this step is the one at a rate of zero with which torch makes an optimizer's state.

    Only its caller tells it from a step of training, and only some ranks may be taking it.
    """
    if any(group["lr"] for group in groups):
        return False
    return any(frame.function == "_init_optim_state" for frame in inspect.stack(0))


def show_keys(states: MutableMapping[Tensor, State], rule: Rule) -> None:
    """In place of that step. torch reads a flattened state by these keys, which do not last."""
    run = rule.run
    run.wants_blank, amsgrad = True, run.hyperparameters().amsgrad
    for number, tensor in enumerate(run.parameters.tensors):
        if tensor.requires_grad and run.parameters.sizes[number]:
            keys = [*MOMENTS, *[MAXIMUM] * bool(amsgrad[number])]
            states[tensor].update(
                dict.fromkeys(keys + _numbers(rule, run.share.peers.world_size > 1))
            )


def blank(own: Saved, rule: Rule) -> Saved:
    """For an optimizer that has taken no step: zeros, into which a checkpoint can be loaded."""
    run = rule.run
    states: dict[int | str, State] = {}
    parameters, amsgrad = run.parameters, run.hyperparameters().amsgrad
    for tensor, index in saved_format.indexed(own, run):
        if not tensor.requires_grad:
            continue
        number = parameters.numbers[tensor]
        state = states.setdefault(index, {})
        if tensor.dtype in NARROW_DTYPES:
            state[MASTER] = parameters.zeros(number).copy_(parameters.local[number].detach())
        if not run.mesh and tensor.numel():  # the common form of shards has these anyway
            dtype = torch.float64 if parameters.doubles[number] else torch.float32
            keys = *MOMENTS, *[MAXIMUM] * bool(amsgrad[number])
            state |= {key: parameters.zeros(number, dtype) for key in keys}
            state |= dict.fromkeys(_numbers(rule, run.share.peers.world_size > 1), 0)
    if run.mesh:
        return own | {"state": states}
    progress = Progress(counters=dict.fromkeys(_layout(rule).counters, 0))
    header = saved_format.new_header(run, progress) | {"rank": None}
    return saved_format.assemble(states, own["param_groups"], header)


def portable_form(own: Saved, rule: Rule) -> Saved:
    """``own`` itself, if all ranks have the same, under the keys of a fresh optimizer."""
    run, header = rule.run, own["param_groups"][0][KEY]
    alike = not run.progress.compressing and run.share.ranks_per_host == 1
    states = dict(own["state"]) if alike else {}
    if "rule" in run.options and run.progress.step:
        for tensor, index in saved_format.indexed(own, run):
            if tensor.requires_grad or index in own["state"]:
                states[index] = _keys(tensor, rule) | states.get(index, {})
    fixed = saved_format.new_header(run, Progress()).keys()
    same_keys = all(own["state"].get(i, {}).keys() == state.keys() for i, state in states.items())
    if alike and same_keys and header.keys() == fixed:
        return own
    if copy := rule.host_copy.saved():
        header = header | {HOST_COPY: copy}
    # torch.distributed.checkpoint unpickles one rank's on all, and each would fill that GPU.
    inner = tree_map_only(Tensor, Tensor.cpu, (header, None if alike else own["state"]))
    outer = {key: header[key] for key in header if key in fixed}
    outer |= {"format_version": saved_format.PORTABLE_VERSION, "rank": inner}
    return saved_format.assemble(states, own["param_groups"], outer)


def _keys(tensor: Tensor, rule: Rule) -> State:
    """Those that a blank state may have, on any number of ranks."""
    master = [MASTER] * (tensor.dtype in NARROW_DTYPES)
    return dict.fromkeys([*MOMENTS, *master, *_numbers(rule, True)])


def _numbers(rule: Rule, has_peers: bool) -> list[str]:
    options = rule.run.options
    if options.get("rule") == "deepspeed":
        return sorted(_layout(rule).numbers)
    noise = ["local_power", "mean_power"] * ("rule" in options and has_peers)
    return ["step", *noise, *["update_sketch", "update_power"] * ("max_coeff" in options)]


def _layout(rule: Rule) -> Layout:
    return getattr(rule, "LAYOUT", Layout())
