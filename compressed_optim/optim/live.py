"""The live rule: one bit per parameter, under a variance that keeps adapting.

docs/algorithm.md gives the mathematics and the reasons.
"""

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.exchange import Exchange
from compressed_optim.comm.layout import plan
from compressed_optim.kernels.interface import Received
from compressed_optim.kernels.tables import Coefficients, Column, Flags, Scalars, Slices
from compressed_optim.optim import live_state, refresh
from compressed_optim.optim.live_state import RESIDUAL
from compressed_optim.optim.parameters import Floats, Hyperparameters, indices
from compressed_optim.optim.progress import Progress
from compressed_optim.optim.share import Share
from compressed_optim.optim.state_columns import StateColumns
from compressed_optim.optim.survey import Survey, clip_factor


class LiveRule:
    def __init__(self, share: Share, refresh_interval: int | None) -> None:
        self._share, self._refresh_interval = share, refresh_interval
        self._columns = StateColumns(share)
        self._members: Flags = np.zeros(0, np.bool_)

    def step(
        self,
        grads: Column,
        survey: Survey,
        noise_ratio: Floats,
        hyper: Hyperparameters,
        max_norm: float,
        progress: Progress,
    ) -> None:
        share, run, present = self._share, self._share.kernels, survey.present
        self._admit(present, hyper)
        grads = _with_zeros(grads, present)
        variance = self._columns.shaped("exp_avg_sq")
        denominator = self._columns.shaped("denominator", torch.bfloat16)
        residual = self._columns.shaped("residual", RESIDUAL)
        floats = self._columns.shaped("update")
        bits = self._columns.packed("update_bits")

        steps = share.read("step", np.int64) + present
        scalars = _scalars(survey, noise_ratio, hyper, max_norm, steps, share.peers.world_size)
        due, urgent, scalars = self._follow_variance(survey, scalars, progress)
        table = Coefficients(scalars)
        refreshing = due.start(
            lambda b, out: run.pack_variance(b.everything, table, grads, variance, out),
            lambda b, out, received: run.average_variance(b.owned, table, received.messages, out),
            lambda b, message: run.store(b.everything, denominator, message),
        )
        if urgent:  # otherwise it travels beside the update, and serves from the next step on
            refreshing.finish()

        def pack(part: Slices, out: Tensor, received: Received | None = None) -> None:
            run.pack_update(
                part, table, grads, variance, denominator, bits, floats, residual, out, received
            )

        with share.applying(survey, bits, scalars) as params:
            updating = self._exchange.start(
                lambda b, out: pack(b.others, out),
                lambda b, out, received: pack(b.owned, out, received),
                lambda b, message: run.apply_update(b.everything, table, params, bits, message),
                chosen=None if present.tobytes() == self._members.tobytes() else present,
            )
            refreshing.advance()
            updating.finish()
            refreshing.finish()
        share.write("step", steps, present)
        for number in indices(present & floats.held):
            self._columns.discard("update", number)

    def _admit(self, present: Flags, hyper: Hyperparameters) -> None:
        """Lay out the tensors that have ever had a gradient. Frozen ones cost nothing."""
        share, peers = self._share, self._share.peers
        members = present | share.holding("exp_avg_sq")
        new = indices(members & ~share.holding("denominator"))
        if not new and members.tobytes() == self._members.tobytes():
            return
        for n in new:
            live_state.enter(share, n, hyper.beta1[n], hyper.beta2[n], hyper.eps[n])
        everything = Slices.whole(share.sizes, members)
        buckets = plan(everything, peers.rank, peers.world_size)
        self._exchange = Exchange(buckets, peers, share.device)
        self._sweep = refresh.Sweep(everything, peers, share.device)
        self._members = members

    def _follow_variance(
        self, survey: Survey, c: Scalars[Floats], progress: Progress
    ) -> tuple[Exchange, bool, Scalars[Floats]]:
        """What to refresh, whether this step must wait for it, and the scalars to go with that."""
        share = self._share
        # The sum of the ranks' mean variance follows from the survey, with no pass over memory.
        total = c.beta2 * share.read("variance_sum") + c.variance_gain * survey.sum_of_squares
        share.write("variance_sum", total, self._members)
        level = total * c.variance_scale
        refreshed = share.read("refreshed_sum") + share.sizes * c.eps**2
        stale = survey.present & (level > refresh.STALE_FACTOR * refreshed)
        # Adam divides its whole momentum by today's denominator. While ours lags behind a growing
        # variance, the step shrinks to match; when it catches up at once, the momentum does.
        shrink = np.sqrt(np.divide(refreshed, level, np.ones_like(level), where=level > refreshed))
        c = c._replace(
            beta1=c.beta1 * np.where(stale, shrink, 1), lr=c.lr * np.where(stale, 1, shrink)
        )

        interval = self._refresh_interval or refresh.interval_at(progress.step + 1)
        due, progress.refresh_cursor = self._sweep.advance(progress.refresh_cursor, interval, stale)
        # A tensor that takes several steps to sweep counts as refreshed when the sweep enters it.
        share.write("refreshed_sum", level, due.entered)
        return due.exchange, bool(stale.any()), c


def _scalars(
    survey: Survey,
    noise_ratio: Floats,
    hyper: Hyperparameters,
    max_norm: float,
    steps: np.ndarray,
    world_size: int,
) -> Scalars[Floats]:
    clip = clip_factor(survey.squared_norm, max_norm)
    variance_scale = 1 / (1 - hyper.beta2 ** np.maximum(steps, 1))
    return Scalars(
        beta1=hyper.beta1,
        momentum_gain=(1 - hyper.beta1) * clip,
        # A tensor that sits out this step may still be refreshed, from its variance as it is.
        beta2=np.where(survey.present, hyper.beta2, 1.0),
        variance_gain=(1 - hyper.beta2) * clip**2 / noise_ratio,
        variance_scale=variance_scale,
        share=variance_scale / world_size,
        eps=hyper.eps,
        decay=1 - hyper.lr * hyper.weight_decay,
        lr=hyper.lr,
    )


def _with_zeros(grads: Column, present: Flags) -> Column:
    """``grads``, with zeros for those that only other ranks have."""
    if not (missing := indices(present & ~grads.held)):
        return grads
    zeros = torch.zeros(int(grads.sizes[missing].max()), dtype=grads.dtype, device=grads.device)
    tensors = list(grads.tensors)
    for number in missing:
        tensors[number] = zeros[: int(grads.sizes[number])]
    return Column(tensors, grads.sizes, grads.dtype, grads.device)
