"""Local steps: each peer follows its own momentum, and an exchange averages where they got to."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compressed_optim.kernels.interface import Received
from compressed_optim.kernels.tables import Coefficients, Column, Flags, Scalars, Slices, upload
from compressed_optim.optim import masks, one_bit
from compressed_optim.optim.live_state import RESIDUAL, clear_masked
from compressed_optim.optim.noise import noise_ratio, update_noise_ratio
from compressed_optim.optim.parameters import Floats, Hyperparameters, indices
from compressed_optim.optim.run import Run
from compressed_optim.optim.survey import Survey


def steps_per_exchange(step: int, options: dict[str, Any]) -> int:
    start = max(options["var_freeze_step"], options["freeze_step"])
    doublings = max(step - start - 1, 0) // options["local_step_scaler"]
    most: int = options["local_step_clipper"]
    return min(1 << min(doublings, most.bit_length()), most)


class LocalUpdate:
    """A *window* is the steps between two exchanges. Its *anchor* is where all peers began it."""

    def __init__(self, run: Run, shared: one_bit.OneBitUpdate) -> None:
        self._run, self._share = run, run.share
        self._shared, self._columns = shared, shared.columns

    def extras(self, grads: Column) -> Tensor:
        """For the survey that ends a window: what this peer did to each tensor during it."""
        share = self._share
        share.bind(self._run.state, np.zeros(len(share.sizes), np.bool_))
        # Divided, so that the sum over peers cannot overflow.
        variance = share.read("variance_sum") / share.peers.world_size
        rows = np.stack([share.read("local_steps"), variance], axis=1)
        own = upload(rows.astype(np.float32), share.device)
        return torch.cat([own, self._shared.zeros.extras(grads)], dim=1)

    def step(self, grads: Column, survey: Survey, hyper: Hyperparameters, clip: float) -> None:
        self._prepare(survey.present, hyper)
        with self._share.writing(survey, fused=not masks.any_in(self._run.groups)) as params:
            self._advance(params, grads, survey, hyper, clip)

    def step_and_exchange(
        self, grads: Column, survey: Survey, hyper: Hyperparameters, clip: float
    ) -> None:
        moved = self._catch_up(survey, hyper)
        window = self._run.progress.local_steps + 1
        with self._share.writing(moved) as params:
            self._advance(params, grads, survey, hyper, clip)
            self._exchange(params, moved, hyper)
        update_noise_ratio(self._share, survey, window)

    def exchange(self, survey: Survey, hyper: Hyperparameters) -> None:
        moved = self._catch_up(survey, hyper)
        with self._share.writing(moved) as params:
            self._exchange(params, moved, hyper)

    def _catch_up(self, survey: Survey, hyper: Hyperparameters) -> Survey:
        """Make peers agree on each tensor's counts. Returns a survey of all that moved anywhere."""
        share = self._share
        stepping = survey.stepping | survey.extras[:, :, 0].any(axis=0)
        moved = replace(survey, stepping=stepping, present=stepping & (share.sizes > 0))
        share.bind(self._run.state, moved.present)
        members = self._prepare(moved.present, hyper)
        steps, variance = survey.extras[share.local_rank, :, :2].T
        common = share.read("step", np.int64) - share.read("local_steps", np.int64)
        share.write("step", common + np.ceil(steps).astype(np.int64), members)
        share.write("variance_sum", variance * share.peers.world_size, members)
        return moved

    def _prepare(self, present: Flags, hyper: Hyperparameters) -> Flags:
        """Give tensors a momentum of their own, and an anchor. Returns all that have them."""
        share = self._share
        members = one_bit.enter(share, present, hyper)
        from_bits = members & ~share.holding("update")
        for number in indices(from_bits):
            share.states[number]["update"] = share.zeros(number)
        if from_bits.any():
            bits = torch.cat([share.states[n]["update_bits"] for n in indices(from_bits)])
            update = self._columns.shaped("update")
            share.kernels.unpack(Slices.whole(share.sizes, from_bits), update, bits)
            for number in indices(from_bits):
                clear_masked(update[number], share.states[number])
        new = members & ~share.holding("anchor")
        for number in indices(new):
            share.states[number]["anchor"] = share.zeros(number)
        # Not where the last exchange left them, because the user may have changed them since.
        unanchored = new if self._run.progress.local_steps else members
        if unanchored.any():
            _copy(self._columns.shaped("anchor"), share.reading(unanchored), unanchored)
        return members

    def _advance(
        self, params: Column, grads: Column, survey: Survey, hyper: Hyperparameters, clip: float
    ) -> None:
        share, present, progress = self._share, survey.present, self._run.progress
        steps = share.read("step", np.int64) + present
        c = one_bit.live_scalars(share, hyper, present, steps, noise_ratio(share), clip)
        _, shrink, _ = one_bit.follow_variance(share, survey, c, present)
        # A tensor that has never been refreshed has only this peer's variance to go by.
        alone = share.read("refreshed_sum") == 0
        c = c._replace(
            share=np.where(alone, c.variance_scale, c.share),
            lr=c.lr * np.where(alone, 1, shrink),
        )
        with self._shared.masks.holding(self._run.groups, params, c.decay):
            share.kernels.local_step(
                Slices.whole(share.sizes, present),
                Coefficients(c),
                params,
                one_bit.with_zeros(grads, present),
                self._columns.shaped("exp_avg_sq"),
                self._columns.shaped("denominator", torch.bfloat16),
                self._columns.shaped("update"),
            )
        share.write("step", steps, present)
        share.write("local_steps", share.read("local_steps", np.int64) + 1, present)
        rate, decay = self._window()
        progress.window_lr, progress.window_decay = (
            (rate + hyper.lr).tolist(),
            (decay * c.decay).tolist(),
        )
        progress.local_steps += 1

    def _exchange(self, params: Column, moved: Survey, hyper: Hyperparameters) -> None:
        share, run, shared = self._share, self._share.kernels, self._shared
        progress, nothing = self._run.progress, np.zeros_like(moved.present)
        shared.admit(moved.present, hyper)
        steps = share.read("step", np.int64)
        c = one_bit.live_scalars(share, hyper, nothing, steps, np.ones(len(steps)))
        level, _, stale = one_bit.follow_variance(share, moved, c, shared.members)
        no_grads = Column([None] * len(steps), share.sizes, torch.float32, share.device)
        unmasking = shared.zeros.start(no_grads, moved, share.peers)
        refreshing = shared.start_refresh(
            Coefficients(c),
            no_grads,
            self._columns.shaped("exp_avg_sq"),
            self._columns.shaped("denominator", torch.bfloat16),
            level,
            stale,
            progress.local_steps,
        )

        rate, decay = self._window()
        gain = np.divide(1, rate, out=np.zeros_like(rate), where=rate > 0)
        table = Coefficients(Scalars(momentum_gain=gain, decay=decay, lr=rate))
        anchor, residual = (
            self._columns.shaped("anchor"),
            self._columns.shaped("residual", RESIDUAL),
        )
        bits = self._columns.packed("update_bits")

        def pack(part: Slices, out: Tensor, received: Received | None = None) -> None:
            run.pack_drift(part, table, params, anchor, residual, out, received)

        chosen = moved.present & (rate > 0)  # at a rate of zero nothing has moved
        if chosen.any():
            with shared.masks.holding(self._run.groups, anchor, np.where(chosen, decay, 1)):
                updating = shared.exchange.start(
                    lambda b, out: pack(b.others, out),
                    lambda b, out, received: pack(b.owned, out, received),
                    shared.applier(table, anchor, bits, unmasking),
                    chosen=chosen,
                )
                unmasking.advance()
                updating.finish(beside=refreshing)
        else:
            refreshing.finish(beside=unmasking)
        _copy(params, anchor, moved.present)
        share.write("local_steps", np.zeros_like(steps), shared.members)
        progress.local_steps, progress.window_lr, progress.window_decay = 0, [], []

    def _window(self) -> tuple[Floats, Floats]:
        """Each tensor's sum of rates, and product of decays, since the last exchange."""
        progress = self._run.progress
        added = len(self._share.sizes) - len(progress.window_lr)
        return np.array(progress.window_lr + [0.0] * added), np.array(
            progress.window_decay + [1.0] * added
        )


def _copy(to: Column, source: Column, chosen: Flags) -> None:
    if numbers := indices(chosen):
        targets, values = ([column[n].view(-1) for n in numbers] for column in (to, source))
        torch._foreach_copy_(targets, values)
