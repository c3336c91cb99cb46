"""Binds each rank to a device, threads and a transport, from what all ranks report."""

import os
import socket
from dataclasses import dataclass
from typing import Self

import torch

from compressed_optim.cli.launch.task import LaunchOptions
from compressed_optim.comm.launchers import Launch


@dataclass(frozen=True)
class Resources:
    """What a rank has to work with."""

    machine: str
    local_rank: int
    gpus: list[str]  # UUIDs, since every rank calls its first visible GPU number 0
    cores: list[int]

    @classmethod
    def here(cls, local_rank: int, options: LaunchOptions) -> Self:
        usable = options.device != "cpu" and torch.cuda.is_available()
        count = torch.cuda.device_count() if usable else 0
        gpus = [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]
        linux = hasattr(os, "sched_getaffinity")
        cores = os.sched_getaffinity(0) if linux else range(os.cpu_count() or 1)
        return cls(socket.gethostname(), local_rank, gpus, sorted(cores))


@dataclass(frozen=True)
class Binding:
    devices: list[torch.device]  # by rank
    backend: str
    warning: str | None = None


def bind(resources: list[Resources], options: LaunchOptions, launch: Launch) -> Binding:
    """The same answer on every rank, or the same ValueError."""
    if options.backend == "mpi" and not launch.mpi and len(resources) > 1:
        raise ValueError(
            "the transport is to be MPI, but no MPI launcher started these ranks; start them with "
            "mpiexec or with srun --mpi=pmix (or pmi2), or choose 'auto'"
        )
    if options.backend == "nccl" and options.device == "cpu":
        raise ValueError("the transport is to be NCCL, which cannot serve --device cpu")
    # Many clusters have srun offer PMI to every step, whether or not the program can use MPI.
    portable = "mpi" if launch.name == "mpiexec" else "gloo"
    on_cpus = [torch.device("cpu")] * len(resources)
    insisted = None if options.backend in ("auto", "compressed") else options.backend
    if options.device == "cpu":
        return Binding(on_cpus, insisted or portable)

    indices = _gpu_indices(resources)
    obstacle: str | None
    if indices is None:
        obstacle = f"rank {next(r for r, own in enumerate(resources) if not own.gpus)} sees no GPU"
    else:
        obstacle = _sharing(resources, indices)
    if obstacle and insisted == "nccl":
        raise ValueError(
            f"the transport is to be NCCL, which needs a GPU for each rank, but {obstacle}; "
            "choose 'auto'"
        )
    if indices is None and options.device == "cuda":
        raise ValueError(f"--device is cuda, but {obstacle}")
    if indices is None or (obstacle and options.device == "auto"):
        warning = f"Running on CPUs: GPUs are used when each rank has its own, but {obstacle}."
        some = any(own.gpus for own in resources)
        return Binding(on_cpus, insisted or portable, warning if some else None)
    devices = [torch.device("cuda", index) for index in indices]
    return Binding(devices, insisted or (portable if obstacle else "nccl"))


def threads(resources: list[Resources], rank: int, most: int) -> int:
    """An equal part of this rank's cores, of which torch would use ``most`` if it were alone."""
    own, cores = resources[rank], set(resources[rank].cores)
    nearby = [other for other in resources if other.machine == own.machine]
    neighbours = sum(not cores.isdisjoint(other.cores) for other in nearby)
    return max(1, min(most, len(cores)) // neighbours)


def _gpu_indices(resources: list[Resources]) -> list[int] | None:
    """By local rank, wrapped round: Slurm may show each task only the GPU that is its own."""
    if not all(own.gpus for own in resources):
        return None
    neighbours: dict[tuple[str, ...], list[int]] = {}
    for rank, own in enumerate(resources):
        neighbours.setdefault((own.machine, *own.gpus), []).append(rank)
    indices = [0] * len(resources)
    for ranks in neighbours.values():
        count = len(resources[ranks[0]].gpus)
        chosen = [resources[rank].local_rank % count for rank in ranks]
        if len(set(chosen)) < len(ranks):  # as when the launcher names no local ranks
            chosen = [number % count for number in range(len(ranks))]
        for rank, index in zip(ranks, chosen, strict=True):
            indices[rank] = index
    return indices


def _sharing(resources: list[Resources], indices: list[int]) -> str | None:
    owners: dict[tuple[str, str], int] = {}
    for rank, (own, index) in enumerate(zip(resources, indices, strict=True)):
        if (owner := owners.setdefault((own.machine, own.gpus[index]), rank)) != rank:
            return f"ranks {owner} and {rank} would share one"
    return None
