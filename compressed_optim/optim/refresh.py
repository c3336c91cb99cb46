"""Keeps the shared denominator near the root of the ranks' mean variance."""

import math

import numpy as np

from compressed_optim.comm.exchange import Exchange, Pipeline
from compressed_optim.comm.layout import Line, plan
from compressed_optim.comm.transport import Transport
from compressed_optim.kernels.interface import Kernels
from compressed_optim.kernels.tables import Coefficients, Column, Flags, Slices
from compressed_optim.kernels.wire import BFLOAT16

LONGEST_INTERVAL = 128
STEPS_PER_INTERVAL = 8  # variances change fastest early in a run
STALE_FACTOR = 2.0


def interval_at(step: int) -> int:
    return min(LONGEST_INTERVAL, max(1, step // STEPS_PER_INTERVAL))


def sweep(line: Line, cursor: float, interval: int) -> tuple[Slices, float]:
    """This step's share of a sweep that takes ``interval`` steps, and the next cursor in [0, 1)."""
    end = cursor + 1 / interval
    first, last = math.floor(cursor * line.blocks), math.floor(end * line.blocks)
    wrapped = min(max(last - line.blocks, 0), first)
    rows, piece = line.cut(np.array([0, wrapped, first, min(last, line.blocks)]))
    return Slices(rows[piece != 1], line.slices.sizes, BFLOAT16), end % 1


def with_whole_tensors(slices: Slices, chosen: Flags) -> Slices:
    """``slices``, widened to all of each chosen tensor."""
    whole = Slices.whole(slices.sizes, chosen, BFLOAT16)
    rows = np.concatenate([slices.only(~chosen).rows, whole.rows])
    return Slices(rows[np.argsort(rows[:, 0], kind="stable")], slices.sizes, BFLOAT16)


def start_refresh(
    slices: Slices,
    table: Coefficients,
    grads: Column,
    variance: Column,
    denominator: Column,
    kernels: Kernels,
    transport: Transport,
) -> Pipeline:
    """Send the variances that this step will leave. Denominators change when it finishes."""
    layout = plan(slices, transport.rank, transport.world_size)
    return Exchange(layout, transport, grads.device).start(
        lambda part, out: kernels.pack_variance(part, table, grads, variance, out),
        lambda part, received, out: kernels.average_variance(part, table, received, out),
        lambda part, message: kernels.store_denominator(part, denominator, message),
    )
