"""The bookkeeping that all the optimizers share."""

import zlib
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, overload

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import ParamsT

from compressed_optim import kernels
from compressed_optim.comm.connect import connect, require_still_alone
from compressed_optim.comm.hosts import two_levels
from compressed_optim.comm.transport import require_agreement
from compressed_optim.kernels.tables import Column
from compressed_optim.notices import notify
from compressed_optim.optim import ddp, options, saved_state
from compressed_optim.optim.exact import ExactRule
from compressed_optim.optim.host_share import HostShare
from compressed_optim.optim.live import LiveRule
from compressed_optim.optim.noise import update_noise_ratio
from compressed_optim.optim.parameters import Hyperparameters, Parameters, indices
from compressed_optim.optim.progress import Progress
from compressed_optim.optim.share import Share
from compressed_optim.optim.survey import Claims, Survey

REBUILD_STEPS = 32

_COPIED = (
    *("_max_grad_norm", "_freeze_step", "_refresh_interval", "_connected", "_parameters"),
    *("_transport", "_kernels", "_progress", "_last_step", "_noticed"),
    *("_hierarchical", "_levels", "_share"),
)


class DataParallelOptimizer(torch.optim.Optimizer):
    """Takes each rank's own gradients, and leaves the same parameters on all ranks.

    Steps are exact for the first ``freeze_step`` (for ever if that is None), then compressed.
    """

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        *,
        max_grad_norm: float | None,
        freeze_step: int | None,
        refresh_interval: int | None,
        process_group: object,
        comm_backend_name: str,
        cuda_aware: bool,
        hierarchical: bool | str,
    ) -> None:
        self._max_grad_norm = options.number("max_grad_norm", max_grad_norm or 0)
        self._freeze_step, self._refresh_interval = freeze_step, refresh_interval
        self._hierarchical = hierarchical
        self._connected = False
        super().__init__(params, defaults)
        tensors = [p for group in self.param_groups for p in group["params"]]
        if not tensors:
            raise ValueError("optimizer got an empty parameter list")
        device = tensors[0].device
        self._parameters = Parameters(device)
        self._transport = connect(process_group, comm_backend_name, device, cuda_aware=cuda_aware)
        self._kernels = kernels.select(device)
        self._progress = Progress()
        self._rule: ExactRule | LiveRule | None = None
        self._last_step = 0, np.zeros(0, np.int64)  # its bytes, and the sizes that stepped
        self._noticed: set[str] = set()
        self._join(dict(enumerate(self.param_groups)))
        self._levels = two_levels(self._transport.inner, hierarchical, device)
        self._share = self._new_share(sliced=True)
        self._connected = True

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Take one step from each rank's own gradients. Every rank must call it."""
        loss = None if closure is None else torch.enable_grad()(closure)()
        require_still_alone(self._transport)
        sent_before = self._share.peers.bytes_sent
        # State that was made in inference mode could not be changed outside it.
        inferring = torch.is_inference_mode_enabled()
        with torch.inference_mode(False) if inferring else nullcontext(), torch.no_grad():
            survey = self._step()
        sent = self._share.peers.bytes_sent - sent_before
        self._progress.bytes_sent += sent
        self._last_step = sent, self._parameters.sizes[survey.stepping]
        return loss

    def attach(self, model: nn.Module) -> None:
        """Stop a ``DistributedDataParallel`` model from averaging this optimizer's gradients.

        Call it before the first backward pass. DDP goes on averaging any other parameters.
        """
        ddp.attach(model, self, self._parameters.numbers, self._transport.inner)

    def synchronize(self) -> None:
        """Make replicas agree. These optimizers leave them identical after every step."""

    def stats(self) -> dict[str, Any]:
        """This rank's figures. It calls no collective.

        Returns:
            ``step`` (steps taken), ``phase`` (of the last step: ``"warmup"``, ``"compressed"``, or
            ``"exact"`` if it will never compress), ``bytes_sent`` (payload, over all steps),
            ``bits_per_parameter`` (in the last step), ``skipped_steps``, ``kernel`` and
            ``hierarchical``. With two levels, only what goes to other hosts counts as sent.
        """
        progress = self._progress
        sent, sizes = self._last_step
        exact = "warmup" if self._can_compress else "exact"
        return {
            "step": progress.step,
            "phase": "compressed" if progress.compressing else exact,
            "bytes_sent": progress.bytes_sent,
            "bits_per_parameter": 8 * sent / int(sizes.sum()) if len(sizes) else 0.0,
            "skipped_steps": progress.skipped_steps,
            "kernel": self._kernels.name,
            "hierarchical": self._share.ranks_per_host > 1,
        }

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, with rank 0's values. Every rank must call it."""
        super().add_param_group(param_group)
        try:
            options.check_group(self.param_groups[-1])
            if self._connected:
                self._join({len(self.param_groups) - 1: self.param_groups[-1]})
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def state_dict(self) -> dict[str, Any]:
        """This rank's state. It calls no collective, and loads with ``weights_only=True``."""

        def annotate(_: object, saved: dict[str, Any]) -> None:
            saved_state.annotate(saved, self._share, self._progress, self._transport)

        self._parameters.require_unchanged(self.param_groups)
        with self.register_state_dict_post_hook(annotate, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a ``state_dict()``. One that does not fit raises, and changes nothing."""
        restored: saved_state.Restored

        def take_over(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            nonlocal restored
            # Slices would drop the residuals of a run that compresses without them.
            stay_flat = self._hierarchical == "auto" and saved_state.is_flat(saved, self._transport)
            share = self._new_share(sliced=not stay_flat)
            restored = saved_state.restore(
                saved, self.param_groups, share, self._transport, self._can_compress
            )
            if stay_flat and self._levels:
                restored.notices.append(
                    "The run goes on with one level, as it was saved. Two would send less between "
                    "hosts: to change over, load it with hierarchical=True."
                )
            # Torch would cast the state to each parameter's type, so it gets only the groups.
            return {"state": {}, "param_groups": restored.groups}

        def install(_: object) -> None:
            self.state.update(restored.states)
            self._parameters.orders, self._progress = restored.orders, restored.progress
            self._share, self._rule = restored.share, None
            if restored.notices:
                notify(" ".join(restored.notices))

        self._parameters.require_unchanged(self.param_groups)
        # As the innermost hooks, so that the user's own see the whole state.
        with (
            self.register_load_state_dict_pre_hook(take_over),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        """For copies and pickles. A rule holds only buffers, and pointers that a copy must not."""
        own = {name: getattr(self, name) for name in _COPIED}
        return super().__getstate__() | own | {"_rule": None}

    @property
    def _can_compress(self) -> bool:
        return self._freeze_step is not None and self._transport.world_size > 1

    def _new_share(self, *, sliced: bool) -> Share:
        if sliced and self._levels:
            return HostShare(self._parameters, self._kernels, self._levels)
        return Share(self._parameters, self._kernels, self._transport.inner)

    def _join(self, groups: dict[int, dict[str, Any]]) -> None:
        self._require_agreement()
        self._parameters.add(groups, self._transport.inner)

    def _require_agreement(self) -> None:
        facts: dict[str, object] = {
            "the optimizer": type(self).__name__,
            "max_grad_norm": self._max_grad_norm,
            "freeze_step": self._freeze_step,
            "refresh_interval": self._refresh_interval,
            "hierarchical": self._hierarchical,
            "the number of steps taken (did every rank load its state?)": self._progress.step,
        }
        for number, group in enumerate(self.param_groups):
            for key in ("lr", "eps", "weight_decay"):
                facts[f"{key} of group {number}"] = float(group[key])
            facts[f"betas of group {number}"] = [float(beta) for beta in group["betas"]]
        require_agreement(self._transport.inner, facts, self._parameters.device)

    def _step(self) -> Survey:
        parameters, progress = self._parameters, self._progress
        parameters.require_unchanged(self.param_groups)
        hyper = parameters.hyperparameters(self.param_groups)
        settings = zlib.crc32(np.array(hyper, np.float32).tobytes(), progress.step)
        grads, survey = self._share.survey(
            progress.step + 1, Claims(settings, progress.lacks_state)
        )
        if not survey.same_settings:  # replicas would drift apart; find out why, and raise
            self._require_agreement()
        if survey.lacks_state:
            self._start_rebuilding()
        self._notice_surprises(survey)
        if not survey.finite.all():
            progress.skipped_steps += 1
        elif survey.stepping.any():
            self._update(grads, survey, hyper)
            progress.step += 1
        return survey

    def _update(self, grads: Column, survey: Survey, hyper: Hyperparameters) -> None:
        share, progress = self._share, self._progress
        share.bind(self.state, survey.present)
        if (left := progress.rebuilt_at - progress.step) > 0:
            # Adam's first steps move every coordinate by the whole rate, which undoes training.
            hyper = hyper._replace(lr=hyper.lr * (1 - (left - 1) / REBUILD_STEPS))
        if self._can_compress:
            ratio = update_noise_ratio(share, survey)
            progress.compressing |= progress.step >= max(
                self._freeze_step or 0, progress.rebuilt_at
            )
        if progress.compressing:
            if not isinstance(self._rule, LiveRule):
                self._rule = LiveRule(share, self._refresh_interval)
            self._rule.step(grads, survey, ratio, hyper, self._max_grad_norm, progress)
        else:
            if not isinstance(self._rule, ExactRule):
                self._rule = ExactRule(share)
            self._rule.step(grads, survey, hyper, self._max_grad_norm)

    def _start_rebuilding(self) -> None:
        progress = self._progress
        self.state.clear()
        self._rule, progress.compressing, progress.lacks_state = None, False, False
        progress.rebuilt_at = progress.step + REBUILD_STEPS
        notify(
            "The optimizer's state was saved in slices, one per rank of a host, and not every rank "
            f"has loaded the slice that it needs. The next {REBUILD_STEPS} steps are exact, and "
            "rebuild the state while the learning rate rises to its value. For an exact resume, "
            "save and load each rank's own state, with the same ranks per host."
        )

    def _notice_surprises(self, survey: Survey) -> None:
        if not survey.finite.all():
            label = self._parameters.labels[indices(~survey.finite)[0]]
            self._notify_once(
                "skipped",
                f"All ranks skipped step {self._progress.step + 1}: on some rank the gradient of "
                f"{label} was not finite. stats() counts this and any further skips.",
            )
        elif survey.peers_look_identical(self._share.peers.world_size):
            self._notify_once(
                "identical",
                "All ranks have the same gradients. If the model is wrapped in "
                "DistributedDataParallel, call optimizer.attach(model), or DDP will go on sending "
                "them in full. Otherwise, check that each rank gets its own data.",
            )

    def _notify_once(self, topic: str, message: str) -> None:
        if topic not in self._noticed:
            self._noticed.add(topic)
            notify(message)
