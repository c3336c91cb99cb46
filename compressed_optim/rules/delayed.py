"""``overlap=True``: an exchange goes on between two steps, and the second applies its result.

Gradients from parameters that lag by a step make momentum oscillate. So meanwhile the parameters
stand ahead by a guess at the update that is on its way, which is taken back when that arrives.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import torch

from compressed_optim.comm.pipeline import Collectives, Pipeline
from compressed_optim.comm.transports.base import Transport
from compressed_optim.kernels.tables import (
    Coefficients,
    Flags,
    Floats,
    Scalars,
    Slices,
    TensorList,
    indices,
)
from compressed_optim.params.placement import Placement
from compressed_optim.rules.adam import Hyperparameters
from compressed_optim.rules.grad_stats import GradStats
from compressed_optim.rules.moments import PENDING, PENDING_TENSORS
from compressed_optim.rules.one_bit import OneBitOptions, OneBitProgress, OneBitRule, Pack
from compressed_optim.rules.options import Flag, option
from compressed_optim.rules.spec import Entry, Snapshot

LEAD = 1.5  # the guess, in units of what the last update adds to the next
LONGER_WARM_UP = 100  # steps. A delay stalls a run whose learning rate is still rising.


class DelayedOptions(OneBitOptions):
    overlap: Flag = option(
        False, "Exchange during the next forward and backward passes, and delay each update a step"
    )

    @property
    def exact_steps(self) -> int:
        return LONGER_WARM_UP if self.overlap and self.freeze_step is None else super().exact_steps


@dataclass
class DelayedProgress(OneBitProgress):
    SAVED_AS: ClassVar = OneBitProgress.SAVED_AS | {
        "pending": PENDING_TENSORS,
        "pending_lr": "late_lr",
        "pending_decay": "late_decay",
    }

    pending: list[int] = field(default_factory=list)  # the tensors whose update is on its way
    pending_lr: list[float] = field(default_factory=list)  # at these learning rates
    pending_decay: list[float] = field(default_factory=list)  # and after these decays
    ahead_lr: list[float] = field(default_factory=list)  # by tensor, of the guess to take back


class DelayedRule(OneBitRule):
    """Without ``overlap``, all it adds is to apply an update that a checkpoint left pending."""

    options: DelayedOptions
    progress: DelayedProgress
    state_spec = {PENDING: Entry("bits", "replicated", "sometimes")}

    def setup(self) -> None:
        super().setup()
        wanted = getattr(self.options, "overlap", False)
        self._overlaps = wanted and self.can_compress(self.placement)

    def connect(self) -> None:
        _ = self.link  # now, for its errors

    @property
    def link(self) -> Transport:
        return self.replicas.background.link if self._overlaps else self.replicas

    def step(
        self, grads: TensorList, stats: GradStats, hyper: Hyperparameters, max_norm: float
    ) -> Collectives:
        self.apply_pending(stats, hyper)
        yield from super().step(grads, stats, hyper, max_norm)

    def send_update(
        self,
        pack: Pack,
        beside: Pipeline,
        stats: GradStats,
        c: Scalars[Floats],
        table: Coefficients,
    ) -> Collectives:
        """Gradients are gone before an owner can average, so it packs its own chunk too.

        What that loses is in its residual, and so is back in the average.
        """
        if not self._overlaps:
            yield from super().send_update(pack, beside, stats, c, table)
            return
        kernels, progress = self.kernels, self.progress
        self.state.create(PENDING, stats.present)
        residual, arrival = self.state.tensors("residual"), self.state.tensors(PENDING)
        travelling = beside + self.exchange.start(
            lambda b, out: pack(b.everything, out, None),
            lambda b, out, received: kernels.average(b.owned, residual, out, received),
            lambda b, message: kernels.store(b.everything, arrival, message),
            chosen=stats.present,
        )
        # Counted in advance, so that no figure depends on how far the background has got.
        self.replicas.bytes_sent += travelling.payload
        self.replicas.background.start(iter(travelling))
        progress.pending = indices(stats.stepping)
        progress.pending_lr = c.lr[stats.stepping].tolist()
        progress.pending_decay = c.decay[stats.stepping].tolist()

    def apply_pending(self, stats: GradStats, hyper: Hyperparameters) -> None:
        """Tensors that are stepping are left ahead, if their next update is to be delayed too."""
        progress, ones = self.progress, np.ones(len(stats.stepping))
        super().update_host_copy()  # with what has arrived since the last step
        if not (numbers := progress.pending):
            return
        pending, lr, decay = np.zeros_like(stats.stepping), ones.copy(), ones.copy()
        pending[numbers] = True
        lr[numbers], decay[numbers] = progress.pending_lr, progress.pending_decay
        if progress.ahead_lr:
            back = -np.pad(progress.ahead_lr, (0, len(ones) - len(progress.ahead_lr)))
            self._move(pending, "update_bits", Scalars(lr=back, decay=ones))
        leading = pending & stats.stepping & self._overlaps
        ahead = LEAD * hyper.beta1 * lr * leading
        self._move(pending, PENDING, Scalars(lr=lr + ahead, decay=decay))
        progress.ahead_lr = ahead.tolist() if leading.any() else []
        progress.pending, progress.pending_lr, progress.pending_decay = [], [], []
        self.state.discard(PENDING, self.state.holding(PENDING) & ~leading)

    def _move(self, chosen: Flags, key: str, c: Scalars[Floats]) -> None:
        """Apply the bits that the state has under ``key``, which become its ``update_bits``."""
        slices = Slices.whole(self.placement.sizes, chosen)
        with self.moving(chosen, c) as params:
            if parts := [self.state[number][key] for number in slices.tensor.tolist()]:
                bits, masks = self.state.tensors("update_bits"), self.zeros.masks()
                table, message = Coefficients(c), torch.cat(parts)
                self.kernels.apply_update(slices, table, params, bits, message, masks)

    def needs_flush(self, *, has_stepped: bool) -> bool:
        return bool(self.progress.pending)

    def flush(self, stats: GradStats, hyper: Hyperparameters) -> Collectives:
        if self.progress.pending and stats.stepping.any():
            raise RuntimeError(
                f"rank {self.placement.world.rank} called synchronize() while another called "
                "step(). With overlap, every rank must call it, and also whatever calls it, such "
                "as a framework's saving or evaluation."
            )
        self.apply_pending(stats, hyper)
        yield from ()

    def update_host_copy(self) -> None:
        if not self.progress.pending:  # or the state may be changing
            super().update_host_copy()

    def cancel_pending(self, numbers: Collection[int]) -> None:
        progress = self.progress
        for place, number in enumerate(progress.pending):
            if number in numbers:
                progress.pending_lr[place], progress.pending_decay[place] = 0.0, 1.0
                if number < len(progress.ahead_lr):
                    progress.ahead_lr[number] = 0.0

    @property
    def needs_its_weights(self) -> bool:
        return super().needs_its_weights or bool(self.progress.pending)

    def adopt(self, saved: Snapshot, placement: Placement) -> None:
        sizes = saved.sizes(placement.parameters.sizes)
        for number in saved.header.get(PENDING_TENSORS, ()):
            if sizes[number] and PENDING not in saved.states.get(number, ()):
                raise ValueError(
                    f"the saved state of {placement.parameters.labels[number]} lacks {PENDING}, "
                    "its pending update. torch's set_state_dict drops the state of a frozen "
                    "parameter, so call synchronize() before you freeze one and save."
                )
        super().adopt(saved, placement)
