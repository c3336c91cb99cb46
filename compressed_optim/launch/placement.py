"""Chooses each rank's device, threads and transport, from what all ranks report."""

import os
import socket
from dataclasses import dataclass
from typing import Self

import torch

from compressed_optim.comm.launchers import Launch
from compressed_optim.launch.task import Wishes


@dataclass(frozen=True)
class Seat:
    """What a rank has to work with."""

    machine: str
    local_rank: int
    gpus: list[str]  # UUIDs, since every rank calls its first visible GPU number 0
    cores: list[int]

    @classmethod
    def here(cls, local_rank: int, wishes: Wishes) -> Self:
        usable = wishes.device != "cpu" and torch.cuda.is_available()
        count = torch.cuda.device_count() if usable else 0
        gpus = [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]
        linux = hasattr(os, "sched_getaffinity")
        cores = os.sched_getaffinity(0) if linux else range(os.cpu_count() or 1)
        return cls(socket.gethostname(), local_rank, gpus, sorted(cores))


@dataclass(frozen=True)
class Placement:
    devices: list[torch.device]  # by rank
    backend: str
    notice: str | None = None


def place(seats: list[Seat], wishes: Wishes, launch: Launch) -> Placement:
    """The same answer on every rank, or the same ValueError."""
    if wishes.backend == "mpi" and not launch.mpi and len(seats) > 1:
        raise ValueError(
            "the transport is to be MPI, but no MPI launcher started these ranks; start them with "
            "mpiexec or with srun --mpi=pmix (or pmi2), or choose 'auto'"
        )
    if wishes.backend == "nccl" and wishes.device == "cpu":
        raise ValueError("the transport is to be NCCL, which cannot serve --device cpu")
    # Many clusters have srun offer PMI to every step, whether or not the program can use MPI.
    portable = "mpi" if launch.name == "mpiexec" else "gloo"
    on_cpus = [torch.device("cpu")] * len(seats)
    insisted = None if wishes.backend in ("auto", "compressed") else wishes.backend
    if wishes.device == "cpu":
        return Placement(on_cpus, insisted or portable)

    indices = _gpu_indices(seats)
    obstacle: str | None
    if indices is None:
        obstacle = f"rank {next(r for r, seat in enumerate(seats) if not seat.gpus)} sees no GPU"
    else:
        obstacle = _sharing(seats, indices)
    if obstacle and insisted == "nccl":
        raise ValueError(
            f"the transport is to be NCCL, which needs a GPU for each rank, but {obstacle}; "
            "choose 'auto'"
        )
    if indices is None and wishes.device == "cuda":
        raise ValueError(f"--device is cuda, but {obstacle}")
    if indices is None or (obstacle and wishes.device == "auto"):
        notice = f"Running on CPUs: GPUs are used when each rank has its own, but {obstacle}."
        some = any(seat.gpus for seat in seats)
        return Placement(on_cpus, insisted or portable, notice if some else None)
    devices = [torch.device("cuda", index) for index in indices]
    return Placement(devices, insisted or (portable if obstacle else "nccl"))


def threads(seats: list[Seat], rank: int, most: int) -> int:
    """An equal share of this rank's cores, of which torch would use ``most`` if it were alone."""
    own, cores = seats[rank], set(seats[rank].cores)
    rivals = sum(seat.machine == own.machine and not cores.isdisjoint(seat.cores) for seat in seats)
    return max(1, min(most, len(cores)) // rivals)


def _gpu_indices(seats: list[Seat]) -> list[int] | None:
    """By local rank, wrapped round: Slurm may show each task only the GPU that is its own."""
    if not all(seat.gpus for seat in seats):
        return None
    neighbours: dict[tuple[str, ...], list[int]] = {}
    for rank, seat in enumerate(seats):
        neighbours.setdefault((seat.machine, *seat.gpus), []).append(rank)
    indices = [0] * len(seats)
    for ranks in neighbours.values():
        count = len(seats[ranks[0]].gpus)
        chosen = [seats[rank].local_rank % count for rank in ranks]
        if len(set(chosen)) < len(ranks):  # as when the launcher names no local ranks
            chosen = [number % count for number in range(len(ranks))]
        for rank, index in zip(ranks, chosen, strict=True):
            indices[rank] = index
    return indices


def _sharing(seats: list[Seat], indices: list[int]) -> str | None:
    owners: dict[tuple[str, str], int] = {}
    for rank, (seat, index) in enumerate(zip(seats, indices, strict=True)):
        if (owner := owners.setdefault((seat.machine, seat.gpus[index]), rank)) != rank:
            return f"ranks {owner} and {rank} would share one"
    return None
