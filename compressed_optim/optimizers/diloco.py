"""Any torch optimizer, with one bit per parameter once in dozens of steps."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer

from compressed_optim.checkpoints.state import Saved, header_in
from compressed_optim.comm.group import Group, LostRankError
from compressed_optim.comm.pipeline import drive
from compressed_optim.comm.transports.base import Solo, Transport
from compressed_optim.guards.status import GroupStatus
from compressed_optim.optimizers.base import DataParallelOptimizer
from compressed_optim.optimizers.muon import Muon
from compressed_optim.optimizers.wrapping import WrappingOptimizer
from compressed_optim.params.fsdp import FsdpPlacement
from compressed_optim.rules.base import Purpose
from compressed_optim.rules.inner import stepping
from compressed_optim.rules.windowed import WindowedRule
from compressed_optim.warnings import warn


class Hosts(Protocol):
    """Decides who takes part in each exchange, where replicas come and go."""

    def agree(self, attempt: Callable[[], None], undo: Callable[[], None]) -> bool: ...

    def disconnect(self) -> None: ...


class OneBitDiLoCo(WrappingOptimizer):
    """Each replica runs its own ``inner`` optimizer, and once in a window all exchange one bit.

    With ``a`` the weights after the last exchange, ``S`` the sum of the learning rates since, and
    ``Π`` the product of the decoupled weight decays::

        x = one_bit((Π·a - p) / S)
        y = one_bit(flatten(mean of x), as long as one replica's x)
        m = outer_momentum·m + S·y
        a = p = Π·a - outer_lr·(S·y + outer_momentum·m)

    ``flatten`` evens out a matrix's singular values. The idea is from Douillard et al., "DiLoCo"
    (arXiv 2311.08105). Replicas differ between exchanges, so call ``synchronize()`` before
    evaluating or saving weights. With one replica it is the inner optimizer alone. Every rank must
    construct it, and all then hold rank 0's parameters. Ranks of one host need the same hardware.

    Buffers come from rank 0 at each exchange. Weights that have never had a gradient only decay, if
    the inner optimizer decays as torch's AdamW or Muon does, and otherwise stay still. On another
    number of ranks, a checkpoint's inner state is averaged. What is not a float for each weight,
    such as 8-bit state, is the first replica's, and starts afresh on another FSDP mesh.

    Example::

        optimizer = OneBitDiLoCo(torch.optim.AdamW(model.parameters(), lr=1e-3))
        optimizer.attach(model)

    Args:
        inner: A torch optimizer, or :class:`Muon`. Its ``param_groups`` and ``state`` become this
            one's too. From now on, step only this one. It must need no closure. Our own Adam,
            AdamW and AdamScale cannot go inside, so take torch's.
        sync_every: The most steps per exchange. Early windows are shorter: 4 steps, and then a
            twentieth of the steps so far, or a fortieth on more than four replicas.
        overlap: Layers take turns to exchange, and travel during the steps that follow.
        offload: Keep what only exchanges need, 10 bytes per parameter, in the host's memory.
        outer_lr, outer_momentum: By default 0.6 to 1, by the number of replicas; and 0.7.
        options: ``max_grad_norm``, which clips each replica's own gradient; and as for
            :class:`OneBitAdam`, ``process_group``, ``hierarchical``, ``comm_backend_name``,
            ``cuda_aware``, ``max_skipped_steps``, ``drift_check_interval``, ``on_drift`` and
            ``timeout``.
    """

    rule: WindowedRule
    _hosts: Hosts | None = None

    def __init__(
        self,
        inner: Optimizer,
        sync_every: int = 32,
        *,
        overlap: bool = False,
        offload: bool = False,
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
        **options: Any,
    ) -> None:
        options |= {"sync_every": sync_every, "overlap": overlap, "offload": offload}
        options |= {"outer_lr": outer_lr, "outer_momentum": outer_momentum}
        super().__init__(_local(inner), WindowedRule, **options)
        if self.rule.replicas.world_size > 1:
            self._watch_inner()

    @property
    def group(self) -> Group:
        """All the ranks that train these parameters. Under a ``Membership``, this one alone."""
        return self.placement.world.like(Solo()) if self._hosts else self.placement.world

    def defer_to(self, hosts: Hosts, model: nn.Module) -> None:
        """For ``Membership``."""
        sharded = isinstance(self.placement, FsdpPlacement)
        for problem, holds in {
            "has a Membership already": self._hosts,
            "has a process group, and a Membership makes its own": self.group.world_size > 1,
            "trains a sharded model, which a Membership cannot do": sharded,
            "has overlap, which a Membership cannot do": self.rule.options.overlap,
            "has taken or loaded steps; make the Membership before that": self.rule.progress.step,
        }.items():
            if holds:
                raise ValueError(f"this optimizer {problem}")
        self._hosts, self.rule.elastic = hosts, True
        self.guards.buffers.add(model, set(model.buffers()))
        self._watch_inner()

    def regroup(self, transport: Transport) -> None:
        """For ``Membership``: go on with other replicas."""
        for group in self.placement.world, self.placement.replicas:
            group.timeout = None  # the transport has a limit of its own
            group.rebuild(transport)
        self.rule.drop_residuals()
        self.guards.regroup()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, with rank 0's values. Every rank must call it."""
        if self._hosts:
            raise ValueError("add all groups before the Membership, or a newcomer would lack some")
        super().add_param_group(param_group)

    def rank_state(self) -> Saved:
        saved = super().rank_state()
        if self._hosts:  # any host may go on from it
            header_in(saved).update(rank=None, world_size=1)
        return saved

    def flush(self) -> None:
        self.rule.replicas.wait_for_background()
        self._meet_once(hyper := self.rule.hyperparameters())
        if self.rule.needs_flush(has_stepped=self._has_stepped):
            self._exchange(hyper, Purpose.FLUSH)

    def _after_step(self, hyper: Any, purpose: Purpose) -> None:
        if self.rule.exchange_is_due():
            self.rule.replicas.wait_for_background()
            self._exchange(hyper, purpose)

    def _exchange(self, hyper: Any, purpose: Purpose) -> None:
        """Nothing is applied until all has arrived."""
        rule, guards, hosts = self.rule, self.guards, self._hosts
        in_step, were_apart = purpose is not Purpose.FLUSH, rule.progress.local_steps > 0
        closing = False
        if rule.leave_out_if_not_finite():  # or the others would take such weights for a load
            guards.writes.forget(rule)

        def send() -> None:
            nonlocal closing
            guards.overflow.left_out = rule.left_out
            _, stats, status = self._statistics(hyper, purpose, exchanging=in_step)
            if in_step:  # so scalers can be compared
                guards.overflow.stepped_together = not (status.discarding.any or hosts)
            if status.discarding.all:  # a routine of the script's, which may have moved the weights
                closing = False
                return
            if in_step and stats.usable:
                guards.misuse.check_gradients(rule, stats)
            self._count_left_out(status)
            closing = not (in_step and rule.options.overlap)
            drive(rule.send(stats, everything=closing))

        if hosts is None:
            send()
        elif not hosts.agree(send, rule.undoer()):
            return
        if closing:
            rule.close()
        try:
            if were_apart:
                self._check_replicas(hyper)
        except LostRankError:
            if hosts is None:
                raise
            hosts.disconnect()

    def _watch_inner(self) -> None:
        hook = self.inner.register_step_pre_hook(_warn_of_a_bare_step)
        weakref.finalize(self, hook.remove)

    def _meet_once(self, hyper: Any) -> None:
        if self._hosts:  # which has met already
            return
        if not self.guards.consistency.compared and self.rule.leave_out_if_not_finite():
            self.guards.writes.forget(self.rule)
        super()._meet_once(hyper)

    def _count_left_out(self, status: GroupStatus) -> None:
        rule, progress = self.rule, self.rule.progress
        self.guards.overflow.left_out = False
        progress.lost_steps += progress.steps_since_sending
        progress.lost_steps *= status.left_out.all
        if not status.left_out.any:
            return
        ranks = [rank for rank, out in enumerate(self.placement.world.gather(rule.left_out)) if out]
        problem = f"After step {progress.step}, the weights on ranks {ranks} were not finite."
        if (limit := rule.options.max_skipped_steps) is not None and progress.lost_steps > limit:
            lost, progress.lost_steps = progress.lost_steps, 0
            raise RuntimeError(
                f"{problem} No rank has had a finite window in {lost} steps. Lower the learning "
                "rate, or raise max_skipped_steps."
            )
        rule.warn_once(
            "left out",
            f"{problem} Their window was left out of the mean, and they go on from the common "
            "weights, with a fresh inner optimizer.",
        )


def _warn_of_a_bare_step(optimizer: Optimizer, *_: object) -> None:
    if optimizer not in stepping:
        warn(
            f"The script steps a {type(optimizer).__name__} that has been wrapped, so no exchange "
            "will come. Step the OneBitDiLoCo, and give that to any framework."
        )


def _local(inner: Optimizer) -> Optimizer:
    """That which takes its steps without communicating."""
    if isinstance(inner, Muon):
        if given := sorted(inner.options.model_fields_set):
            raise ValueError(f"Muon's {given[0]} would have no effect; give it to OneBitDiLoCo")
        inner.guards.clipping.by_hand.stop()
        vars(inner)["_opt_called"] = True  # or a scheduler that was built on it would warn
        return inner.inner
    kind = f"{type(inner).__module__}.{type(inner).__name__}"
    if isinstance(inner, DataParallelOptimizer) or not isinstance(inner, Optimizer):
        raise TypeError(
            "OneBitDiLoCo wraps a torch optimizer that does no communication of its own, as in "
            f"OneBitDiLoCo(torch.optim.AdamW(model.parameters())), but got a {kind}"
        )
    closure = inspect.signature(inner.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise TypeError(f"{kind} evaluates the model within its step, which OneBitDiLoCo cannot do")
    return inner
