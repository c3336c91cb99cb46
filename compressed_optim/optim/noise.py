"""The noise ratio: how much larger one rank's squared gradient is than the squared mean's."""

import numpy as np

from compressed_optim.optim.parameters import Floats
from compressed_optim.optim.share import Share
from compressed_optim.optim.survey import Survey

MEMORY = 0.97
SPIKE_LIMIT = 4.0  # without it, one spike would decide the ratio for 150 steps


def update_noise_ratio(share: Share, survey: Survey) -> Floats:
    """Fold this step's survey into each tensor's running powers, and return their ratio."""
    local, mean = share.read("local_power"), share.read("mean_power")
    limit = SPIKE_LIMIT * local
    spike = (limit > 0) & (survey.local_power > limit)
    weight = np.divide(limit, survey.local_power, out=np.ones_like(local), where=spike)
    # Corrected for bias, so that the limit is right from a tensor's second step.
    gain = (1 - MEMORY) / (1 - MEMORY ** (share.read("step") + 1))
    local += gain * (weight * survey.local_power - local)
    mean += gain * (weight * survey.mean_power - mean)
    share.write("local_power", local, survey.present)
    share.write("mean_power", mean, survey.present)
    floor = np.maximum(mean, local / share.peers.world_size)
    ratio: Floats = np.divide(local, floor, out=np.ones_like(local), where=floor > 0)
    return ratio.clip(min=1.0)
