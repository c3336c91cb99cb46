"""The bookkeeping that all the optimizers share."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar, overload

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import ParamsT

from compressed_optim.comm.connect import require_still_alone
from compressed_optim.notices import notify
from compressed_optim.optim import ddp, exporting, options, saved_shards, saved_state
from compressed_optim.optim.rule import Rule
from compressed_optim.optim.run import Run


class DataParallelOptimizer(torch.optim.Optimizer):
    """Takes each rank's own gradients, and does all the communication itself."""

    # What a parameter group may set, besides lr, betas, eps and weight_decay.
    _GROUP_KEYS: ClassVar[frozenset[str]] = frozenset()
    # So torch's GradScaler calls step() even after an overflow, which the other ranks wait for.
    _step_supports_amp_scaling = True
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
        run = self._run
        require_still_alone(run.transport)
        sent_before = run.progress.bytes_sent
        with self._working() as rule, self._unscaling(), run.keeping_watch():
            stepped = rule.step()
        self._last_step = run.progress.bytes_sent - sent_before, run.parameters.sizes[stepped]
        return loss

    def attach(self, model: nn.Module) -> None:
        """Stop a ``DistributedDataParallel`` model from averaging this optimizer's gradients.

        Call it before the first backward pass. DDP goes on averaging any other parameters.
        """
        if self._run.mesh:
            raise TypeError("attach() is for DistributedDataParallel; a sharded model needs none")
        ddp.attach(model, self._offer, self._run.parameters.numbers, self._run.transport)
        self._run.attached = True

    def synchronize(self) -> None:
        """Make replicas agree, before evaluating or saving. Every rank must call it.

        Only ZeroOneAdam's local steps let them differ. With ``overlap``, this applies the last
        step's update. Otherwise it does nothing.
        """
        with self._working() as rule, self._run.keeping_watch():
            rule.synchronize()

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
                self._run.join({len(self.param_groups) - 1: self.param_groups[-1]})
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def state_dict(self) -> dict[str, Any]:
        """This rank's state. It calls no collective, and loads with ``weights_only=True``."""

        def annotate(_: object, saved: dict[str, Any]) -> None:
            saved_state.annotate(saved, self._run)
            if self._run.mesh:
                saved |= saved_shards.common_form(saved, self._run)

        self._run.parameters.require_unchanged(self.param_groups)
        self._run.wait_for_background()
        self._run.has_saved = True
        with self.register_state_dict_post_hook(annotate, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a ``state_dict()``. One that does not fit raises, and changes nothing.

        If the model is sharded, every rank must call it at the same time.
        """
        restored: saved_state.Restored
        run = self._run

        def take_over(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            nonlocal restored
            with self._working() as rule:
                restored = rule.restore(saved_shards.opened(saved, run))
            for group, own in zip(restored.groups, self.param_groups, strict=True):
                self._check_group(group | {"params": own["params"]})
            # Torch would cast the state to each parameter's type, so it gets only the groups.
            return {"state": {}, "param_groups": restored.groups}

        def install(_: object) -> None:
            self.state.update(restored.states)
            run.parameters.orders, run.progress = restored.orders, restored.progress
            run.groups, run.state = self.param_groups, self.state
            run.share, self._rule = restored.share, None
            run.parameters.load_masters(restored.masters)
            run.drift.expect_new_weights()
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
            return exporting.to_adamw(self._run)

    def __getstate__(self) -> dict[str, Any]:
        """For copies and pickles. A rule holds only buffers, and pointers that a copy must not."""
        self._run.wait_for_background()
        own = {name: getattr(self, name) for name in ("_settings", "_run", "_last_step")}
        return super().__getstate__() | own | {"_rule": None}

    def _check_group(self, group: dict[str, Any]) -> None:
        options.check_group(group, self._GROUP_KEYS, self._settings)

    def _offer(self, numbers: list[int]) -> None:
        self._current_rule().offer(numbers)

    def _current_rule(self) -> Rule:
        if self._rule is None:
            self._rule = self._new_rule()
        return self._rule

    @contextmanager
    def _unscaling(self) -> Iterator[None]:
        """A loss scaler sets these two attributes for the length of a step."""
        run, scale = self._run, None
        if (found := getattr(self, "found_inf", None)) is not None:
            scale, run.scaler_overflowed = getattr(self, "grad_scale", None), bool(found)
        try:
            with run.parameters.scaled(1.0 if scale is None else float(scale)):
                yield
        finally:
            run.scaler_overflowed = None

    @contextmanager
    def _working(self) -> Iterator[Rule]:
        """The rule, ready to change parameters. What it has sent is counted afterwards."""
        run, peers = self._run, self._run.share.peers
        run.groups, run.state = self.param_groups, self.state  # wrappers replace these
        run.parameters.require_unchanged(run.groups)
        run.wait_for_background()
        # State that was made in inference mode could not be changed outside it.
        inferring = torch.is_inference_mode_enabled()
        outside = torch.inference_mode(False) if inferring else nullcontext()
        with outside, torch.no_grad(), run.naming_the_step():
            yield self._current_rule()
        run.progress.bytes_sent += peers.bytes_sent
        peers.bytes_sent = 0
