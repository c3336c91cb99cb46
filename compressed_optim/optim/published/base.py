"""What the three published rules share: exact steps, clipping, and holding coordinates still."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from compressed_optim.kernels.tables import Column, Flags
from compressed_optim.optim import saved_state
from compressed_optim.optim.gradient_sum import GradientSum
from compressed_optim.optim.parameters import Hyperparameters
from compressed_optim.optim.published import restoring
from compressed_optim.optim.published.member import Member, members_of
from compressed_optim.optim.resolving import published_warmup
from compressed_optim.optim.rule import Rule
from compressed_optim.optim.run import Run
from compressed_optim.optim.survey import Survey, clip_factor

Gradients = list[tuple[Member, Tensor]]


class PublishedRule(Rule):
    """Exact steps until the variance freezes, and compressed ones from then on."""

    LAYOUT: ClassVar[restoring.Layout]

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._sum: GradientSum | None = None
        self.early.overlaps = False

    def update(self, grads: Column, survey: Survey, hyper: Hyperparameters) -> Flags:
        run = self.run
        if survey.usable:
            progress = run.progress
            with self._members(hyper, survey) as members:
                if self.next_is_exact():
                    self._exact_step(members, grads, survey)
                else:
                    if not progress.compressing:
                        progress.compressing, self._sum = True, None  # frees the warm-up's buffers
                        self.early.close()
                    self._compressed_step(members, self._own_gradients(members, grads, survey))
            progress.step += 1
        return survey.stepping

    def next_is_exact(self) -> bool:
        progress = self.run.progress
        return not progress.compressing and progress.step < published_warmup(self.run.options)

    def phase(self) -> str:
        return "compressed" if self.run.progress.compressing else "warmup"

    def restore(self, saved: dict[str, Any]) -> saved_state.Restored:
        return restoring.restore(saved, self.run, self.LAYOUT)

    @abstractmethod
    def _compressed_step(self, members: list[Member], own: Gradients) -> None:
        """``own`` holds this rank's gradients, for those of the members that take the step."""

    def _move_exactly(self, members: list[Member]) -> None:
        for member in members:
            member.param.sub_(member.direction() * member.lr)

    @contextmanager
    def _members(self, hyper: Hyperparameters, survey: Survey) -> Iterator[list[Member]]:
        """Raises whatever a step can, before it has changed anything."""
        parameters, state = self.run.parameters, self.run.state
        moving = survey.present | [bool(state.get(p)) for p in parameters.tensors]
        parameters.reading(moving)  # checks the tensors, and gives them the masters that they need
        members = members_of(self.run, hyper)
        for member in members:
            if member.non_freeze and member.state.keys() & self.LAYOUT.once_compressed:
                raise ValueError(
                    f"{parameters.labels[member.number]} has taken compressed steps, so its group "
                    "can no longer become non_freeze"
                )
        with parameters.writing(moving & np.isin(range(len(moving)), list(parameters.masters))):
            yield members

    def _exact_step(
        self, members: list[Member], grads: Column, survey: Survey, clip: float | None = None
    ) -> None:
        """``clip`` scales the gradients, where the caller knows more of them than the survey."""
        run, ranks = self.run, self.run.transport.world_size
        if not (members := [member for member in members if survey.present[member.number]]):
            return
        if ranks == 1:
            clip = self._clip_factor(survey, alone=True) if clip is None else clip
        else:
            max_norm = run.max_norm if clip is None else 0.0
            others = survey.ignored_squares * ranks**2
            if self.early.applies:
                summed = self.early.take(survey)
                list(summed.arrivals(max_norm, others))
            else:
                if self._sum is None or not np.array_equal(self._sum.present, survey.present):
                    self._sum = GradientSum(run.share, survey.present)
                summed = self._sum
                list(summed.all_reduce(grads, max_norm, survey.sum_of_squares, others))
            run.grad_norm = summed.norm if max_norm else run.grad_norm
            grads = summed.column
        for member in members:
            if not member.state:
                member.state = run.state[run.parameters.tensors[member.number]]
                member.state |= {"exp_avg": member.zeros(), "exp_avg_sq": member.zeros()}
            mean = self._gradient(member, grads, (1.0 if clip is None else clip) / ranks)
            member.state["exp_avg"] = member.momentum_with(mean)
            member.update_variance("exp_avg_sq", mean)
        self._move_exactly(members)

    def _own_gradients(
        self, members: list[Member], grads: Column, survey: Survey, *, alone: bool = False
    ) -> Gradients:
        """Step the groups that stay exact, and return the clipped gradients of the others."""
        clip = self._clip_factor(survey, alone=alone or self.run.transport.world_size == 1)
        exact = np.zeros_like(survey.present)
        exact[[member.number for member in members if member.non_freeze]] = True
        self._exact_step(members, grads, survey.only(exact), clip)
        others = [m for m in members if survey.present[m.number] and not m.non_freeze]
        self._report_held(others)
        return [(member, self._gradient(member, grads, clip)) for member in others if member.state]

    def _clip_factor(self, survey: Survey, *, alone: bool) -> float:
        """A rank knows its own norm exactly. That of the mean is estimated."""
        squared_norm = survey.mean_squared_norm if alone else survey.squared_norm
        return clip_factor(squared_norm, self.run.max_norm)

    def _gradient(self, member: Member, grads: Column, scale: float) -> Tensor:
        """A scaled float32 copy in the parameter's own shape; zero if this rank has none."""
        grad = member.zeros()
        if (values := grads.tensors[member.number]) is not None:
            arranged = self.run.parameters.arranged(member.number, grad)
            arranged.copy_(values.view(arranged.shape))
        return grad.mul_(scale)

    def _report_held(self, members: list[Member]) -> None:
        labels = self.run.parameters.labels
        remedy = "Warm up for longer, put them in a group with non_freeze=True, or use rule='live'."
        if late := [member for member in members if not member.state]:
            self.run.notify_once(
                "late",
                f"{len(late)} tensor(s), the first of which is {labels[late[0].number]}, had no "
                "gradient in any exact step, so they have no variance to divide by, and are held "
                f"still. {remedy}",
            )
        if not (trained := [member for member in members if member.state]):
            return
        counts = torch.stack([member.held().sum() for member in trained]).tolist()
        if total := sum(counts):
            most = max(counts)
            self.run.notify_once(
                "held",
                f"{total} coordinate(s) had no variance when it was frozen, {most} of them in "
                f"{labels[trained[counts.index(most)].number]}. They are held still, because "
                f"their steps would be divided by eps alone. {remedy}",
            )
