"""FSDP has sharded the weights, and each rank keeps the state of its own shards."""

import math
from typing import TYPE_CHECKING, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from compressed_optim.comm.fusing import fuse
from compressed_optim.comm.group import Group
from compressed_optim.comm.hosts import Levels, ranks_by_host
from compressed_optim.comm.transports.base import Solo, Transport, gather_json
from compressed_optim.comm.transports.grid import Grid
from compressed_optim.comm.transports.torch_distributed import TorchTransport
from compressed_optim.kernels.tables import Flags, TensorList
from compressed_optim.params import complex_pairs, shards
from compressed_optim.params.flat import Order
from compressed_optim.params.parameters import Groups, Parameters, Weights
from compressed_optim.params.placement import Placement
from compressed_optim.params.shards import axis_of, is_sharded

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_REPLICAS = 'Leave process_group out, or pass the replicas: mesh["replicate"].get_group().'
_THE_LINE = (
    "Import fully_shard from compressed_optim.integrations.fsdp, or call torch's with "
    'mesh=mesh["shard"].'
)


class FsdpPlacement(Placement):
    """FSDP scatters the gradients and gathers the weights. This does both for plain parameters.

    Args:
        like: One of the sharded parameters.
        given: The replicas of this rank's shard, or those of all shards.
    """

    def __init__(self, like: "DTensor", given: Transport, timeout: float | None) -> None:
        levels = _levels(like, given)
        parameters = Parameters(like.device, float64=False, fsdp=levels.within)
        super().__init__(parameters, Group(Grid(levels), like.device, timeout))
        self.shards, self.replicas = map(self.world.like, levels)
        self.weight_replicas, self._like = self.replicas, like
        self._plain: list[int] = []

    def add(self, groups: Groups) -> None:
        ranks = _ranks_with_shards(self._like)
        for tensor, (number, _) in self.parameters.labelled(groups).items():
            if is_sharded(tensor) and (others := _ranks_with_shards(tensor)) != ranks:
                raise ValueError(
                    f"some parameters are sharded over ranks {ranks}, and one of group "
                    f"{number} over {others}. Give each mesh an optimizer of its own."
                )
        super().add(groups)
        self._plain = [n for n, p in enumerate(self.parameters.tensors) if not is_sharded(p)]

    def gather(self, weights: Weights) -> None:
        super().gather(weights)
        tensors = self.parameters.tensors
        for batch in fuse({n: tensors[n].nbytes for n in self._plain if weights.chosen[n]}):
            self._gather_plain(batch)

    def scattered(self, chosen: Flags) -> list[int]:
        return [number for number in self._plain if chosen[number]]

    def unscatter(self, grads: TensorList, numbers: list[int]) -> dict[int, Tensor]:
        own = {n: grads[n] if self.sizes[n] else self.zeros(n) for n in numbers}
        return {number: self.like_parameter(number, part) for number, part in own.items()}

    def like_parameter(self, number: int, values: Tensor) -> Tensor:
        """For a plain parameter, all of this replica's ranks must call it."""
        tensor = self.parameters.tensors[number]
        spread = self.spread(number, values.view(self.parameters.local[number].shape))
        if not is_sharded(tensor):
            spread = spread.full_tensor().view(complex_pairs.shape(tensor))  # type: ignore[assignment]
        return complex_pairs.as_complex(spread) if tensor.is_complex() else spread

    def shard_of(self, number: int, whole: Tensor) -> Tensor:
        return self.parameters.box(self.parameters.tensors[number]).cut(whole).reshape(-1)

    def summed_over_weight_shards(self, values: Tensor) -> Tensor:
        return self.shards.stack(values).sum(dim=0)

    def spread(self, number: int, own: Tensor) -> "DTensor":
        """State of this rank's shard of a parameter, as a part of that of all shards."""
        tensor = self.parameters.tensors[number]
        like = tensor if is_sharded(tensor) else self._like
        # torch moves it to the mesh's device, which under CPU offload has no room for all.
        return cast("DTensor", shards.spread(own, self.parameters.box(tensor), like).to(own.device))

    def why_nothing_is_saved(self, *, compressing: bool) -> str | None:
        """Why this mesh saves no traffic, if it does not. Every rank must call it."""
        if self._like.device_mesh.size() > self.shards.world_size:
            return (
                "The model is sharded on a 2-D mesh, so FSDP goes on sending full gradients "
                f"between its replicas. {_THE_LINE}"
            )
        groups = self.shards, self.replicas
        shard_hosts, replica_hosts = (len(ranks_by_host(g, g.device)) for g in groups)
        if compressing and shard_hosts > 1 and replica_hosts == 1:
            return (
                f"The model's shards span {shard_hosts} hosts and its replicas only one, so all "
                "that goes between hosts is FSDP's, and nothing of it is compressed. Build a mesh "
                f'of shape (hosts, ranks per host), named ("replicate", "shard"). {_THE_LINE}'
            )
        return None

    def _hand_out(self, added: list[Tensor]) -> list[Order]:
        self.equalize(added)
        return [None] * len(added)

    def _grads(self) -> list[Tensor | None]:
        tensors = self.parameters.tensors
        grads = [shards.local(p.grad) if is_sharded(p.grad) else None for p in tensors]
        trained = {n: 4 * tensors[n].numel() for n in self._plain if tensors[n].requires_grad}
        for batch in fuse(trained):
            for number, grad in zip(batch, self._scatter_plain(batch), strict=True):
                grads[number] = grad
        return grads

    def _scatter_plain(self, numbers: list[int]) -> list[Tensor | None]:
        """This rank's rows of the replica's mean gradients, where any of its ranks has one."""
        tensors = [self.parameters.tensors[number] for number in numbers]
        shapes = [complex_pairs.shape(tensor) for tensor in tensors]
        sizes = [*map(math.prod, shapes), len(tensors)]
        fused = torch.zeros(sum(sizes), dtype=torch.float32, device=self.device)
        *parts, held = fused.split(sizes)
        means = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        for place, tensor in enumerate(tensors):
            if tensor.grad is not None:
                means[place].copy_(complex_pairs.as_real(tensor.grad.to_dense()))
                held[place] = 1
        self.shards.all_reduce(fused.div_(self.shards.world_size)).wait()
        found = zip(tensors, means, held.tolist(), strict=True)
        return [self.parameters.box(p).cut(mean) if some else None for p, mean, some in found]

    def _gather_plain(self, numbers: list[int]) -> None:
        tensors, local = self.parameters.tensors, self.parameters.local
        wholes = [torch.atleast_1d(complex_pairs.as_real(tensors[n].detach())) for n in numbers]
        widths = [-(-len(t) // self.shards.world_size) * math.prod(t.shape[1:]) for t in wholes]
        own = [local[number].reshape(-1).float() for number in numbers]
        sent = torch.cat([F.pad(t, (0, w - len(t))) for t, w in zip(own, widths, strict=True)])
        for whole, rows in zip(wholes, self.shards.stack(sent).split(widths, dim=1), strict=True):
            whole.copy_(rows.reshape(-1)[: whole.numel()].view(whole.shape))


def _ranks_with_shards(tensor: "DTensor") -> list[int]:
    return dist.get_process_group_ranks(tensor.device_mesh.get_group(axis_of(tensor)))


def _levels(tensor: "DTensor", given: Transport) -> Levels:
    within = TorchTransport(tensor.device_mesh.get_group(axis_of(tensor)), tensor.device)
    own = [dist.get_rank(), within.rank, _ranks_with_shards(tensor)]
    ranks, places, meshes = zip(*gather_json(given, own, tensor.device), strict=True)
    if len(set(map(len, meshes))) > 1:
        raise ValueError(f"ranks {list(ranks)} do not all cut the model into as many shards")
    if len(set(places)) == 1:
        return Levels(within, given)
    if set(ranks) != {rank for mesh in meshes for rank in mesh}:
        raise ValueError(
            f"process_group has ranks {list(ranks)}, which hold different shards. {_REPLICAS}"
        )
    replicas = [number for number, place in enumerate(places) if place == within.rank]
    if len(replicas) > 1:
        return Levels(within, given.split(replicas))
    if given.world_size < dist.get_world_size():
        raise ValueError(
            f"process_group has ranks {list(ranks)}, which are the shards of one replica, so "
            f"nothing would average it with the others. {_REPLICAS}"
        )
    return Levels(within, Solo())
