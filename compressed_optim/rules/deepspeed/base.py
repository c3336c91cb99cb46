"""What the three published rules share: exact steps, clipping, and holding coordinates still."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import field_validator
from torch import Tensor

from compressed_optim.comm.pipeline import Collectives, Returning
from compressed_optim.kernels.tables import TensorList
from compressed_optim.params.flat import Order
from compressed_optim.params.placement import Placement
from compressed_optim.rules import moments
from compressed_optim.rules.adam import MOMENTS, AdamRule, CompressedGroup, Hyperparameters
from compressed_optim.rules.deepspeed.all_reduce import RESIDUALS, residual_sizes
from compressed_optim.rules.deepspeed.member import Member, members_of
from compressed_optim.rules.grad_stats import GradStats, clip_factor
from compressed_optim.rules.options import CompressedOptions, Count
from compressed_optim.rules.spec import Entry, Snapshot, TensorState, keys_of

Gradients = list[tuple[Member, Tensor]]


class DeepSpeedOptions(CompressedOptions):
    @field_validator("hierarchical")
    @classmethod
    def _flat(cls, wanted: bool | str) -> bool | str:
        if wanted is True:
            raise ValueError("should be left out, because DeepSpeed's rules are flat")
        return wanted

    @property
    def wanted_hierarchy(self) -> bool:
        return False

    @property
    @abstractmethod
    def frozen_at(self) -> int:
        """The steps before the variance freezes. DeepSpeed first looks at this after a step."""

    @property
    def exact_steps(self) -> int:
        return self.frozen_at


class FreezingOptions(DeepSpeedOptions):
    freeze_step: Count = 100_000

    @property
    def frozen_at(self) -> int:
        return max(self.freeze_step - 1, 1)  # DeepSpeed spends its first count on setting up


class DeepSpeedRule(AdamRule):
    """Exact steps until the variance freezes, and compressed ones from then on."""

    options: DeepSpeedOptions
    group_options: CompressedGroup
    family = "deepspeed"
    trains_sharded_models = steps_are_bounded = False
    optimizer: ClassVar[str]  # its name, here and in DeepSpeed
    state_spec = {
        "exp_avg": Entry("elements", "mean"),
        "exp_avg_sq": Entry("elements", "replicated"),
        **dict.fromkeys(RESIDUALS, Entry("other", "zero", "sometimes")),
    }

    def setup(self) -> None:
        self.early.overlaps = False

    def step(
        self, grads: TensorList, stats: GradStats, hyper: Hyperparameters, max_norm: float
    ) -> Collectives:
        with self.members(hyper, stats) as members:
            if self.next_is_exact():
                yield from self.exact_step(members, grads, stats, max_norm)
                return
            if not self.progress.compressing:
                self.stop_exact_steps()
            own = yield from self.own_gradients(members, grads, stats, max_norm)
            yield from self.compressed_step(members, own)

    @abstractmethod
    def compressed_step(self, members: list[Member], own: Gradients) -> Collectives:
        """``own`` holds this rank's gradients, for those of the members that take the step."""

    def move_exactly(self, members: list[Member]) -> Collectives:
        for member in members:
            member.param.sub_(member.direction() * member.lr)
        yield from ()

    @contextmanager
    def members(self, hyper: Hyperparameters, stats: GradStats) -> Iterator[list[Member]]:
        """Raises whatever a step can, before it has changed anything."""
        placement, state = self.placement, self.state
        moving = stats.present | state.holding("exp_avg")
        placement.reading(moving)  # checks the tensors, and gives them the masters that they need
        if hyper.non_freeze.any():
            later = [state.holding(key) for key in keys_of(self.state_spec, "sometimes")]
            self.require_never_compressed((hyper.non_freeze > 0) & np.any(later, axis=0))
        narrow = np.isin(range(len(moving)), list(placement.parameters.masters))
        with placement.writing(moving & narrow):
            yield members_of(self, hyper)

    def exact_step(
        self,
        members: list[Member],
        grads: TensorList,
        stats: GradStats,
        max_norm: float,
        clip: float = 1.0,
    ) -> Collectives:
        """``clip`` scales the gradients, if the caller knows more of them than ``stats``."""
        if not (members := [member for member in members if stats.present[member.number]]):
            return
        if self.replicas.world_size == 1:
            clip *= clip_factor(stats.own_squared_norm, max_norm)
        else:
            mean = yield from self.mean_gradient(grads, stats, max_norm)
            yield from mean.arrive()
            grads = mean.total
        for member in members:
            if not member.state:
                member.state |= {key: member.zeros() for key in MOMENTS}
            grad = self._gradient(member, grads, clip / self.replicas.world_size)
            member.state["exp_avg"] = member.momentum_with(grad)
            member.update_variance("exp_avg_sq", grad)
        yield from self.move_exactly(members)

    def own_gradients(
        self, members: list[Member], grads: TensorList, stats: GradStats, max_norm: float
    ) -> Returning[Gradients]:
        """Step the groups that stay exact, and return the clipped gradients of the others."""
        known = stats.local or self.replicas.world_size == 1  # the mean's norm is only estimated
        clip = clip_factor(stats.own_squared_norm if known else stats.squared_norm, max_norm)
        exact = np.zeros_like(stats.present)
        exact[[member.number for member in members if member.non_freeze]] = True
        yield from self.exact_step(members, grads, stats.only(exact), 0.0, clip)
        others = [m for m in members if stats.present[m.number] and not m.non_freeze]
        self._report_held(others)
        return [(member, self._gradient(member, grads, clip)) for member in others if member.state]

    def next_is_exact(self) -> bool:
        return not self.progress.compressing and self.progress.step < self.options.frozen_at

    def reset(self, numbers: list[int]) -> None:
        for number in numbers:
            if state := self.state[number]:
                state["exp_avg"].zero_()
        self.warn_once(
            "reset",
            "Only the momentum was reset: DeepSpeed's rule cannot learn its variance again.",
        )

    def for_adamw(self, state: TensorState, order: Order, hyper: Any) -> TensorState:
        if not self.progress.compressing:
            return self.moments(state)
        return moments.from_frozen(state, self.progress.step, hyper._replace(bias_correction=1))

    def adopt_foreign(self, source: str, saved: Snapshot) -> None:
        """Residuals are dropped, as DeepSpeed's own loading does."""
        if source == "torch":
            raise ValueError(
                "DeepSpeed's rules have no bias correction, so they cannot go on from torch's "
                "Adam. Load its state into an optimizer with rule='live'."
            )
        if saved.states and source != self.optimizer:
            raise ValueError(
                f"the state is that of DeepSpeed's {source}, and under rule='deepspeed' "
                f"{self.optimizer} cannot go on from it. Load it into {source}, or use rule='live'."
            )
        saved.states = {number: self.from_deepspeed(s) for number, s in saved.states.items()}

    def from_deepspeed(self, theirs: TensorState) -> TensorState:
        return self.moments(theirs)

    def adopt(self, saved: Snapshot, placement: Placement) -> None:
        counters, own = saved.header["counters"], self.declared("progress")().saved()
        if saved.header["step"] and counters.keys() != own.get("counters", {}).keys():
            raise ValueError(
                f"the saved counters are not {self.optimizer}'s. Did another optimizer save it?"
            )
        for number, state in saved.states.items():
            name = f"the saved state of {placement.parameters.labels[number]}"
            if foreign := ", ".join(sorted(state.keys() - self.state_spec.keys())):
                raise ValueError(
                    f"{name} holds {foreign}, which {self.optimizer} does not keep. Did another "
                    "optimizer save it?"
                )
            if missing := self.implied_keys(state) - state.keys():
                raise ValueError(f"{name} lacks {', '.join(sorted(missing))}")
            sizes = residual_sizes(self.compressed_size(saved, number), saved.replicas)
            for key in state.keys() & sizes.keys():
                if (shape := tuple(state[key].shape)) != (sizes[key],):
                    raise ValueError(f"{key} in {name} has shape {shape}, not {(sizes[key],)}")
            state |= {key: t.contiguous() for key, t in state.items() if isinstance(t, Tensor)}

    def implied_keys(self, state: TensorState) -> set[str]:
        """Those that a tensor's state must have, given the others."""
        return set(RESIDUALS) if state.keys() & set(RESIDUALS) else set()

    def compressed_size(self, saved: Snapshot, number: int) -> int:
        """Of the vector whose residuals a tensor keeps."""
        return int(self.placement.sizes[number])

    def _gradient(self, member: Member, grads: TensorList, scale: float) -> Tensor:
        """A scaled float32 copy in the parameter's own shape; zero if this rank has none."""
        grad = member.zeros()
        if (values := grads.tensors[member.number]) is not None:
            arranged = self.placement.parameters.arranged(member.number, grad)
            arranged.copy_(values.view(arranged.shape))
        return grad.mul_(scale)

    def _report_held(self, members: list[Member]) -> None:
        labels = self.placement.parameters.labels
        remedy = "Warm up for longer, put them in a group with non_freeze=True, or use rule='live'."
        if untrained := [member for member in members if not member.state]:
            self.warn_once(
                "untrained",
                f"{len(untrained)} tensor(s), the first of which is {labels[untrained[0].number]}, "
                "had no gradient in any exact step, so they have no variance to divide by, and are "
                f"held still. {remedy}",
            )
        if not (trained := [member for member in members if member.state]):
            return
        counts = torch.stack([member.held().sum() for member in trained]).tolist()
        if total := sum(counts):
            most = max(counts)
            self.warn_once(
                "held",
                f"{total} coordinate(s) had no variance when it was frozen, {most} of them in "
                f"{labels[trained[counts.index(most)].number]}. They are held still, because "
                f"their steps would be divided by eps alone. {remedy}",
            )
