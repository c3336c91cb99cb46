"""Skips a step whose gradients are not finite, and gives up after too many."""

from typing import ClassVar

import torch

from compressed_optim.guards.base import Guard
from compressed_optim.guards.status import GroupStatus
from compressed_optim.kernels.tables import indices
from compressed_optim.params import shards
from compressed_optim.rules.base import Rule
from compressed_optim.rules.grad_stats import GradStats


class Overflow(Guard):
    SAVED: ClassVar = {"has_skipped_alone": False}
    has_skipped_alone: bool  # so this rank's scheduler may be behind the others'

    def __init__(self) -> None:
        super().__init__()
        self._local_streak = 0  # of steps that this rank has skipped alone
        self.left_out = False  # of this exchange, because its weights were not finite
        # For a loss scaler:
        self.scaler_overflowed: bool | None = None  # None without one
        self.measured_overflow = False  # when the script asked for a norm
        self.scales_may_differ = True
        self.stepped_together = False  # all ranks were in step() for the last step

    def skips(self, rule: Rule, stats: GradStats, status: GroupStatus) -> bool:
        """Whether to skip this step, which it then counts. Too many in a row raise."""
        progress, local, discarded = rule.progress, stats.local, status.discarding.any
        if stats.finite.all():
            if stats.usable or local:
                self._local_streak = progress.skip_streak = 0
            return False
        progress.skipped_steps += 1
        progress.skip_streak = 0 if local else progress.skip_streak + 1
        self._local_streak += local
        self.has_skipped_alone |= local or discarded
        streak = self._local_streak if local else progress.skip_streak
        number = indices(~stats.finite)[0]
        if (limit := rule.options.max_skipped_steps) is not None and streak > limit:
            self._local_streak = progress.skip_streak = 0
            raise _giving_up(rule, number, streak, local=local)
        if self.scaler_overflowed is None:  # a scaler finds its scale by overflowing
            who = f"Rank {rule.placement.world.rank}" if local else "All ranks"
            cause = f"the gradient of {rule.placement.parameters.labels[number]} was not finite"
            rule.warn_once(
                "skipped",
                f"{who} skipped step {progress.step + 1}: {'' if local else 'on some rank '}"
                f"{'the script threw its gradients away' if discarded else cause}. stats() counts "
                "this and any further skips.",
            )
        return True


def _giving_up(rule: Rule, number: int, streak: int, *, local: bool) -> RuntimeError:
    parameters, world, broken = rule.placement.parameters, rule.placement.world, False
    if (grad := parameters.tensors[number].grad) is not None:
        values = shards.local(grad).to_dense().to(torch.promote_types(grad.dtype, torch.float32))
        broken = not (values / parameters.grad_scale).square().sum().isfinite()
    ranks = [world.rank] if local else [r for r, flag in enumerate(world.gather(broken)) if flag]
    return RuntimeError(
        f"step {rule.progress.step + 1} was skipped, {streak} times in a row now. The last "
        f"time, the gradient of {parameters.labels[number]} or its square was not finite "
        f"{f'on ranks {ranks}' if ranks else 'once all ranks were added up'}. Look at the "
        "data there, lower the learning rate, or raise max_skipped_steps."
    )
