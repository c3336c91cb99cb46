"""Measures a link, in a few seconds however slow it is."""

import statistics
import time
from collections.abc import Callable

import torch

from compressed_optim.cli.doctor.model import Link
from compressed_optim.comm.group import Group
from compressed_optim.comm.transports.base import Transport

PINGS, PING_BUDGET = 40, 0.5
FEWEST_BYTES, MOST_BYTES = 2**14, 2**26
LONG_ENOUGH = 0.2  # seconds, beyond the latency, for one transfer to show the bandwidth
REPEATS = 3


def measure_link(link: Transport, everyone: Group, ranks_per_host: int = 1) -> Link:
    """Every rank of ``everyone`` calls it, each with its own ``link``, and gets the same result.

    In a hierarchical run, ``ranks_per_host`` ranks of each host send over the same wire at once.
    """

    def slowest(seconds: float) -> float:
        # All ranks must choose alike whether to go on. It also lines them up for the next timing.
        return float(max(everyone.gather(seconds)))

    def all_to_all(size: int) -> float:
        """Of about so many bytes to the others. Unlike a ring, it takes one round trip."""
        sent = torch.zeros(link.world_size, size // others + 1, dtype=torch.uint8, device=device)
        received = torch.zeros_like(sent)
        return seconds_taken(lambda: link.all_to_all(received, sent).wait(), device)

    others, device = link.world_size - 1, everyone.device
    all_to_all(0)  # the first call may set up connections
    pings = min(max(int(PING_BUDGET / slowest(all_to_all(0))), REPEATS), PINGS)
    latency = slowest(statistics.median(all_to_all(0) for _ in range(pings)))

    def transfer(size: int) -> float:
        return slowest(all_to_all(size))

    size = FEWEST_BYTES
    # Twice, so that one stall on a busy host does not pass for a slow link.
    while size < MOST_BYTES and any(transfer(size) - latency < LONG_ENOUGH for _ in range(2)):
        size *= 2
    seconds = statistics.median(transfer(size) for _ in range(REPEATS))
    bits = 8 * ranks_per_host * size
    return Link(link.world_size, latency, bits / max(seconds - latency, seconds / 2))


def seconds_taken(work: Callable[[], object], device: torch.device) -> float:
    """On a GPU, calls return before their work is done, and so do NCCL's waits."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start
