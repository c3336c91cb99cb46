"""Whether memory stays flat over a long run, and whether time and memory are linear in the model.

Each measurement has two new Gloo ranks. Times are rank 0's CPU time, Gloo's threads included, so
that other work on the machine matters little. It needs Linux, glibc and about 8 GB.
"""

import argparse
import ctypes
import json
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.spawn import start_processes

import compressed_optim
from benchmarks.harness import STEADY_INTERVAL, save
from compressed_optim.notices import Notice

KINDS = "OneBitAdam", "ZeroOneAdam", "OneBitLamb"
RANKS = 2
WARMUP, TIMED = 3, 8  # steps; the timed ones span two of ZeroOneAdam's exchanges
SETTLED = 1000  # by this step, every phase has begun
# The number of tensors, and the elements of each.
SERIES = {
    "parameters": [(48, 250_000), (48, 2_500_000)],
    "tensors": [(50, 1024), (500, 1024), (5000, 1024)],
}

Figures = dict[str, float]


def resident(field: str = "VmRSS") -> float:
    """In MB."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def parameters(count: int, size: int) -> list[nn.Parameter]:
    torch.manual_seed(dist.get_rank())
    params = [nn.Parameter(torch.ones(size)) for _ in range(count)]
    values = torch.randn(size)
    for p in params:
        p.grad = values.clone()
    return params


def long_run(kind: str, steps: int) -> Figures:
    params = parameters(8, 2048)
    optimizer = getattr(compressed_optim, kind)(params, lr=1e-4, max_grad_norm=1.0)
    samples = []
    for step in range(1, steps + 1):
        for p in params:
            p.grad = torch.randn_like(p)  # new tensors, as after zero_grad
        optimizer.step()
        if step >= SETTLED and step % 100 == 0:
            samples.append(resident())
    return {"first": samples[0], "last": samples[-1], "most": max(samples)}


def cost(kind: str, count: int, size: int) -> Figures:
    """Memory is beyond that of the parameters and their gradients."""
    options = {"freeze_step": WARMUP, "refresh_interval": STEADY_INTERVAL}
    if kind == "ZeroOneAdam":
        options |= {"var_freeze_step": WARMUP, "local_step_scaler": 1}
    warnings.filterwarnings("ignore", "Unlike in DeepSpeed", Notice)
    build = partial(getattr(compressed_optim, kind), **options)
    first = build(parameters(2, 1024))  # pays for the code that is paged in
    for _ in range(WARMUP + 4):
        first.step()

    params = parameters(count, size)
    before, start = resident(), time.process_time()
    optimizer = build(params)
    built = time.process_time() - start

    def step() -> float:
        start = time.process_time()
        optimizer.step()
        return time.process_time() - start

    exact = [step() for _ in range(WARMUP)]
    entering = sum(step() for _ in range(3))
    compressed = statistics.fmean(step() for _ in range(TIMED))
    times = {"build": built, "exact": min(exact), "change": entering, "compressed": compressed}
    memory = {"peak MB": resident("VmHWM") - before, "resident MB": resident() - before}
    ctypes.CDLL(None).malloc_trim(0)  # glibc keeps much of what the warm-up has freed
    memory["in use MB"] = resident() - before
    return {f"{name} ms": 1000 * seconds for name, seconds in times.items()} | memory


def measure(work: Callable[[], Figures]) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        start_processes(_rank, (work, folder), RANKS, start_method="forkserver")
        figures: Figures = json.loads(Path(folder, "0").read_text())
    return figures


def _rank(rank: int, work: Callable[[], Figures], folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    Path(folder, str(rank)).write_text(json.dumps(work()))
    dist.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["steps", *SERIES]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--optimizers", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--steps", type=int, default=10_000)
    args = parser.parse_args()
    if args.steps <= SETTLED:
        parser.error(f"--steps must be more than {SETTLED}")
    os.environ["OMP_NUM_THREADS"] = "1"
    multiprocessing.set_forkserver_preload(["torch._dynamo", "compressed_optim"])
    results: dict[str, Any] = {}
    if "steps" in args.parts:
        print(f"Resident MB at step {SETTLED:,}, at step {args.steps:,}, and at most in between")
        with ThreadPoolExecutor() as pool:  # side by side, since they mostly wait
            runs = pool.map(measure, [partial(long_run, k, args.steps) for k in args.optimizers])
        for kind, row in zip(args.optimizers, runs, strict=True):
            results[f"{kind}, steps"] = row
            figures = "".join(f"{value:9.2f}" for value in row.values())
            print(
                f"  {kind:12}{figures}   last / first {row['last'] / row['first']:.4f}", flush=True
            )
    for name in filter(SERIES.__contains__, args.parts):
        print(f"\nMore {name}. Each has ten times the last, so a ratio of 10 is linear.")
        for kind in args.optimizers:
            rows = [measure(partial(cost, kind, *shape)) for shape in SERIES[name]]
            results[f"{kind}, {name}"] = rows
            print(f"  {kind:20}" + "".join(f"{title:>15}" for title in rows[0]))
            for (count, size), row in zip(SERIES[name], rows, strict=True):
                print(f"  {count:6,} x {size:<11,}" + "".join(f"{v:15.1f}" for v in row.values()))
            ratios = (rows[-1][key] / rows[-2][key] for key in rows[0])
            print(f"  {'last / previous':20}" + "".join(f"{r:15.1f}" for r in ratios), flush=True)
    save("growth", results)


if __name__ == "__main__":
    main()
