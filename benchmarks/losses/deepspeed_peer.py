"""DeepSpeed 0.19.6's optimizers on CPU ranks, without its engine.

They and the "compressed" back end run unedited. DeepSpeed has no bit-packing kernel for CPUs, so
NumPy supplies one, and torch.distributed stands in for ``deepspeed.comm``.
"""

import contextlib
import importlib.metadata
import io
import os
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

VERSION = "0.19.6"


class Packer:
    # One look-up turns a byte into eight floats, which is the fastest way that NumPy has.
    _floats = np.where(np.arange(256)[:, None] & (128 >> np.arange(8)), 1, -1).astype(np.float32)

    def packbits(self, tensor: Tensor, *_: int) -> Tensor:
        return torch.from_numpy(np.packbits(np.greater_equal(tensor.detach().numpy(), 0)))

    def unpackbits(self, bits: Tensor, *_: int) -> Tensor:
        return torch.from_numpy(np.take(self._floats, bits.numpy(), axis=0, mode="wrap")).view(-1)


class Collectives:
    """torch.distributed, except that a scale with no dimensions can be gathered."""

    def __getattr__(self, name: str) -> Any:
        return getattr(dist, name)

    def all_gather(self, gathered: list[Tensor], own: Tensor, group: Any = None) -> None:
        dist.all_gather(gathered, own.view_as(gathered[0]), group)


def installed() -> bool:
    return any(d.version == VERSION for d in importlib.metadata.distributions(name="deepspeed"))


class Peer:
    """One of the optimizers, with the part that its engine plays in a step."""

    def __init__(self, name: str, model: nn.Module, **options: Any) -> None:
        if not installed():
            raise SystemExit(f"This needs deepspeed=={VERSION}; the make targets install it.")
        os.environ["DS_ACCELERATOR"] = "cpu"
        from deepspeed.runtime.comm import compressed
        from deepspeed.runtime.fp16.onebit import adam, lamb, zoadam

        adam.dist = lamb.dist = zoadam.dist = compressed.dist = Collectives()
        compressed.PackbitsBuilder = lambda: SimpleNamespace(load=Packer)
        kinds = {
            "OneBitAdam": adam.OnebitAdam,
            "OneBitLamb": lamb.OnebitLamb,
            "ZeroOneAdam": zoadam.ZeroOneAdam,
        }
        self._engine = SimpleNamespace(mpu=None, local_rank=0, enable_backward_allreduce=False)
        self._params = list(model.parameters())
        self.optimizer = kinds[name](
            self._params, self._engine, comm_backend_name="compressed", **options
        )
        for p in self._params:
            p.grad = torch.zeros_like(p)
        self.step()  # the first only sets up
        self._engine.enable_backward_allreduce = True
        model.zero_grad()

    @property
    def compressing(self) -> bool:
        return not self._engine.enable_backward_allreduce

    def step(self) -> None:
        for p in [] if self.compressing else self._params:
            assert p.grad is not None
            dist.all_reduce(p.grad.div_(dist.get_world_size()))
        with contextlib.redirect_stdout(io.StringIO()):
            self.optimizer.step()
