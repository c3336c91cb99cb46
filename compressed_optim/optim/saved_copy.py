"""Rebuilds Adam's moments of whole tensors from the copy in a rank's state dict with two levels."""

import math

import numpy as np
import torch

from compressed_optim.kernels import wire
from compressed_optim.kernels.interface import SKETCH
from compressed_optim.optim import saved_format, saved_shards
from compressed_optim.optim.noise import rescale_noise
from compressed_optim.optim.parameters import Hyperparameters, State
from compressed_optim.optim.run import Run
from compressed_optim.optim.saved_format import HOST_COPY, MASTER, Saved

_ROUNDING = 1 + 2**-7  # of a denominator


def whole_form(saved: Saved, run: Run) -> Saved:
    """A state dict that belongs to no rank. ``saved`` needs no state but its masters."""
    header = saved_format.read_header(saved)
    copy, hyper = header[HOST_COPY], run.parameters.hyperparameters(saved["param_groups"])
    target = run.parameters.unsharded([o and tuple(o) for o in header["dim_orders"]])
    peers = header["world_size"] // header["ranks_per_host"]
    states = {}
    for tensor, index in saved_format.indexed(saved, run):
        number, own = run.parameters.numbers[tensor], saved["state"].get(index, {})
        states[index] = state = {key: own[key] for key in own.keys() & {MASTER}}
        if not (kept := copy["states"].get(number)) or not kept["step"]:
            continue
        state["step"] = kept["step"] + header["step"] - copy["step"]
        settings = Hyperparameters(*(field[number] for field in hyper))
        for key, values in _moments(kept, state["step"], settings).items():
            state[key] = torch.empty_like(target.zeros(number), device="cpu")
            saved_format.require_shape(values, state[key].flatten(), f"copy of {key}")
            target.arranged(number, state[key]).view(-1).copy_(values)
        state |= {key: kept[key] for key in ("local_power", "mean_power")}
        rescale_noise(state, peers, run.new_share(sliced=True).peers.world_size)
        if power := kept["update_power"]:
            state |= {"update_power": power, "update_sketch": [math.sqrt(power / SKETCH)] * SKETCH}
    rebuilt = "from the last update and the denominators" * header["compressing"] or "from bfloat16"
    notices = [
        f"Not every rank has loaded its own slice of the optimizer's state, so the moments were "
        f"rebuilt {rebuilt}, and any residuals restart from zero. For an exact resume, save and "
        "load each rank's own state."
    ]
    common = saved_shards.common_header(header, run, notices) | {"dim_orders": header["dim_orders"]}
    return saved_format.assemble(states, saved["param_groups"], common)


def _moments(kept: State, step: int, hyper: Hyperparameters) -> State:
    if "denominator" not in kept:
        return {key: kept[key].float() for key in ("exp_avg", "exp_avg_sq")}
    shared, eps = kept["denominator"].float(), float(hyper.eps)
    trained = shared > (eps**0.5 if hyper.eps_inside_sqrt else eps) * _ROUNDING
    variance = (shared.square() - eps if hyper.eps_inside_sqrt else (shared - eps) ** 2) * trained
    # The copy of a denominator may be older than a jump in the gradients, but the sum is not.
    then, now = hyper.correction(hyper.beta2, np.array([kept["step"], step])).tolist()
    total = float(variance.numpy().sum(dtype="float64"))  # in the same order on all processors
    growth = max(kept["variance_sum"] / then / total, 1.0) if total else 1.0
    momentum = wire.decode(kept["update_bits"], len(shared)) * shared * trained
    return {
        "exp_avg": momentum * float(hyper.correction(hyper.beta1, np.array(step))),
        "exp_avg_sq": variance * (growth * now),
    }
