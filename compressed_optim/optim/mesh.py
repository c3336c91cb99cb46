"""Finds the two levels of a model that FSDP has sharded: its shards, and their replicas."""

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from compressed_optim.comm.hosts import Levels, ranks_by_host
from compressed_optim.comm.torch_distributed import TorchTransport
from compressed_optim.comm.transport import Solo, Transport, gather_json
from compressed_optim.optim.shards import axis_of, is_sharded

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_REPLICAS = 'Leave process_group out, or pass the replicas: mesh["replicate"].get_group().'
_THE_LINE = (
    "Import fully_shard from compressed_optim.integrations.fsdp, or call torch's with "
    'mesh=mesh["shard"].'
)


def widest(tensors: list[Tensor]) -> "DTensor | None":
    """The sharded one with the largest mesh, so that a 2-D one among the others is noticed."""
    sharded = [tensor for tensor in tensors if is_sharded(tensor)]
    return max(sharded, key=lambda tensor: tensor.device_mesh.size(), default=None)


def require_supported(options: dict[str, Any], device: torch.device) -> None:
    if device.type == "meta":
        raise ValueError(
            "the parameters are on the meta device. Call model.to_empty() and initialize them "
            "before you build the optimizer."
        )
    if options.get("rule") == "deepspeed":
        raise ValueError(
            "rule='deepspeed' compresses whole tensors, and cannot train sharded ones; drop it"
        )
    if (wanted := options.get("hierarchical", "auto")) != "auto":
        raise ValueError(
            f"hierarchical is {wanted}, but the mesh sets the levels of a sharded model; drop it"
        )


def fellows_of(tensor: "DTensor") -> list[int]:
    """The ranks that hold its shards."""
    return dist.get_process_group_ranks(tensor.device_mesh.get_group(axis_of(tensor)))


def levels_of(tensor: "DTensor", given: Transport, device: torch.device) -> Levels:
    """``given`` has the replicas of this rank's shard, or those of all shards. All must call it."""
    within = TorchTransport(tensor.device_mesh.get_group(axis_of(tensor)), device)
    everyone = gather_json(given, [dist.get_rank(), within.rank, fellows_of(tensor)], device)
    ranks, places, fellows = zip(*everyone, strict=True)
    if len(set(map(len, fellows))) > 1:
        raise ValueError(f"ranks {list(ranks)} do not all cut the model into as many shards")
    if len(set(places)) == 1:
        return Levels(within, given)
    if set(ranks) != {rank for shards in fellows for rank in shards}:
        raise ValueError(
            f"process_group has ranks {list(ranks)}, which hold different shards. {_REPLICAS}"
        )
    peers = [number for number, place in enumerate(places) if place == within.rank]
    if len(peers) > 1:
        return Levels(within, given.split(peers))
    if given.world_size < dist.get_world_size():
        raise ValueError(
            f"process_group has ranks {list(ranks)}, which are the shards of one replica, so "
            f"nothing would average it with the others. {_REPLICAS}"
        )
    return Levels(within, Solo())


def remark(tensor: "DTensor", levels: Levels, options: dict[str, Any]) -> str | None:
    """Why this mesh saves no traffic, if it does not. Every rank must call it."""
    if tensor.device_mesh.size() > levels.within.world_size:
        return (
            "The model is sharded on a 2-D mesh, so FSDP goes on sending full gradients between "
            f"its replicas. {_THE_LINE}"
        )
    shard_hosts, peer_hosts = (len(ranks_by_host(level, tensor.device)) for level in levels)
    if "rule" in options and shard_hosts > 1 and peer_hosts == 1:
        return (
            f"The model's shards span {shard_hosts} hosts and its replicas only one, so all that "
            "goes between hosts is FSDP's, and nothing of it is compressed. Build a mesh of shape "
            f'(hosts, ranks per host), named ("replicate", "shard"). {_THE_LINE}'
        )
    return None
