"""Measures a link, in a few seconds however slow it is."""

import statistics
import time
from collections.abc import Callable

import torch

from compressed_optim.comm.transport import Transport, gather_json
from compressed_optim.doctor.model import Link, sent_bits

PINGS, PING_BUDGET = 40, 0.5
FEWEST_BYTES, MOST_BYTES = 2**14, 2**26
LONG_ENOUGH = 0.2  # seconds, beyond the latency, for one transfer to show the bandwidth
REPEATS = 3


def measure_link(
    link: Transport, everyone: Transport, device: torch.device, sharers: int = 1
) -> Link:
    """Every rank of ``everyone`` calls it, each with its own ``link``, and gets the same result.

    Under two levels, ``sharers`` ranks of each host send over the same wire at once.
    """

    def slowest(seconds: float) -> float:
        # All ranks must choose alike whether to go on. It also lines them up for the next timing.
        return float(max(gather_json(everyone, seconds, device)))

    def all_reduce(values: torch.Tensor) -> float:
        return seconds_taken(lambda: link.all_reduce(values).wait(), device)

    ping = torch.zeros(link.world_size, device=device)
    all_reduce(ping)  # the first call may set up connections
    pings = min(max(int(PING_BUDGET / slowest(all_reduce(ping))), REPEATS), PINGS)
    latency = slowest(statistics.median(all_reduce(ping) for _ in range(pings)))

    def transfer(size: int) -> float:
        values = torch.zeros(size // 4, device=device)
        return slowest(all_reduce(values))

    size = FEWEST_BYTES
    # Twice, so that one stall on a busy host does not pass for a slow link.
    while size < MOST_BYTES and any(transfer(size) - latency < LONG_ENOUGH for _ in range(2)):
        size *= 2
    seconds = statistics.median(transfer(size) for _ in range(REPEATS))
    bits = sharers * size * sent_bits(link.world_size, 8)
    return Link(link.world_size, latency, bits / max(seconds - latency, seconds / 2))


def seconds_taken(work: Callable[[], object], device: torch.device) -> float:
    """On a GPU, calls return before their work is done, and so do NCCL's waits."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start
