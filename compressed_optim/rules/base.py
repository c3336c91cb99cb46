"""What an optimizer asks of its update rule."""

import inspect
from abc import ABC, abstractmethod
from collections import defaultdict, namedtuple
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.pipeline import Collectives
from compressed_optim.kernels.tables import Flags, Floats, TensorList
from compressed_optim.params.flat import Order
from compressed_optim.params.parameters import Groups
from compressed_optim.params.placement import Placement
from compressed_optim.rules.grad_stats import GradStats
from compressed_optim.rules.inner import Inner
from compressed_optim.rules.options import GroupOptions, Options
from compressed_optim.rules.progress import Progress
from compressed_optim.rules.spec import Entry, Header, Snapshot, Spec, TensorState, keys_of
from compressed_optim.rules.state import State
from compressed_optim.warnings import WarnOnce

# Takes the statistics of all gradients but some, and returns this rank's shards of those too.
Measure = Callable[[Collection[int]], tuple[TensorList, GradStats]]

_FAMILIES: defaultdict[str, dict[str, Entry]] = defaultdict(dict)


class Purpose(Enum):
    """Why a rank takes part in the gradient statistics. The last two come with no gradients."""

    STEP = auto()
    MEASURE = auto()  # the script has asked for a norm
    DISCARD = auto()  # the script has thrown its gradients away, where other ranks may step
    FLUSH = auto()
    CHECK = auto()  # only to compare the ranks


