"""0/1 Adam (Lu et al., arXiv 2202.06009).

In the first stage, exact steps update the variance at growing intervals, and the steps between them
compress the gradient. In the second, ranks take local steps and compress how far they went.
"""

import numpy as np
import torch
from torch import Tensor

from compressed_optim.kernels.tables import Column, Flags
from compressed_optim.optim.parameters import Hyperparameters
from compressed_optim.optim.published.all_reduce import drop_residuals, one_bit_means
from compressed_optim.optim.published.base import Gradients, PublishedRule
from compressed_optim.optim.published.member import Member
from compressed_optim.optim.published.restoring import Layout
from compressed_optim.optim.resolving import published_warmup
from compressed_optim.optim.run import Run
from compressed_optim.optim.survey import Survey

# An interval doubles when its count reaches a scaler. The local one is 0 in the first stage.
_COUNTERS = {
    "variance_interval": 1,
    "variance_count": 0,
    "local_interval": 0,
    "local_count": 0,
    "last_was_exact": 1,
}
_HEAD_START = 2  # DeepSpeed counts from 1, and spends a count on setting up


class PublishedZeroOne(PublishedRule):
    LAYOUT = Layout(later_tensors=frozenset({"anchor", "travel"}), counters=frozenset(_COUNTERS))

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._heard_from_all = False  # after a load, ranks may not agree on what comes next

    def survey(self, hyper: Hyperparameters) -> tuple[Column, Survey]:
        alone = self.next_is_alone(hyper)
        if alone and not self._heard_from_all:
            self._survey(hyper, gradients=False)
        self.early.check()
        return self._survey(hyper, alone=alone)

    def next_is_exact(self) -> bool:
        step, counters = self.run.progress.step, _COUNTERS | self.run.progress.counters
        first_stage = not counters["local_interval"] and step < published_warmup(self.run.options)
        return first_stage and (step + _HEAD_START) % counters["variance_interval"] == 0

    def next_is_alone(self, hyper: Hyperparameters) -> bool:
        return self._next_is_local() and not hyper.non_freeze.any()

    def update(self, grads: Column, survey: Survey, hyper: Hyperparameters) -> Flags:
        progress, local, alone = self.run.progress, self._next_is_local(), survey.alone
        counters = _COUNTERS | progress.counters
        if not (alone or survey.usable):
            return survey.stepping
        with self._members(hyper, survey) as members:
            exact = self._move(members, grads, survey, counters, local=local, alone=alone)
        progress.counters = counters | {"last_was_exact": int(exact)}
        progress.compressing |= not exact
        progress.step += 1
        return survey.stepping

    def _next_is_local(self) -> bool:
        progress = self.run.progress
        return (progress.step + _HEAD_START) % max(
            progress.counters.get("local_interval", 0), 1
        ) != 0

    def _move(
        self,
        members: list[Member],
        grads: Column,
        survey: Survey,
        counters: dict[str, float],
        *,
        local: bool,
        alone: bool,
    ) -> bool:
        """Take the kind of step that is due, and count it. Returns whether it was exact."""
        run, progress = self.run, self.run.progress
        if counters["local_interval"] or progress.step >= published_warmup(run.options):
            if not counters["local_interval"]:
                counters["local_interval"], self._sum = 1, None
                self.early.close()
                for member in members:  # they are errors of gradients, and will be of distances
                    drop_residuals(member.state)
            # A rank that skips alone still counts the step, or it would miss the next exchange.
            taken = survey.only(survey.finite.all())
            self._local_step(members, self._own_gradients(members, grads, taken, alone=alone))
            if not local:
                self._exchange(members, survey.present | _travelled(survey))
            _count(counters, "local", run.options["local_step_scaler"])
            longest = run.options["local_step_clipper"]
            counters["local_interval"] = min(counters["local_interval"], longest)
            exact = False
        elif exact := self.next_is_exact():
            self._exact_step(members, grads, survey)
            _count(counters, "variance", run.options["var_update_scaler"])
        else:
            self._compressed_step(members, self._own_gradients(members, grads, survey))
        return exact

    def synchronize(self) -> None:
        apart = self.run.progress.local_steps or (self._next_is_local() and self.run.has_stepped)
        if self._heard_from_all and not apart:
            return
        hyper = self.run.hyperparameters()
        _, survey = self._survey(hyper, gradients=False)
        with self._members(hyper, survey) as members:
            self._exchange(members, _travelled(survey))

    def phase(self) -> str:
        progress = self.run.progress
        if progress.local_steps:
            return "local"
        return "warmup" if (_COUNTERS | progress.counters)["last_was_exact"] else "compressed"

    def _survey(
        self, hyper: Hyperparameters, *, alone: bool = False, gradients: bool = True
    ) -> tuple[Column, Survey]:
        run = self.run

        def travelled(_: Column) -> Tensor:
            flags = [["travel" in run.state.get(p, ())] for p in run.parameters.tensors]
            return torch.tensor(flags, dtype=torch.float32, device=run.device)

        surveyed = run.survey(hyper, travelled, alone=alone, gradients=gradients)
        self._heard_from_all = True
        return surveyed

    def _compressed_step(self, members: list[Member], own: Gradients) -> None:
        states = [member.state for member, _ in own]
        means = one_bit_means(self.run.share.peers, [grad for _, grad in own], states)
        for (member, _), mean in zip(own, means, strict=True):
            member.state["exp_avg"] = member.momentum_with(member.masked(mean))
            member.param.sub_(member.frozen_direction() * member.lr)

    def _local_step(self, members: list[Member], own: Gradients) -> None:
        progress = self.run.progress
        progress.window_lr += [0.0] * (len(self.run.parameters) - len(progress.window_lr))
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

    def _exchange(self, members: list[Member], travelled: Flags) -> None:
        """Go back to the last common parameters, and from there by the mean of the travels.

        Subtracting a rank's own travel instead would leave its own rounding errors behind.
        """
        progress = self.run.progress
        moving, travels = [], []
        for member in members:
            if "anchor" not in member.state:
                continue
            member.param.copy_(member.state.pop("anchor"))
            travel = member.state.pop("travel", 0)
            if travelled[member.number] and progress.window_lr[member.number]:
                moving.append(member)
                travels.append(member.denominator() * travel)
        means = one_bit_means(self.run.share.peers, travels, [member.state for member in moving])
        for member, mean in zip(moving, means, strict=True):
            mean = member.masked(mean)
            member.param.add_(mean / member.denominator())
            member.state["exp_avg"] = mean / -progress.window_lr[member.number]
        progress.local_steps, progress.window_lr = 0, []


def _travelled(survey: Survey) -> Flags:
    """The tensors that any rank has moved since the last exchange."""
    return np.asarray(survey.extras[0, :, 0] > 0)


def _count(counters: dict[str, float], name: str, scaler: int) -> None:
    counters[f"{name}_count"] += 1
    if counters[f"{name}_count"] >= scaler:
        counters[f"{name}_count"] = 0
        counters[f"{name}_interval"] *= 2
