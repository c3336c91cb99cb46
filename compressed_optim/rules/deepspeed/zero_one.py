"""0/1 Adam (Lu et al., arXiv 2202.06009).

In the first stage, exact steps update the variance at growing intervals, and the steps between them
compress the gradient. In the second, ranks take local steps and compress how far they went.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.pipeline import Collectives
from compressed_optim.kernels.tables import Flags, TensorList
from compressed_optim.params.placement import Placement
from compressed_optim.rules.adam import Hyperparameters
from compressed_optim.rules.base import Purpose
from compressed_optim.rules.deepspeed.all_reduce import drop_residuals, one_bit_means
from compressed_optim.rules.deepspeed.base import DeepSpeedOptions, DeepSpeedRule, Gradients
from compressed_optim.rules.deepspeed.member import Member
from compressed_optim.rules.grad_stats import GradStats
from compressed_optim.rules.options import Count, Positive
from compressed_optim.rules.progress import Progress
from compressed_optim.rules.spec import Entry, Snapshot, TensorState

# An interval doubles when its count reaches a scaler. The local one is 0 in the first stage.
_COUNTERS = {
    "variance_interval": 1,
    "variance_count": 0,
    "local_interval": 0,
    "local_count": 0,
    "last_was_exact": 1,
}
_HEAD_START = 2  # DeepSpeed counts from 1, and spends a count on setting up


class DeepSpeedZeroOneOptions(DeepSpeedOptions):
    var_freeze_step: Count = 100_000
    var_update_scaler: Positive = 16
    local_step_scaler: Positive = 32_678
    local_step_clipper: Positive = 16

    @property
    def frozen_at(self) -> int:
        return max(self.var_freeze_step, 1)

    @property
    def exact_steps(self) -> int:
        """Until the interval between exact steps first doubles."""
        return min(self.var_update_scaler | 1, self.frozen_at)


@dataclass
class CountingProgress(Progress):
    counters: dict[str, int] = field(default_factory=_COUNTERS.copy)


class DeepSpeedZeroOne(DeepSpeedRule):
    options: DeepSpeedZeroOneOptions
    progress: CountingProgress
    optimizer = "ZeroOneAdam"
    takes_local_steps = True
    state_spec = {
        "anchor": Entry("elements", "replicated", "sometimes"),
        "travel": Entry("elements", "mean", "sometimes", absent_is_zero=True),
    }

    def step(
        self, grads: TensorList, stats: GradStats, hyper: Hyperparameters, max_norm: float
    ) -> Collectives:
        options, counters = self.options, self.progress.counters
        exact, exchanging = self.next_is_exact(), not self._next_is_local()
        with self.members(hyper, stats) as members:
            if exact:
                yield from self.exact_step(members, grads, stats, max_norm)
                _count(counters, "variance", options.var_update_scaler)
            elif not counters["local_interval"] and self.progress.step < options.frozen_at:
                own = yield from self.own_gradients(members, grads, stats, max_norm)
                yield from self.compressed_step(members, own)
            else:
                if not counters["local_interval"]:
                    self._begin_second_stage(members)
                # A rank that skips alone still counts the step, or it would miss the next exchange.
                taken = stats.only(stats.finite.all())
                own = yield from self.own_gradients(members, grads, taken, max_norm)
                self._local_step(members, own)
                if exchanging:
                    yield from self._exchange(members, stats.present | _travelled(stats))
                _count(counters, "local", options.local_step_scaler)
                counters["local_interval"] = min(
                    counters["local_interval"], options.local_step_clipper
                )
        counters["last_was_exact"] = int(exact)

    def needs_flush(self, *, has_stepped: bool) -> bool:
        return self.progress.local_steps > 0 or (self._next_is_local() and has_stepped)

    def flush(self, stats: GradStats, hyper: Hyperparameters) -> Collectives:
        with self.members(hyper, stats) as members:
            yield from self._exchange(members, _travelled(stats))

    def next_is_exact(self) -> bool:
        step, counters = self.progress.step, self.progress.counters
        first_stage = not counters["local_interval"] and step < self.options.frozen_at
        return first_stage and (step + _HEAD_START) % counters["variance_interval"] == 0

    def next_is_local(self, hyper: Hyperparameters) -> bool:
        return self._next_is_local() and not hyper.non_freeze.any()

    def phase(self) -> str:
        if self.progress.local_steps:
            return "local"
        return "warmup" if self.progress.counters["last_was_exact"] else "compressed"

    def extras(self, grads: TensorList, purpose: Purpose) -> Tensor:
        return torch.tensor(
            self.state.holding("travel")[:, None], dtype=torch.float32, device=grads.device
        )

    def distance_moved(self, number: int) -> Tensor | None:
        """It keeps only its own steps, so whatever the script has written would be lost."""
        anchor = self.state[number].get("anchor")
        return None if anchor is None else anchor.new_full((1,), torch.inf)

    def restart_window(self, number: int) -> None:
        for key in ("anchor", "travel"):
            self.state[number].pop(key, None)
        self.progress.window_lr[number] = 0.0

    def adopt_foreign(self, source: str, saved: Snapshot) -> None:
        latest = max(saved.states.values(), key=lambda state: state["step"], default=None)
        super().adopt_foreign(source, saved)
        if latest:
            local = latest["local_step_interval"] > 1 or latest["local_step_counter"] > 0
            due = (latest["step"] + 1) % latest["var_interval"] == 0
            saved.header["counters"] = {
                "variance_interval": latest["var_interval"],
                "variance_count": latest["var_counter"],
                "local_interval": latest["local_step_interval"] * local,
                "local_count": latest["local_step_counter"],
                "last_was_exact": int(due and not local),
            }

    def adopt(self, saved: Snapshot, placement: Placement) -> None:
        super().adopt(saved, placement)
        if not saved.header["step"]:
            saved.header["counters"] = _COUNTERS
        for number, state in saved.states.items():
            if "anchor" in state and number >= len(saved.header["window_lr"]):
                label = placement.parameters.labels[number]
                raise ValueError(
                    f"the saved state lacks the learning rates of the local steps of {label}"
                )

    def implied_keys(self, state: TensorState) -> set[str]:
        return super().implied_keys(state) | ({"anchor"} if "travel" in state else set())

    def _next_is_local(self) -> bool:
        interval = max(self.progress.counters["local_interval"], 1)
        return (self.progress.step + _HEAD_START) % interval != 0

    def _begin_second_stage(self, members: list[Member]) -> None:
        self.progress.counters["local_interval"] = 1
        self.stop_exact_steps()
        for member in members:  # they are errors of gradients, and will be of distances
            drop_residuals(member.state)

    def compressed_step(self, members: list[Member], own: Gradients) -> Collectives:
        states = [member.state for member, _ in own]
        means = yield from one_bit_means(self.replicas, [grad for _, grad in own], states)
        for (member, _), mean in zip(own, means, strict=True):
            member.state["exp_avg"] = member.momentum_with(member.masked(mean))
            member.param.sub_(member.frozen_direction() * member.lr)

    def _local_step(self, members: list[Member], own: Gradients) -> None:
        progress = self.progress
        progress.window_lr += [0.0] * (len(self.placement.parameters) - len(progress.window_lr))
        for member in members:  # with or without a gradient, so that all ranks hold the same
            if member.state and not member.non_freeze:
                progress.window_lr[member.number] += member.lr
                if "anchor" not in member.state:
                    member.state["anchor"] = member.zeros().copy_(member.param)
        for member, grad in own:
            momentum = member.momentum_with(grad).masked_fill_(member.without_variance(), 0)
            member.state["exp_avg"] = momentum
            move = member.frozen_direction() * -member.lr
            member.param.add_(move)
            member.state["travel"] = move + member.state.get("travel", 0)
        progress.local_steps += 1

    def _exchange(self, members: list[Member], travelled: Flags) -> Collectives:
        """Go back to the last common parameters, and from there by the mean of the travels.

        Subtracting a rank's own travel instead would leave its own rounding errors behind.
        """
        progress = self.progress
        moving, travels = [], []
        for member in members:
            if "anchor" not in member.state:
                continue
            member.param.copy_(member.state.pop("anchor"))
            travel = member.state.pop("travel", 0)
            if travelled[member.number] and progress.window_lr[member.number]:
                moving.append(member)
                travels.append(member.denominator() * travel)
        means = yield from one_bit_means(self.replicas, travels, [m.state for m in moving])
        for member, mean in zip(moving, means, strict=True):
            mean = member.masked(mean)
            member.param.add_(mean / member.denominator())
            member.state["exp_avg"] = mean / -progress.window_lr[member.number]
        progress.local_steps, progress.window_lr = 0, []


def _travelled(stats: GradStats) -> Flags:
    """The tensors that any rank has moved since the last exchange."""
    return np.asarray(stats.extras[0, :, 0] > 0)


def _count(counters: dict[str, int], name: str, scaler: int) -> None:
    counters[f"{name}_count"] += 1
    if counters[f"{name}_count"] >= scaler:
        counters[f"{name}_count"] = 0
        counters[f"{name}_interval"] *= 2
