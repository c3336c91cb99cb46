"""The live rule: which kind of step each tensor takes, and when.

docs/algorithm.md gives the mathematics and the reasons.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from compressed_optim.kernels.tables import Column, Flags, upload
from compressed_optim.optim import late, local, saved_state
from compressed_optim.optim.exact import ExactUpdate
from compressed_optim.optim.noise import noise_ratio, overall_noise_ratio, update_noise_ratio
from compressed_optim.optim.one_bit import OneBitUpdate, live_scalars
from compressed_optim.optim.parameters import Floats, Hyperparameters, indices
from compressed_optim.optim.rule import Rule
from compressed_optim.optim.run import Run
from compressed_optim.optim.survey import Survey, clip_factor
from compressed_optim.optim.trust import Trust


class LiveRule(Rule):
    """OneBitAdam's, and OneBitLamb's if the options have a ``max_coeff``."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.trust = Trust(run.share) if "max_coeff" in run.options else None
        self._exact = ExactUpdate(run, self.trust)
        self._one_bit = (late.OverlappedUpdate if run.options.get("overlap") else OneBitUpdate)(run)
        self._can_compress = run.share.peers.world_size > 1
        self._kept_exact: Flags = np.zeros(0, np.bool_)

    def survey(self, hyper: Hyperparameters) -> tuple[Column, Survey]:
        self.early.check()
        return self.run.survey(hyper, self._extras if self._can_compress else None)

    def update(self, grads: Column, survey: Survey, hyper: Hyperparameters) -> Flags:
        if survey.usable:
            self._update(grads, survey, hyper)
        if self._due():
            self.early.close()
        return survey.stepping

    def next_is_exact(self) -> bool:
        return not self._due()

    def check_ranks(self) -> None:
        self.run.survey(self.run.hyperparameters(), self._extras, gradients=False)

    def synchronize(self) -> None:
        late.settle(self.run, self._one_bit)

    def phase(self) -> str:
        if self.run.progress.compressing:
            return "compressed"
        return "warmup" if self._can_compress else "exact"

    def trust_ratios(self) -> list[float]:
        return list(self.trust.last) if self.trust else []

    def restore(self, saved: dict[str, Any]) -> saved_state.Restored:
        return saved_state.restore(saved, self.run, can_compress=self._can_compress)

    def _due(self) -> bool:
        """Whether this step is a compressed one."""
        progress, exact_steps = self.run.progress, self.run.options["freeze_step"]
        warm = progress.step >= max(exact_steps, progress.rebuilt_at)
        return progress.compressing or (self._can_compress and warm)

    def _update(self, grads: Column, survey: Survey, hyper: Hyperparameters) -> None:
        run = self.run
        late.apply(run, self._one_bit, survey, hyper)
        run.share.bind(run.state, survey.present)
        if self._can_compress:
            update_noise_ratio(run.share, survey)
        if not self._due():
            self._exact.step(grads, survey, run.eased(hyper), early=self.early)
        else:
            if not run.progress.compressing:
                self._exact = ExactUpdate(run, self.trust)  # frees the warm-up's buffers
                run.progress.compressing = run.progress.has_masks = True
            clip = clip_factor(survey.squared_norm, run.max_norm)
            survey = self._step_exact_groups(grads, survey, hyper, clip)
            if self.trust:
                ratio = self.trust.of_compressed_step(survey, hyper, clip)
                hyper = hyper._replace(lr=hyper.lr * ratio)
            self._one_bit.step(grads, survey, hyper, clip)
        run.progress.step += 1

    def _step_exact_groups(
        self, grads: Column, survey: Survey, hyper: Hyperparameters, clip: float
    ) -> Survey:
        """Returns the survey of the other tensors."""
        if not (exact := hyper.non_freeze > 0).any():
            self._kept_exact = exact
            return survey
        if not np.array_equal(exact, self._kept_exact):
            self._require_never_compressed(exact)
            self._kept_exact = exact
        self._exact.step(grads, survey.only(exact), hyper, clip)
        return survey.only(~exact)

    def _require_never_compressed(self, exact: Flags) -> None:
        share = self.run.share
        own = upload(share.holding("denominator").astype(np.uint8), share.device)
        if late := indices(exact & share.of_every_share(own).cpu().numpy().any(axis=0)):
            raise ValueError(
                f"{self.run.parameters.labels[late[0]]} has taken compressed steps, so its group "
                "can no longer become non_freeze"
            )

    def _extras(self, grads: Column) -> Tensor:
        zeros = self._one_bit.zeros.extras(grads)
        return torch.cat([self._trust_extras(grads), zeros], dim=1) if self.trust else zeros

    def _trust_extras(self, grads: Column) -> Tensor:
        run, share = self.run, self.run.share
        assert self.trust
        share.bind(run.state, np.zeros(len(share.sizes), np.bool_))
        steps = share.read("step", np.int64) + 1
        scalars = live_scalars(share, run.hyperparameters(), grads.held, steps, noise_ratio(share))
        return self.trust.extras(grads, scalars)


