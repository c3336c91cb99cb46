"""The course of a step: gradient statistics, then the guards, then the rule."""

import math
from abc import abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from compressed_optim.checkpoints import restore
from compressed_optim.checkpoints.portable import remove_placeholders
from compressed_optim.comm.group import LostRankError
from compressed_optim.comm.pipeline import Collectives, drive
from compressed_optim.guards.combined import Guards
from compressed_optim.guards.discards import Measured
from compressed_optim.guards.resets import States
from compressed_optim.guards.statistics import grad_stats
from compressed_optim.guards.status import GroupStatus
from compressed_optim.kernels.tables import TensorList
from compressed_optim.optimizers.ignored import Ignored
from compressed_optim.params.parameters import Groups
from compressed_optim.params.placement import Placement
from compressed_optim.rules.base import Purpose, Rule
from compressed_optim.rules.grad_stats import GradStats
from compressed_optim.rules.spec import Snapshot


class Statistics(NamedTuple):
    grads: TensorList  # this rank's shards of its replica's
    stats: GradStats
    status: GroupStatus


class Measurement(NamedTuple):
    norm: float | None  # of the mean gradient, if that is known without averaging it
    together: bool = False  # all ranks have asked, so they can average it
    local: bool = False


class SteppingOptimizer(torch.optim.Optimizer):
    """Its methods are for this package: ``DataParallelOptimizer`` has those for scripts."""

    rule: Rule
    guards: Guards
    _ignored: Ignored
    _fallback: Snapshot | None = None  # from a load until the next step, if a rank lacks its shard
    _has_stepped = False  # since the last flush
    _last_step = 0, 0  # its bytes, and the elements that stepped

    @property
    def placement(self) -> Placement:
        return self.rule.placement

    def take_step(self, purpose: Purpose = Purpose.STEP) -> None:
        rule, guards, parameters = self.rule, self.guards, self.placement.parameters
        self._count_between_steps()
        sent_before = rule.progress.bytes_sent
        try:
            with self.working():
                hyper = self._prepare()
                grads, stats, status = self._final_statistics(hyper, purpose)
                skipped = guards.skips(rule, stats, status)
                max_norm = guards.clipping.max_norm(rule.options)
                if stats.usable or stats.local:  # a step that a rank skips alone still counts
                    self._advance(grads, stats, hyper, max_norm)
                    self._after_step(hyper, purpose)
                rule.end_step(stats)
        finally:
            passes, guards.clipping.next_step = guards.forget_gradients(), 0.0
        guards.discards.passes.skipped = skipped and purpose is Purpose.DISCARD
        if purpose is Purpose.STEP and not skipped:
            self._ignored.step(rule, max_norm)
        guards.clipping.by_hand.watch(rule)
        guards.norms.end_step(parameters.tensors if purpose is Purpose.STEP else [])
        rule.grad_norm = rule.grad_norm if passes.norm is None else passes.norm
        elements = int(parameters.sizes[stats.stepping].sum())
        self._last_step = rule.progress.bytes_sent - sent_before, elements
        self._has_stepped = True

    def flush(self) -> None:
        """Within ``working``."""
        rule, hyper = self.rule, self.rule.hyperparameters()
        self._meet_once(hyper)
        if rule.needs_flush(has_stepped=self._has_stepped):
            stats = self._statistics(hyper, Purpose.FLUSH).stats
            self._drive(rule.flush(stats, hyper), hyper)

    def after_clearing(self) -> None:
        """Of gradients. If no step has used them, the other ranks may be taking that step."""
        guards, passes = self.guards, self.guards.discards.passes
        if not (passes.finished or passes.measured):
            guards.norms.estimate = None
        elif guards.discards.is_a_skip(self.rule):
            self.take_step(Purpose.DISCARD)
        else:
            guards.forget_gradients()

    def measure(self, numbers: list[int], *, norms: bool) -> Measurement | None:
        """For a script that clips these tensors. None if DDP would not have averaged them yet."""
        guards, parameters = self.guards, self.placement.parameters
        old, tensors = guards.discards.passes, parameters.tensors
        if old.in_local_step and old.in_local_step.was_cleared():
            self.after_clearing()
            new = guards.discards.passes
            new.finished, new.sample = old.finished, old.sample
        passes = guards.discards.passes
        if passes.expected and not passes.finished:  # so other ranks may be anywhere
            return None
        if (known := guards.norms.take_unasked(tensors, numbers)) is not None and norms:
            return Measurement(known, local=passes.in_local_step is not None)
        with self.working():
            _, stats, status = self._gradient_statistics(self._prepare(), Purpose.MEASURE, numbers)
            all_ask = status.measuring.all
            squares = self.rule.squared_norms(stats, together=all_ask) if norms else None
        passes.measured = True
        guards.overflow.measured_overflow |= not stats.finite.all()
        if stats.local and not guards.norms.used_by_last_step():
            largest = [tensors[n] for n in np.argsort(stats.own_squared_norms)[::-1]]  # NaN first
            held = (p for p in largest if p.requires_grad and p.grad is not None)
            passes.in_local_step = next(map(Measured, held), None)
        if squares is None:
            return Measurement(None, all_ask and not stats.local, stats.local)
        if passes.norm is None:
            passes.norm = math.sqrt(squares.sum() + stats.other_squares)
        if all_ask and not parameters.ignored:
            guards.norms.keep_unasked(tensors, numbers, squares)
        norm = math.sqrt(squares[numbers].sum() + stats.other_squares)
        return Measurement(norm, all_ask and not stats.local, stats.local)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Around all that may change weights or state. What it has sent is counted afterwards."""
        rule, step = self.rule, self.rule.progress.step + 1
        # State that was made in inference mode could not be changed outside it.
        inferring = torch.is_inference_mode_enabled()
        try:
            with torch.inference_mode(False) if inferring else nullcontext(), torch.no_grad():
                states = self._follow_script()
                try:
                    yield
                finally:
                    self.guards.writes.accept(rule)
                    states.settled(compressing=rule.progress.compressing)
        except LostRankError as error:
            error.step = step
            raise
        rule.progress.bytes_sent += self.placement.take_bytes_sent()

    def _count_between_steps(self) -> None:
        """Such as a save's messages. What the backward pass has sent belongs to the next step."""
        self.rule.progress.bytes_sent += self.placement.take_bytes_sent(self.placement.world)

    def _follow_script(self) -> States:
        """Take in what the script has done to groups, state and weights. It calls no collective."""
        rule = self.rule
        rule.groups = self.param_groups  # wrappers replace it
        self.placement.parameters.follow(rule.groups)
        states = self._follow_state()
        rule.state.bind()
        self.guards.writes.look(rule)
        return states

    def _follow_state(self) -> States:
        rule, resets = self.rule, self.guards.resets
        rule.replicas.wait_for_background()  # until then, the state may be changing
        states, removed = resets.follow(self.state, rule)
        self.state = states
        self._ignored.reset(removed)
        if not rule.progress.step:
            remove_placeholders(states)
        resets.defer(states, removed, rule)
        return states

    def _after_step(self, hyper: Any, purpose: Purpose) -> None:
        """One that has been counted."""

    @abstractmethod
    def _alone(self, groups: Groups) -> Any:
        """Another with the same rule and options, on this rank alone."""

    def _prepare(self) -> Any:
        """Carry out what the script has left for the next step. Returns the hyperparameters."""
        rule, resets, hyper = self.rule, self.guards.resets, self.rule.hyperparameters()
        if resets.resets:
            self._statistics(hyper, Purpose.CHECK)
            self.flush()
            rule.reset(resets.resets)
            rule.restart(self.placement)
            rule.state.bind()
            resets.resets = []
        self._ignored.follow(rule, self._alone)
        return hyper

    def _advance(self, grads: TensorList, stats: GradStats, hyper: Any, max_norm: float) -> None:
        rule, progress, writes = self.rule, self.rule.progress, self.guards.writes
        rule.state.bind(stats.present & stats.usable)
        exact, factor = rule.next_is_exact(), progress.lr_factor
        eased = hyper if factor == 1 else hyper._replace(lr=hyper.lr * factor)

        def counted() -> Collectives:
            yield from rule.step(grads, stats, eased, max_norm)
            progress.step += 1
            progress.compressing |= not exact
            writes.widest_window = max([writes.widest_window, *progress.window_lr])

        self._drive(counted(), hyper)

    def _drive(self, collectives: Collectives, hyper: Any) -> None:
        were_apart = self.rule.progress.local_steps > 0
        drive(collectives)
        if were_apart:
            self._check_replicas(hyper)

    def _check_replicas(self, hyper: Any) -> None:
        """Just after an exchange, since the next step parts them again."""
        if self.guards.divergence.due(self.rule):
            self._statistics(hyper, Purpose.CHECK)

    def _final_statistics(self, hyper: Any, purpose: Purpose) -> Statistics:
        by_hand = self.guards.clipping.by_hand
        if not self.guards.discards.passes.measured:
            by_hand.compare(self.placement.parameters)
        found = self._gradient_statistics(hyper, purpose)
        while found.status.measuring.any:  # some ranks have asked for a norm, and will step later
            found = self._gradient_statistics(hyper, purpose)
        _, stats, status = found
        if stats.usable and not stats.local and by_hand.mend(self.rule, status, self.guards.misuse):
            return self._gradient_statistics(hyper, purpose)
        return found

    def _gradient_statistics(
        self, hyper: Any, purpose: Purpose, counted: list[int] | None = None
    ) -> Statistics:
        """As the rule takes them. ``counted`` are the tensors in the norm, if not all are."""
        self._meet_once(hyper)
        others, taken = self._ignored.squared_norm(self.placement.parameters, counted), []

        def measure(without: Collection[int]) -> tuple[TensorList, GradStats]:
            taken.append(self._statistics(hyper, purpose, without, others))
            return taken[-1][:2]

        grads, stats = self.rule.statistics(hyper, measure)
        status = taken[-1].status
        self.guards.overflow.scales_may_differ |= stats.local or status.discarding.any
        return Statistics(grads, stats, status)

    def _meet_once(self, hyper: Any) -> None:
        """After a load, ranks may not even agree on whether the next step is local."""
        if self.rule.takes_local_steps and not self.guards.consistency.compared:
            self._statistics(hyper, Purpose.CHECK)

    def _statistics(
        self,
        hyper: Any,
        purpose: Purpose,
        without: Collection[int] = (),
        other_squares: float = 0.0,
        *,
        exchanging: bool = False,
    ) -> Statistics:
        """One round, and what the guards do if it shows that ranks differ.

        An exchange that follows a local step takes that step's gradients again, on all ranks.
        """
        rule, guards, placement = self.rule, self.guards, self.placement
        if purpose in (Purpose.CHECK, Purpose.FLUSH):
            own, local = TensorList.empty(placement.parameters.sizes, placement.device), False
            overflowed = False
        else:
            own, local = placement.gradients(without), rule.next_is_local(hyper) and not exchanging
            overflowed = purpose is Purpose.DISCARD or bool(guards.overflow.scaler_overflowed)
        flags, scattered = guards.status(rule, hyper, purpose, local=local).flags(), False
        while not scattered:
            grads = placement.scatter(own)
            stats = grad_stats(
                grads,
                placement,
                seed=rule.progress.step + 1,
                held=own.held,
                extras=rule.extras(grads, Purpose.FLUSH if exchanging else purpose),
                flags=flags,
                other_squares=other_squares,
                overflowed=overflowed or not math.isfinite(other_squares),
                local=local,
                meanwhile=partial(rule.anticipate, own.held, purpose),
            )
            scattered = placement.has_scattered(stats.stepping, local=local)
        status = GroupStatus.of(stats)
        guards.reconcile_writes(rule, status, local=local)
        if status.lacks_state and not local:
            self._replace_missing_state()
            return self._statistics(hyper, purpose, without, other_squares)
        if not local:
            self._fallback = None
            guards.compare_ranks(rule, hyper, stats, status)
        return Statistics(grads, stats, status)

    def _replace_missing_state(self) -> None:
        fallback, self._fallback = self._fallback, None
        restore.replace_missing_state(self.rule, fallback)
