"""Moves state between ranks as its rule declares it: pools replicas, and cuts and joins shards."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.sharding import bounds
from compressed_optim.kernels.wire import ONE_BIT
from compressed_optim.params import complex_pairs, flat
from compressed_optim.params.placement import Placement
from compressed_optim.rules import inner
from compressed_optim.rules.base import Rule
from compressed_optim.rules.spec import Entry, Snapshot, Spec, TensorState

_UNDECLARED = Entry("number", "replicated")  # what a script has put into the state


class Mean:
    """Running means by key. Equal values give exactly that value, and all ranks the same bits."""

    def __init__(self) -> None:
        self.values: dict[Any, Any] = {}
        self.counts: Counter[Any] = Counter()

    def add(self, key: object, value: Any) -> None:
        self.counts[key] += 1
        if isinstance(value, Tensor):
            value = value.to(torch.promote_types(value.dtype, torch.float32))
        mean = self.values.setdefault(key, value)
        if mean is not value:
            self.values[key] = mean + (value - mean) / self.counts[key]


class Pool:
    """Takes one rank's state at a time, so that they need not all fit in memory."""

    _first: Snapshot

    def __init__(self, rule: Rule) -> None:
        self._rule, self._spec = rule, rule.family_spec
        self._shards: dict[int, defaultdict[int, TensorState]] = {}
        self._means, self._masters, self._inner = Mean(), Mean(), Mean()
        self._replicas: Counter[int] = Counter()  # by shard

    def add(self, saved: Snapshot) -> None:
        if not self._shards:
            self._first = Snapshot({}, saved.groups, saved.header, self._masters.values)
        states = self._shards.setdefault(shard := saved.shard[0], defaultdict(dict))
        self._replicas[shard] += 1
        for number, master in saved.masters.items():
            self._masters.add(number, master)
        for number, state in saved.inner.items():  # what cannot be averaged is the first replica's
            self._first.inner.setdefault(number, dict(state))
            for key, value in () if inner.is_opaque(state) else state.items():
                if isinstance(value, Tensor):
                    self._inner.add((number, key), value)
        for number, state in saved.states.items():
            for key, value in state.items():
                how = self._spec.get(key, _UNDECLARED).on_resize
                if how in ("mean", "residual"):
                    self._means.add((shard, number, key), value)
                elif how == "any":
                    states[number][key] = value | states[number].get(key, value)
                elif key not in states[number] or (how == "max" and value > states[number][key]):
                    states[number][key] = value

    def result(self, warning: str) -> Snapshot:
        """It belongs to no rank. A host's shards are joined, but FSDP's are not.

        The mean residual is what the weights still lack, so each of any number of ranks takes it.
        """
        first, shards = self._first, [self._shards[shard] for shard in sorted(self._shards)]
        for (shard, number, key), mean in self._means.values.items():
            if self._spec[key].absent_is_zero:
                mean = mean * (self._means.counts[shard, number, key] / self._replicas[shard])
            self._shards[shard][number][key] = mean
        for (number, key), mean in self._inner.values.items():
            first.inner[number][key] = mean
        states = join(shards, first, self._rule) if first.hierarchical else dict(shards[0])
        restart(states.values(), self._spec, "zero")
        pooled = first.pooling(states, [warning])
        pooled.header.pop("weight_sums", None)  # of one replica, whose weights are pooled too
        return pooled


def restart(states: Iterable[TensorState], spec: Spec, *on_resize: str) -> None:
    """Zero the keys that are declared so. One whose shape only the rule knows is removed."""
    for state in states:
        for key in [key for key in state if spec.get(key, _UNDECLARED).on_resize in on_resize]:
            if spec[key].kind == "other":
                del state[key]
            else:
                state[key] = torch.zeros_like(state[key]) if torch.is_tensor(state[key]) else 0


def cut(saved: Snapshot, spec: Spec, placement: Placement) -> dict[int, TensorState]:
    """Given whole tensors, this rank's shards in a hierarchy."""
    sizes, (index, ranks) = placement.parameters.sizes, placement.shard
    starts, counts = (table[index].tolist() for table in bounds(sizes, ranks))
    shards: defaultdict[int, TensorState] = defaultdict(dict)
    for number, state in saved.states.items():
        start, count, size = starts[number], counts[number], int(sizes[number])
        for key, value in state.items() if count else ():
            match spec.get(key, _UNDECLARED).kind:
                case "elements":
                    elements = flat.arranged(value, saved.order(number)).view(-1)
                    value = elements[start:][:count].clone()
                case "bits":  # shards end on the boundaries of blocks
                    value = value[ONE_BIT.size(start) :][: ONE_BIT.size(count)].clone()
                case "sum":  # replicas must agree on it, so it cannot come from their own elements
                    value = value * count / size
                case "sketch":
                    value = [each * (count / size) ** 0.5 for each in value]
            shards[number][key] = value
    return dict(shards)


def join(shards: list[Any], saved: Snapshot, rule: Rule) -> dict[int, TensorState]:
    """The reverse, given the states of each rank of a host, in order."""
    shapes = [complex_pairs.shape(tensor) for tensor in rule.placement.parameters.tensors]
    starts, counts = bounds(np.array([math.prod(shape) for shape in shapes]), len(shards))
    states: defaultdict[int, TensorState] = defaultdict(dict)
    for number, shape in enumerate(shapes):
        owners = [rank for rank in np.argsort(starts[:, number]).tolist() if counts[rank, number]]
        parts = [shards[rank].get(number, {}) for rank in owners]
        for key in {key: None for part in parts for key in part}:
            entry = rule.family_spec.get(key, _UNDECLARED)
            values = [
                part[key] if key in part else _absent(entry, int(counts[rank, number]))
                for rank, part in zip(owners, parts, strict=True)
            ]
            match entry.kind:
                case "elements":
                    order = saved.header["dim_orders"][number]
                    whole: Any = flat.unflattened(torch.cat(values), shape, order)
                case "bits":
                    whole = torch.cat(values)
                case "sum":
                    whole = math.fsum(values)
                case "sketch":  # each shard has signs of its own, so their powers add up
                    whole = [math.fsum(column) for column in zip(*values, strict=True)]
                case _:
                    whole = values[0]
            states[number][key] = whole
    return dict(states)


def _absent(entry: Entry, count: int) -> Tensor:
    if not entry.absent_is_zero:
        raise ValueError("the shards of a tensor's saved state do not all have the same keys")
    if entry.kind == "bits":
        return torch.zeros(ONE_BIT.size(count), dtype=torch.uint8, device="cpu")
    return torch.zeros(count, dtype=entry.dtype, device="cpu")