class Rule(ABC):
    """The mathematics of a step. A subclass declares its state and its options, and has a ``step``.

    It declares a class of options, or of progress, by annotating that attribute. Whatever must
    last goes into ``state`` and ``progress``. Buffers and plans are made in ``setup``.
    """

    state_spec: ClassVar[Spec] = {}  # a subclass declares only what it adds or changes
    options: Options
    group_options: GroupOptions
    progress: Progress
    inner: Inner | None = None  # a torch optimizer that takes the steps, and keeps its own state
    elastic = False  # replicas come and go, and each saves alone

    family: ClassVar[str]  # rules of one family can load each other's state; by default its name
    hyper_type: ClassVar[Any]  # a named tuple; by default of the ``group_options``
    takes_local_steps: ClassVar[bool] = False
    all_steps_are_local: ClassVar[bool] = False  # and exchanges come between them
    steps_are_bounded: ClassVar[bool] = True  # by some multiple of the learning rate
    trains_float64: ClassVar[bool] = False
    trains_sharded_models: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        cls.state_spec = {**cls.__mro__[1].state_spec, **cls.state_spec}  # type: ignore[attr-defined]
        cls.family = getattr(cls, "family", cls.__name__)
        _FAMILIES[cls.family] |= cls.state_spec
        if not hasattr(cls, "hyper_type"):
            fields = list(cls.declared("group_options").model_fields)
            cls.hyper_type = namedtuple("Hyperparameters", fields)  # type: ignore[misc]

    @classmethod
    def declared(cls, attribute: str) -> Any:
        """The class with which it annotates ``options``, ``group_options`` or ``progress``."""
        annotations = map(inspect.get_annotations, cls.__mro__)
        return next(each[attribute] for each in annotations if attribute in each)

    def __init__(self, options: Options, placement: Placement, groups: Groups) -> None:
        self.options, self.groups, self.progress = options, groups, self.declared("progress")()
        self.state, self.warn_once = State(self.state_spec, placement), WarnOnce()
        self.attached = False  # to a DDP model, which offers gradients as it finishes them
        self.grad_norm: float | Tensor | None = None  # of the last mean gradient, before clipping
        self.restart(placement)

    def restart(self, placement: Placement) -> None:
        """After the state has been replaced."""
        self.placement, self.replicas = placement, placement.replicas
        self.kernels = placement.kernels
        self.state.place(placement)
        self.setup()

    def setup(self) -> None:  # noqa: B027
        """Make buffers and plans. It is called again after a load, and in a copy."""

    def connect(self) -> None:  # noqa: B027
        """Make any links of its own. All ranks call it, as the optimizer is built."""

    def __getstate__(self) -> dict[str, Any]:
        kept = "options", "groups", "progress", "state", "warn_once", "grad_norm", "placement"
        return {name: getattr(self, name) for name in (*kept, "inner")} | {"attached": False}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self.restart(self.placement)

    # A step

    @abstractmethod
    def step(self, grads: TensorList, stats: GradStats, hyper: Any, max_norm: float) -> Collectives:
        """Change the weights, yielding each collective that is started among the ``replicas``.

        It is called only if the gradients are finite on all ranks, or if the step is local.

        Args:
            grads: This replica's own, for this rank's shards. They must not be changed.
            hyper: The groups' options, each in an array by tensor.
            max_norm: What to clip the mean gradient to, or 0.
        """

    def needs_flush(self, *, has_stepped: bool) -> bool:
        """Whether ``synchronize()`` has work to do, given whether a step came since the last."""
        return False

    def flush(self, stats: GradStats, hyper: Any) -> Collectives:
        """Make the replicas' weights agree, and leave no update pending."""
        yield from ()

    def end_step(self, stats: GradStats) -> None:  # noqa: B027
        """After a step was taken or skipped."""

    def next_is_exact(self) -> bool:
        return False

    def next_is_local(self, hyper: Any) -> bool:
        """Whether the next step asks no other replica, not even for statistics."""
        return False

    def phase(self) -> str:
        """Of the last step, for ``stats()``."""
        if self.progress.local_steps:
            return "local"
        return "compressed" if self.progress.compressing else "warmup"

    # Options of groups

    @classmethod
    def check_group(cls, group: dict[str, Any], options: Options) -> None:
        cls.declared("group_options").of(dict(options) | group)  # an option may be a key's default
        for name in sorted(group.keys() & cls.whole_optimizers_keys()):
            raise ValueError(f"{name} applies to the whole optimizer, not to a parameter group")

    @classmethod
    def whole_optimizers_keys(cls) -> set[str]:
        options, of_groups = (cls.declared(k).model_fields for k in ("options", "group_options"))
        return set(options) - set(of_groups) - {"amsgrad"}

    def group_values(self, group: dict[str, Any]) -> list[float]:
        """One for each field of ``hyper_type``."""
        return [float(group.get(name) or 0) for name in self.hyper_type._fields]

    def hyperparameters(self, groups: Groups | None = None) -> Any:
        table = np.array([self.group_values(group) for group in groups or self.groups])
        return self.hyper_type(*table.T.take(self.placement.parameters.group_numbers, axis=1))

    # Gradient statistics

    def statistics(self, hyper: Any, measure: Measure) -> tuple[TensorList, GradStats]:
        """The collectives with which a step begins. They may be repeated."""
        return measure(())

    def extras(self, grads: TensorList, purpose: Purpose) -> Tensor | None:
        """A row of floats for each tensor, whose means over replicas the statistics are to hold."""
        return None

    def anticipate(self, held: Flags, purpose: Purpose) -> None:  # noqa: B027
        """Prepare a step while the statistics travel. It may not come, or move other tensors."""

    def own_to_mean(self) -> float:
        """How many times the squared norm of a replica's gradient is that of the mean."""
        return 1.0

    def squared_norms(self, stats: GradStats, *, together: bool) -> Floats | None:
        """For a script: of each tensor's mean gradient, as the next step would clip by them.

        Returns None if only the mean itself can tell. If all ranks ask ``together``, it may send.
        """
        if stats.local or not stats.usable or stats.look_identical(self.replicas.world_size):
            return stats.own_squared_norms
        return stats.squared_norms

    # What a script does between steps

    def offer(self, numbers: list[int]) -> None:  # noqa: B027
        """A backward pass has finished these tensors' gradients."""

    @contextmanager
    def scaling(self, factors: Floats) -> Iterator[None]:
        """Around the multiplying of each tensor's gradient, by the same factor on all ranks."""
        yield

    def reset(self, numbers: list[int]) -> None:
        """The script has removed these tensors' state, and the rule has been flushed since."""
        for number in numbers:
            self.state.by_parameter.pop(self.placement.parameters.tensors[number], None)

    def has_parted(self, number: int) -> bool:
        """Whether the next exchange may concern this tensor, even if it has been frozen since."""
        return False

    def distance_moved(self, number: int) -> Tensor | None:
        """How far local steps and the script have moved this rank's shard since the exchange."""
        return None

    def restart_window(self, number: int) -> None:  # noqa: B027
        """Replicas now agree on a tensor, so the next exchange concerns only what follows."""

    def cancel_pending(self, numbers: Collection[int]) -> None:  # noqa: B027
        """The script has replaced these weights, so no older update may move them."""

    # Saved state

    @property
    def family_spec(self) -> Spec:
        """For state that any rule of this family may have saved."""
        return _FAMILIES[self.family]

    @property
    def needs_its_weights(self) -> bool:
        """Whether the state would go wrong with other weights than those it was saved with."""
        return self.progress.local_steps > 0

    def home(self, key: str) -> torch.device:
        """Where it keeps the tensors that have this key."""
        return self.placement.device

    def header(self) -> Header:
        """What it adds to saved state, besides its progress."""
        return {}

    def backup(self) -> Header:
        """What ``state_dict()`` adds, so that other shards can be rebuilt from this rank's file."""
        return {}

    def fresh_keys(self, hyper: Any, replicas: int) -> list[str]:
        """Those that a tensor has after one step. ``hyper`` is that tensor's."""
        return keys_of(self.state_spec, "always", "exact")

    def replicated(self, state: TensorState) -> list[Tensor]:
        """The part of a tensor's state that repairs of diverged replicas send with the weights."""
        kept = [key for key, entry in self.state_spec.items() if entry.on_resize == "replicated"]
        return [state[key] for key in kept if isinstance(state.get(key), Tensor)]

    def common_state(self, state: TensorState, order: Order, hyper: Any) -> TensorState:
        """That from which any FSDP mesh can go on. ``hyper`` is this tensor's."""
        kept = [key for key, each in self.state_spec.items() if each.kind in ("elements", "number")]
        return {key: state[key] for key in kept if key in state}

    def adopt_foreign(self, source: str, saved: Snapshot) -> None:
        """Convert Adam's moments from ``"torch"``, or from the DeepSpeed optimizer of this name."""
        raise ValueError(f"the state is Adam's, from which the {self.family} rule cannot go on")

    def adopt_groups(self, saved: Snapshot) -> None:  # noqa: B027
        """Fit saved groups to this optimizer."""

    def adopt(self, saved: Snapshot, placement: Placement) -> None:  # noqa: B027
        """Convert a checked copy of what a rule of this family has saved, or raise.

        It is to go on with ``placement``. Keys that this rule does not declare are dropped next.
        """

    def load(self, header: Header, placement: Placement) -> None:
        """Go on from what ``adopt`` has left."""
        self.progress.load(header)
        self.restart(placement)


def of_tensor(hyper: Any, number: int) -> Any:
    """One tensor's hyperparameters."""
    return hyper._make(field[number] for field in hyper)
