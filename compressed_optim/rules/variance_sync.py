"""Keeps the denominator that all replicas divide by close to their mean variance."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from compressed_optim.comm.buckets import Line, plan
from compressed_optim.comm.exchange import Exchange
from compressed_optim.comm.pipeline import Pipeline
from compressed_optim.comm.transports.base import Transport
from compressed_optim.kernels.tables import Coefficients, Flags, Floats, Scalars, Slices, TensorList
from compressed_optim.kernels.wire import BFLOAT16
from compressed_optim.params.placement import Placement
from compressed_optim.rules.spec import Entry
from compressed_optim.rules.state import State

LONGEST_INTERVAL = 128
STALE_FACTOR = 2.0  # a tensor whose variance has grown this much cannot wait for its turn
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
    exchange: Exchange
    entered: Flags  # the tensors whose first block it covers


class VarianceSync:
    """Goes round all the blocks once per interval, so that each step sends an equal part."""

    def __init__(
        self, everything: Slices, link: Transport, placement: Placement, state: State
    ) -> None:
        self._line, self._link = Line(everything), link
        self._placement, self._state = placement, state
        # Once the interval stops growing, the same turns come round again.
        self._recent: dict[tuple[int, int], _Turn] = {}
        self._fraction = 0.0
        self._memory: Tensor | None = None  # which they take turns to use

    def start(
        self, cursor: float, fraction: float, growth: Growth, table: Coefficients, grads: TensorList
    ) -> Pipeline:
        """Sync all stale tensors, and this fraction of the blocks from the cursor, in [0, 1)."""
        kernels, turn = self._placement.kernels, self._turn(cursor, fraction, growth.stale)
        variance, denominator = map(self._state.tensors, ("exp_avg_sq", "denominator"))
        # A tensor that takes several steps counts as synced from the first.
        self._state.write(SYNCED_SUM, growth.level, turn.entered)
        return turn.exchange.start(
            lambda b, out: kernels.pack_variance(b.everything, table, grads, variance, out),
            lambda b, out, received: kernels.average_variance(
                b.owned, table, received.messages, out
            ),
            lambda b, message: kernels.store(b.everything, denominator, message),
        )

    def _turn(self, cursor: float, fraction: float, stale: Flags) -> _Turn:
        first, last = (math.floor(at * self._line.blocks) for at in (cursor, cursor + fraction))
        if fraction != self._fraction:
            self._fraction, self._recent, self._memory = fraction, {}, None
        if stale.any():
            return self._plan(first, last, stale)
        if (first, last) not in self._recent:
            if len(self._recent) > LONGEST_INTERVAL:
                del self._recent[next(iter(self._recent))]
            self._recent[first, last] = self._plan(first, last, stale)
            self._memory = self._recent[first, last].exchange.memory
        return self._recent[first, last]

    def _plan(self, first: int, last: int, stale: Flags) -> _Turn:
        line, sizes, link = self._line, self._line.slices.sizes, self._link
        wrapped = min(max(last - line.blocks, 0), first)
        rows, piece = line.cut(np.array([0, wrapped, first, min(last, line.blocks)]))
        due = rows[(piece != 1) & ~stale[rows[:, 0]]]
        rows = np.concatenate([due, Slices.whole(sizes, stale).rows])
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
        entered = np.zeros_like(stale)
        entered[rows[rows[:, 1] == 0, 0]] = True
        buckets = plan(Slices(rows, sizes, BFLOAT16), link.rank, link.world_size)
        return _Turn(Exchange(buckets, link, self._placement.device, self._memory), entered)
