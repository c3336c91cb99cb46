"""Keeps the denominator that all replicas divide by close to their mean variance."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from compressed_optim.comm.buckets import Bucket, Line, plan_for
from compressed_optim.comm.exchange import Exchange, buffer_bytes
from compressed_optim.comm.pipeline import Pipeline, Returning
from compressed_optim.comm.transports.base import Transport
from compressed_optim.kernels.tables import Coefficients, Flags, Floats, Scalars, Slices, TensorList
from compressed_optim.kernels.wire import BFLOAT16
from compressed_optim.params.placement import Placement
from compressed_optim.rules.spec import Entry
from compressed_optim.rules.state import State

LONGEST_INTERVAL = 256
STALE_FACTOR = 2.0  # a tensor whose variance has grown this much cannot wait for its turn
TURNS = 32  # per interval at most, since each costs a plan and two collectives
ROUNDS = 16  # in which all blocks are synced at once, so that the buffers stay small
SMALLEST_ROUND = 1024  # blocks
SYNCED_SUM = "refreshed_sum"  # of the corrected variances, at the last sync
SPEC = {
    "variance_sum": Entry("sum", "mean", when="compressed"),
    SYNCED_SUM: Entry("sum", "replicated", when="compressed"),
}


class Growth(NamedTuple):
    """Of each tensor's variance since its last sync. It needs no pass over memory."""

    level: Floats  # the sum of its corrected variances
    shrink: Floats  # the root of how far that has outgrown the denominator, inverted
    stale: Flags

    @classmethod
    def follow(
        cls, state: State, sizes: np.ndarray, squares: Floats, present: Flags, c: Scalars[Floats]
    ) -> "Growth":
        """Take in a step whose gradients have these sums of ``squares``."""
        squares = np.where(present, squares, 0)
        total = c.beta2 * state.read("variance_sum") + c.variance_gain * squares
        state.write("variance_sum", total, present)
        level = total * c.variance_scale
        synced = state.read(SYNCED_SUM) + sizes * (c.eps**2 + c.inner_eps)
        shrink = np.sqrt(np.divide(synced, level, np.ones_like(level), where=level > synced))
        return cls(level, shrink, present & (level > STALE_FACTOR * synced))


@dataclass
class _Turn:
    rounds: list[Exchange]
    entered: Flags  # the tensors whose first block it covers


class VarianceSync:
    """Goes round all the blocks once per interval, in small turns at an even pace."""

    def __init__(
        self, everything: Slices, link: Transport, placement: Placement, state: State
    ) -> None:
        self._line, self._link = Line(everything), link
        self._placement, self._state = placement, state
        self._recent: dict[tuple[int, int], _Turn] = {}  # the same turns come round again
        self._memory = torch.empty(0)  # which they take turns to use

    def anticipate(self, cursor: float, fraction: float) -> None:
        """Make the plan that ``start`` will need, unless a tensor turns out to be stale."""
        first, last = map(self._block_at, (cursor, cursor + fraction))
        if first != last:
            self._turn(first, last, np.zeros(len(self._line.slices.sizes), np.bool_))

    def start(
        self, cursor: float, fraction: float, growth: Growth, table: Coefficients, grads: TensorList
    ) -> Returning[Pipeline]:
        """Sync all stale tensors, and this fraction of the blocks from the cursor, in [0, 1).

        Returns the last round, on its way.
        """
        first, last = map(self._block_at, (cursor, cursor + fraction))
        if first == last and not growth.stale.any():
            return Pipeline()
        kernels, turn = self._placement.kernels, self._turn(first, last, growth.stale)
        variance, denominator = map(self._state.tensors, ("exp_avg_sq", "denominator"))
        # A tensor that takes several steps counts as synced from the first.
        self._state.write(SYNCED_SUM, growth.level, turn.entered)
        travelling = Pipeline()
        for exchange in turn.rounds:
            yield from travelling
            travelling += exchange.start(
                lambda b, out: kernels.pack_variance(b.everything, table, grads, variance, out),
                lambda b, out, received: kernels.average_variance(
                    b.owned, table, received.messages, out
                ),
                lambda b, message: kernels.store(b.everything, denominator, message),
            )
        return travelling

    def _turn(self, first: int, last: int, stale: Flags) -> _Turn:
        if stale.any():
            return self._plan(first, last, stale)
        if (first, last) not in self._recent:
            if len(self._recent) > 2 * TURNS:
                del self._recent[next(iter(self._recent))]
            self._recent[first, last] = self._plan(first, last, stale)
        return self._recent[first, last]

    def _block_at(self, place: float) -> int:
        """Turns have as many blocks for each owner, whose chunks would otherwise be padded."""
        laps, turns = divmod(math.floor(place * TURNS), TURNS)
        blocks, owners = self._line.blocks, self._link.world_size
        return laps * blocks + turns * blocks // (TURNS * owners) * owners

    def _plan(self, first: int, last: int, stale: Flags) -> _Turn:
        line, sizes, link = self._line, self._line.slices.sizes, self._link
        wrapped = min(max(last - line.blocks, 0), first)
        rows, piece = line.cut(np.array([0, wrapped, first, min(last, line.blocks)]))
        due = rows[(piece != 1) & ~stale[rows[:, 0]]]
        rows = np.concatenate([due, Slices.whole(sizes, stale).rows])
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
        entered = np.zeros_like(stale)
        entered[rows[rows[:, 1] == 0, 0]] = True
        turn = Line(Slices(rows, sizes, BFLOAT16))
        count = -(-turn.blocks // max(math.ceil(line.blocks / ROUNDS), SMALLEST_ROUND))
        rows, piece = turn.cut(np.arange(count + 1) * turn.blocks // max(count, 1))
        rounds = (Slices(rows[piece == k], sizes, BFLOAT16) for k in range(count))
        return _Turn(self._exchanges([plan_for(each, link) for each in rounds]), entered)

    def _exchanges(self, plans: list[list[Bucket]]) -> list[Exchange]:
        link, device = self._link, self._placement.device
        needed = max((sum(buffer_bytes(each, link.world_size)) for each in plans), default=0)
        if len(self._memory) < needed:
            self._recent.clear()  # so that the old memory is freed
            self._memory = torch.zeros(needed, dtype=torch.uint8, device=device)
        return [Exchange(buckets, link, device, self._memory) for buckets in plans]
