"""Which rank keeps which shard of the optimizer's state, and how values get there and back."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.fusing import fuse
from compressed_optim.comm.group import Group
from compressed_optim.comm.transports.base import Solo
from compressed_optim.kernels.tables import Flags, Floats, Scalars, TensorList, indices, upload
from compressed_optim.kernels.wire import Ints
from compressed_optim.params import complex_pairs, flat, modules, shards
from compressed_optim.params.checksums import digests
from compressed_optim.params.flat import Order
from compressed_optim.params.parameters import Groups, Parameters, Weights


class Placement:
    """A *replica* is the ranks that share out one copy of the state, a *shard* to each.

    A rule sees only this rank's shards, as numbered tensors. ``scatter`` brings it their gradients,
    and ``gather`` takes its changes back to the parameters. This class is the flat placement, in
    which each rank is a replica and its shards are whole tensors.

    Attributes:
        world: All ranks.
        replicas: The ranks that keep the same shards as this one. Rules exchange with them.
        shards: The ranks of this replica.
        weight_replicas: The ranks that hold the same weights: all, unless FSDP has sharded them.
    """

    def __init__(self, parameters: Parameters, world: Group) -> None:
        self.parameters, self.kernels, self.device = parameters, parameters.kernels, world.device
        self.world, self.shards = world, world.like(Solo())
        self.replicas = self.weight_replicas = world.like(world.transport)

    @property
    def sizes(self) -> Ints:
        """Of this rank's shards."""
        return self.parameters.sizes

    @property
    def shard(self) -> tuple[int, int]:
        """Which of how many this rank keeps."""
        return self.shards.rank, self.shards.world_size

    def fresh(self) -> "Placement":
        """For a load: the placement that a new optimizer on these ranks would have."""
        return self

    def add(self, groups: Groups) -> None:
        """Take on more groups, and give them rank 0's values. Every rank must call it."""
        added = self.parameters.labelled(groups)
        facts: dict[str, object] = {"the number of parameters": len(added)}
        facts |= {label: f"{tuple(p.shape)} {p.dtype}" for p, (_, label) in added.items()}
        self.world.require_agreement(facts)
        self.parameters.prepare(groups)
        self.parameters.add(groups, self._hand_out(list(added)))

    def gradients(self, without: Collection[int] = (), scale: float | None = None) -> TensorList:
        """This rank's own, less any loss scale: by default, the one that they are known to have."""
        grads = self._grads()
        for number in chain(without, self.parameters.ignored):
            grads[number] = None
        return self.parameters.as_gradients(
            grads, self.parameters.grad_scale if scale is None else scale
        )

    def scatter(self, own: TensorList) -> TensorList:
        """Given this rank's gradients, its shards of the replica's."""
        return own

    def scattered(self, chosen: Flags) -> list[int]:
        """The chosen tensors whose ``.grad`` is not that of the replica."""
        return []

    def unscatter(self, grads: TensorList, numbers: list[int]) -> dict[int, Tensor]:
        """Given this rank's shards of some gradients, each in the form of its parameter."""
        return {number: self.like_parameter(number, grads[number]) for number in numbers}

    def like_parameter(self, number: int, values: Tensor) -> Tensor:
        """Given real values in the order of ``Parameters.local``. It may be a view."""
        parameters, order = self.parameters, self.parameters.orders[number]
        values = values.view(parameters.arranged(number, parameters.local[number]).shape)
        values = values if order is None else values.permute(np.argsort(order).tolist())
        is_complex = parameters.tensors[number].is_complex()
        return complex_pairs.as_complex(values) if is_complex else values

    def rows(self, number: int) -> tuple[int, int]:
        """The elements of a matrix that come before this rank's shard, and those of each row."""
        return 0, self.parameters.arranged(number, self.parameters.local[number]).shape[1:].numel()

    def with_zeros(self, grads: TensorList, needed: Flags) -> TensorList:
        """These shards, with zeros in place of the needed ones that are missing."""
        if not (missing := indices(needed & ~grads.held)):
            return grads
        zeros = torch.zeros(int(self.sizes[missing].max()), dtype=grads.dtype, device=self.device)
        tensors = list(grads.tensors)
        for number in missing:
            tensors[number] = zeros[: self.sizes[number]].view(self._shape(number))
        return TensorList(tensors, grads.sizes, grads.dtype, self.device, grads.accepts)

    def scatterer(self, numbers: list[int]) -> Callable[[TensorList], TensorList]:
        """A ``scatter`` for these tensors alone."""
        return lambda own: own

    def has_scattered(self, stepping: Flags, *, local: bool) -> bool:
        """Whether the last ``scatter`` covered these tensors. If not, the next one will."""
        return True

    def gather(self, weights: Weights) -> None:
        """Give the parameters every rank's changes to its shards of ``weights``."""
        self.parameters.store(weights)

    def reading(self, chosen: Flags) -> TensorList:
        """This rank's shards of the chosen parameters, in float32."""
        return self._own_shards(self.parameters.weights(chosen).values)

    @contextmanager
    def writing(self, chosen: Flags, *, fused: bool = False) -> Iterator[TensorList]:
        """The same, to be changed and then gathered. A replica's ranks must choose the same."""
        weights = self._weights(chosen, fused=fused)
        yield self._own_shards(weights.values)
        self.gather(weights)

    def applying(
        self, chosen: Flags, bits: TensorList, masks: TensorList | None, scalars: Scalars[Floats]
    ) -> AbstractContextManager[TensorList]:
        """The same, where the only change is ``apply_update`` with these arguments."""
        return self.writing(chosen, fused=True)

    def masks_changing(self, chosen: Flags) -> None:
        """Hear that on some rank of this replica, these masks will differ at the next step."""

    def zeros(self, number: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """New state for this rank's shard of a tensor."""
        return self.parameters.zeros(number, dtype)

    def order(self, number: int) -> Order:
        """That in which ``zeros`` lies in memory."""
        return self.parameters.orders[number]

    def arranged(self, tensors: list[Tensor | None]) -> list[Tensor | None]:
        """Contiguous views of what ``zeros`` has made for each tensor."""
        if not any(self.parameters.orders):
            return tensors
        return [t if t is None else flat.arranged(t, self.order(n)) for n, t in enumerate(tensors)]

    def shard_of(self, number: int, whole: Tensor) -> Tensor:
        """This rank's elements of a tensor of a parameter's whole shape, flat."""
        return self.parameters.arranged(number, whole).reshape(-1)

    def on_any_shard(self, own: Flags) -> Flags:
        """The flags that are set on any rank of this replica."""
        stacked = self.shards.stack(upload(own.astype("uint8"), self.device))
        return np.asarray(stacked.cpu().numpy().any(axis=0))

    def summed_over_weight_shards(self, values: Tensor) -> Tensor:
        """Given integers that describe this rank's weights, those that describe whole ones."""
        return values

    def gather_by_replica(self, value: object) -> list[list[Any]]:
        """Every rank's ``value``, in a list for each copy of the weights."""
        values = self.world.gather(value)
        size = len(values) // self.weight_replicas.world_size
        return [values[first : first + size] for first in range(0, len(values), size)]

    def differing(self, tensors: list[Tensor]) -> list[Tensor]:
        """Those that some rank holds with other values than rank 0. Every rank must call it.

        A sharded tensor is compared among the replicas of this rank's shard.
        """
        whole = [tensor for tensor in tensors if not shards.is_sharded(tensor)]
        sharded: list[Tensor] = [tensor for tensor in tensors if shards.is_sharded(tensor)]
        return _differing(whole, self.world) + _differing(sharded, self.weight_replicas)

    def broadcast(self, tensors: list[Tensor]) -> None:
        """Give them rank 0's values, which cross to each other replica once."""
        parts = [shards.local(tensor) for tensor in tensors if shards.is_sharded(tensor)]
        self.weight_replicas.broadcast_tensors(parts)
        for batch in fuse({t: t.nbytes for t in tensors if not shards.is_sharded(t)}):
            if self.shards.rank == 0:
                self.replicas.broadcast_tensors(batch)
            self.shards.broadcast_tensors(batch)

    def equalize(self, tensors: list[Tensor]) -> None:
        """As ``broadcast``, but it sends only those that differ."""
        self.broadcast(self.differing(tensors))

    def bytes_sent(self, *groups: Group) -> int:
        """To other replicas, by this rank, in these groups or in all, since they were taken."""
        ranks, sent = self.world.world_size, 0
        for group in groups or self._sending:
            peers = group.world_size - 1  # a group of all ranks has some in this replica
            near = self.shards.world_size - 1 if group.world_size == ranks else 0
            sent += group.bytes_sent * (peers - near) // max(peers, 1)
        return sent

    def take_bytes_sent(self, *groups: Group) -> int:
        """The same, after which those groups count from zero."""
        sent = self.bytes_sent(*groups)
        for group in groups or self._sending:
            group.bytes_sent = 0
        return sent

    @property
    def _sending(self) -> set[Group]:
        return {self.world, self.replicas, self.weight_replicas}

    def _hand_out(self, added: list[Tensor]) -> list[Order]:
        """Give new parameters rank 0's values, but for ignored ones. Returns their orders."""
        parameters, differing = self.parameters, self.differing(added)
        ignored = modules.ignored() if differing else set()
        parameters.ignored |= {n for n, p in enumerate(added, len(parameters)) if p in ignored}
        parameters.overwritten |= set(differing) - ignored
        self.broadcast([p for p in differing if p not in ignored])
        own = [flat.memory_order(parameters.local_of(p)) for p in added]
        return [order and tuple(order) for order in self.world.gather(own)[0]]

    def _shape(self, number: int) -> tuple[int, ...]:
        return self.parameters.arranged(number, self.parameters.local[number]).shape

    def _grads(self) -> list[Tensor | None]:
        return [tensor.grad for tensor in self.parameters.tensors]

    def _weights(self, chosen: Flags, *, fused: bool) -> Weights:
        return self.parameters.weights(chosen, fused=fused)

    def _own_shards(self, whole: TensorList) -> TensorList:
        return whole


def _differing(tensors: list[Tensor], group: Group) -> list[Tensor]:
    if group.world_size == 1 or not tensors:
        return []
    own = torch.tensor(digests([shards.local(tensor) for tensor in tensors]), device=group.device)
    found = group.stack(own)
    flags = (found != found[0]).any(dim=0).tolist()
    return [tensor for tensor, differs in zip(tensors, flags, strict=True) if differs]
