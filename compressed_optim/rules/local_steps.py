"""Local steps: each replica follows its own momentum, and an exchange averages where they got to.

A *window* is the steps between two exchanges. Its *anchor* is where all replicas began it.
"""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.pipeline import Collectives, Returning
from compressed_optim.kernels.jobs import Received
from compressed_optim.kernels.tables import (
    Coefficients,
    Flags,
    Floats,
    Scalars,
    Slices,
    TensorList,
    indices,
    upload,
)
from compressed_optim.params import masks
from compressed_optim.params.flat import arranged
from compressed_optim.rules import noise
from compressed_optim.rules.adam import Hyperparameters
from compressed_optim.rules.base import Purpose
from compressed_optim.rules.delayed import DelayedRule
from compressed_optim.rules.grad_stats import GradStats, clip_factor
from compressed_optim.rules.moments import clear_masked
from compressed_optim.rules.one_bit import OneBitOptions
from compressed_optim.rules.options import Count, Positive, option
from compressed_optim.rules.spec import Entry
from compressed_optim.rules.variance_sync import SYNCED_SUM, Growth


class LocalStepsOptions(OneBitOptions):
    var_freeze_step: Count = option(
        0,
        "No step is local until after this one. Rule `deepspeed` also freezes the variance there.",
    )
    var_update_scaler: Positive | None = option(
        None,
        "The step number over this is the interval between variance syncs, up to 128. Rule "
        "`deepspeed`: the interval between exact steps doubles after this many of them.",
        "the interval is the step number, up to 256",
    )
    local_step_scaler: Positive | None = option(
        None,
        "The steps per exchange double after each stretch of this many steps",
        "140 for two replicas, and 220 for more",
    )
    local_step_clipper: Positive = option(8, "The most steps per exchange")

    def unused(self) -> list[str]:
        return [*self.model_fields_set & {"var_update_scaler"}] if self.refresh_interval else []

    def unlike_deepspeed(self) -> list[str]:
        meanings = {
            "var_freeze_step": "only delays local steps (the variance stays alive)",
            "var_update_scaler": "divides the step number to give the steps between variance syncs",
        }
        given = [f"{key} {text}" for key, text in meanings.items() if key in self.model_fields_set]
        return super().unlike_deepspeed() + given

    def sync_interval(self, step: int) -> int:
        if scaler := self.var_update_scaler:
            return self.refresh_interval or min(128, max(1, step // scaler))
        return super().sync_interval(2 * step)  # syncs would be a large part of the traffic

    def steps_per_exchange(self, step: int, replicas: int) -> int:
        """Two replicas lose less by local steps than more do."""
        start = max(self.var_freeze_step, self.exact_steps)
        stretch = self.local_step_scaler or (140 if replicas == 2 else 220)
        doublings, most = max(step - start - 1, 0) // stretch, self.local_step_clipper
        return min(1 << min(doublings, most.bit_length()), most)


class LocalStepsRule(DelayedRule):
    options: LocalStepsOptions  # type: ignore[assignment]
    takes_local_steps: ClassVar[bool] = True
    state_spec = {
        "anchor": Entry("elements", "replicated", "sometimes"),
        "local_steps": Entry("number", "max", "sometimes"),  # in which it had a gradient
    }

    def step(
        self, grads: TensorList, stats: GradStats, hyper: Hyperparameters, max_norm: float
    ) -> Collectives:
        if not self._in_window():
            yield from super().step(grads, stats, hyper, max_norm)
            return
        self.apply_pending(stats, hyper)
        squared_norm = stats.squared_norm
        if stats.local:  # a replica's own gradient is longer than the mean
            squared_norm = stats.own_squared_norm / self.own_to_mean()
            self.grad_norm = squared_norm**0.5
        clip = clip_factor(squared_norm, max_norm) if stats.usable else 0.0
        stats = yield from self.step_exact_groups(grads, stats, hyper, clip)
        if not self._ends_window():
            stats = stats.only(stats.finite.all())  # a step that is skipped alone still counts
            yield from self._prepare(stats.present, hyper)
            unmasked = not masks.any_in(self.groups)
            with self.placement.writing(stats.stepping, fused=unmasked) as params:
                self._local_step(params, grads, stats, hyper, clip)
            return
        moved, window = (yield from self._catch_up(stats, hyper)), self.progress.local_steps + 1
        with self.placement.writing(moved) as params:
            self._local_step(params, grads, stats, hyper, clip)
            yield from self._exchange(params, moved, stats, hyper)
        noise.update(self.state, stats, window)

    def needs_flush(self, *, has_stepped: bool) -> bool:
        """Just after an exchange, only the script's writes can have parted the replicas."""
        return self.needs_its_weights or (self._in_window() and has_stepped)

    def flush(self, stats: GradStats, hyper: Hyperparameters) -> Collectives:
        yield from super().flush(stats, hyper)
        if self.progress.local_steps:
            moved = yield from self._catch_up(stats, hyper)
            with self.placement.writing(moved) as params:
                yield from self._exchange(params, moved, stats, hyper)

    def _catch_up(self, stats: GradStats, hyper: Hyperparameters) -> Returning[Flags]:
        """Make replicas agree on each tensor's counts. Returns the tensors that any has moved."""
        state = self.state
        moved: Flags = stats.stepping | stats.extras[:, :, 0].any(axis=0)
        state.bind(present := moved & (self.placement.sizes > 0))
        members = yield from self._prepare(present, hyper)
        steps, variance = stats.extras[self.placement.shards.rank, :, :2].T
        common = state.read("step", np.int64) - state.read("local_steps", np.int64)
        state.write("step", common + np.ceil(steps).astype(np.int64), members)
        state.write("variance_sum", variance * self.replicas.world_size, members)
        return moved

    def _prepare(self, present: Flags, hyper: Hyperparameters) -> Returning[Flags]:
        """Give tensors a momentum of their own, and an anchor. Returns all that have them."""
        state, members = self.state, (yield from self.enter(present, hyper))
        placement, from_bits = self.placement, state.create("update", members)
        scratch = self.scratch(from_bits)
        for number in indices(from_bits):
            update = arranged(state[number]["update"], placement.order(number))
            values = scratch[: update.numel()]
            self.kernels.decode(state[number]["update_bits"], values)
            clear_masked(update.copy_(values.view(update.shape)), state[number])
        del scratch
        new = state.create("anchor", members)
        # Not where the last exchange left them, because the user may have changed them since.
        if (unanchored := new if self.progress.local_steps else members).any():
            _copy(state.tensors("anchor"), self.placement.reading(unanchored), unanchored)
        return members

    def _local_step(
        self,
        params: TensorList,
        grads: TensorList,
        stats: GradStats,
        hyper: Hyperparameters,
        clip: float,
    ) -> None:
        state, present, sizes = self.state, stats.present, self.placement.sizes
        steps = state.read("step", np.int64) + present
        c = self.scalars(hyper, present, steps, clip)
        shrink = Growth.follow(state, sizes, stats.sum_of_squares, present, c).shrink
        # A tensor that has never been synced has only this replica's variance to go by.
        unsynced = state.read(SYNCED_SUM) == 0
        c = c._replace(
            floor_scale=np.where(unsynced, c.variance_scale, c.floor_scale),
            lr=c.lr * np.where(unsynced, 1, shrink),
        )
        kept = map(state.tensors, ("exp_avg_sq", "denominator", "update"))
        with self.masks.holding(self.groups, params, c.decay):
            slices, grads = Slices.whole(sizes, present), self.placement.with_zeros(grads, present)
            self.kernels.local_step(slices, Coefficients(c), params, grads, *kept)
        state.write("step", steps, present)
        state.write("local_steps", state.read("local_steps", np.int64) + 1, present)
        lr, decay = self.progress.window(len(self.placement.sizes))
        self.progress.window_lr = (lr + hyper.lr).tolist()
        self.progress.window_decay = (decay * c.decay).tolist()
        self.progress.local_steps += 1

    def _exchange(
        self, params: TensorList, moved: Flags, stats: GradStats, hyper: Hyperparameters
    ) -> Collectives:
        state, progress, sizes = self.state, self.progress, self.placement.sizes
        moved = moved & (sizes > 0)
        yield from self.admit(moved, hyper)
        steps, no_grads = state.read("step", np.int64), TensorList.empty(sizes, params.device)
        c = self.scalars(hyper, np.zeros_like(moved), steps)
        growth = Growth.follow(state, sizes, stats.sum_of_squares, moved, c)
        travelling = self.zeros.start(no_grads, stats, self.replicas)
        travelling += yield from self.start_variance_sync(
            growth, Coefficients(c), no_grads, progress.local_steps
        )

        lr, decay = self.progress.window(len(self.placement.sizes))
        gain = np.divide(1, lr, out=np.zeros_like(lr), where=lr > 0)
        table = Coefficients(Scalars(momentum_gain=gain, decay=decay, lr=lr))
        anchor, residual = state.tensors("anchor"), state.tensors("residual")

        def pack(part: Slices, out: Tensor, received: Received | None) -> None:
            self.kernels.pack_pseudo_gradient(part, table, params, anchor, residual, out, received)

        chosen = moved & (lr > 0)  # at a learning rate of zero nothing has moved
        with self.masks.holding(self.groups, anchor, np.where(chosen, decay, 1)):
            if chosen.any():
                travelling += self.start_update(pack, table, anchor, chosen)
            yield from travelling
        _copy(params, anchor, moved)
        state.write("local_steps", np.zeros_like(steps), self.members)
        progress.local_steps, progress.window_lr, progress.window_decay = 0, [], []

    def next_is_local(self, hyper: Hyperparameters) -> bool:
        return self._in_window() and not (self._ends_window() or hyper.non_freeze.any())

    def extras(self, grads: TensorList, purpose: Purpose) -> Tensor | None:
        """At the end of a window: what this replica did to each tensor during it."""
        if purpose is Purpose.CHECK or not (purpose is Purpose.FLUSH or self._in_window()):
            return super().extras(grads, purpose)
        if not (purpose is Purpose.FLUSH or self._ends_window()):
            return None
        # Divided, so that the sum over replicas cannot overflow.
        variance = self.state.read("variance_sum") / self.replicas.world_size
        rows = np.stack([self.state.read("local_steps"), variance], axis=1).astype(np.float32)
        return torch.cat([upload(rows, grads.device), self.zeros.extras(grads)], dim=1)

    def squared_norms(self, stats: GradStats, *, together: bool) -> Floats | None:
        if not stats.local:
            return super().squared_norms(stats, together=together)
        ratio = upload(np.array([self.own_to_mean()]), self.placement.device)
        if together:  # all ranks of a host must clip by one factor
            ratio = self.placement.shards.stack(ratio)
        return stats.own_squared_norms / float(ratio.cpu().numpy().mean())

    def has_parted(self, number: int) -> bool:
        return bool(self.state[number].get("local_steps"))

    def distance_moved(self, number: int) -> Tensor | None:
        if (anchor := self.state[number].get("anchor")) is None:
            return None
        own = self.placement.parameters.copies(number)[-1].detach()
        own = own if own.shape == anchor.shape else self.placement.shard_of(number, own)
        return own.sub(anchor, alpha=self.progress.window_decay[number])

    def restart_window(self, number: int) -> None:
        self.state[number].pop("anchor", None)
        self.progress.window_lr[number], self.progress.window_decay[number] = 0.0, 1.0

    def _in_window(self) -> bool:
        progress = self.progress
        return progress.local_steps > 0 or (progress.compressing and not self._ends_window())

    def _ends_window(self) -> bool:
        progress = self.progress
        window = self.options.steps_per_exchange(progress.step + 1, self.replicas.world_size)
        return progress.local_steps + 1 >= window


def _copy(to: TensorList, source: TensorList, chosen: Flags) -> None:
    if numbers := indices(chosen):
        targets, values = ([tensors[n].view(-1) for n in numbers] for tensors in (to, source))
        torch._foreach_copy_(targets, values)
