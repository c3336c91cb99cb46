"""The live rule: exact steps to warm up, and then one error-compensated bit per parameter.

docs/algorithms.md gives the mathematics and the reasons.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.buckets import plan_for
from compressed_optim.comm.exchange import Exchange
from compressed_optim.comm.pipeline import Collectives, Pipeline, Returning
from compressed_optim.comm.transports.base import Transport
from compressed_optim.kernels import wire
from compressed_optim.kernels.jobs import Received
from compressed_optim.kernels.tables import (
    Coefficients,
    Flags,
    Floats,
    Scalars,
    Slices,
    TensorList,
    indices,
)
from compressed_optim.params import masks
from compressed_optim.params.flat import arranged
from compressed_optim.params.placement import Placement
from compressed_optim.rules import host_copy, noise, variance_sync
from compressed_optim.rules.adam import CompressedGroup, Hyperparameters
from compressed_optim.rules.base import Purpose, of_tensor
from compressed_optim.rules.exact import ExactRule
from compressed_optim.rules.grad_stats import GradStats, clip_factor
from compressed_optim.rules.moments import MASK
from compressed_optim.rules.options import CompressedOptions, Count, Flag, Positive, option
from compressed_optim.rules.spec import Entry, Header, Snapshot
from compressed_optim.rules.variance_sync import SYNCED_SUM, Growth, VarianceSync
from compressed_optim.rules.zero_gradients import MaskedProgress, ZeroGradients

# Writes the message for some slices. The owner of a chunk also gets what the others sent for it.
Pack = Callable[[Slices, Tensor, Received | None], None]
BRIEF_WARM_UP = 16  # steps


class OneBitOptions(CompressedOptions):
    freeze_step: Count | None = option(
        None,
        "The length of the exact warm-up",
        "16 steps of 8-bit gradients, or 100 with `overlap`",
    )
    refresh_interval: Positive | None = option(
        None, "The steps between variance syncs, under the live rule", "grows to 256"
    )
    bias_correction: Flag = option(True, "Correct the moments for starting at zero")
    eps_inside_sqrt: Flag = option(False, "Add `eps` to the variance, under the root")

    @property
    def exact_steps(self) -> int:
        return BRIEF_WARM_UP if self.freeze_step is None else self.freeze_step

    @property
    def warm_up_dtype(self) -> torch.dtype:
        """Early gradients decide the variance, and many rounded ones beat a few exact ones."""
        default = torch.float8_e5m2 if self.freeze_step is None else torch.float32
        return self.communication_dtype or default

    def unlike_deepspeed(self) -> list[str]:
        return ["eps_inside_sqrt takes effect"] * self.eps_inside_sqrt

    def sync_interval(self, step: int) -> int:
        """Variances change fastest early in a run."""
        return self.refresh_interval or min(variance_sync.LONGEST_INTERVAL, max(1, step // 2))


@dataclass
class OneBitProgress(MaskedProgress):
    SAVED_AS: ClassVar = {"sync_cursor": "refresh_cursor"}

    sync_cursor: float = 0.0


class OneBitRule(ExactRule):
    options: OneBitOptions
    group_options: CompressedGroup
    progress: OneBitProgress
    streams_sums = True
    state_spec = {
        "denominator": Entry("elements", "replicated", "compressed", torch.bfloat16),
        "update_bits": Entry("bits", "replicated", "compressed"),  # the last, and so the momentum
        # The same, where replicas have had their own.
        "update": Entry("elements", "mean", "sometimes", torch.float16),
        # Not bfloat16, which would round small steady gradients away.
        "residual": Entry("elements", "residual", "compressed", torch.float16),
        MASK: Entry("bits", "replicated", "sometimes", absent_is_zero=True),
        **variance_sync.SPEC,
        **noise.SPEC,
    }

    def setup(self) -> None:
        self.zeros = ZeroGradients(self.placement, self.state, self.progress)
        self.masks = masks.Masks(self.placement)
        self.host_copy = host_copy.HostCopy(self.placement, self.state, self.progress)
        self.early.overlaps &= self.options.freeze_step is not None  # too brief to gain from it
        self.members: Flags = np.zeros(0, np.bool_)  # the tensors that have a place on the wire
        self._kept_exact: Flags = np.zeros(0, np.bool_)

    def anticipate(self, held: Flags, purpose: Purpose) -> None:
        if purpose is Purpose.STEP and self.members.any() and not self.progress.local_steps:
            self.state.check_lists()
            self.placement.parameters.anticipate(held)
            if not self.takes_local_steps:
                self._sync.anticipate(self.progress.sync_cursor, self._due(1))

    def step(
        self, grads: TensorList, stats: GradStats, hyper: Hyperparameters, max_norm: float
    ) -> Collectives:
        if self.can_compress(self.placement):
            noise.update(self.state, stats)
        if self.next_is_exact() and not self._briefly_warming():
            yield from super().step(grads, stats, hyper, max_norm)
            return
        clip = clip_factor(stats.squared_norm, max_norm)
        if not (warming := self.next_is_exact()) and not self.progress.compressing:
            self.stop_exact_steps()
            self.progress.compressing = self.progress.has_masks = True
        stats = yield from self.step_exact_groups(grads, stats, hyper, clip)
        if warming:
            yield from self._step_on_the_mean(grads, stats, hyper, clip, self.options.warm_up_dtype)
            self.gradient_sum = None  # the backward pass can use its memory
            return
        grads = self.placement.with_zeros(grads, stats.present)
        yield from self.compressed_step(grads, stats, hyper, clip)

    def compressed_step(
        self, grads: TensorList, stats: GradStats, hyper: Hyperparameters, clip: float
    ) -> Collectives:
        state, present = self.state, stats.present
        yield from self.admit(present, hyper)
        unmasking = self.zeros.start(grads, stats, self.link)
        steps = state.read("step", np.int64) + present
        c = self.scalars(hyper, present, steps, clip)
        growth = Growth.follow(state, self.placement.sizes, stats.sum_of_squares, present, c)
        # Adam divides its whole momentum by today's denominator. While ours lags behind a growing
        # variance, the step shrinks to match; when it catches up at once, the momentum does.
        _, shrink, stale = growth
        c = c._replace(
            beta1=c.beta1 * np.where(stale, shrink, 1), lr=c.lr * np.where(stale, 1, shrink)
        )
        table = Coefficients(c)
        syncing = yield from self.start_variance_sync(growth, table, grads)
        if stale.any():  # otherwise it travels beside the update, and serves from the next step on
            yield from syncing
        keys = "exp_avg_sq", "denominator", "update_bits", "update", "residual"
        kept = [state.tensors(key) for key in keys]

        def pack(part: Slices, out: Tensor, received: Received | None) -> None:
            self.kernels.pack_update(part, table, grads, *kept, out, received)  # type: ignore[call-arg, arg-type]

        yield from self.send_update(pack, unmasking + syncing, stats, c, table)
        state.write("step", steps, present)
        state.discard("update", present & kept[3].held)

    def send_update(
        self,
        pack: Pack,
        beside: Pipeline,
        stats: GradStats,
        c: Scalars[Floats],
        table: Coefficients,
    ) -> Collectives:
        with self.moving(stats.stepping, c) as params:
            yield from beside + self.start_update(pack, table, params, stats.present)

    def start_update(
        self, pack: Pack, table: Coefficients, values: TensorList, chosen: Flags
    ) -> Pipeline:
        """The one-bit mean of what ``pack`` writes. Each bucket moves ``values`` as it arrives."""
        bits, masked = self.state.tensors("update_bits"), self.zeros.masks()
        return self.exchange.start(
            lambda b, out: pack(b.others, out, None),
            lambda b, out, received: pack(b.owned, out, received),
            lambda b, mean: self.kernels.apply_update(
                b.everything, table, values, bits, mean, masked
            ),
            chosen=None if chosen.tobytes() == self.members.tobytes() else chosen,
        )

    def start_variance_sync(
        self, growth: Growth, table: Coefficients, grads: TensorList, steps: int = 1
    ) -> Returning[Pipeline]:
        """Of the stale tensors, and of the blocks that so many steps make due."""
        cursor, fraction = self.progress.sync_cursor, self._due(steps)
        self.progress.sync_cursor = (cursor + fraction) % 1
        return (yield from self._sync.start(cursor, fraction, growth, table, grads))

    def _due(self, steps: int) -> float:
        return min(steps / self.options.sync_interval(self.progress.step + 1), 1)

    @contextmanager
    def moving(self, chosen: Flags, c: Scalars[Floats]) -> Iterator[TensorList]:
        """The parameters, for ``apply_update`` to change with these scalars."""
        if not masks.any_in(self.groups):
            bits = self.state.tensors("update_bits")
            writing = self.placement.applying(chosen, bits, self.zeros.masks(), c)
        else:
            writing = self.placement.writing(chosen)
        with writing as params, self.masks.holding(self.groups, params, c.decay):
            yield params

    def scalars(
        self, hyper: Hyperparameters, present: Flags, steps: np.ndarray, clip: float = 1.0
    ) -> Scalars[Floats]:
        replicas = self.replicas.world_size
        own_to_mean = noise.ratios(self.state, replicas)
        variance_scale = 1 / hyper.correction(hyper.beta2, np.maximum(steps, 1))
        gain = hyper.momentum_gain(np.maximum(steps, 1))
        return Scalars(
            beta1=1 - gain,
            momentum_gain=gain * clip,
            # A tensor that sits out this step may still be synced, from its variance as it is.
            beta2=np.where(present, hyper.beta2, 1.0),
            variance_gain=(1 - hyper.beta2) * clip**2 / own_to_mean * present,
            variance_scale=variance_scale,
            floor_scale=variance_scale / replicas,
            eps=hyper.eps * (1 - hyper.eps_inside_sqrt),
            inner_eps=hyper.eps * hyper.eps_inside_sqrt,
            decay=1 - hyper.lr * hyper.weight_decay,
            lr=hyper.lr,
        )

    def step_exact_groups(
        self, grads: TensorList, stats: GradStats, hyper: Hyperparameters, clip: float
    ) -> Returning[GradStats]:
        """Those with ``non_freeze``. Returns the statistics of the other tensors."""
        exact, before = hyper.non_freeze > 0, self._kept_exact
        if exact.any() and not np.array_equal(exact, before):
            compressed = self.placement.on_any_shard(self.state.holding("denominator"))
            self.require_never_compressed(exact & compressed)
        self._kept_exact = exact
        if not exact.any():
            return stats
        yield from self._step_on_the_mean(grads, stats.only(exact), hyper, clip)
        return stats.only(~exact)

    def _step_on_the_mean(
        self,
        grads: TensorList,
        stats: GradStats,
        hyper: Hyperparameters,
        clip: float,
        dtype: torch.dtype | None = None,
    ) -> Collectives:
        """Clipping by an estimate lets each bucket step as it arrives, and so saves memory."""
        mean = yield from self.mean_gradient(grads, stats, max_norm=0.0, dtype=dtype)
        yield from self.adam_step(mean._replace(scale=mean.scale * clip), stats, hyper)

    def _briefly_warming(self) -> bool:
        """The default warm-up goes by estimated norms, as compressed steps do."""
        brief = self.options.freeze_step is None and self.can_compress(self.placement)
        return brief and not (self.progress.compressing or self._is_warm())

    def _is_warm(self) -> bool:
        return self.progress.step >= self.options.exact_steps

    def squared_norms(self, stats: GradStats, *, together: bool) -> Floats | None:
        return super().squared_norms(stats, together=together and not self._briefly_warming())

    @property
    def link(self) -> Transport:
        """What compressed steps exchange over."""
        return self.replicas

    def admit(self, present: Flags, hyper: Hyperparameters) -> Collectives:
        """Lay out the tensors that have ever had a gradient. Frozen ones cost nothing."""
        held = self.state.tensors("denominator").held
        if present.tobytes() == self.members.tobytes() == held.tobytes():
            return
        members, link = (yield from self.enter(present, hyper)), self.link
        if members.tobytes() != self.members.tobytes():
            everything = Slices.whole(self.placement.sizes, members)
            self.exchange = Exchange(plan_for(everything, link), link, self.placement.device)
            self._sync = VarianceSync(everything, link, self.placement, self.state)
            self.members = members

    def enter(self, present: Flags, hyper: Hyperparameters) -> Returning[Flags]:
        """Turn Adam's state, or none, into that of compressed steps. Returns all that have it."""
        state = self.state
        members: Flags = (present | state.holding("exp_avg_sq")) & (hyper.non_freeze == 0)
        if not (new := indices(members & ~state.holding("denominator"))):
            return members
        warm = [number for number in new if "exp_avg" in state[number]]
        scratch = self.scratch(state.holding("exp_avg") & members)
        for number in new:
            self._convert(number, of_tensor(hyper, number), scratch)
        if warm:
            variances = [state[number]["exp_avg_sq"] for number in warm]
            sums = torch.stack([torch.stack([v.sum(), v.min()]) for v in variances])
            yield self.replicas.broadcast(sums)  # they choose collectives; processors round apart
            corrections = hyper.correction(hyper.beta2, state.read("step")).tolist()
            for number, (total, least) in zip(warm, sums.cpu().tolist(), strict=True):
                if least > 0:
                    del state[number][MASK]
                state[number].update(
                    {"variance_sum": total, SYNCED_SUM: total / corrections[number]}
                )
        return members

    def scratch(self, chosen: Flags) -> Tensor:
        """For any of these tensors: the allocator cannot give back memory between new state."""
        largest = self.placement.sizes[chosen].max(initial=0)
        return torch.empty(largest, dtype=torch.float32, device=self.placement.device)

    def _convert(self, number: int, hyper: Hyperparameters, scratch: Tensor) -> None:
        state, eps, inside = self.state[number], float(hyper.eps), bool(hyper.eps_inside_sqrt)
        state["update_bits"] = self.state.zeros("update_bits", number)
        state[MASK] = wire.full_mask(int(self.placement.sizes[number]), self.placement.device)
        state |= {key: self.state.zeros(key, number) for key in ("residual", "denominator")}
        if "exp_avg" not in state:
            state["denominator"].fill_(eps**0.5 if inside else eps)
            state |= {"step": 0, "exp_avg_sq": self.placement.zeros(number)}
            state |= {"variance_sum": 0.0, SYNCED_SUM: 0.0}
            return
        first = float(hyper.correction(hyper.beta1, state["step"]))
        second = float(hyper.correction(hyper.beta2, state["step"]))
        variance = state["exp_avg_sq"]
        out = scratch.as_strided(variance.shape, variance.stride())
        corrected = torch.div(variance, second, out=out)
        denominator = corrected.add_(eps).sqrt_() if inside else corrected.sqrt_().add_(eps)
        state["denominator"].copy_(denominator)
        # Adam's last direction becomes bits, and the next step gets the rest from the residual.
        order = self.placement.order(number)
        direction = arranged(
            self.state.take("exp_avg", number).div_(denominator).div_(first), order
        )
        self.kernels.encode(direction, arranged(state["residual"], order), state["update_bits"])
        state["residual"] *= 1 - float(hyper.momentum_gain(state["step"] + 1))

    def end_step(self, stats: GradStats) -> None:
        if not self.next_is_exact():
            self.early.close()
        super().end_step(stats)
        self.host_copy.hear(stats)
        self.update_host_copy()

    def update_host_copy(self) -> None:
        self.host_copy.update(self.options.sync_interval(self.progress.step))

    def next_is_exact(self) -> bool:
        progress = self.progress
        warm = self._is_warm() and progress.step >= progress.rebuilt_at
        return not (progress.compressing or (warm and self.can_compress(self.placement)))

    def can_compress(self, placement: Placement) -> bool:
        return placement.replicas.world_size > 1

    def phase(self) -> str:
        return super(ExactRule, self).phase() if self.can_compress(self.placement) else "exact"

    def extras(self, grads: TensorList, purpose: Purpose) -> Tensor | None:
        return self.zeros.extras(grads) if self.can_compress(self.placement) else None

    def own_to_mean(self) -> float:
        return noise.overall_ratio(self.state, self.replicas.world_size)

    def fresh_keys(self, hyper: Hyperparameters, replicas: int) -> list[str]:
        return super().fresh_keys(hyper, replicas) + [*noise.SPEC] * (replicas > 1)

    def backup(self) -> Header:
        copy = self.host_copy.saved()
        return {host_copy.KEY: copy} if copy else {}

    def adopt(self, saved: Snapshot, placement: Placement) -> None:
        super().adopt(saved, placement)
        if saved.hierarchical or not self.can_compress(placement):
            return
        replicas, hyper = placement.replicas.world_size, self.hyperparameters(saved.groups)
        # Not by tensor: a run of our own may have one that is yet to be measured.
        unmeasured = not any("local_power" in state for state in saved.states.values())
        for number, state in saved.states.items():
            if saved.pooled:
                noise.rescale(state, saved.replicas, replicas)
            if unmeasured and "exp_avg" in state and state["step"]:
                noise.warm_start(state, of_tensor(hyper, number), replicas)

    def load(self, header: Header, placement: Placement) -> None:
        super().load(header, placement)
        self.host_copy.loaded = header.get(host_copy.KEY)
