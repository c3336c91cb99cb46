"""The noise ratio: how much larger one replica's squared gradient is than the squared mean's."""

import numpy as np
from torch import Tensor

from compressed_optim.kernels.tables import Floats
from compressed_optim.rules.adam import Hyperparameters
from compressed_optim.rules.grad_stats import GradStats
from compressed_optim.rules.spec import Entry, TensorState
from compressed_optim.rules.state import State

SPEC = dict.fromkeys(("local_power", "mean_power"), Entry("sum", "replicated", when="sometimes"))
MEMORY = 0.97
SPIKE_LIMIT = 4.0  # without it, one spike would decide the ratio for 150 steps


def update(state: State, stats: GradStats, steps: int = 1) -> None:
    """Fold statistics, which stand for so many steps, into each tensor's running powers."""
    local, mean = state.read("local_power"), state.read("mean_power")
    limit = SPIKE_LIMIT * local
    spike = (limit > 0) & (stats.local_power > limit)
    weight = np.divide(limit, stats.local_power, out=np.ones_like(local), where=spike)
    # Corrected for bias, so that the limit is right from a tensor's second step.
    gain = np.minimum((1 - MEMORY**steps) / (1 - MEMORY ** (state.read("step") + 1)), 1)
    local += gain * (weight * stats.local_power - local)
    mean += gain * (weight * stats.mean_power - mean)
    state.write("local_power", local, stats.present)
    state.write("mean_power", mean, stats.present)


def ratios(state: State, replicas: int) -> Floats:
    local = state.read("local_power")
    floor = np.maximum(state.read("mean_power"), local / replicas)
    ratio: Floats = np.divide(local, floor, out=np.ones_like(local), where=floor > 0)
    return np.maximum(ratio, 1.0)


def overall_ratio(state: State, replicas: int) -> float:
    local = state.read("local_power")
    return float(local.sum() / (local / ratios(state, replicas)).sum()) if local.any() else 1.0


def rescale(state: TensorState, replicas: int, new_replicas: int) -> None:
    """Noise adds to a replica's power in proportion to the number of other replicas."""
    if "local_power" in state and new_replicas != replicas > 1:
        excess = max(state["local_power"] - state["mean_power"], 0)
        state["local_power"] = state["mean_power"] + excess * (new_replicas - 1) / (replicas - 1)


def warm_start(state: TensorState, hyper: Hyperparameters, replicas: int) -> None:
    """Estimate the powers from Adam's moments, since from nothing they take dozens of steps."""
    step, beta1 = state["step"], float(hyper.beta1)
    first, second = (float(hyper.correction(beta, step)) for beta in (hyper.beta1, hyper.beta2))
    power, steady = _sum(state["exp_avg_sq"]) / second, _sum(state["exp_avg"].square()) / first**2
    # The momentum keeps a known part of the noise in the mean gradient's power.
    kept = (1 - beta1) / (1 + beta1) * (1 + beta1**step) / (1 - beta1**step)
    noise = power if kept > 1 - 1e-9 else min(max(power - steady, 0) / (1 - kept), power)
    state |= {"mean_power": power, "local_power": power + (replicas - 1) * noise}


def _sum(values: Tensor) -> float:
    """Replicas must get the same bits, and torch adds in another order on each processor."""
    return float(values.cpu().numpy().ravel("K").sum(dtype=np.float64))
