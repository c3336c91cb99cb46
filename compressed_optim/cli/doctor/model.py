"""A model of a training step's time on a link, exact and compressed. It measures nothing.

A replica is a rank, or in a hierarchical run a host. Times are in seconds.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from compressed_optim.comm.buckets import bucket_count

EXACT_BITS = 32
SIGN_BITS = 1 + 32 / 1024  # a sign, and its part of its block's float32 scale
VARIANCE_SYNC_BITS = 16
STEADY_INTERVAL = 128
EXACT_ROUNDS = 1
EXCHANGE_ROUNDS = 2  # the all-to-all and the all-gather; variance syncs travel beside them
BUCKETED_FRACTION = 3 / 4  # of a compressed step's computation; the rest is before anything is sent
BACKWARD_FRACTION = 2 / 3  # of the forward and backward passes together
WORTHWHILE = 1.05  # the model cannot tell a smaller gain from none


@dataclass(frozen=True)
class Link:
    replicas: int
    latency: float  # of one small all-to-all
    bandwidth: float  # bits per second that each replica sends, while all do

    def seconds(self, parameters: int, bits: float, rounds: int) -> float:
        """To average ``parameters`` values of ``bits`` each, in ``rounds`` collectives."""
        return rounds * self.latency + parameters * sent_bits(self.replicas, bits) / self.bandwidth

    def compressed_seconds(
        self,
        parameters: int,
        refresh_interval: int = STEADY_INTERVAL,
        cost: float = 0.0,
        ranks_per_host: int = 1,
    ) -> float:
        """What the link adds to a step whose own computation takes ``cost``.

        All buckets but one are computed while another travels. In a hierarchical run, each of a
        host's ``ranks_per_host`` has buckets for its own shard.
        """
        statistics_rounds = 1 if self.replicas == 2 else 2
        buckets = bucket_count(int(parameters * SIGN_BITS / 8 / ranks_per_host), self.replicas)
        travel = self.seconds(parameters, compressed_bits(refresh_interval), rounds=0)
        hidden = min(travel, BUCKETED_FRACTION * cost * (buckets - 1) / buckets)
        return (statistics_rounds + EXCHANGE_ROUNDS) * self.latency + travel - hidden


class StepCosts(NamedTuple):
    """An optimizer step's own computation."""

    exact: float
    compressed: float


class Forecast(NamedTuple):
    exact: float  # the all-reduce follows the backward pass
    overlapped: float  # it hides behind the backward pass as far as it can, as DDP's does at best
    compressed: float

    @property
    def pays(self) -> Literal["yes", "without overlap", "no"]:
        if self.overlapped >= WORTHWHILE * self.compressed:
            return "yes"
        return "without overlap" if self.exact >= WORTHWHILE * self.compressed else "no"


def sent_bits(replicas: int, bits: float) -> float:
    """What each replica sends per parameter, to average values of ``bits`` each."""
    return 2 * (replicas - 1) / replicas * bits


def compressed_bits(refresh_interval: int = STEADY_INTERVAL) -> float:
    return SIGN_BITS + VARIANCE_SYNC_BITS / refresh_interval


def forecast(
    parameters: int,
    compute: float,
    costs: StepCosts,
    link: Link,
    within_host: Link | None = None,
    refresh_interval: int = STEADY_INTERVAL,
) -> Forecast:
    """The time of a whole step, whose forward and backward passes take ``compute``.

    In a hierarchical run, both kinds of step also average exactly over ``within_host``.
    """
    local = within_host.seconds(parameters, EXACT_BITS, EXACT_ROUNDS) if within_host else 0.0
    exact = local + link.seconds(parameters, EXACT_BITS, EXACT_ROUNDS)
    ranks_per_host = within_host.replicas if within_host else 1
    bits = local + link.compressed_seconds(
        parameters, refresh_interval, costs.compressed, ranks_per_host
    )
    return Forecast(
        exact=compute + costs.exact + exact,
        overlapped=compute + costs.exact + max(exact - BACKWARD_FRACTION * compute, 0.0),
        compressed=compute + costs.compressed + bits,
    )
