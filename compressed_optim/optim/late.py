"""``overlap=True``: an exchange goes on between two steps, and the second applies its result.

Gradients from parameters that lag by a step make momentum oscillate. So meanwhile the parameters
stand ahead by a guess at the update that is on its way, which is taken back when that arrives.
"""

from dataclasses import replace

import numpy as np
import torch

from compressed_optim.comm.exchange import Pipeline
from compressed_optim.comm.transport import Transport
from compressed_optim.kernels.tables import Coefficients, Column, Flags, Scalars, Slices
from compressed_optim.optim.live_state import RESIDUAL
from compressed_optim.optim.one_bit import OneBitUpdate, Pack
from compressed_optim.optim.parameters import Floats, Hyperparameters, indices
from compressed_optim.optim.run import Run
from compressed_optim.optim.survey import Survey

LEAD = 1.5  # the guess, in units of what the last update adds to the next


class OverlappedUpdate(OneBitUpdate):
    """Gradients are gone before an owner can average, so it packs its own chunk like the others.

    What that loses is in its residual, and so is back in the average.
    """

    def _link(self) -> Transport:
        return self._run.background().link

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
        run, progress = self._share.kernels, self._run.progress
        residual = self.columns.shaped("residual", RESIDUAL)
        for number in indices(survey.present & ~self._share.holding("late_bits")):
            self._share.states[number]["late_bits"] = torch.zeros_like(bits[number])
        arrival = self.columns.packed("late_bits")
        updating = self.exchange.start(
            lambda b, out: pack(b.everything, out, None),
            lambda b, out, received: run.average(b.owned, residual, out, received),
            lambda b, message: run.store(b.everything, arrival, message),
            chosen=chosen,
        )
        # Counted in advance, so that no figure depends on how far the background has got.
        self._share.peers.bytes_sent += refreshing.payload + unmasking.payload + updating.payload

        def finish() -> None:
            unmasking.advance()
            updating.finish(beside=refreshing)
            unmasking.finish()

        self._run.background().start(finish)
        progress.late_tensors = indices(survey.stepping)
        progress.late_lr, progress.late_decay = (
            values[survey.stepping].tolist() for values in (c.lr, c.decay)
        )


def settle(run: Run, update: OneBitUpdate) -> None:
    """Apply what is owed, and leave nothing ahead. Every rank must call it."""
    if not run.progress.late_tensors:
        return
    hyper = run.hyperparameters()
    _, survey = run.survey(hyper, update.zeros.extras, gradients=False)  # a rank may lack its state
    if survey.stepping.any():
        raise RuntimeError(
            f"rank {run.transport.rank} called synchronize() while another called step(). With "
            "overlap, every rank must call it, and also whatever calls it, such as a "
            "framework's saving or evaluation."
        )
    apply(run, update, survey, hyper)


def apply(run: Run, update: OneBitUpdate, survey: Survey, hyper: Hyperparameters) -> None:
    """Apply the update that has arrived, if one is owed. Every rank must call it.

    Tensors that step in the ``survey`` are left ahead, if their next update is to be late too.
    """
    share, progress = run.share, run.progress
    if not (numbers := progress.late_tensors):
        return
    ones = np.ones(len(share.sizes))
    stepping, lr, decay = np.zeros_like(survey.stepping), ones.copy(), ones.copy()
    stepping[numbers], lr[numbers], decay[numbers] = True, progress.late_lr, progress.late_decay
    owed = replace(survey, stepping=stepping, present=stepping & (share.sizes > 0))
    share.bind(run.state, owed.present)
    if progress.ahead_lr:
        back = -np.pad(progress.ahead_lr, (0, len(ones) - len(progress.ahead_lr)))
        _move(run, update, owed, "update_bits", Scalars(lr=back, decay=ones))
    leading = stepping & survey.stepping & bool(run.options.get("overlap"))
    ahead = LEAD * hyper.beta1 * lr * leading
    _move(run, update, owed, "late_bits", Scalars(lr=lr + ahead, decay=decay))
    progress.ahead_lr = ahead.tolist() if leading.any() else []
    progress.late_tensors, progress.late_lr, progress.late_decay = [], [], []
    for number in indices(share.holding("late_bits") & ~leading):
        update.columns.discard("late_bits", number)


def _move(run: Run, update: OneBitUpdate, owed: Survey, key: str, c: Scalars[Floats]) -> None:
    """Apply the bits that the state has under ``key``, which become its ``update_bits``."""
    share, bits = run.share, update.columns.packed("update_bits")
    parts = [share.states[number][key] for number in indices(owed.present)]
    with update.moving(owed, bits, c) as params:
        if parts:
            whole, message = Slices.whole(share.sizes, owed.present), torch.cat(parts)
            masks = update.zeros.masks()
            share.kernels.apply_update(whole, Coefficients(c), params, bits, message, masks)
