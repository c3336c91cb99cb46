"""What a rule is told about a step's gradients."""

from dataclasses import dataclass, replace

import numpy as np

from compressed_optim.kernels.tables import Flags, Floats


@dataclass(slots=True)
class GradStats:
    """Arrays are by tensor. Whatever decides which collectives follow must come from here."""

    # Of whole tensors, and the same on all ranks:
    local: bool  # no other replica was asked, so all this is the same only within this one
    stepping: Flags  # has a gradient on any rank
    finite: Flags
    squared_norms: Floats  # of the mean gradient, estimated
    own_squared_norms: Floats  # the mean over replicas of those of their own gradients
    other_squares: float  # the mean squared norm of other gradients that count in the norm
    extras: Floats  # by shard and tensor: the mean over replicas of what the rule has added
    flags: list[list[float]]  # by shard: the mean over replicas of what the guards have added
    # Of this rank's shards, and the same on its replicas:
    present: Flags  # stepping, and not empty
    sum_of_squares: Floats  # the mean over replicas of |g|^2
    local_power: Floats  # the mean over replicas of |sketch(g)|^2
    mean_power: Floats  # |sketch(mean g)|^2, which estimates |mean g|^2

    @property
    def squared_norm(self) -> float:
        return float(self.squared_norms.sum()) + self.other_squares

    @property
    def own_squared_norm(self) -> float:
        return float(self.own_squared_norms.sum()) + self.other_squares

    @property
    def usable(self) -> bool:
        """Whether there is a step to take."""
        return bool(self.finite.all() and self.stepping.any())

    def only(self, chosen: Flags | np.bool_) -> "GradStats":
        """As if the other tensors had no gradients."""
        return replace(self, stepping=self.stepping & chosen, present=self.present & chosen)

    def look_identical(self, replicas: int) -> bool:
        """Whether several replicas had the same gradients, and those were not zero."""
        same = self.local_power <= self.mean_power * (1 + 1e-6 * replicas)  # sums round
        return bool(replicas > 1 and same.all() and self.local_power.any())


def clip_factor(squared_norm: float, max_norm: float) -> float:
    """As ``torch.nn.utils.clip_grad_norm_`` scales gradients. A ``max_norm`` of 0 means never."""
    return min(1.0, max_norm / (float(np.sqrt(squared_norm)) + 1e-6)) if max_norm else 1.0
