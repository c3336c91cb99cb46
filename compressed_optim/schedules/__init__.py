"""Learning-rate schedulers. Call ``step()`` after each of the optimizer's.

Each is a torch ``LRScheduler``, and works with any optimizer. ``WarmupLR``, ``WarmupDecayLR``,
``WarmupCosineLR``, ``OneCycle`` and ``LRRangeTest`` give DeepSpeed's values, and load the state of
its classes. The others give PaddlePaddle's.

An argument that is a learning rate replaces a group's ``lr``, and does not scale it. It takes one
number for all parameter groups, or a list with one per group. Where it may be left out, each
group's own ``lr`` stands in for it, unless the argument has another default. A group that is added
later joins at the next step, with its own learning rate for a peak and 0 for a floor.

``state_dict()`` holds the arguments and the position as plain values. Loading it sets the next
step's learning rate at once, so the optimizer may be loaded before the scheduler or after it.

As in DeepSpeed, ``WarmupCosineLR``'s first step has a learning rate of 0, and ``OneCycle`` replaces
both ``betas``, the second with 0.99, unless ``cycle_momentum`` is false.
"""

from compressed_optim.schedules.cyclical import LRRangeTest, OneCycle
from compressed_optim.schedules.decay import (
    CosineDecay,
    ExponentialDecay,
    InverseTimeDecay,
    NaturalExpDecay,
    NoamDecay,
    PiecewiseDecay,
    PolynomialDecay,
    Pow2DecayWithLinearWarmup,
)
from compressed_optim.schedules.warmup import WarmupCosineLR, WarmupDecayLR, WarmupLR

__all__ = [
    "CosineDecay",
    "ExponentialDecay",
    "InverseTimeDecay",
    "LRRangeTest",
    "NaturalExpDecay",
    "NoamDecay",
    "OneCycle",
    "PiecewiseDecay",
    "PolynomialDecay",
    "Pow2DecayWithLinearWarmup",
    "WarmupCosineLR",
    "WarmupDecayLR",
    "WarmupLR",
]
