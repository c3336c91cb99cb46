"""Hosts on one Linux machine, as network namespaces on a bridge. It needs root and iproute2."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

INTERFACE = "eth0"
ROOT = Path(__file__).parent.parent


def available() -> bool:
    unshare = ["unshare", "--net", "true"]
    return bool(shutil.which("ip")) and not subprocess.run(unshare, capture_output=True).returncode


@contextmanager
def hosts(count: int) -> Iterator[list[str]]:
    """Yield the hosts' namespaces. Nothing leads from them to the machine's own network."""
    switch, *names = (f"compressed-optim-{os.getpid()}-{n}" for n in range(count + 1))
    with ExitStack() as stack:
        for name in (switch, *names):
            _ip(f"netns add {name}")
            stack.callback(_ip, f"netns delete {name}")
        _ip(f"-n {switch} link add bridge0 up type bridge")
        for n, name in enumerate(names, start=1):
            _ip(f"-n {name} link add {INTERFACE} type veth peer name port{n} netns {switch}")
            _ip(f"-n {switch} link set port{n} master bridge0 up")
            _ip(f"-n {name} address add 10.77.0.{n}/24 dev {INTERFACE}")
            # One segment per packet, so that every Ethernet frame's headers are counted.
            _ip(f"-n {name} link set {INTERFACE} gso_max_segs 1 up")
            _ip(f"-n {name} link set lo up")
        yield names


def link_bytes() -> tuple[int, int]:
    """What the calling rank's host has sent and received."""
    folder = Path("/sys/class/net", INTERFACE, "statistics")
    return int((folder / "tx_bytes").read_text()), int((folder / "rx_bytes").read_text())


def on_hosts(work: Callable[[], object], count: int, ranks_per_host: int) -> list[Any]:
    """Run ``work``, which must be importable, on Gloo ranks. Return what each returned, as JSON."""
    world_size = count * ranks_per_host
    environment = os.environ | {"GLOO_SOCKET_IFNAME": INTERFACE, "OMP_NUM_THREADS": "1"}
    with hosts(count) as names, tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        Path(folder, "work").write_bytes(pickle.dumps(work))
        ranks = []
        for rank in range(world_size):
            command = ["ip", "netns", "exec", names[rank // ranks_per_host], sys.executable]
            command += ["-m", __name__, folder, str(rank), str(world_size)]
            ranks.append(stack.enter_context(subprocess.Popen(command, cwd=ROOT, env=environment)))
            stack.callback(ranks[-1].kill)
        while set(statuses := [process.poll() for process in ranks]) != {0}:
            if any(statuses):
                raise RuntimeError(f"a rank failed; their exit statuses are {statuses}")
            time.sleep(0.1)
        return [json.loads(Path(folder, str(rank)).read_text()) for rank in range(world_size)]


def _ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


def _rank(folder: Path, rank: int, world_size: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world_size)
    result = pickle.loads((folder / "work").read_bytes())()
    (folder / str(rank)).write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _rank(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
