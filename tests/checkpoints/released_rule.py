"""The live rule as 875211b had it, so that a run which it saved can be held to how it went on."""

import math
from contextlib import contextmanager
from unittest import mock

from compressed_optim.rules.adam import Hyperparameters
from compressed_optim.rules.local_steps import LocalStepsOptions
from compressed_optim.rules.one_bit import OneBitOptions
from compressed_optim.rules.variance_sync import VarianceSync


def interval(options, step):
    return options.refresh_interval or min(128, max(1, step // 8))


@contextmanager
def released_rule():
    """It left the momentum's bias in compressed steps, and synced variances at other steps."""
    with (
        mock.patch.object(Hyperparameters, "momentum_gain", lambda hyper, _: 1 - hyper.beta1),
        mock.patch.object(OneBitOptions, "sync_interval", interval),
        mock.patch.object(LocalStepsOptions, "sync_interval", interval),
        mock.patch.object(VarianceSync, "_block_at", lambda s, at: math.floor(at * s._line.blocks)),
    ):
        yield
