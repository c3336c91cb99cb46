"""Starts the ranks, and makes sure that none outlives the command."""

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
import torch.distributed as dist

from compressed_optim.notices import show_as_lines
from compressed_optim.train.job import Job, launched
from compressed_optim.train.loop import run


def launch(job: Job) -> int:
    """Run the job, and return the exit status."""
    if launched():
        _run_rank(job, int(os.environ["RANK"]), "env://")
        return 0
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    ranks: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="compressed-optim-") as folder:
        Path(folder, "job").write_bytes(pickle.dumps(job))
        try:
            ranks.extend(_start(folder, rank) for rank in range(job.world_size))
            return _wait(ranks)
        finally:
            for process in ranks:
                process.kill()
            for process in ranks:
                process.communicate()


def _start(folder: str, rank: int) -> "subprocess.Popen[bytes]":
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    if sys.platform == "linux":  # local ranks need not be reachable from the network
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-P", "-m", __name__, folder, str(rank)]
    # Ranks inherit the mask, so Ctrl-C reaches this process alone, and it stops them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _wait(ranks: "list[subprocess.Popen[bytes]]") -> int:
    while True:
        statuses = [process.poll() for process in ranks]
        for rank, status in enumerate(statuses):
            if status:
                how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
                print(f"\nerror: rank {rank} failed ({how})", file=sys.stderr)
                return 1
        if None not in statuses:
            return 0
        time.sleep(0.1)


def _run_rank(job: Job, rank: int, rendezvous: str) -> None:
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=job.world_size)
    try:
        run(job)
    finally:
        dist.destroy_process_group()


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # the pipe closes however the parent ends
    os._exit(1)


def _local_rank(folder: Path, rank: int) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    show_as_lines(quiet=rank != 0)
    job: Job = pickle.loads((folder / "job").read_bytes())
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // job.world_size))
    _run_rank(job, rank, f"file://{folder / 'store'}")


if __name__ == "__main__":
    _local_rank(Path(sys.argv[1]), int(sys.argv[2]))
