"""FSDP2: shard within a host, and send one bit per parameter between hosts."""

from typing import Any

from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh

from compressed_optim.integrations import _unaveraged

__all__ = ["fully_shard"]


def fully_shard(module: nn.Module | list[nn.Module], *, mesh: DeviceMesh, **options: Any) -> Any:
    """torch's ``fully_shard``, which leaves it to our optimizers to average the replicas.

    Given a 2-D mesh, torch's would all-reduce full gradients over the first dimension. This shards
    over the second alone, and the optimizer finds the replicas by itself. With one of torch's
    optimizers nothing would average them, so its first step raises.

    Example::

        mesh = init_device_mesh("cuda", (hosts, 8), mesh_dim_names=("replicate", "shard"))
        fully_shard(model, mesh=mesh)
        optimizer = OneBitAdam(model.parameters(), lr=1e-3, max_grad_norm=1.0)

    Args:
        mesh: The replicas by the shards, with names for both dimensions; or only the shards.
        options: torch's, such as ``mp_policy`` and ``reshard_after_forward``.
    """
    if mesh.ndim > 1:
        if mesh.ndim > 2 or not mesh.mesh_dim_names:
            raise ValueError(
                f"the mesh must have two named dimensions, the replicas and the shards, but is "
                f'{mesh}. Build it with mesh_dim_names=("replicate", "shard").'
            )
        replicas, mesh = mesh.size(0), mesh[mesh.mesh_dim_names[1]]
        if replicas > 1:
            _unaveraged.watch(module if isinstance(module, list) else [module], mesh)
    return fsdp.fully_shard(module, mesh=mesh, **options)
