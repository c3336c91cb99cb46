"""Cuts the state of whole tensors into the slices that two levels keep, and joins them again."""

import math

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.slicing import bounds
from compressed_optim.kernels.wire import ONE_BIT
from compressed_optim.optim.live_state import MASK
from compressed_optim.optim.parameters import Parameters, State
from compressed_optim.optim.saved_format import PACKED, SHAPED
from compressed_optim.optim.share import Share

_SUMS = {"variance_sum", "refreshed_sum", "local_power", "mean_power", "update_power"}


def cut(states: dict[Tensor, State], parameters: Parameters, share: Share) -> dict[Tensor, State]:
    """This rank's slices."""
    starts, counts = (t[share.local_rank] for t in bounds(parameters.sizes, share.ranks_per_host))
    slices = {}
    for tensor, state in states.items():
        number = parameters.numbers[tensor]
        start, count = int(starts[number]), int(counts[number])
        if not count:
            continue
        slices[tensor] = part = dict(state)
        for key in state.keys() & SHAPED:
            part[key] = parameters.arranged(number, state[key]).view(-1)[start:][:count].clone()
        for key in state.keys() & PACKED:
            part[key] = state[key][ONE_BIT.size(start) :][: ONE_BIT.size(count)].clone()
        # Peers must agree on these, so they cannot come from each one's own variance.
        for key in state.keys() & _SUMS:
            part[key] = state[key] * count / int(parameters.sizes[number])
        if "update_sketch" in state:
            fraction = (count / int(parameters.sizes[number])) ** 0.5
            part["update_sketch"] = [value * fraction for value in state["update_sketch"]]
    return slices


def join(slices: list[dict[Tensor, State]], parameters: Parameters) -> dict[Tensor, State]:
    """``slices`` are those of each rank of a host, in order."""
    starts, counts = bounds(parameters.sizes, len(slices))
    states = {}
    for number, tensor in enumerate(parameters.tensors):
        owners = [r for r in np.argsort(starts[:, number]).tolist() if counts[r, number]]
        if any(parts := [slices[rank].get(tensor, {}) for rank in owners]):
            states[tensor] = _whole(parts, parameters, number)
    return states


def _whole(parts: list[State], parameters: Parameters, number: int) -> State:
    if any(MASK in part for part in parts):  # a slice drops its mask once that is empty
        parts = [{MASK: torch.zeros_like(part["update_bits"])} | part for part in parts]
    state = dict(parts[0])
    for key, first in parts[0].items():
        values = [part[key] for part in parts]
        if key in SHAPED:
            state[key] = parameters.zeros(number, first.dtype)
            parameters.arranged(number, state[key]).view(-1).copy_(torch.cat(values))
        elif key in PACKED:  # slices end on the boundaries of blocks
            state[key] = torch.cat(values)
        elif key in _SUMS:
            state[key] = math.fsum(values)
        elif key == "update_sketch":  # each slice has signs of its own, so their powers add up
            state[key] = [math.fsum(column) for column in zip(*values, strict=True)]
    return state
