"""Decides which shared denominators to refresh in each step."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.exchange import Exchange
from compressed_optim.comm.layout import Line, plan
from compressed_optim.comm.transport import Transport
from compressed_optim.kernels.tables import Flags, Slices
from compressed_optim.kernels.wire import BFLOAT16

LONGEST_INTERVAL = 128
STEPS_PER_INTERVAL = 8  # variances change fastest early in a run
STALE_FACTOR = 2.0  # a tensor whose variance has grown this much cannot wait for the sweep


def interval_at(step: int, options: dict[str, Any]) -> int:
    growing = max(1, step // options.get("var_update_scaler", STEPS_PER_INTERVAL))
    return int(options["refresh_interval"] or min(LONGEST_INTERVAL, growing))


class Refresh(NamedTuple):
    exchange: Exchange
    entered: Flags  # the tensors whose first block it covers


class Sweep:
    """Goes round all the blocks once per interval, so that each step sends an equal share."""

    def __init__(self, everything: Slices, transport: Transport, device: torch.device) -> None:
        self._line, self._transport, self._device = Line(everything), transport, device
        # Once the interval stops growing, the same shares come round again.
        self._recent: dict[tuple[int, int], Refresh] = {}
        self._fraction = 0.0
        self._memory: Tensor | None = None  # which they take turns to use

    def advance(self, cursor: float, fraction: float, stale: Flags) -> tuple[Refresh, float]:
        """This fraction of the blocks and all stale tensors; and the next cursor, in [0, 1)."""
        end = cursor + fraction
        share = math.floor(cursor * self._line.blocks), math.floor(end * self._line.blocks)
        if fraction != self._fraction:
            self._fraction, self._recent, self._memory = fraction, {}, None
        if stale.any():
            return self._plan(*share, stale), end % 1
        if share not in self._recent:
            if len(self._recent) > LONGEST_INTERVAL:
                del self._recent[next(iter(self._recent))]
            self._recent[share] = self._plan(*share, stale)
            self._memory = self._recent[share].exchange.memory
        return self._recent[share], end % 1

    def _plan(self, first: int, last: int, stale: Flags) -> Refresh:
        line, sizes = self._line, self._line.slices.sizes
        wrapped = min(max(last - line.blocks, 0), first)
        rows, piece = line.cut(np.array([0, wrapped, first, min(last, line.blocks)]))
        swept = rows[(piece != 1) & ~stale[rows[:, 0]]]
        rows = np.concatenate([swept, Slices.whole(sizes, stale).rows])
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
        entered = np.zeros_like(stale)
        entered[rows[rows[:, 1] == 0, 0]] = True
        slices = Slices(rows, sizes, BFLOAT16)
        buckets = plan(slices, self._transport.rank, self._transport.world_size)
        return Refresh(Exchange(buckets, self._transport, self._device, self._memory), entered)
