"""Real ranks, over Gloo or MPI, that start in a fraction of a second.

They fork from a server that has imported torch. mpiexec cannot start such a process, so it starts
a stand-in, which hands over its variables and its line to mpiexec.
"""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from tests.launchers.running import PATH

PATIENCE = 60  # seconds; whatever takes longer hangs
_CONTEXT = multiprocessing.get_context("forkserver")
_STAND_IN = """
import json, os, socket, sys
line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
line.connect(sys.argv[1])
socket.send_fds(line, [json.dumps(dict(os.environ)).encode()], [int(os.environ["PMI_FD"])])
line.recv(1)
"""


@contextmanager
def ranks(transport, size, work):
    """Processes that each call ``work(rank, size)``. None outlives the block."""
    _CONTEXT.set_forkserver_preload(["torch._dynamo", "compressed_optim", "pytest", __name__])
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        seats = _from_mpiexec(size, folder, stack) if transport == "mpi" else [None] * size
        processes = []
        for rank, seat in enumerate(seats):
            process = _CONTEXT.Process(target=_rank, args=(work, rank, size, folder, seat))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            processes.append(process)
        yield processes


def wait_for(processes, which=all):
    """Until ``all`` have ended, or ``any``."""
    deadline = time.monotonic() + PATIENCE
    while not which(process.exitcode is not None for process in processes):
        assert time.monotonic() < deadline, f"a hang: {processes}"
        wait([process.sentinel for process in processes if process.exitcode is None], 0.2)


def _from_mpiexec(size, folder, stack):
    door = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    door.bind(f"{folder}/door")
    door.listen(size)
    door.settimeout(PATIENCE)
    command = ["mpiexec", "-n", str(size), sys.executable, "-S", "-c", _STAND_IN, f"{folder}/door"]
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    stack.enter_context(subprocess.Popen(command, env={"PATH": PATH}, **quiet))
    seats = {}
    for _ in range(size):
        line = stack.enter_context(door.accept()[0])  # the stand-in exits when this closes
        text, (descriptor,), _, _ = socket.recv_fds(line, 2**16, 1)
        variables, to_mpiexec = json.loads(text), socket.socket(fileno=descriptor)
        seats[int(variables["PMI_RANK"])] = variables, stack.enter_context(to_mpiexec)
    return [seats[rank] for rank in range(size)]


def _rank(work, rank, size, folder, seat):
    torch.set_num_threads(1)
    if seat:
        variables, to_mpiexec = seat
        os.environ.update(variables, PMI_FD=str(to_mpiexec.fileno()))
        from mpi4py import MPI

        work(rank, size)
        MPI.Finalize()
    else:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        patience = timedelta(seconds=10 * PATIENCE)  # so that no timeout hides a hang
        dist.init_process_group("gloo", f"file://{folder}/store", patience, size, rank)
        work(rank, size)
        dist.barrier()
