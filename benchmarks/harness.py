"""The model that timings are taken on, and the plumbing that the benchmarks share."""

import json
import os
import platform
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.multiprocessing.spawn import start_processes

from compressed_optim.comm.transports.base import Pending, Transport
from compressed_optim.comm.transports.threads import ThreadTransport
from compressed_optim.rules.variance_sync import LONGEST_INTERVAL

WIDTH, LAYERS, TOKENS = 512, 4, 256
STEADY_INTERVAL = LONGEST_INTERVAL  # the steps between variance syncs
STEADY_STEP = 2 * LONGEST_INTERVAL  # from which the default interval is that


class Transformer(nn.Module):
    """12.6M parameters in 48 tensors."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        torch.manual_seed(0)  # all ranks start from the same weights
        self.layers: nn.Module = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, 0.0, "gelu", batch_first=True)
                for _ in range(LAYERS)
            )
        )
        self.random = torch.Generator().manual_seed(seed)
        self.size = sum(p.numel() for p in self.parameters())

    def backward(self) -> None:
        """Fresh gradients, from this rank's next batch."""
        self.zero_grad()
        inputs, targets = torch.randn(2, 4, TOKENS // 4, WIDTH, generator=self.random)
        nn.functional.mse_loss(self.layers(inputs), inputs.roll(1, -1) + targets).backward()


class Stopwatch(Transport):
    """Counts a transport's collectives, and adds up the milliseconds spent inside it."""

    def __init__(self, inner: Transport) -> None:
        self.name, self.rank, self.world_size = inner.name, inner.rank, inner.world_size
        self.inner, self.waited, self.collectives = inner, 0.0, 0

    def all_reduce(self, values: Tensor) -> Pending:
        return self._start(self.inner.all_reduce, values)

    def all_to_all(self, received: Tensor, sent: Tensor) -> Pending:
        return self._start(self.inner.all_to_all, received, sent)

    def all_gather(self, received: Tensor, sent: Tensor) -> Pending:
        return self._start(self.inner.all_gather, received, sent)

    def broadcast(self, values: Tensor, src: int = 0) -> Pending:
        return self._start(self.inner.broadcast, values, src)

    def expect(self, received: Tensor) -> None:
        self.inner.expect(received)

    def _start(self, collective: Callable[..., Pending], *arguments: object) -> Pending:
        self.collectives += 1
        start = time.perf_counter()
        pending = _TimedWait(self, collective(*arguments))
        # Starting a real collective counts as computation. Simulated ones move their bytes here.
        if isinstance(self.inner, ThreadTransport):
            self.waited += 1000 * (time.perf_counter() - start)
        return pending


@dataclass
class _TimedWait:
    link: Stopwatch
    pending: Pending

    def wait(self) -> None:
        start = time.perf_counter()
        self.pending.wait()
        self.link.waited += 1000 * (time.perf_counter() - start)


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def spread(samples: list[float]) -> dict[str, float]:
    low, median, high = np.quantile(samples, [0.25, 0.5, 0.75], method="weibull").tolist()
    return {"median": median, "q1": low, "q3": high, "mean": statistics.fmean(samples)}


def ratio(these: list[float], those: list[float]) -> dict[str, float]:
    """Of timings taken in the same rounds, so that a machine's changes of pace cancel."""
    return spread([this / that for this, that in zip(these, those, strict=True)])


def keep_freed_memory() -> None:
    """In the processes that this one starts.

    Otherwise glibc returns large tensors' pages at each step, which slows whoever allocates most.
    """
    os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(2**31))


def on_gloo_ranks(work: Callable[[], object], world_size: int = 2) -> None:
    """Run ``work`` in local processes of one thread each."""
    with tempfile.TemporaryDirectory() as folder:
        start_processes(_rank, (work, world_size, folder), world_size)


def _rank(rank: int, work: Callable[[], object], world_size: int, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world_size)
    work()
    dist.destroy_process_group()


def save(name: str, results: dict[str, Any]) -> Path:
    machine = {
        "platform": platform.machine(),
        "cores": os.cpu_count(),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "torch": torch.__version__,
    }
    path = Path("runs", "benchmarks", f"{name}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": machine, **results}, indent=2))
    print(f"\nWrote {path}")
    return path