class LocalStepsRule(LiveRule):
    """ZeroOneAdam's: as a run goes on, peers take more steps between exchanges."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._local = local.LocalUpdate(run, self._one_bit)
        self._heard_from_all = False

    def survey(self, hyper: Hyperparameters) -> tuple[Column, Survey]:
        self._hear_from_all(hyper)
        if not self._in_window():
            return super().survey(hyper)
        extras = self._local.extras if self._ends_window() else None
        return self.run.survey(hyper, extras, alone=self.next_is_alone(hyper))

    def next_is_alone(self, hyper: Hyperparameters) -> bool:
        return self._in_window() and not (self._ends_window() or hyper.non_freeze.any())

    def squared_norms(self, survey: Survey) -> Floats | None:
        if not survey.alone:
            return super().squared_norms(survey)
        self.run.share.bind(self.run.state, np.zeros_like(survey.present))
        if not survey.measuring.all:
            return survey.mean_squared_norms / overall_noise_ratio(self.run.share)
        return survey.mean_squared_norms / self._overall_noise_ratio()

    def update(self, grads: Column, survey: Survey, hyper: Hyperparameters) -> Flags:
        if not self._in_window():
            return super().update(grads, survey, hyper)
        run, alone, last = self.run, survey.alone, self._ends_window()
        if not (alone or survey.usable):
            return survey.stepping
        run.share.bind(run.state, survey.present & survey.usable)
        squared_norm = survey.squared_norm
        if alone:  # a peer's own gradient is longer than the mean, by the noise ratio
            squared_norm = survey.mean_squared_norm / overall_noise_ratio(run.share)
            run.grad_norm = squared_norm**0.5
        clip = clip_factor(squared_norm, run.max_norm) if survey.usable else 0.0
        own = self._step_exact_groups(grads, survey, hyper, clip)
        if last:
            self._local.step_and_exchange(grads, own, hyper, clip)
        else:
            self._local.step(grads, own.only(survey.finite.all()), hyper, clip)
        run.progress.step += 1
        return survey.stepping

    def synchronize(self) -> None:
        run, hyper = self.run, self.run.hyperparameters()
        self._hear_from_all(hyper)
        # Just after an exchange, only the script's writes can have parted the replicas.
        if run.progress.local_steps or (self._in_window() and run.has_stepped):
            _, survey = run.survey(hyper, self._local.extras, gradients=False)
            if run.progress.local_steps:
                self._local.exchange(survey, hyper)

    def phase(self) -> str:
        return "local" if self.run.progress.local_steps else super().phase()

    def _in_window(self) -> bool:
        progress = self.run.progress
        return progress.local_steps > 0 or (progress.compressing and not self._ends_window())

    def _ends_window(self) -> bool:
        progress = self.run.progress
        window = local.steps_per_exchange(progress.step + 1, self.run.options)
        return progress.local_steps + 1 >= window

    def _overall_noise_ratio(self) -> float:
        """The same on all ranks of a host, which must all clip by one factor."""
        share = self.run.share
        own = upload(np.array([overall_noise_ratio(share)]), share.device)
        return float(share.of_every_share(own).cpu().numpy().mean())

    def _hear_from_all(self, hyper: Hyperparameters) -> None:
        """After a load, ranks may not even agree on what comes next."""
        if not self._heard_from_all:
            _, survey = self.run.survey(hyper, self._extras, gradients=False)
            late.apply(self.run, self._one_bit, survey, hyper)  # from an overlapped run's state
            self._heard_from_all = True
