"""A model of the time that a link adds to one step. It measures nothing.

A replica is a rank, or in a hierarchical run a host. Times are in seconds, and ``size`` is the
bytes that one replica contributes to a mean.
"""

from dataclasses import dataclass
from typing import Self

from compressed_optim.comm.buckets import bucket_count

PAYLOAD_FRACTION = 0.95  # of a line rate; the rest is TCP's, IP's and Ethernet's headers
ROUNDS = 2  # each owner gets its chunk, and then all get its mean
BUCKETED_FRACTION = 3 / 4  # of a compressed step's computation; the rest is before anything is sent
# Of the forward and backward passes. Backward is two thirds, but must first fill a bucket.
OVERLAPPED_FRACTION = 1 / 2
DDP_FIRST_BUCKET, DDP_BUCKET = 2**20, 25 * 2**20


@dataclass(frozen=True)
class Link:
    replicas: int
    latency: float  # of one small all-to-all, which is about a round trip
    bandwidth: float  # bits of payload per second that each replica sends, while all do

    @classmethod
    def nominal(cls, replicas: int, latency: float, line_rate: float) -> Self:
        """A link as it is sold or shaped, whose bits per second include the headers."""
        return cls(replicas, latency, PAYLOAD_FRACTION * line_rate)

    def travel(self, sent: float) -> float:
        """The time in which a replica sends so many bytes."""
        return 8 * sent / self.bandwidth

    def sent(self, size: float) -> float:
        """The bytes that each replica sends for one mean."""
        return 2 * (self.replicas - 1) / self.replicas * size

    def exact_seconds(self, size: float, step_time: float = 0.0) -> float:
        """All of DDP's buckets but the last may travel during the backward pass."""
        early = max(size - DDP_BUCKET, DDP_FIRST_BUCKET) if size > DDP_FIRST_BUCKET else 0.0
        hidden = min(self.travel(self.sent(early)), OVERLAPPED_FRACTION * step_time)
        return ROUNDS * self.latency + self.travel(self.sent(size)) - hidden

    def compressed_seconds(self, size: float, cost: float = 0.0, ranks_per_host: int = 1) -> float:
        """Of a step whose own computation takes ``cost``, with its gradient statistics.

        All buckets but one are computed while another travels. In a hierarchical run, each of a
        host's ``ranks_per_host`` has buckets for its own shard.
        """
        buckets = bucket_count(int(size / ranks_per_host), self.replicas)
        travel = self.travel(self.sent(size))
        hidden = min(travel, BUCKETED_FRACTION * cost * (buckets - 1) / buckets)
        return self.statistics_seconds + ROUNDS * self.latency + travel - hidden

    @property
    def statistics_seconds(self) -> float:
        return self.latency * (1 if self.replicas == 2 else 2)
