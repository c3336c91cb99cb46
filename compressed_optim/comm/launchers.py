"""Which launcher started this process, and as which rank, from the variables that it set."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

# Slurm numbers the batch script, salloc's shell and its other special steps from here up.
_SPECIAL_STEPS = 0xFFFFFFF0
# The rank, the number of ranks and the local rank: Open MPI, MVAPICH, then MPICH and Intel MPI.
_MPIEXEC = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
)
_SRUN = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
_TORCH = ("RANK", "WORLD_SIZE", "LOCAL_RANK")


@dataclass(frozen=True)
class Launch:
    name: str  # "torchrun", "deepspeed", "mpiexec", "srun", or "environment" for a user's script
    rank: int
    world_size: int
    local_rank: int  # 0 if the launcher does not say
    mpi: bool  # started by an MPI launcher, so MPI is the natural transport


def detect(environ: Mapping[str, str] = os.environ) -> Launch | None:
    """The innermost launcher, as torchrun is under srun, or None if there is none.

    Raises:
        ValueError: A launcher's variables are malformed.
    """
    given = {name: value.strip() for name, value in environ.items() if value.strip()}
    if "RANK" in given and "WORLD_SIZE" in given:
        return _torch(given)
    outer = _mpiexec(given) or _srun(given)
    if "WORLD_SIZE" not in given or (outer and outer.world_size > 1):
        return outer
    return _read("environment", given | {"RANK": "0"}, _TORCH, mpi=False)


def _torch(given: dict[str, str]) -> Launch:
    if "TORCHELASTIC_RUN_ID" in given:
        return _read("torchrun", given, _TORCH, mpi=False)
    if "CROSS_RANK" in given:
        return _read("deepspeed", given, _TORCH, mpi=False)
    launch = _read("environment", given, _TORCH, mpi=False)
    outer = _mpiexec(given) or _srun(given)
    if outer is None or (outer.rank, outer.world_size) != (launch.rank, launch.world_size):
        return launch
    # A wrapper script has copied the outer launcher's numbers, perhaps not all of them.
    return replace(launch if "LOCAL_RANK" in given else outer, name=launch.name, mpi=outer.mpi)


def _mpiexec(given: dict[str, str]) -> Launch | None:
    for variables in _MPIEXEC:
        rank, _, local_rank = variables
        # srun --mpi=pmi2 sets PMI_RANK too, but no local rank beside it.
        if rank in given and (local_rank in given or not _in_step(given)):
            return _read("mpiexec", given, variables, mpi=True)
    return None


def _srun(given: dict[str, str]) -> Launch | None:
    if not _in_step(given):
        return None
    return _read("srun", given, _SRUN, mpi="PMI_RANK" in given or "PMIX_RANK" in given)


def _in_step(given: dict[str, str]) -> bool:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, though it is one process.
    return "SLURM_STEP_ID" in given and 0 <= _integer(given, "SLURM_STEP_ID") < _SPECIAL_STEPS


def _read(name: str, given: dict[str, str], variables: tuple[str, str, str], mpi: bool) -> Launch:
    rank, size, local_rank = variables
    if (world_size := _integer(given, size)) < 1:
        raise ValueError(f"the environment variable {size} must be at least 1, not {world_size}")
    if not 0 <= (number := _integer(given, rank)) < world_size:
        raise ValueError(
            f"the environment variable {rank} is {number}, but {size} is {world_size}, so it must "
            f"be from 0 to {world_size - 1}"
        )
    # Transformers and DeepSpeed write -1 for "no local rank".
    local = max(_integer(given, local_rank), 0) if local_rank in given else 0
    return Launch(name, number, world_size, local, mpi)


def _integer(given: dict[str, str], variable: str) -> int:
    if variable not in given:
        raise ValueError(
            f"the environment variable {variable} is not set, though others of its launcher are; "
            "set it, or unset them"
        )
    try:
        return int(given[variable])
    except ValueError:
        raise ValueError(
            f"the environment variable {variable} must be a whole number, not {given[variable]!r}"
        ) from None
