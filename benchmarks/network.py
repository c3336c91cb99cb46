"""Runs a function on the hosts of comm/testbed.py, or on those of a launcher."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from compressed_optim.cli.launch.rendezvous import join_rendezvous
from compressed_optim.comm.launchers import Launch

ROOT = Path(__file__).parent.parent
TESTBED = [sys.executable, str(ROOT / "comm" / "testbed.py")]
SCRATCH = "BENCHMARK_SCRATCH"  # a variable, with a folder that all simulated hosts share


def available() -> bool:
    return not subprocess.run([*TESTBED, "true"], capture_output=True).returncode


def link_bytes() -> tuple[int, int]:
    """What the calling rank's host has sent and received, on every interface but the loopback."""
    folders = [f for f in Path("/sys/class/net").glob("*/statistics") if f.parent.name != "lo"]
    sent, received = (
        sum(int((folder / name).read_text()) for folder in folders)
        for name in ("tx_bytes", "rx_bytes")
    )
    return sent, received


def on_hosts(
    work: Callable[[], object], count: int, ranks_per_host: int = 1, link: Sequence[str] = ()
) -> list[Any]:
    """Run ``work``, which must be importable, on Gloo ranks. Return what each returned, as JSON.

    Args:
        link: More of the test bed's options.
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "work").write_bytes(pickle.dumps(work))
        shape = [f"--hosts={count}", f"--ranks-per-host={ranks_per_host}", *link]
        subprocess.run(
            [*TESTBED, *shape, sys.executable, "-m", __name__, folder],
            cwd=ROOT,
            env=os.environ | {SCRATCH: folder},
            check=True,
        )
        ranks = range(count * ranks_per_host)
        return [json.loads(Path(folder, str(rank)).read_text()) for rank in ranks]


def on_own_link(work: Callable[[], Any], launch: Launch) -> Any:
    """Run ``work`` over Gloo, as the rank that a launcher has started."""
    rendezvous = join_rendezvous(launch)
    place: dict[str, Any] = {"rank": launch.rank, "world_size": launch.world_size}
    dist.init_process_group("gloo", store=rendezvous.store(), **place)
    result = work()
    rendezvous.leave()
    dist.destroy_process_group()
    return result


def _rank(folder: Path) -> None:
    dist.init_process_group("gloo")
    result = pickle.loads((folder / "work").read_bytes())()
    (folder / str(dist.get_rank())).write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _rank(Path(sys.argv[1]))
