"""The host's part in a step on a GPU: its time before and after the wait, and what it queues.

Without a GPU, the same launch code runs against a driver that does nothing. That leaves out what
CUDA and NCCL add to each call.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from statistics import fmean
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.harness import milliseconds
from compressed_optim import kernels
from compressed_optim.comm import group
from compressed_optim.guards import statistics
from compressed_optim.kernels import cuda, driver
from compressed_optim.kernels.cuda import CudaKernels
from compressed_optim.kernels.jobs import Job
from compressed_optim.kernels.native import NativeKernels

CPU = torch.device("cpu")
COUNTED = [
    ("launches", CudaKernels, "_launch"),
    ("collectives", group, "_Watched"),
    ("uploads", cuda, "upload"),
    ("uploads", statistics, "upload"),
]


class DryKernels(CudaKernels):
    """The CPU's kernels until ``dry`` is set. Then the last statistics stand for all later ones."""

    dry = False

    def __init__(self, real: NativeKernels) -> None:
        self.device, self._ordinal, self._real = CPU, 0, real

    def execute(self, job: Job) -> None:
        execute = super().execute if self.dry else self._real.execute
        execute(job)

    def _statistics(self, job: Job) -> Tensor:
        if self.dry:
            super()._statistics(job)
        else:
            self._last = self._real._statistics(job)
        return self._last


@contextmanager
def without_a_gpu() -> Iterator[DryKernels]:
    if not isinstance(real := kernels.select(CPU), NativeKernels):
        raise SystemExit("This benchmark needs the native kernels.")
    dry, idle = DryKernels(real), SimpleNamespace(launch=lambda *_: None)
    with (
        patch.object(kernels, "_native_kernels", lambda *_: {dry.name: dry}),
        patch.object(driver, "load", lambda _: idle),
        patch.object(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, create=True),
    ):
        yield dry


def measure(optimizer: torch.optim.Optimizer, steps: int) -> dict[str, float]:
    """Means over so many steps. Fused AdamW takes turns with it, on as many tiny tensors."""
    tiny = [p.new_ones(1).requires_grad_() for p in optimizer.param_groups[0]["params"]]
    for p in tiny:
        p.grad = torch.ones_like(p)
    (fused := torch.optim.AdamW(tiny, fused=True)).step()
    counts: Counter[str] = Counter()
    waits: list[tuple[float, float]] = []
    to_host, before, after, theirs = Tensor.cpu, [], [], []

    def waiting(tensor: Tensor) -> Tensor:
        start, values = time.perf_counter(), to_host(tensor)
        waits.append((start, time.perf_counter()))
        return values

    def counting(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*arguments: object) -> Any:
            counts[name] += 1
            return function(*arguments)

        return counted

    with ExitStack() as patches:
        patches.enter_context(patch.object(Tensor, "cpu", waiting))
        for name, owner, key in COUNTED:
            patches.enter_context(patch.object(owner, key, counting(name, getattr(owner, key))))
        for _ in range(steps):
            waits.clear()
            start = time.perf_counter()
            optimizer.step()
            end = time.perf_counter()
            before.append(waits[0][0] - start)
            after.append(end - waits[0][0] - sum(stop - begin for begin, stop in waits))
            theirs.append(milliseconds(fused.step))
    times = {"ms before the wait": 1000 * fmean(before), "ms after it": 1000 * fmean(after)}
    times["both, over fused AdamW's"] = sum(times.values()) / fmean(theirs)
    return times | {name: counts[name] / steps for name, *_ in COUNTED}
