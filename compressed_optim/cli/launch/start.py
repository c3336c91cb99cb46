"""Runs a command as the rank that a launcher started, or else on local ranks."""

import os
from collections.abc import Callable
from dataclasses import replace

from compressed_optim.cli.launch.local import run_locally
from compressed_optim.cli.launch.rank import run_rank
from compressed_optim.cli.launch.rendezvous import join_rendezvous
from compressed_optim.cli.launch.task import Task
from compressed_optim.comm.launchers import Launch, detect
from compressed_optim.warnings import show_as_lines

DEFAULT_RANKS = 2


def start(
    prepare: Callable[[int], Task],
    nproc: int | None,
    local_rank: int | None,
    *,
    alone: bool = False,
) -> int:
    """Run the task that ``prepare(world_size)`` gives, and return the exit status.

    By default one that is ``alone`` runs in this process, and any other on local ranks.
    """
    launch = _launch(nproc)
    if alone and not launch and nproc in (None, 1):
        launch, nproc = Launch("compressed-optim", 0, 1, local_rank=0, mpi=False), None
    show_as_lines(quiet=bool(launch and launch.rank))
    if launch is None:
        if nproc is not None and nproc < 1:
            raise ValueError(f"--nproc must be at least 1, but is {nproc}")
        if local_rank is not None and local_rank >= 0:
            raise ValueError("--local_rank is for a launcher to pass, and none started this")
        return run_locally(prepare(nproc or DEFAULT_RANKS), nproc or DEFAULT_RANKS)

    own = launch if local_rank is None or local_rank < 0 else replace(launch, local_rank=local_rank)

    def prepare_own() -> Task:
        if nproc is not None:
            raise ValueError("the launcher has started the ranks already, so drop --nproc")
        return prepare(own.world_size)

    return run_rank(own, prepare_own, lambda: join_rendezvous(own), begun=False)


def refuse(error: ValueError) -> int:
    """Fail as for any bad input, which under a launcher means telling the other ranks."""

    def fail(_: int) -> Task:
        raise error

    return start(fail, None, None)


def _launch(nproc: int | None) -> Launch | None:
    if (launch := detect()) is None:
        return None
    if launch.name == "srun" and launch.world_size == 1 and nproc is not None:
        return None  # as in the shell of srun --pty
    if launch.name == "environment" and not os.environ.get("RANK", "").strip():
        if nproc is None and launch.world_size > 1:
            raise ValueError(
                f"WORLD_SIZE is {launch.world_size}, but RANK is not set; set it in each rank, or "
                "pass --nproc to start local ranks"
            )
        return None
    return launch
