"""How a rule declares its state, and the form in which saved state reaches it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.sharding import bounds
from compressed_optim.kernels.wire import Ints
from compressed_optim.params.flat import Order
from compressed_optim.params.parameters import Groups

TensorState = dict[str, Any]  # one entry of ``optimizer.state``
Header = dict[str, Any]

_OF_A_PHASE = {"compressing": False, "local_steps": 0, "window_lr": [], "window_decay": []}
_LASTING = {"format_version", "rule", "l2_decay", "dim_orders", "boxes"}
_LASTING |= {"rank", "world_size", "local_rank", "ranks_per_host"}
_LASTING |= {"step", "skipped_steps", "skip_streak", "bytes_sent", "repairs", "rebuilt_at"}


@dataclass(frozen=True)
class Entry:
    """One key of each tensor's state.

    Attributes:
        kind: ``"elements"`` is a tensor with a value for each element of this rank's shard, and
            ``"bits"`` is one in the one-bit format. ``"number"`` is a Python number that all shards
            of a tensor have alike, ``"sum"`` one that adds up over them, and ``"sketch"`` a list
            whose squares do. ``"other"`` is a tensor of a shape that only the rule knows.
        on_resize: What other ranks than those that saved it go on with. All replicas hold a
            ``"replicated"`` value alike. Of others they take the ``"mean"``, the ``"max"`` or the
            bits that ``"any"`` has set, or start again from ``"zero"``. A ``"residual"`` is the
            mean if the state of all replicas is at hand, and otherwise zero.
        when: In which steps a tensor that has any state has this key.
        absent_is_zero: A rank that lacks it counts as zeros, where otherwise it does not count.
    """

    kind: Literal["elements", "bits", "number", "sum", "sketch", "other"]
    on_resize: Literal["replicated", "mean", "max", "any", "zero", "residual"]
    when: Literal["always", "exact", "compressed", "sometimes"] = "always"
    dtype: torch.dtype = torch.float32
    absent_is_zero: bool = False


Spec = Mapping[str, Entry]


def keys_of(spec: Spec, *when: str) -> list[str]:
    return [key for key, entry in spec.items() if entry.when in when]


@dataclass
class Snapshot:
    """One rank's saved state, by the numbers of the tensors. See docs/reference/formats.md."""

    states: dict[int, TensorState]
    groups: Groups
    header: Header
    masters: dict[int, Tensor] = field(default_factory=dict)  # of 16-bit parameters
    warnings: list[str] = field(default_factory=list)  # for whoever loads it
    inner: dict[int, TensorState] = field(default_factory=dict)  # an inner optimizer's

    @property
    def replicas(self) -> int:
        count: int = self.header["world_size"] // self.header["ranks_per_host"]
        return count

    @property
    def shard(self) -> tuple[int, int]:
        return self.header["local_rank"], self.header["ranks_per_host"]

    @property
    def pooled(self) -> bool:
        """Whether it stands for all replicas, and so is no rank's own."""
        return self.header["rank"] is None

    @property
    def hierarchical(self) -> bool:
        """Whether its tensors are flat shards. Otherwise they have the shapes of the weights."""
        return self.shard[1] > 1 and "boxes" not in self.header

    def sizes(self, whole: Ints) -> Ints:
        """How many elements of each tensor it holds, given how many the weights have."""
        index, count = self.shard
        return np.asarray(bounds(whole, count)[1][index]) if self.hierarchical else whole

    def order(self, number: int) -> Order:
        """That in which a tensor's elements are numbered."""
        return None if self.hierarchical else self.header["dim_orders"][number]

    def pooling(self, states: dict[int, TensorState], warnings: list[str]) -> "Snapshot":
        """With ``states`` that stand for all replicas, and are not cut into a host's shards."""
        place = {"rank": None, "world_size": self.replicas, "local_rank": 0, "ranks_per_host": 1}
        return replace(self, states=states, header=self.header | place, warnings=warnings)

    def forget_phase(self) -> None:
        """Keep of the header only what still holds when the state has been rebuilt."""
        self.header = {key: self.header[key] for key in self.header.keys() & _LASTING} | _OF_A_PHASE
