"""The first pass of every step: one small all-reduce that tells all ranks about the gradients.

Reading its result is the one place where a step waits for a GPU.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from torch import Tensor

from compressed_optim.comm.transports.base import Done
from compressed_optim.kernels.interface import SKETCH
from compressed_optim.kernels.tables import Flags, TensorList, upload
from compressed_optim.params.placement import Placement
from compressed_optim.rules.grad_stats import GradStats

# The message has a row per tensor, which starts with its sketch, and then the rows of flags.
_SQUARES, _POWER, _HELD, _WIDTH = range(SKETCH, SKETCH + 4)


def grad_stats(
    grads: TensorList,
    placement: Placement,
    *,
    seed: int = 0,
    held: Flags | None = None,
    extras: Tensor | None = None,
    flags: Sequence[float] = (),
    other_squares: float = 0.0,
    overflowed: bool = False,
    local: bool = False,
    meanwhile: Callable[[], None] = lambda: None,
) -> GradStats:
    """What all ranks know of their gradients. Every rank must call it, and nothing is changed.

    Args:
        grads: This rank's shards of its replica's gradients.
        seed: Chooses the signs of the sketches. It must be the same on all ranks.
        held: The tensors of which this rank has a gradient, if not those of ``grads``.
        extras: A row of floats for each tensor, to be averaged too.
        flags: More floats, likewise.
        other_squares: The squared norm of any other gradients that count in the norm.
        overflowed: Count the gradients as not finite, whatever they hold.
        local: Ask no other replica.
        meanwhile: Work for the host, before it waits.
    """
    index, shards = placement.shard
    held = grads.held if held is None else held
    sketches = placement.kernels.statistics(grads, seed * shards + index)  # signs for each shard
    message = _message(sketches, held, extras, [other_squares, *flags])
    if overflowed:
        message[int(held.argmax()), _SQUARES] = np.inf
    travelling = Done() if local else placement.replicas.all_reduce(message)
    with suppress(TypeError, ValueError):  # the step raises it again, with no message on its way
        meanwhile()
    travelling.wait()
    sums = placement.shards.stack(message).cpu().numpy().astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        means = sums / (1 if local else placement.replicas.world_size)
        rows = means[:, : len(held), :_WIDTH]
        cells = means[:, len(held) :, :_WIDTH].reshape(shards, -1).tolist()
        power = (rows[:, :, :SKETCH] ** 2).sum(axis=2)
        stepping = np.asarray(rows[:, :, _HELD].any(axis=0))
        return GradStats(
            local=local,
            stepping=stepping,
            finite=np.asarray(np.isfinite(rows).all(axis=(0, 2))),
            squared_norms=power.sum(axis=0),
            own_squared_norms=rows[:, :, _SQUARES].sum(axis=0),
            other_squares=sum(row[0] for row in cells) / shards,
            extras=means[:, : len(held), _WIDTH:],
            flags=[row[1 : 1 + len(flags)] for row in cells],
            present=stepping & (placement.sizes > 0),
            sum_of_squares=rows[index, :, _SQUARES],
            local_power=rows[index, :, _POWER],
            mean_power=power[index],
        )


def _message(sketches: Tensor, held: Flags, extras: Tensor | None, cells: list[float]) -> Tensor:
    count, cells = len(held), cells + [0.0] * (-len(cells) % _WIDTH)
    width = _WIDTH + (0 if extras is None else extras.shape[1])
    known = np.zeros((count + len(cells) // _WIDTH, width), np.float32)
    known[:count, _HELD], known[count:, :_WIDTH] = held, np.reshape(cells, (-1, _WIDTH))
    if sketches.is_cpu:  # where NumPy's few operations cost a fraction of torch's
        known[:count, :_POWER] = rows = sketches.numpy()
        with np.errstate(over="ignore", invalid="ignore"):
            known[:count, _POWER] = np.square(rows[:, :SKETCH], dtype=np.float64).sum(axis=1)
        if extras is not None:
            known[:count, _WIDTH:] = extras.numpy()
    message = upload(known, sketches.device)
    if not sketches.is_cpu:
        message[:count, :_POWER] = sketches
        message[:count, _POWER] = sketches[:, :SKETCH].double().square_().sum(dim=1)
        if extras is not None:
            message[:count, _WIDTH:] = extras
    return message
