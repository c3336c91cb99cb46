"""All the guards of one optimizer, in the order in which a step consults them."""

from typing import Any

from compressed_optim.guards import consistency, writes
from compressed_optim.guards.base import Guard
from compressed_optim.guards.buffers import Buffers
from compressed_optim.guards.clipping import Clipping
from compressed_optim.guards.discards import Discards, Passes
from compressed_optim.guards.divergence import Divergence
from compressed_optim.guards.misuse import Misuse
from compressed_optim.guards.norms import Norms
from compressed_optim.guards.overflow import Overflow
from compressed_optim.guards.resets import Resets
from compressed_optim.guards.status import GroupStatus, RankStatus
from compressed_optim.guards.unequal_writes import UnequalWrites
from compressed_optim.params.fsdp import FsdpPlacement
from compressed_optim.rules.base import Purpose, Rule
from compressed_optim.rules.grad_stats import GradStats
from compressed_optim.rules.spec import Header


class Guards:
    """Each adds a flag or a hash to the statistics, and sends more only if ranks differ."""

    def __init__(self, optimizer: str) -> None:
        self.overflow, self.clipping, self.norms = Overflow(), Clipping(), Norms()
        self.consistency, self.divergence = consistency.Consistency(optimizer), Divergence()
        self.writes, self.buffers, self.resets = writes.Writes(), Buffers(), Resets()
        self.discards, self.misuse = Discards(), Misuse()

    def status(self, rule: Rule, hyper: Any, purpose: Purpose, *, local: bool) -> RankStatus:
        discarding, by_hand = purpose is Purpose.DISCARD, self.clipping.by_hand
        settings = self.consistency.checksum(rule, hyper, self.resets.resets)
        return RankStatus(
            measuring=purpose is Purpose.MEASURE,
            discarding=discarding,
            has_saved=self.misuse.has_saved,
            has_read_norm=self.norms.has_read,
            lacks_state=rule.progress.lacks_state,
            has_skipped_alone=self.overflow.has_skipped_alone,
            has_clamped=bool(by_hand.bounds),
            discards_overflow=discarding and self.discards.passes.overflowed(),
            left_out=self.overflow.left_out,
            factor=by_hand.factor or 1.0,
            settings=settings ^ self.divergence.checksum(rule, local=local),
            writes=self.writes.checksum(rule, local=local)
            ^ (0 if local else self.buffers.checksum()),
        )

    def reconcile_writes(self, rule: Rule, status: GroupStatus, *, local: bool) -> None:
        if status.measuring.any or status.discarding.all:  # a write may yet be taken back
            return
        sharded = isinstance(rule.placement, FsdpPlacement)
        if not (agreed := status.same_writes_by_shard if sharded else status.same_writes):
            UnequalWrites(self.writes, rule, local).reconcile()
        if not local:
            rule.cancel_pending(self.writes.finish())
            world, left_out = rule.placement.world, status.left_out.only_some
            source = world.gather(self.overflow.left_out).index(False) if left_out else 0
            self.buffers.broadcast(world, source, agreed=agreed)

    def compare_ranks(self, rule: Rule, hyper: Any, stats: GradStats, status: GroupStatus) -> None:
        """Raise if their settings differ, and repair their weights if those do."""
        self.consistency.compared = True
        self.overflow.has_skipped_alone |= (lagging := status.has_skipped_alone)
        if status.same_settings:
            pass
        elif status.discarding.any or status.measuring.only_some:  # at other places in the script
            self.divergence.check_soon()
        else:
            self.consistency.require(rule, self.resets.resets, lr=not lagging)
            # Where learning rates differ in every step, they say nothing of the weights.
            due = not lagging or consistency.follow_first_rank(
                rule, hyper, self.divergence.checking
            )
            if due and not rule.progress.local_steps:
                self.divergence.settle(rule)
        self.misuse.check_saving(rule, status)
        self.divergence.watch(stats.stepping)

    def skips(self, rule: Rule, stats: GradStats, status: GroupStatus) -> bool:
        """The last word on a step's gradients: whether it counts as skipped."""
        self.overflow.stepped_together = not (stats.local or status.discarding.any)
        if status.discarding.all and not stats.local:  # so nobody is taking a step
            if not (self.discards.passes.measured or status.discards_overflow):
                self.discards.count(rule.progress.step)
            return False
        known = stats.local or rule.replicas.world_size == 1  # the mean's norm is only estimated
        rule.grad_norm = (stats.own_squared_norm if known else stats.squared_norm) ** 0.5
        squares = stats.own_squared_norms if known else stats.squared_norms
        self.norms.hear(squares, status, local=stats.local)
        if not self.overflow.skips(rule, stats, status):
            self.misuse.check_gradients(rule, stats)
            return False
        if rule.progress.skip_streak == 2:  # the cause may be one replica's weights
            self.divergence.check_soon()
        return True

    def forget_gradients(self) -> Passes:
        """They have been used or thrown away. Returns what was known of them."""
        passes = self.discards.passes
        self.discards.passes = Passes(expected=passes.finished)
        self.norms.forget()
        return passes

    def saved(self, rule: Rule) -> Header:
        header = {key: value for guard in self._saving() for key, value in guard.saved().items()}
        header["weight_sums"] = writes.weight_sums(rule)
        return {key: value for key, value in header.items() if value}

    def load(self, header: Header, rule: Rule) -> None:
        for guard in self._saving():
            guard.load(header)
        self.discards.passes, self.consistency.compared = Passes(), False
        self.overflow.scales_may_differ |= rule.progress.local_steps > 0
        self.norms.forget()
        self.divergence.expect_new_weights()
        self.clipping.by_hand.watch(rule)

    def regroup(self) -> None:
        """There are other ranks now, which have not seen the checks so far."""
        self.divergence = Divergence()
        self.buffers.start_again()

    def trust_weights(self, rule: Rule) -> None:
        """All ranks are known to have the state and the weights that belong together."""
        self.consistency.compared = True
        self.writes.trust(rule)

    def _saving(self) -> list[Guard]:
        return [self.overflow, self.clipping.by_hand, self.writes, self.resets, self.discards]
