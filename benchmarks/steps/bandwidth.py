"""Each large kernel's bandwidth beside a plain copy's, on any device."""

import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import torch

from benchmarks.harness import milliseconds, ratio
from compressed_optim import kernels
from compressed_optim.kernels.jobs import Job, Operation
from compressed_optim.kernels.native import NativeKernels

REPEATS = 8  # in one timing, which then holds one turn of the variance sync
BITS = 132 / 1024  # bytes per element of a one-bit message
# Bytes that each large kernel reads and writes per element, on two ranks.
BYTES_MOVED = {
    Operation.STATISTICS: 4.0,
    Operation.PACK_UPDATE: 18 + 2.5 * BITS,
    Operation.APPLY_UPDATE: 8 + 2 * BITS,
    Operation.ADAMW: 28.0,
}
Work = Callable[[], object]


def time_in_turn(
    works: dict[str, Work], device: torch.device, rounds: int
) -> dict[str, list[float]]:
    """Milliseconds per call, until the device has finished."""

    def repeat(work: Work) -> None:
        for _ in range(REPEATS):
            work()
        torch.get_device_module(device).synchronize(device)

    for work in works.values():
        repeat(work)
    times = defaultdict(list)
    for _ in range(rounds):
        for name, work in works.items():
            times[name].append(milliseconds(partial(repeat, work)) / REPEATS)
    return times


def bandwidths(
    step: Work, size: int, device: torch.device, rounds: int
) -> dict[str, dict[str, float]]:
    """Over a copy's, from repeating the launches of one step on ``size`` parameters."""
    launches = _record(step, device)
    source, destination = torch.randn(2, size // 2, device=device)
    works: dict[str, Work] = {"copy": partial(destination.copy_, source)}
    moved = {}
    for operation, per_element in BYTES_MOVED.items():
        if own := launches.get(operation):
            name = operation.name.lower()
            works[name] = partial(_repeat, own)
            moved[name] = per_element * sum(job.slices.rows[:, 2].sum() for _, job in own)
    times = time_in_turn(works, device, rounds)
    copy = [2 * source.nbytes / ms for ms in times["copy"]]
    return {name: ratio([moved[name] / ms for ms in times[name]], copy) for name in moved}


def _record(step: Work, device: torch.device) -> dict[Operation, list[tuple[NativeKernels, Job]]]:
    """What this thread launches in a step. Another thread may be another rank."""
    chosen, thread, launches = kernels.select(device), threading.get_ident(), defaultdict(list)
    if not isinstance(chosen, NativeKernels):
        raise SystemExit("This benchmark needs the native kernels.")
    execute = type(chosen).execute

    def recording(back_end: NativeKernels, job: Job) -> None:
        if threading.get_ident() == thread:
            launches[job.operation].append((back_end, job))
        execute(back_end, job)

    with patch.object(type(chosen), "execute", recording):
        step()
    return launches


def _repeat(launches: list[tuple[NativeKernels, Job]]) -> None:
    for back_end, job in launches:
        back_end.execute(job)
