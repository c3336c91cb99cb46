"""Starts the live rule's running estimates from Adam's moments, where saved state lacks them.

From nothing they would be wrong for dozens of steps, since a late step's sample counts for little.
"""

import numpy as np
import torch
from torch import Tensor

from compressed_optim.kernels.interface import SKETCH
from compressed_optim.kernels.tables import Column
from compressed_optim.optim.parameters import Hyperparameters, Parameters, State, indices
from compressed_optim.optim.run import Run


def prime(
    states: dict[Tensor, State],
    parameters: Parameters,
    hyper: Hyperparameters,
    run: Run,
    peers: int,
) -> None:
    """``states`` are of whole tensors or shards, in memory as ``parameters`` orders them."""
    directions: list[Tensor | None] = [None] * len(parameters)
    # Not by tensor: a run of our own may have one that is yet to be measured, and must not change.
    unmeasured = not any("local_power" in state for state in states.values())
    for tensor, state in states.items():
        if "exp_avg" not in state or not state["step"]:
            continue
        number = parameters.numbers[tensor]
        own = Hyperparameters(*(field[number] for field in hyper))
        first, second = (float(own.correction(b, state["step"])) for b in (own.beta1, own.beta2))
        if unmeasured:
            power = _sum(state["exp_avg_sq"]) / second
            steady = _sum(state["exp_avg"].square()) / first**2
            noise = _noise(power, steady, float(own.beta1), state["step"])
            state |= {"mean_power": power, "local_power": power + (peers - 1) * noise}
        if "max_coeff" in run.options and "update_power" not in state:
            eps = own.eps**0.5 if own.eps_inside_sqrt else own.eps
            direction = state["exp_avg"] / first / ((state["exp_avg_sq"] / second).sqrt() + eps)
            directions[number] = parameters.arranged(number, direction).contiguous()
    if any(direction is not None for direction in directions):
        column = Column(directions, parameters.sizes, torch.float32, parameters.device)
        rows = run.kernels.survey(column, run.share.local_rank if run.mesh else 0).tolist()
        for number in indices(column.held):
            sketch, power = rows[number][:SKETCH], rows[number][SKETCH]
            states[parameters.tensors[number]] |= {"update_sketch": sketch, "update_power": power}


def _noise(power: float, steady: float, beta1: float, step: int) -> float:
    """How much of the mean gradient's power is noise: the momentum keeps a known part of that."""
    kept = (1 - beta1) / (1 + beta1) * (1 + beta1**step) / (1 - beta1**step)
    return power if kept > 1 - 1e-9 else min(max(power - steady, 0) / (1 - kept), power)


def _sum(values: Tensor) -> float:
    """Peers must get the same bits, and the order in which torch adds depends on the processor."""
    return float(values.cpu().numpy().ravel("K").sum(dtype=np.float64))
