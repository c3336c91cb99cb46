"""Learning-rate schedulers. Call ``step()`` after each of the optimizer's.

An argument that is a learning rate takes one number for all parameter groups, or a list with one
per group. Where it may be left out, each group's own ``lr`` stands in for it.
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
