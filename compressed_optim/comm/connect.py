"""Chooses the transport for a ``process_group`` argument."""

import sys
from typing import Any, Literal, get_args

import torch
import torch.distributed as dist

from compressed_optim.comm import launchers
from compressed_optim.comm.transports.base import Solo, Transport
from compressed_optim.comm.transports.torch_distributed import TorchTransport
from compressed_optim.warnings import warn

# "compressed" is DeepSpeed's name for whichever back end fits the device.
_AUTOMATIC = ("auto", "compressed")
Backend = Literal["auto", "compressed", "gloo", "mpi", "nccl"]
BACKENDS: tuple[str, ...] = get_args(Backend)


def connect(
    process_group: object, backend: str, device: torch.device, *, cuda_aware: bool = False
) -> Transport:
    if backend not in BACKENDS:
        raise ValueError(f"comm_backend_name is {backend!r}; choose from {', '.join(BACKENDS)}")
    transport = _transport(process_group, backend, device, cuda_aware)
    if transport.world_size > 1 and backend not in (*_AUTOMATIC, transport.name):
        raise ValueError(
            f"comm_backend_name is {backend!r}, but the process group uses {transport.name} for "
            f"tensors on {device}. Set it to 'auto'."
        )
    if cuda_aware and not (transport.name == "mpi" and device.type == "cuda"):
        warn(
            "cuda_aware is unused: it concerns CUDA tensors over MPI, and here tensors on "
            f"{device} go over {transport.name}."
        )
    elif cuda_aware and not transport.cuda_aware:
        warn(
            "cuda_aware is unused: this MPI library says that it cannot take CUDA buffers, so "
            "tensors go through pinned memory."
        )
    return transport


def require_still_alone(transport: Transport) -> None:
    """Refuse to train alone because the process group came too late."""
    if type(transport) is Solo and dist.is_initialized() and dist.get_world_size() > 1:
        raise RuntimeError(
            f"rank {dist.get_rank()} called init_process_group after it built this object, which "
            "therefore talks to no other rank. Build it afterwards."
        )


def _transport(group: object, backend: str, device: torch.device, cuda_aware: bool) -> Transport:
    if isinstance(group, Transport):
        return group
    if _is_communicator(group):
        return _over_mpi(group, cuda_aware)
    if not isinstance(group, dist.ProcessGroup | None):
        raise TypeError(
            "process_group must be a torch.distributed group or an mpi4py communicator that "
            f"includes this rank, not {group!r}"
        )
    if group is None and backend == "mpi":
        return _over_mpi(None, cuda_aware)
    if group is not None or dist.is_initialized():
        if dist.get_world_size() == 1:
            _require_alone("torch.distributed has one. Give init_process_group the same number")
        return TorchTransport(group, device)
    launch = launchers.detect()
    if backend in _AUTOMATIC and launch and launch.mpi and launch.world_size > 1:
        return _over_mpi(None, cuda_aware)
    _require_alone("this one has no process group. Call torch.distributed.init_process_group()")
    return Solo()


def _is_communicator(group: object) -> bool:
    mpi = sys.modules.get("mpi4py.MPI")  # importing it would start MPI
    return mpi is not None and isinstance(group, mpi.Intracomm) and bool(group)


def _over_mpi(communicator: Any, cuda_aware: bool) -> Transport:
    from compressed_optim.comm.transports import mpi

    world = mpi.MPI.COMM_WORLD  # type: ignore[attr-defined]
    if world.Get_size() == 1:
        if communicator is None and dist.is_initialized() and dist.get_world_size() > 1:
            raise RuntimeError(
                f"torch.distributed has {dist.get_world_size()} ranks, but MPI sees one. Start "
                "them with mpiexec, or set comm_backend_name to 'auto'."
            )
        _require_alone(
            "MPI sees one. Use the mpiexec of the MPI that mpi4py loads (or srun --mpi=pmi2), or "
            "set comm_backend_name to 'auto' and call torch.distributed.init_process_group()"
        )
    direct = cuda_aware and not mpi.denies_cuda()  # or it would read device memory, and crash
    return mpi.MpiTransport(world if communicator is None else communicator, direct)


def _require_alone(problem: str) -> None:
    if (launch := launchers.detect()) and launch.world_size > 1:
        raise RuntimeError(
            f"rank {launch.rank}: the launcher ({launch.name}) started {launch.world_size} ranks, "
            f"but {problem}. If each is meant to train alone, set RANK=0 and WORLD_SIZE=1 in it."
        )
