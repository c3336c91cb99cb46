"""The bookkeeping that all the optimizers share."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar, Self, overload

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import ParamsT

from compressed_optim.comm.connect import require_still_alone
from compressed_optim.notices import notify
from compressed_optim.optim import (
    attaching,
    clipping,
    exporting,
    ignored,
    measuring,
    options,
    resets,
    saved_format,
    saved_portable,
    saved_shards,
    saved_state,
)
from compressed_optim.optim.ignored import Ignored
from compressed_optim.optim.passes import Passes, after_clearing
from compressed_optim.optim.rule import Rule
from compressed_optim.optim.run import Run
from compressed_optim.optim.survey import Purpose


class DataParallelOptimizer(torch.optim.Optimizer):
    """Takes each rank's own gradients, and does all the communication itself."""

    # What a parameter group may set, besides lr, betas, eps and weight_decay.
    _GROUP_KEYS: ClassVar[frozenset[str]] = frozenset()
    _run: Run

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        settings: dict[str, Any],
        process_group: object,
    ) -> None:
        """``defaults`` go into each group. ``settings`` are the other options."""
        self._settings = settings = options.common(settings)
        super().__init__(params, defaults)
        self._run = Run(type(self).__name__, self.param_groups, settings, process_group)
        self._rule: Rule | None = None
        self._last_step = 0, np.zeros(0, np.int64)  # its bytes, and the sizes that stepped
        self._ignored: Ignored | None = None
        clipping.register(self)

    @abstractmethod
    def _new_rule(self) -> Rule: ...

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Take one step from each rank's own gradients. Every rank must call it."""
        loss = None if closure is None else torch.enable_grad()(closure)()
        run, passes = self._run, self._run.passes
        require_still_alone(run.transport)
        grads = (p.grad for p in run.parameters.tensors)
        if not self.state and saved_portable.torch_wants_keys(self.param_groups):
            saved_portable.show_keys(self.state, self._current_rule())
        elif passes.skipped and not any(grad is not None and grad.any() for grad in grads):
            passes.skipped = False  # zero_grad() has taken this rank's part
        else:
            self._take_step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch. If that comes in place of a step on only some ranks, all skip the step."""
        super().zero_grad(set_to_none)
        after_clearing(self)

    def attach(self, model: nn.Module) -> None:
        """Keep all of a model in step, as DDP would. Call it on every rank, before training.

        A ``DistributedDataParallel`` wrapper stops averaging this optimizer's gradients, and does
        the rest as before. Without one, all ranks take rank 0's frozen parameters and buffers, and
        the gradients that another package's optimizer needs are averaged.
        """
        with self._working():
            attaching.attach(model, self)

    def synchronize(self) -> None:
        """Make replicas agree, before evaluating or saving. Every rank must call it.

        Only ZeroOneAdam's local steps let them differ. With ``overlap``, this applies the last
        step's update. Otherwise it does nothing.
        """
        if self._run.passes.in_local_step and self._run.passes.in_local_step.is_cleared():
            after_clearing(self)
        with self._working() as rule, self._run.keeping_watch():
            rule.synchronize()
        self._run.has_stepped = False

    def stats(self) -> dict[str, Any]:
        """This rank's figures. It calls no collective.

        Returns:
            ``step`` (steps taken), ``phase`` (of the last step: ``"warmup"``, ``"compressed"``,
            ``"local"``, or ``"exact"`` if it will never compress), ``bytes_sent`` (payload, over
            all steps), ``bits_per_parameter`` (in the last step), ``skipped_steps``, ``kernel``,
            ``hierarchical``, ``grad_norm`` (of the last mean gradient, before clipping) and
            ``repairs`` (of replicas that differed). With two levels, only what goes to other hosts
            counts as sent. Under FSDP so does only what goes to other replicas, and the bits are
            per parameter of this rank's shards.
        """
        run, (sent, sizes) = self._run, self._last_step
        return {
            "step": run.progress.step,
            "phase": self._current_rule().phase(),
            "bytes_sent": run.progress.bytes_sent,
            "bits_per_parameter": 8 * sent / int(sizes.sum()) if sizes.any() else 0.0,
            "skipped_steps": run.progress.skipped_steps,
            "kernel": run.kernels.name,
            "hierarchical": run.share.ranks_per_host > 1,
            "grad_norm": None if run.grad_norm is None else float(run.grad_norm),
            "repairs": run.progress.repairs,
        }

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, with rank 0's values. Every rank must call it."""
        super().add_param_group(param_group)
        try:
            self._check_group(self.param_groups[-1])
            if hasattr(self, "_run"):
                self._run.groups = self.param_groups
                self._run.writes.look(self._run)
                self._run.join({len(self.param_groups) - 1: self.param_groups[-1]})
                self._run.writes.accept(self._run)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def state_dict(self) -> dict[str, Any]:
        """This rank's state. It calls no collective, and loads with ``weights_only=True``."""

        def annotate(_: object, saved: dict[str, Any]) -> None:
            saved_state.annotate(saved, self._run)
            if own := self._ignored:
                header = saved["param_groups"][0][saved_format.KEY]
                header[ignored.KEY] = own.numbers, own.optimizer.state_dict()
            run, rule = self._run, self._current_rule()
            blank = run.wants_blank and not (run.progress.step or self.state)
            if blank:
                saved |= saved_portable.blank(saved, rule)
            if run.mesh:
                saved |= saved_shards.common_form(saved, run)
            elif not blank:
                saved |= saved_portable.portable_form(saved, rule)

        self._run.parameters.require_unchanged(self.param_groups)
        self._run.wait_for_background()
        resets.note(self)
        self._run.writes.look(self._run)
        self._run.has_saved = True
        with self.register_state_dict_post_hook(annotate, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a ``state_dict()``. One that does not fit raises, and changes nothing.

        If the model is sharded, every rank must call it at the same time.
        """
        restored: saved_state.Restored
        own: Ignored | None = None
        run = self._run

        def take_over(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            nonlocal restored, own
            saved = saved_format.own_form(saved)
            with self._working() as rule:
                restored = rule.restore(saved_shards.opened(saved, run))
            for group, ours in zip(restored.groups, self.param_groups, strict=True):
                self._check_group(group | {"params": ours["params"]})
            if (
                theirs := saved.get("param_groups", [{}])[0]
                .get(saved_format.KEY, {})
                .get(ignored.KEY)
            ):
                own = Ignored(self, theirs[0])
                own.optimizer.load_state_dict(theirs[1])
            # Torch would cast the state to each parameter's type, so it gets only the groups.
            return {"state": {}, "param_groups": restored.groups}

        def install(_: object) -> None:
            self.state = resets.States(restored.states)
            self.state.settled(compressing=restored.progress.compressing)
            run.host_copy, run.fall_back = restored.host_copy, restored.fall_back
            self._ignored = own
            run.parameters.ignored.update(own.numbers if own else ())
            run.writes.expect_load(set(run.progress.writes))
            run.passes = Passes()
            run.scales_may_differ |= restored.progress.local_steps > 0
            run.parameters.orders, run.progress = restored.orders, restored.progress
            run.groups, run.state = self.param_groups, self.state
            # A rank may be loading alone. It must send what the others expect, to tell them so.
            early, self._rule = self._current_rule().early, None
            if early.is_armed() and type(restored.share) is type(run.share):
                self._current_rule().early = early
            else:
                run.share = restored.share
            run.parameters.load_masters(restored.masters)
            run.drift.expect_new_weights()
            run.hand_clipping.watch(run)
            if restored.notices:
                notify(" ".join(restored.notices))

        # As the innermost hooks, so that the user's own see the whole state.
        with (
            self.register_load_state_dict_pre_hook(take_over),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def to_adamw_state_dict(self) -> dict[str, Any]:
        """State for a ``torch.optim.AdamW`` over the same groups. Every rank must call it."""
        self.synchronize()
        with self._working():
            exported = exporting.to_adamw(self._run)
        if own := self._ignored:
            states = own.optimizer.to_adamw_state_dict()["state"]
            exported["state"] |= {own.numbers[place]: state for place, state in states.items()}
        return exported

    def __getstate__(self) -> dict[str, Any]:
        """For copies and pickles. A rule holds only buffers, and pointers that a copy must not."""
        self._run.wait_for_background()
        resets.note(self)
        own = {
            name: getattr(self, name) for name in ("_settings", "_run", "_last_step", "_ignored")
        }
        return super().__getstate__() | own | {"_rule": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        clipping.register(self)

    def _check_group(self, group: dict[str, Any]) -> None:
        options.check_group(group, self._GROUP_KEYS, self._settings)

    def _alone(self, groups: list[dict[str, Any]], settings: dict[str, Any], link: object) -> Self:
        """Another optimizer of this class, with options that have been checked already."""
        other = object.__new__(type(self))
        DataParallelOptimizer.__init__(other, groups, self.defaults, settings, link)
        return other

    def _take_step(self, purpose: Purpose = Purpose.STEP) -> None:
        run = self._run
        skipped_before, sent_before = run.progress.skipped_steps, run.progress.bytes_sent
        try:
            with self._surveying(purpose) as rule, run.keeping_watch():
                run.hand_clipping.compare(run)
                stepped = rule.step()
        finally:
            passes, run.passes = run.passes, Passes(expected=run.passes.finished)
        skipped = run.progress.skipped_steps > skipped_before
        run.passes.skipped = skipped and purpose is Purpose.DISCARD
        if self._ignored and purpose is Purpose.STEP and not skipped:
            self._ignored.step(run)
        run.hand_clipping.watch(run)
        run.has_read_norm, run.has_stepped, run.last_used = False, True, None
        if purpose is Purpose.STEP:
            measuring.note_step(run)
        if passes.norm is not None:
            run.grad_norm = passes.norm
        self._last_step = run.progress.bytes_sent - sent_before, run.parameters.sizes[stepped]

    def _current_rule(self) -> Rule:
        if self._rule is None:
            self._rule = self._new_rule()
        return self._rule

    @contextmanager
    def _surveying(self, purpose: Purpose, numbers: list[int] | None = None) -> Iterator[Rule]:
        """``numbers`` are the tensors that are to count in the norm, if not all are."""
        run, own = self._run, self._run.parameters.ignored
        with self._working() as rule:
            if run.progress.resets:
                rule = resets.carry_out(self)
            if own and len(own) > len(self._ignored.numbers if self._ignored else ()):
                older, self._ignored = self._ignored, Ignored(self, sorted(own))
                self._ignored.take_over(run, older)
            run.ignored_squares = ignored.squared_norm(run, own.intersection(numbers or own))
            run.purpose = purpose
            yield rule

    @contextmanager
    def _working(self) -> Iterator[Rule]:
        """The rule, ready to change parameters. What it has sent is counted afterwards."""
        run, peers = self._run, self._run.share.peers
        run.groups = self.param_groups  # wrappers replace it
        run.parameters.require_unchanged(run.groups)
        run.wait_for_background()
        states = resets.note(self)
        # State that was made in inference mode could not be changed outside it.
        inferring = torch.is_inference_mode_enabled()
        outside = torch.inference_mode(False) if inferring else nullcontext()
        with outside, torch.no_grad(), run.naming_the_step():
            run.writes.look(run)
            try:
                yield self._current_rule()
            finally:
                run.writes.accept(run)
                states.settled(compressing=run.progress.compressing)
        for link in (peers, run.replicas):
            run.progress.bytes_sent += link.bytes_sent
            link.bytes_sent = 0
