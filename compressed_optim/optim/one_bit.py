"""A step of the live rule in which peers exchange one bit per parameter."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.exchange import Exchange, Pipeline
from compressed_optim.comm.layout import Bucket, plan
from compressed_optim.comm.transport import Transport
from compressed_optim.kernels.interface import Received
from compressed_optim.kernels.tables import Coefficients, Column, Flags, Scalars, Slices
from compressed_optim.optim import live_state, masks, refresh
from compressed_optim.optim.live_state import RESIDUAL
from compressed_optim.optim.noise import noise_ratio
from compressed_optim.optim.parameters import Floats, Hyperparameters, indices
from compressed_optim.optim.run import Run
from compressed_optim.optim.share import Share
from compressed_optim.optim.state_columns import StateColumns
from compressed_optim.optim.survey import Survey
from compressed_optim.optim.zero_gradients import ZeroGradients

Pack = Callable[[Slices, Tensor, Received | None], None]


class OneBitUpdate:
    exchange: Exchange

    def __init__(self, run: Run) -> None:
        self._run, self._share = run, run.share
        self.columns, self.masks = StateColumns(run.share), masks.Masks(run.share)
        self.zeros = ZeroGradients(run, self.columns)
        self.members: Flags = np.zeros(0, np.bool_)

    def step(self, grads: Column, survey: Survey, hyper: Hyperparameters, clip: float) -> None:
        share, run, present = self._share, self._share.kernels, survey.present
        grads = with_zeros(grads, present)
        denominator = self.columns.shaped("denominator", torch.bfloat16)
        if not present.tobytes() == self.members.tobytes() == denominator.held.tobytes():
            self.admit(present, hyper)
            denominator = self.columns.shaped("denominator", torch.bfloat16)
        unmasking = self.zeros.start(grads, survey, self._link())
        variance = self.columns.shaped("exp_avg_sq")
        residual = self.columns.shaped("residual", RESIDUAL)
        floats = self.columns.shaped("update")
        bits = self.columns.packed("update_bits")

        steps = share.read("step", np.int64) + present
        c = live_scalars(share, hyper, present, steps, noise_ratio(share), clip)
        level, shrink, stale = follow_variance(share, survey, c, self.members)
        # Adam divides its whole momentum by today's denominator. While ours lags behind a growing
        # variance, the step shrinks to match; when it catches up at once, the momentum does.
        c = c._replace(
            beta1=c.beta1 * np.where(stale, shrink, 1), lr=c.lr * np.where(stale, 1, shrink)
        )
        table = Coefficients(c)
        refreshing = self.start_refresh(table, grads, variance, denominator, level, stale)
        if stale.any():  # otherwise it travels beside the update, and serves from the next step on
            refreshing.finish()

        def pack(part: Slices, out: Tensor, received: Received | None) -> None:
            run.pack_update(
                part, table, grads, variance, denominator, bits, floats, residual, out, received
            )

        chosen = None if present.tobytes() == self.members.tobytes() else present
        self._send(pack, chosen, refreshing, unmasking, survey, c, table, bits)
        share.write("step", steps, present)
        for number in indices(present & floats.held):
            self.columns.discard("update", number)

    @contextmanager
    def moving(self, survey: Survey, bits: Column, c: Scalars[Floats]) -> Iterator[Column]:
        """The parameters, for ``apply_update`` to change with these bits and scalars."""
        share, groups = self._share, self._run.groups
        if masks.any_in(groups):
            writing = share.writing(survey)
        else:
            writing = share.applying(survey, bits, self.zeros.masks(), c)
        with writing as params, self.masks.holding(groups, params, c.decay):
            yield params

    def applier(
        self, table: Coefficients, params: Column, bits: Column, unmasking: Pipeline
    ) -> Callable[[Bucket, Tensor], None]:
        """An exchange's last stage. It waits for the masks to take in this step's gradients."""
        run, masked = self._share.kernels, self.zeros.masks()

        def apply(bucket: Bucket, message: Tensor) -> None:
            unmasking.finish()
            run.apply_update(bucket.everything, table, params, bits, message, masked)

        return apply

    def admit(self, present: Flags, hyper: Hyperparameters) -> None:
        """Lay out the tensors that have ever had a gradient. Frozen ones cost nothing."""
        share, peers = self._share, self._link()
        members = enter(share, present, hyper)
        if members.tobytes() != self.members.tobytes():
            everything = Slices.whole(share.sizes, members)
            buckets = plan(everything, peers.rank, peers.world_size)
            self.exchange = Exchange(buckets, peers, share.device)
            self._sweep = refresh.Sweep(everything, peers, share.device)
            self.members = members

    def start_refresh(
        self,
        table: Coefficients,
        grads: Column,
        variance: Column,
        denominator: Column,
        level: Floats,
        stale: Flags,
        steps: int = 1,
    ) -> Pipeline:
        """Share the denominators of the stale tensors, and those that so many steps make due."""
        progress, run = self._run.progress, self._share.kernels
        interval = refresh.interval_at(progress.step + 1, self._run.options)
        due, progress.refresh_cursor = self._sweep.advance(
            progress.refresh_cursor, min(steps / interval, 1), stale
        )
        # A tensor that takes several steps to sweep counts as refreshed when the sweep enters it.
        self._share.write("refreshed_sum", level, due.entered)
        return due.exchange.start(
            lambda b, out: run.pack_variance(b.everything, table, grads, variance, out),
            lambda b, out, received: run.average_variance(b.owned, table, received.messages, out),
            lambda b, message: run.store(b.everything, denominator, message),
        )

    def _link(self) -> Transport:
        return self._share.peers

    def _send(
        self,
        pack: Pack,
        chosen: Flags | None,
        refreshing: Pipeline,
        unmasking: Pipeline,
        survey: Survey,
        c: Scalars[Floats],
        table: Coefficients,
        bits: Column,
    ) -> None:
        with self.moving(survey, bits, c) as params:
            updating = self.exchange.start(
                lambda b, out: pack(b.others, out, None),
                lambda b, out, received: pack(b.owned, out, received),
                self.applier(table, params, bits, unmasking),
                chosen=chosen,
            )
            unmasking.advance()
            updating.finish(beside=refreshing)


def enter(share: Share, present: Flags, hyper: Hyperparameters) -> Flags:
    """Give the live rule's state to the tensors that need it, and return all that have it."""
    members: Flags = (present | share.holding("exp_avg_sq")) & (hyper.non_freeze == 0)
    if new := indices(members & ~share.holding("denominator")):
        live_state.enter(share, new, hyper)
    return members


