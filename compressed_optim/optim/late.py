"""``overlap=True``: an exchange goes on between two steps, and the second applies its result."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.exchange import Exchange, Pipeline
from compressed_optim.comm.transport import Transport
from compressed_optim.kernels.tables import Coefficients, Column, Flags, Scalars, Slices
from compressed_optim.optim.live_state import RESIDUAL
from compressed_optim.optim.one_bit import OneBitUpdate, Pack
from compressed_optim.optim.parameters import Floats, indices
from compressed_optim.optim.run import Run
from compressed_optim.optim.survey import Survey


class OverlappedUpdate(OneBitUpdate):
    """Gradients are gone before an owner can average, so it packs its own chunk like the others.

    What that loses is in its residual, and so is back in the average.
    """

    def _link(self) -> Transport:
        return self._run.background().link

    def _count(self, exchange: Exchange) -> None:
        """In advance, so that no figure depends on how far the background has got."""
        peers, chunks = self._share.peers, sum(bucket.chunk_bytes for bucket in exchange.buckets)
        peers.bytes_sent += 2 * (peers.world_size - 1) * chunks

    def _send(
        self,
        pack: Pack,
        chosen: Flags | None,
        refreshing: Pipeline,
        survey: Survey,
        c: Scalars[Floats],
        table: Coefficients,
        bits: Column,
    ) -> None:
        run, progress = self._share.kernels, self._run.progress
        residual = self.columns.shaped("residual", RESIDUAL)
        self._count(self.exchange)
        updating = self.exchange.start(
            lambda b, out: pack(b.everything, out, None),
            lambda b, out, received: run.average(b.owned, residual, out, received),
            lambda b, message: run.store(b.everything, bits, message),
            chosen=chosen,
        )

        def finish() -> None:
            refreshing.advance()
            updating.finish()
            refreshing.finish()

        self._run.background().start(finish)
        progress.late_tensors = indices(survey.stepping)
        progress.late_lr, progress.late_decay = (
            values[survey.stepping].tolist() for values in (c.lr, c.decay)
        )


def apply(run: Run, update: OneBitUpdate, survey: Survey) -> None:
    """Move the parameters by the update that has arrived, if one is owed. All ranks must call it."""
    share, progress = run.share, run.progress
    if not (numbers := progress.late_tensors):
        return
    stepping, lr, decay = np.zeros_like(survey.stepping), *np.ones((2, len(share.sizes)))
    stepping[numbers], lr[numbers], decay[numbers] = True, progress.late_lr, progress.late_decay
    owed = replace(survey, stepping=stepping, present=stepping & (share.sizes > 0))
    share.bind(run.state, owed.present)
    bits, c = update.columns.packed("update_bits"), Scalars(lr=lr, decay=decay)
    parts: list[Tensor] = [bits[number] for number in indices(owed.present)]
    with update.moving(owed, bits, c) as params:
        if parts:
            whole = Slices.whole(share.sizes, owed.present)
            share.kernels.apply_update(whole, Coefficients(c), params, bits, torch.cat(parts))
    progress.late_tensors, progress.late_lr, progress.late_decay = [], [], []
