"""DeepSpeed 0.19.6's OneBitAdam on CPU ranks, without its engine.

Its optimizer and its "compressed" back end run unedited. It has no bit-packing kernel for CPUs, so
NumPy supplies one, and torch.distributed stands in for ``deepspeed.comm``.
"""

import contextlib
import io
import os
from collections.abc import Callable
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


def compressing_optimizer(
    model: nn.Module, lr: float, backward: Callable[[], None]
) -> torch.optim.Optimizer:
    """The optimizer, past its warm-up. ``backward()`` gives the model fresh gradients."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    from deepspeed.runtime.comm import compressed
    from deepspeed.runtime.fp16.onebit import adam

    if deepspeed.__version__ != VERSION:
        raise SystemExit(f"This needs deepspeed=={VERSION}; `make bench-deepspeed` installs it.")
    adam.dist = compressed.dist = Collectives()
    compressed.PackbitsBuilder = lambda: SimpleNamespace(load=Packer)
    engine = SimpleNamespace(mpu=None, local_rank=0, enable_backward_allreduce=True)
    optimizer: torch.optim.Optimizer = adam.OnebitAdam(
        model.parameters(), engine, lr, 5, weight_decay=0.01, comm_backend_name="compressed"
    )
    # Its first step only sets up. The engine averages gradients until it is told to stop.
    for _ in range(8):
        backward()
        for p in model.parameters():
            if p.grad is not None and engine.enable_backward_allreduce:
                dist.all_reduce(p.grad.div_(dist.get_world_size()))
        with contextlib.redirect_stdout(io.StringIO()):
            optimizer.step()
    if engine.enable_backward_allreduce:
        raise RuntimeError("DeepSpeed has not begun to compress")
    return optimizer
