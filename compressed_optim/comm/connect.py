"""Chooses the transport for a ``process_group`` argument."""

import os
from typing import Literal, get_args

import torch
import torch.distributed as dist

from compressed_optim.comm.torch_distributed import TorchTransport
from compressed_optim.comm.transport import Metered, Solo, Transport

# "compressed" is DeepSpeed's name for whichever back end fits the device.
_AUTOMATIC = ("auto", "compressed")
Backend = Literal["auto", "compressed", "gloo", "nccl"]
BACKENDS: tuple[str, ...] = get_args(Backend)


def connect(process_group: object, backend: str, device: torch.device) -> Metered:
    if backend not in BACKENDS:
        raise ValueError(f"comm_backend_name is {backend!r}; choose from {', '.join(BACKENDS)}")
    transport = _transport(process_group, device)
    if transport.world_size > 1 and backend not in (*_AUTOMATIC, transport.name):
        raise ValueError(
            f"comm_backend_name is {backend!r}, but the process group uses {transport.name} for "
            f"tensors on {device}. Set it to 'auto'."
        )
    return Metered(transport)


def require_still_alone(transport: Metered) -> None:
    """Refuse to train alone because the process group came too late."""
    if isinstance(transport.inner, Solo) and dist.is_initialized() and dist.get_world_size() > 1:
        raise RuntimeError(
            f"rank {dist.get_rank()} called init_process_group after it built this object, which "
            "therefore talks to no other rank. Build it afterwards."
        )


def _transport(process_group: object, device: torch.device) -> Transport:
    if isinstance(process_group, Transport):
        return process_group
    if isinstance(process_group, dist.ProcessGroup):
        return TorchTransport(process_group, device)
    if process_group is not None:
        raise TypeError(
            "process_group must be a torch.distributed group that includes this rank, "
            f"not {process_group!r}"
        )
    if dist.is_initialized():
        return TorchTransport(None, device)
    if (announced := os.environ.get("WORLD_SIZE") or "1") != "1":
        raise RuntimeError(
            f"the launcher started {announced} ranks, but rank {os.environ.get('RANK', '?')} has "
            "no process group. Call torch.distributed.init_process_group() first."
        )
    return Solo()
