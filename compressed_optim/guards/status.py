"""What each rank tells the others about itself, in the flags of the gradient statistics."""

import math
from functools import lru_cache
from typing import NamedTuple

from compressed_optim.rules.grad_stats import GradStats

_HASH_BITS = 22  # with the rest, two hashes fit into three rows of the message


class RankStatus(NamedTuple):
    measuring: bool  # the script has asked for a norm
    discarding: bool  # it has thrown its gradients away
    has_saved: bool  # since the last statistics
    has_read_norm: bool  # since the last step, with a call that only reads
    lacks_state: bool
    has_skipped_alone: bool
    has_clamped: bool  # the script has, by hand
    discards_overflow: bool
    left_out: bool  # its weights were not finite
    factor: float  # by which the script has scaled this rank's gradients
    settings: int  # a hash of what must be the same on all ranks
    writes: int  # and one of what the script has written into the model

    def flags(self) -> list[float]:
        level = math.log(self.factor)
        return [*self[:9], level, level**2, *_bits(self.settings), *_bits(self.writes)]


class Ranks(NamedTuple):
    """Of which something is true."""

    any: bool
    all: bool

    @property
    def only_some(self) -> bool:
        return self.any and not self.all


class GroupStatus(NamedTuple):
    """The same on all ranks. A plain flag is set if it is on any."""

    measuring: Ranks
    discarding: Ranks
    saved: Ranks
    read_norm: Ranks
    left_out: Ranks
    lacks_state: bool
    has_skipped_alone: bool
    clamped: bool
    discards_overflow: bool
    scaled: bool
    same_factors: bool
    same_settings: bool
    same_writes: bool
    same_writes_by_shard: bool  # replicas agree, though their shards may not

    @classmethod
    def of(cls, stats: GradStats) -> "GroupStatus":
        *flags, levels, squares = zip(*[row[:11] for row in stats.flags], strict=True)
        level, square = sum(levels) / len(levels), sum(squares) / len(squares)
        settings = [row[11:-_HASH_BITS] for row in stats.flags]
        writes = [row[-_HASH_BITS:] for row in stats.flags]
        ranks = [Ranks(any(flag), min(flag) == 1) for flag in flags]
        measuring, discarding, saved, read_norm, *rest, left_out = ranks
        lacks_state, has_skipped_alone, clamped, discards_overflow = (each.any for each in rest)
        return cls(
            *(measuring, discarding, saved, read_norm, left_out),
            *(lacks_state, has_skipped_alone, clamped, discards_overflow),
            scaled=square > 1e-5,
            same_factors=square - level**2 < 1e-5 * (1 + square),
            same_settings=_agree(settings),
            same_writes=_agree(writes),
            same_writes_by_shard=all(_agree([bits]) for bits in writes),
        )


def _agree(shards: list[list[float]]) -> bool:
    """A bit that differs between replicas has a mean that is no bit."""
    return shards.count(shards[0]) == len(shards) and {*shards[0]} <= {0, 1}


@lru_cache(maxsize=4)
def _bits(hashed: int) -> list[int]:
    return [hashed >> bit & 1 for bit in range(_HASH_BITS)]