def live_scalars(
    share: Share,
    hyper: Hyperparameters,
    present: Flags,
    steps: np.ndarray,
    ratio: Floats,
    clip: float = 1.0,
) -> Scalars[Floats]:
    variance_scale = 1 / hyper.correction(hyper.beta2, np.maximum(steps, 1))
    return Scalars(
        beta1=hyper.beta1,
        momentum_gain=(1 - hyper.beta1) * clip,
        # A tensor that sits out this step may still be refreshed, from its variance as it is.
        beta2=np.where(present, hyper.beta2, 1.0),
        variance_gain=(1 - hyper.beta2) * clip**2 / ratio * present,
        variance_scale=variance_scale,
        share=variance_scale / share.peers.world_size,
        eps=hyper.eps * (1 - hyper.eps_inside_sqrt),
        inner_eps=hyper.eps * hyper.eps_inside_sqrt,
        decay=1 - hyper.lr * hyper.weight_decay,
        lr=hyper.lr,
    )


def follow_variance(
    share: Share, survey: Survey, c: Scalars[Floats], members: Flags
) -> tuple[Floats, Floats, Flags]:
    """Each tensor's sum of corrected variances, the root of how far that has outgrown the
    denominator (inverted), and whether that is too far to wait for the sweep.

    The sums follow from the survey, with no pass over memory.
    """
    squares = np.where(survey.present, survey.sum_of_squares, 0)
    total = c.beta2 * share.read("variance_sum") + c.variance_gain * squares
    share.write("variance_sum", total, members)
    level = total * c.variance_scale
    refreshed = share.read("refreshed_sum") + share.sizes * (c.eps**2 + c.inner_eps)
    stale = survey.present & (level > refresh.STALE_FACTOR * refreshed)
    shrink = np.sqrt(np.divide(refreshed, level, np.ones_like(level), where=level > refreshed))
    return level, shrink, stale


def with_zeros(grads: Column, present: Flags) -> Column:
    """``grads``, with zeros for those that only other ranks have."""
    if not (missing := indices(present & ~grads.held)):
        return grads
    zeros = torch.zeros(int(grads.sizes[missing].max()), dtype=grads.dtype, device=grads.device)
    tensors = list(grads.tensors)
    for number in missing:
        tensors[number] = zeros[: int(grads.sizes[number])]
    return Column(tensors, grads.sizes, grads.dtype, grads.device, grads.accepts)
