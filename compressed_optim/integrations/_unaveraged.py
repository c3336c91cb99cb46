"""Stops another package's optimizer from training shards whose replicas only ours would average."""

import functools
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from compressed_optim.optim.base import DataParallelOptimizer
from compressed_optim.optim.shards import is_sharded


class _Guard:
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
        if isinstance(optimizer, DataParallelOptimizer) or optimizer in self._cleared:
            return
        # torch's get_state_dict takes a step at a rate of zero, which trains nothing.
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


def watch(modules: list[nn.Module], shards: DeviceMesh) -> None:
    _guard().meshes.update(dict.fromkeys(modules, shards))
