"""FSDP2: shard within a host, and send one bit per parameter between hosts."""

import functools
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from compressed_optim.optimizers.base import DataParallelOptimizer
from compressed_optim.params.shards import is_sharded
from compressed_optim.rules import inner

__all__ = ["fully_shard"]


def fully_shard(module: nn.Module | list[nn.Module], *, mesh: DeviceMesh, **options: Any) -> Any:
    """torch's ``fully_shard``, which leaves it to our optimizers to average the replicas.

    Given a 2-D mesh, torch's would all-reduce full gradients over the first dimension. This shards
    over the second alone, and the optimizer finds the replicas by itself. With one of torch's
    optimizers nothing would average them, so its first step raises.

    If only some ranks train this model, give the optimizer
    ``process_group=mesh["replicate"].get_group()``. It takes the mean over replicas, so a factor
    for ``set_gradient_divide_factor`` must not count them. It also averages ``ignored_params``.
    Exact steps do not overlap the backward pass, and an ``exp_avg_mask`` must be a whole tensor.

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
            modules = module if isinstance(module, list) else [module]
            _guard().meshes.update(dict.fromkeys(modules, mesh))
    return fsdp.fully_shard(module, mesh=mesh, **options)


class _Guard:
    """Stops another package's optimizer from training shards whose replicas nothing averages."""

    def __init__(self) -> None:
        # Modules, since to_empty() replaces their parameters.
        self.meshes: WeakKeyDictionary[nn.Module, DeviceMesh] = WeakKeyDictionary()
        self._cleared: WeakSet[Optimizer] = WeakSet()
        self._innermost = 0
        register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step))
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        self._innermost = id(optimizer)

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        """Only now is it known whether it merely wraps other optimizers."""
        ours = isinstance(optimizer, DataParallelOptimizer) or optimizer in inner.stepping
        if ours or optimizer in self._cleared:
            return
        # torch's get_state_dict steps with a learning rate of zero, which trains nothing.
        trained = {p for g in optimizer.param_groups if g.get("lr") != 0 for p in g["params"]}
        if id(optimizer) != self._innermost or not trained:
            return
        for module, mesh in self.meshes.items():
            for p in trained.intersection(module.parameters()):
                if p.requires_grad and is_sharded(p) and p.device_mesh == mesh:
                    kind = type(optimizer)
                    raise RuntimeError(
                        f"{kind.__module__}.{kind.__name__} trains a model whose replicas nothing "
                        "averages: compressed_optim's fully_shard leaves that to its own "
                        "optimizers. Build one of those, or import fully_shard from "
                        "torch.distributed.fsdp."
                    )
        self._cleared.add(optimizer)


_guard = functools.cache(_Guard)  # its hooks see every optimizer, so only when there is a need
