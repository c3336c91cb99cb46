"""Starts ranks where no launcher has, and makes sure that none outlives the command."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
from torch.distributed import FileStore  # type: ignore[attr-defined]

from compressed_optim.cli.launch.binding import Resources, bind
from compressed_optim.cli.launch.rank import TERMINATED, USAGE_ERROR, run_rank
from compressed_optim.cli.launch.rendezvous import TIMEOUT, StoreRendezvous
from compressed_optim.cli.launch.task import Task, World
from compressed_optim.comm.launchers import Launch
from compressed_optim.comm.transports.base import Solo
from compressed_optim.warnings import show_as_lines


def run_locally(task: Task, world_size: int) -> int:
    """Run the task in new processes, and return the exit status."""
    resources = [Resources.here(rank, task.options) for rank in range(world_size)]
    bind(resources, task.options, _launch(0, world_size))  # for its errors
    task.begin(World("compressed-optim", Solo(), torch.device("cpu")))
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    ranks: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="compressed-optim-") as folder:
        Path(folder, "task").write_bytes(pickle.dumps((task, world_size)))
        try:
            ranks.extend(_start(folder, rank, world_size) for rank in range(world_size))
            return _wait(ranks, signals)
        finally:
            for process in ranks:
                process.kill()
            for process in ranks:
                process.communicate()


def _launch(rank: int, world_size: int) -> Launch:
    return Launch("compressed-optim", rank, world_size, local_rank=rank, mpi=False)


def _start(folder: str, rank: int, world_size: int) -> "subprocess.Popen[bytes]":
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    environment |= {"RANK": str(rank), "WORLD_SIZE": str(world_size)}  # over any inherited ones
    if sys.platform == "linux":  # local ranks need not be reachable from the network
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-P", "-m", __package__, folder, str(rank)]
    # Ranks inherit the mask, so Ctrl-C reaches this process alone, and it stops them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _wait(ranks: "list[subprocess.Popen[bytes]]", signals: list[int]) -> int:
    """``signals`` fills as they come. They are passed on, so that ranks can save their work."""
    passed_on = False
    while True:
        if signals and not passed_on:
            passed_on = True
            for process in ranks:
                process.terminate()
        statuses = [process.poll() for process in ranks]
        for rank, status in enumerate(statuses):
            if status == USAGE_ERROR:  # rank 0 has said why
                return status
            if signals and status == -signal.SIGTERM:  # it had nothing to save
                return TERMINATED
            if status and status != TERMINATED:
                how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
                print(f"\nerror: rank {rank} failed ({how})", file=sys.stderr)
                return 1
        if None not in statuses:
            return TERMINATED if any(statuses) else 0
        time.sleep(0.1)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # the pipe closes however the parent ends
    os._exit(1)


def run_local_rank(folder: Path, rank: int) -> int:
    """What each process that ``run_locally`` starts does."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    show_as_lines(quiet=rank != 0)
    task, world_size = pickle.loads((folder / "task").read_bytes())
    launch, store = _launch(rank, world_size), FileStore(str(folder / "store"))
    store.set_timeout(TIMEOUT)
    return run_rank(launch, lambda: task, lambda: StoreRendezvous(launch, store), begun=True)
