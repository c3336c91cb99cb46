"""A model of a training step's time on a link, exact and compressed. It measures nothing.

A peer is a rank, or under two levels a host. Times are in seconds.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from compressed_optim.comm.layout import bucket_count

EXACT_BITS = 32
SIGN_BITS = 1 + 32 / 1024  # a sign, and a share of its block's float32 scale
REFRESH_BITS = 16
STEADY_INTERVAL = 128
EXACT_ROUNDS = 1
EXCHANGE_ROUNDS = 2  # the all-to-all and the all-gather; refreshes travel beside them
BUCKETED_SHARE = 3 / 4  # of a compressed step's computation; the rest is before anything is sent
BACKWARD_SHARE = 2 / 3  # of the forward and backward passes together
WORTHWHILE = 1.05  # the model cannot tell a smaller gain from none


@dataclass(frozen=True)
class Link:
    peers: int
    latency: float  # of one small all-to-all
    bandwidth: float  # bits per second that each peer sends, while all do

    def seconds(self, parameters: int, bits: float, rounds: int) -> float:
        """To average ``parameters`` values of ``bits`` each, in ``rounds`` collectives."""
        return rounds * self.latency + parameters * sent_bits(self.peers, bits) / self.bandwidth

    def compressed_seconds(
        self,
        parameters: int,
        refresh_interval: int = STEADY_INTERVAL,
        cost: float = 0.0,
        sharers: int = 1,
    ) -> float:
        """What the link adds to a step whose own computation takes ``cost``.

        All buckets but one are computed while another travels. Under two levels, each of a host's
        ``sharers`` has buckets for its own slice.
        """
        survey_rounds = 1 if self.peers == 2 else 2
        buckets = bucket_count(int(parameters * SIGN_BITS / 8 / sharers), self.peers)
        travel = self.seconds(parameters, compressed_bits(refresh_interval), rounds=0)
        hidden = min(travel, BUCKETED_SHARE * cost * (buckets - 1) / buckets)
        return (survey_rounds + EXCHANGE_ROUNDS) * self.latency + travel - hidden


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


def sent_bits(peers: int, bits: float) -> float:
    """What each peer sends per parameter, to average values of ``bits`` each."""
    return 2 * (peers - 1) / peers * bits


def compressed_bits(refresh_interval: int = STEADY_INTERVAL) -> float:
    return SIGN_BITS + REFRESH_BITS / refresh_interval


def forecast(
    parameters: int,
    compute: float,
    costs: StepCosts,
    link: Link,
    within_host: Link | None = None,
    refresh_interval: int = STEADY_INTERVAL,
) -> Forecast:
    """The time of a whole step, whose forward and backward passes take ``compute``.

    Under two levels, both kinds of step also average exactly over ``within_host``.
    """
    local = within_host.seconds(parameters, EXACT_BITS, EXACT_ROUNDS) if within_host else 0.0
    exact = local + link.seconds(parameters, EXACT_BITS, EXACT_ROUNDS)
    sharers = within_host.peers if within_host else 1
    bits = local + link.compressed_seconds(parameters, refresh_interval, costs.compressed, sharers)
    return Forecast(
        exact=compute + costs.exact + exact,
        overlapped=compute + costs.exact + max(exact - BACKWARD_SHARE * compute, 0.0),
        compressed=compute + costs.compressed + bits,
    )
