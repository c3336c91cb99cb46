"""Each replica's inner optimizer steps alone for a window, and an outer step then joins them.

A window's *pseudo-gradient* is how far it has moved a replica from the *anchor*, where all began
it. With ``overlap``, the tensors are cut into *fragments*, whose windows end at different steps.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.pipeline import Collectives, Pipeline
from compressed_optim.kernels.interface import SKETCH
from compressed_optim.kernels.tables import (
    Flags,
    Floats,
    Scalars,
    TensorList,
    among,
    indices,
    upload,
)
from compressed_optim.params.flat import Order
from compressed_optim.params.placement import Placement
from compressed_optim.rules import window_exchange, window_masks
from compressed_optim.rules.base import Purpose, Rule
from compressed_optim.rules.grad_stats import GradStats
from compressed_optim.rules.inner import Inner
from compressed_optim.rules.options import (
    AboveZero,
    Beta,
    Flag,
    GroupOptions,
    HierarchicalOptions,
    NonNegative,
    Options,
    Positive,
    option,
)
from compressed_optim.rules.progress import Progress
from compressed_optim.rules.spec import Snapshot, TensorState
from compressed_optim.rules.window_exchange import (
    ANCHOR,
    ARRIVED,
    MOMENTUM,
    RESIDUAL,
    SENT,
    WindowExchange,
)
from compressed_optim.rules.window_masks import WindowMasks

FIRST_WINDOW = 4
FRAGMENTS = 4


class WindowedOptions(HierarchicalOptions):
    sync_every: Positive = option(
        32, f"The most steps per exchange. Early windows are shorter, from {FIRST_WINDOW} steps."
    )
    overlap: Flag = option(
        False, "Layers take turns to exchange, and travel during the steps that follow"
    )
    offload: Flag = option(False, "Keep what only exchanges need in the host's memory")
    outer_lr: AboveZero | None = option(
        None,
        "The learning rate of the outer step, which applies the replicas' mean movement",
        "0.6 for up to four replicas, rising to 1 for 32",
    )
    outer_momentum: Beta = option(0.7, "The Nesterov momentum of the outer step")

    @property
    def exact_steps(self) -> int:
        return 0

    def steps_per_exchange(self, step: int, replicas: int) -> int:
        """Early steps change the most, and many replicas lose more by a long window than few."""
        return min(self.sync_every, max(FIRST_WINDOW, step // (20 if replicas <= 4 else 40)))

    def outer_lr_for(self, replicas: int) -> float:
        """The mean of many is less noisy, so it can be followed further."""
        return self.outer_lr or min(0.6 * math.pow(max(replicas / 4, 1), 0.25), 1.0)


class WindowedGroup(GroupOptions):
    lr: NonNegative | None = None  # type: ignore[assignment]


class Hyperparameters(NamedTuple):
    lr: Floats
    weight_decay: Floats  # if it is known to be decoupled


@dataclass
class WindowedProgress(Progress):
    """With ``overlap``, replicas differ until a flush, and ``local_steps`` counts on until then."""

    window_steps: int = 0
    fragments_sent: int = 0  # in this window
    steps_since_sending: int = 0
    stepped: list[int] = field(default_factory=list)  # on this replica, since each was last sent
    travelling: list[int] = field(default_factory=list)  # sent, and yet to be applied
    travelling_lr: list[float] = field(default_factory=list)  # by tensor: the windows' sums
    travelling_decay: list[float] = field(default_factory=list)
    lost_steps: int = 0  # in a row, in windows that were not finite on any replica


class WindowedRule(Rule):
    options: WindowedOptions
    group_options: WindowedGroup
    progress: WindowedProgress
    inner: Inner
    family = "windowed"
    hyper_type = Hyperparameters
    state_spec = window_exchange.SPEC | window_masks.SPEC
    takes_local_steps: ClassVar[bool] = True
    all_steps_are_local: ClassVar[bool] = True
    steps_are_bounded: ClassVar[bool] = False

    def setup(self) -> None:
        self._masks = WindowMasks(self.placement, self.state)
        self._exchange = WindowExchange(self.placement, self.state, offload=self.options.offload)
        self._restarted: set[int] = set()  # since the last statistics began
        self.left_out = False  # of the next mean

    @property
    def _alone(self) -> bool:
        """One that others may join keeps its windows."""
        return self.replicas.world_size == 1 and not self.elastic

    def connect(self) -> None:
        if self.options.overlap and not self._alone:
            _ = self.replicas.background

    def home(self, key: str) -> torch.device:
        offloaded = self.options.offload and self.state_spec[key].kind == "elements"
        return torch.device("cpu") if offloaded else self.placement.device

    # Steps

    def step(
        self, grads: TensorList, stats: GradStats, hyper: Hyperparameters, max_norm: float
    ) -> Collectives:
        yield from ()
        if not self._alone:
            self._open_window(stats.present & stats.usable)
            self._count(stats.stepping & stats.usable, hyper)
        if stats.usable:  # a step that is skipped still counts
            self._masks.note(grads)
            self.inner.step_on_replica(self.placement, grads, stats, max_norm)

    def next_is_local(self, hyper: Hyperparameters) -> bool:
        return not self._alone

    def next_is_exact(self) -> bool:
        return self._alone

    def phase(self) -> str:
        if self._alone:
            return "exact"
        return "local" if self.progress.steps_since_sending else "compressed"

    def _open_window(self, present: Flags) -> None:
        """Anchor tensors where they stand, since the script may have changed them."""
        held = self.state.holding(ANCHOR)
        renewed = held & (self.progress.local_steps == 0)
        if renewed.any():
            renewed &= self._finite(renewed)
        self._admit(present)
        self._anchor(renewed | (present & ~held))

    def _admit(self, present: Flags) -> None:
        self._masks.cover(self._create(RESIDUAL, present))
        self._create(MOMENTUM, present)

    def _create(self, key: str, chosen: Flags) -> Flags:
        return self.state.create(key, chosen, self.home(key))

    def _anchor(self, chosen: Flags, key: str = ANCHOR) -> None:
        if chosen.any():
            self._create(key, chosen)
            weights = self.placement.reading(chosen)
            for number in indices(chosen):
                self._exchange.view(key, number).copy_(weights[number].view(-1))

    def _count(self, stepping: Flags, hyper: Hyperparameters) -> None:
        progress, (lr, decay) = self.progress, self._window()
        progress.window_lr = (lr + hyper.lr).tolist()
        progress.window_decay = (decay * (1 - hyper.lr * hyper.weight_decay)).tolist()
        progress.stepped = indices(stepping | self._among(progress.stepped))
        progress.local_steps += 1
        progress.window_steps += 1
        progress.steps_since_sending += 1

    # Exchanges

    def exchange_is_due(self) -> bool:
        return self._fragments_due() > self.progress.fragments_sent

    def needs_flush(self, *, has_stepped: bool) -> bool:
        """Just after an exchange, only the script's writes can have parted the replicas."""
        return not self._alone and (self.needs_its_weights or has_stepped)

    def leave_out_if_not_finite(self) -> bool:
        """Before an exchange, on all of a replica's ranks. Such a window is taken back whole."""
        anchored = self.placement.on_any_shard(self.state.holding(ANCHOR))
        broken = self.placement.on_any_shard(~self._finite(anchored))
        self.left_out = bool(broken.any())
        if self.left_out:
            self.inner.optimizer.state.clear()
            self.progress.stepped = []
            self._take_back(anchored)
        return self.left_out

    def extras(self, grads: TensorList, purpose: Purpose) -> Tensor | None:
        """Replicas go by the mean of their windows' sums, in case a scheduler lags."""
        if purpose not in (Purpose.FLUSH, Purpose.CHECK):
            return None
        self._restarted, (lr, decay) = set(), self._window()
        rows = np.stack([self._among(self.progress.stepped), lr, 1 - decay], axis=1)
        own = upload(rows.astype(np.float32), grads.device)
        return torch.cat([own, self._masks.column()[:, None]], dim=1)

    def send(self, stats: GradStats, *, everything: bool) -> Collectives:
        """Given statistics with this rule's extras. ``close`` must follow ``everything``."""
        if everything:
            if self.progress.local_steps:
                self._land()
                yield from self._send(np.ones_like(stats.stepping), stats, wait=True)
            return
        progress, sizes, due = self.progress, self._whole_sizes(), self._fragments_due()
        fragment = FRAGMENTS * (sizes.cumsum() - sizes / 2) // max(sizes.sum() + 1, 1)
        self._land()
        turn = (progress.fragments_sent <= fragment) & (fragment < due)
        yield from self._send(turn, stats, wait=False)
        progress.fragments_sent, progress.steps_since_sending = due % FRAGMENTS, 0
        progress.window_steps *= due < FRAGMENTS

    def close(self) -> None:
        """Take the outer step, which ends the window. It asks no other replica."""
        self._land()
        progress = self.progress
        progress.local_steps = progress.window_steps = progress.fragments_sent = 0
        progress.steps_since_sending, progress.window_lr, progress.window_decay = 0, [], []

    def undoer(self) -> Callable[[], None]:
        """What takes back a ``send`` of everything, whether or not that has finished."""
        progress, masks = self.progress.saved(), self._masks.saved()

        def undo() -> None:
            self.progress.load(progress)
            self._masks.load(masks)
            self.state.discard(ARRIVED, self.state.holding(ARRIVED))
            self.drop_residuals()

        return undo

    def drop_residuals(self) -> None:
        """They are of no use once other replicas own the parts of the mean."""
        self.state.bind()
        for number in indices(self.state.holding(RESIDUAL)):
            self.state[number][RESIDUAL].zero_()
        self._exchange.forget_plans()

    def _fragments_due(self) -> int:
        count, progress = FRAGMENTS if self.options.overlap else 1, self.progress
        window = self.options.steps_per_exchange(progress.step, self.replicas.world_size)
        due = min(count * progress.window_steps // window, count)
        return FRAGMENTS // count * due

    def _send(self, turn: Flags, stats: GradStats, *, wait: bool) -> Collectives:
        state, progress, held = self.state, self.progress, self.placement.sizes > 0
        stepped, lr, decayed, found = stats.extras[self.placement.shards.rank].T
        parted = turn & (stepped > 0) & ~self._among(self._restarted)
        moved = parted & (lr > 0)
        self._take_back(parted & ~moved)  # a few optimizers move at a learning rate of zero
        state.bind(chosen := moved & held)
        self._admit(chosen)
        self._anchor(chosen & ~state.holding(ANCHOR))
        # The script may change a tensor that rests, and no anchor must undo that.
        state.discard(ANCHOR, turn & (stepped == 0) & state.holding(ANCHOR))
        own_lr, own_decay = self._window()
        progress.window_lr = np.where(turn, 0, own_lr).tolist()
        progress.window_decay = np.where(turn, 1, own_decay).tolist()
        progress.stepped = indices(self._among(progress.stepped) & ~turn)
        progress.travelling = indices(moved)
        progress.travelling_lr, progress.travelling_decay = lr.tolist(), (1 - decayed).tolist()
        if not chosen.any():
            return
        masks = Pipeline([self._masks.unite(chosen, found)])
        if not wait:
            yield from masks
            self._anchor(chosen, SENT)
        stages, payload = self._exchange.send(
            self.placement.reading(chosen) if wait else None,
            chosen,
            Scalars(lr=lr, decay=1 - decayed),
            self.replicas if wait else self.replicas.background.link,
            left_out=self.left_out,
        )
        if wait:
            yield from masks + Pipeline([stages])
        else:  # counted in advance, so that no figure depends on how far the background has got
            self.replicas.bytes_sent += payload
            self.replicas.background.start(stages)

    def _take_back(self, chosen: Flags) -> None:
        """Return tensors to where their windows began."""
        if not chosen.any():
            return
        with self.placement.writing(chosen) as params:
            for number in indices(chosen & self.state.holding(ANCHOR)):
                params[number].view(-1).copy_(self._start(number))

    def _start(self, number: int) -> Tensor:
        return self._exchange.view(SENT if SENT in self.state[number] else ANCHOR, number)

    def _land(self) -> None:
        """Take the outer step. A replica keeps the steps that it has taken since it sent."""
        progress, options = self.progress, self.options
        moved, added = self._among(progress.travelling), len(self.placement.sizes)
        if moved.any():
            sums = progress.travelling_lr, progress.travelling_decay
            lr, decay = (np.pad(each, (0, added - len(each))) for each in sums)
            chosen, stepped = moved & (self.placement.sizes > 0), self._among(progress.stepped)
            c, outer_lr = (
                Scalars(lr=lr, decay=decay),
                options.outer_lr_for(self.replicas.world_size),
            )
            self._exchange.apply(chosen, c, outer_lr, options.outer_momentum)
            with self.placement.writing(moved) as params:
                for number in indices(chosen):
                    self._rejoin(number, params[number].view(-1), ahead=bool(stepped[number]))
        progress.travelling, progress.travelling_lr, progress.travelling_decay = [], [], []

    def _rejoin(self, number: int, weights: Tensor, *, ahead: bool) -> None:
        anchor = self._exchange.view(ANCHOR, number)
        if ahead:
            weights -= self._exchange.view(SENT, number).to(weights.device)
            weights += anchor.to(weights.device)
        else:
            weights.copy_(anchor)
        self.state[number].pop(SENT, None)

    def _finite(self, chosen: Flags) -> Flags:
        """Of this rank's shards. One whose squares overflow counts as not finite."""
        rows = self.kernels.statistics(self.placement.reading(chosen), seed=0)
        return np.asarray(rows[:, SKETCH].isfinite().cpu().numpy())

    def _window(self) -> tuple[Floats, Floats]:
        return self.progress.window(len(self.placement.sizes))

    def _among(self, numbers: Collection[int]) -> Flags:
        return among(numbers, len(self.placement.sizes))

    def _whole_sizes(self) -> Floats:
        return np.array([p.numel() for p in self.placement.parameters.tensors], np.float64)

    # Options of groups

    @classmethod
    def check_group(cls, group: dict[str, Any], options: Options) -> None:
        super().check_group(group, options)
        for name in ("exp_avg_mask", "non_freeze"):
            if isinstance(value := group.get(name), Tensor) or value:
                raise ValueError(f"{name} is set for a group, but this optimizer does not have it")

    def group_values(self, group: dict[str, Any]) -> list[float]:
        """An optimizer that chooses its own learning rate counts as having one of 1."""
        lr, decoupled = group.get("lr"), group.get("decoupled_weight_decay", "ns_steps" in group)
        return [1.0 if lr is None else float(lr), float(group["weight_decay"] if decoupled else 0)]

    # What a script does between steps

    def has_parted(self, number: int) -> bool:
        return self.progress.local_steps > 0 and ANCHOR in self.state[number]

    def distance_moved(self, number: int) -> Tensor | None:
        if ANCHOR not in self.state[number]:
            return None
        own = self.placement.reading(self._among([number]))[number].view(-1)
        return own.sub(self._start(number).to(own.device), alpha=self._window()[1][number])

    def restart_window(self, number: int) -> None:
        progress = self.progress
        for key in ANCHOR, SENT, ARRIVED:
            self.state[number].pop(key, None)
        self._restarted.add(number)
        progress.window_lr[number], progress.window_decay[number] = 0.0, 1.0
        progress.stepped = [each for each in progress.stepped if each != number]
        progress.travelling = [each for each in progress.travelling if each != number]

    def cancel_pending(self, numbers: Collection[int]) -> None:
        for number in numbers:
            if number >= 0 and MOMENTUM in self.state[number]:
                self.state[number][MOMENTUM].zero_()

    # Saved state

    def fresh_keys(self, hyper: Hyperparameters, replicas: int) -> list[str]:
        return [MOMENTUM]

    def replicated(self, state: TensorState) -> list[Tensor]:
        return [state[MOMENTUM]] if MOMENTUM in state else []

    def common_state(self, state: TensorState, order: Order, hyper: Any) -> TensorState:
        return {MOMENTUM: state[MOMENTUM]} if MOMENTUM in state else {}

    def adopt(self, saved: Snapshot, placement: Placement) -> None:
        """One replica has no outer steps."""
        if placement.replicas.world_size == 1 and not self.elastic:
            own = {each.name for each in fields(WindowedProgress)} - Progress().saved().keys()
            saved.header = {key: value for key, value in saved.header.items() if key not in own}
            saved.header |= {"local_steps": 0, "window_lr": [], "window_decay": []}
            saved.states = {}
