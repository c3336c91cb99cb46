"""A host is one replica, and each of its ranks keeps the state of a shard of every tensor."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.group import Group
from compressed_optim.comm.sharding import BitShards, FloatShards, MaskShards, bounds
from compressed_optim.kernels.tables import (
    Coefficients,
    Flags,
    Floats,
    Mirror,
    Scalars,
    TensorList,
    among,
    indices,
)
from compressed_optim.kernels.wire import Ints
from compressed_optim.params.flat import Order
from compressed_optim.params.parameters import Weights
from compressed_optim.params.placement import Placement


class HierarchicalPlacement(Placement):
    """Every rank holds whole weights. Its shards are flat, and end on the boundaries of blocks."""

    _floats: FloatShards | None = None
    _bits: BitShards | None = None
    _masks: MaskShards | None = None

    def __init__(self, base: Placement, shards: Group, replicas: Group) -> None:
        super().__init__(base.parameters, base.world)
        self.shards, self.replicas, self.weight_replicas = shards, replicas, base.weight_replicas
        self._starts = self._counts = np.zeros(0, np.int64)
        self._known: set[int] = set()  # the tensors that all hosts know to have had a gradient

    @property
    def sizes(self) -> Ints:
        if len(self._counts) != len(self.parameters):
            tables = bounds(self.parameters.sizes, self.shards.world_size)
            self._starts, self._counts = (table[self.shards.rank] for table in tables)
        return self._counts

    def fresh(self) -> Placement:
        return HierarchicalPlacement(self, self.shards, self.replicas)

    def flattened(self) -> Placement:
        """For state that was saved without shards."""
        return _Flattened(self)

    def scatter(self, own: TensorList) -> TensorList:
        # Asking first which tensors have gradients would cost every step a wait. So this averages
        # those that have had one, and is called again in the rare step that brings another.
        return self._floats_for(np.zeros_like(own.held)).scatter(own)

    def scattered(self, chosen: Flags) -> list[int]:
        return indices(chosen)

    def unscatter(self, grads: TensorList, numbers: list[int]) -> dict[int, Tensor]:
        sizes = self.parameters.sizes
        chosen = among(numbers, len(sizes))
        tensors: list[Tensor | None] = [None] * len(sizes)
        for number in numbers:
            tensors[number] = torch.empty(int(sizes[number]), dtype=grads.dtype, device=self.device)
        whole = TensorList(tensors, sizes, grads.dtype, self.device)
        own = self._own_shards(whole)
        for number in indices(chosen & own.held):
            own[number].copy_(grads[number])
        self._floats_for(chosen).gather(whole, chosen)
        return super().unscatter(whole, numbers)

    def rows(self, number: int) -> tuple[int, int]:
        return int(self._starts[number]), super().rows(number)[1]

    def scatterer(self, numbers: list[int]) -> Callable[[TensorList], TensorList]:
        sizes = self.parameters.sizes
        members = among(numbers, len(sizes))
        return FloatShards(sizes, members, self.shards, self.kernels, self.device).scatter

    def has_scattered(self, stepping: Flags, *, local: bool) -> bool:
        before = self._floats
        covered = self._floats_for(stepping) is before
        if local:
            return covered
        known = self._known.issuperset(indices(stepping))  # all hosts must repeat equally often
        self._known.update(indices(stepping))
        return known

    def gather(self, weights: Weights) -> None:
        self._floats_for(weights.chosen).gather(weights.values, weights.chosen)
        super().gather(weights)

    @contextmanager
    def applying(
        self, chosen: Flags, bits: TensorList, masks: TensorList | None, scalars: Scalars[Floats]
    ) -> Iterator[TensorList]:
        """Ranks gather the bits, and repeat each other's steps."""
        if self._bits is None or not np.array_equal(self._bits.members, chosen):
            sizes = self.parameters.sizes
            self._bits = BitShards(sizes, chosen, self.shards, self.kernels, self.device)
        weights = self.parameters.weights(chosen, fused=True)
        yield self._own_shards(weights.values)
        decay = Coefficients(scalars._replace(lr=np.ones(len(chosen))))
        whole = self._whole_masks().gather(masks, chosen)
        self._bits.gather(weights.values, bits, whole, scalars.lr.astype(np.float32), decay)
        self.parameters.store(weights)

    def masks_changing(self, chosen: Flags) -> None:
        self._whole_masks().current[chosen] = False

    def zeros(self, number: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(int(self.sizes[number]), dtype=dtype, device=self.device)

    def order(self, number: int) -> Order:
        return None

    def shard_of(self, number: int, whole: Tensor) -> Tensor:
        count = int(self.sizes[number])
        return super().shard_of(number, whole).narrow(0, int(self._starts[number]), count)

    def __getstate__(self) -> dict[str, Any]:
        """A copy must not use our pointers."""
        return vars(self) | {"_floats": None, "_bits": None, "_masks": None, "_known": set()}

    def _shape(self, number: int) -> tuple[int, ...]:
        return (-1,)

    def _weights(self, chosen: Flags, *, fused: bool) -> Weights:
        """Never fused, because the other shards arrive as plain floats."""
        return self.parameters.weights(chosen)

    def _own_shards(self, whole: TensorList) -> TensorList:
        own = TensorList(self._views(whole), self.sizes, torch.float32, self.device)
        if whole.mirror is None:
            return own
        return own.mirrored(Mirror(self._views(whole.mirror), self.sizes, self.device))

    def _views(self, whole: TensorList) -> list[Tensor | None]:
        parts = zip(whole.tensors, self.sizes.tolist(), self._starts.tolist(), strict=True)
        return [t if t is None else t.view(-1).narrow(0, start, n) for t, n, start in parts]

    def _whole_masks(self) -> MaskShards:
        if self._masks is None or len(self._masks.current) != len(self.parameters):
            self._masks = MaskShards(self.parameters.sizes, self.shards, self.kernels, self.device)
        return self._masks

    def _floats_for(self, needed: Flags) -> FloatShards:
        members = needed.copy()
        if self._floats is not None:
            members[: len(self._floats.members)] |= self._floats.members
        if self._floats is None or not np.array_equal(members, self._floats.members):
            sizes = self.parameters.sizes
            self._floats = FloatShards(sizes, members, self.shards, self.kernels, self.device)
        return self._floats


class _Flattened(Placement):
    """A flat placement on ranks that could form a hierarchy, as they do after the next load."""

    def __init__(self, hierarchy: HierarchicalPlacement) -> None:
        super().__init__(hierarchy.parameters, hierarchy.world)
        self.replicas = self.weight_replicas = hierarchy.weight_replicas
        self._hierarchy = hierarchy

    def fresh(self) -> Placement:
        return self._hierarchy.fresh()
