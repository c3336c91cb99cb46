"""When an optimizer exchanges and how much, as its options and the wire formats say."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from compressed_optim.config.optimizer_params import COMPRESSED, DILOCO
from compressed_optim.kernels import wire
from compressed_optim.rules.one_bit import OneBitOptions
from compressed_optim.rules.windowed import WindowedOptions

UPDATE, VARIANCE_SYNC = wire.ONE_BIT, wire.BFLOAT16
Options = OneBitOptions | WindowedOptions


class Pace(NamedTuple):
    """Of the steps after the warm-up."""

    steps_per_exchange: int
    sync_interval: float

    @classmethod
    def at(cls, step: int, options: Options, replicas: int) -> "Pace":
        interval = options.sync_interval(step) if isinstance(options, OneBitOptions) else math.inf
        return cls(options.steps_per_exchange(step, replicas), interval)

    def exchange_size(self, parameters: int) -> float:
        """The bytes of an update, and of the part of a variance sync that travels beside it."""
        synced = min(self.steps_per_exchange / self.sync_interval, 1)
        return UPDATE.size(parameters) + synced * VARIANCE_SYNC.size(parameters)


def default_options(optimizer: str) -> Options:
    if optimizer == DILOCO:
        return WindowedOptions()
    options: OneBitOptions = COMPRESSED[optimizer].resolve({}).options
    return options


def stretches(options: Options, steps: int, replicas: int) -> Iterator[tuple[int, Pace]]:
    """Each pace of a run, after the number of steps that keep it.

    Intervals only grow, so bisection finds where each ends, however long the run is.
    """
    rest = range(options.exact_steps + 1, steps + 1)
    while rest:
        pace = Pace.at(rest[0], options, replicas)
        length = bisect_left(rest, True, key=lambda step: Pace.at(step, options, replicas) != pace)
        yield length, pace
        rest = rest[length:]
