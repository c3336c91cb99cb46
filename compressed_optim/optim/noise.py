"""The noise ratio: how much larger one peer's squared gradient is than the squared mean's."""

import numpy as np

from compressed_optim.optim.parameters import Floats, State
from compressed_optim.optim.share import Share
from compressed_optim.optim.survey import Survey

MEMORY = 0.97
SPIKE_LIMIT = 4.0  # without it, one spike would decide the ratio for 150 steps


def update_noise_ratio(share: Share, survey: Survey, steps: int = 1) -> None:
    """Fold a survey, which stands for so many steps, into each tensor's running powers."""
    local, mean = share.read("local_power"), share.read("mean_power")
    limit = SPIKE_LIMIT * local
    spike = (limit > 0) & (survey.local_power > limit)
    weight = np.divide(limit, survey.local_power, out=np.ones_like(local), where=spike)
    # Corrected for bias, so that the limit is right from a tensor's second step.
    gain = np.minimum((1 - MEMORY**steps) / (1 - MEMORY ** (share.read("step") + 1)), 1)
    local += gain * (weight * survey.local_power - local)
    mean += gain * (weight * survey.mean_power - mean)
    share.write("local_power", local, survey.present)
    share.write("mean_power", mean, survey.present)


def noise_ratio(share: Share) -> Floats:
    local = share.read("local_power")
    floor = np.maximum(share.read("mean_power"), local / share.peers.world_size)
    ratio: Floats = np.divide(local, floor, out=np.ones_like(local), where=floor > 0)
    return np.maximum(ratio, 1.0)


def rescale_noise(state: State, peers: int, new_peers: int) -> None:
    """Noise adds to a peer's power in proportion to the number of other peers."""
    if "local_power" in state and new_peers != peers > 1:
        excess = max(state["local_power"] - state["mean_power"], 0)
        state["local_power"] = state["mean_power"] + excess * (new_peers - 1) / (peers - 1)


def overall_noise_ratio(share: Share) -> float:
    local = share.read("local_power")
    return float(local.sum() / (local / noise_ratio(share)).sum()) if local.any() else 1.0
