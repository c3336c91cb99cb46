"""When an optimizer exchanges and how much, as its options and the wire formats say."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from compressed_optim.config.optimizer_params import COMPRESSED
from compressed_optim.kernels import wire
from compressed_optim.rules.one_bit import OneBitOptions

UPDATE, VARIANCE_SYNC = wire.ONE_BIT, wire.BFLOAT16


class Pace(NamedTuple):
    """Of the steps after the warm-up."""

    steps_per_exchange: int
    sync_interval: int

    @classmethod
    def at(cls, step: int, options: OneBitOptions, replicas: int) -> "Pace":
        return cls(options.steps_per_exchange(step, replicas), options.sync_interval(step))

    def exchange_size(self, parameters: int) -> float:
        """The bytes of an update, and of the part of a variance sync that travels beside it."""
        synced = min(self.steps_per_exchange / self.sync_interval, 1)
        return UPDATE.size(parameters) + synced * VARIANCE_SYNC.size(parameters)


def default_options(optimizer: str) -> OneBitOptions:
    options: OneBitOptions = COMPRESSED[optimizer].resolve({}).options
    return options


def warm_up_size(parameters: int, options: OneBitOptions) -> int:
    """The bytes of the gradients in a step of the warm-up."""
    return parameters * options.warm_up_dtype.itemsize


def stretches(options: OneBitOptions, steps: int, replicas: int) -> Iterator[tuple[int, Pace]]:
    """Each pace of a run, after the number of steps that keep it.

    Intervals only grow, so bisection finds where each ends, however long the run is.
    """
    rest = range(options.exact_steps + 1, steps + 1)
    while rest:
        pace = Pace.at(rest[0], options, replicas)
        length = bisect_left(rest, True, key=lambda step: Pace.at(step, options, replicas) != pace)
        yield length, pace
        rest = rest[length:]
