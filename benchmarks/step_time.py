"""A compressed step's own computation beside fused AdamW's, and each kernel's bandwidth.

Two ranks run as threads and take turns, so that the timed one has every core to itself. All of its
``step()`` counts (the survey, the refreshes, Python) but the time inside the transport.
"""

import argparse
import statistics
from collections import defaultdict
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.harness import (
    STEADY_INTERVAL,
    Stopwatch,
    Transformer,
    milliseconds,
    ratio,
    save,
    show,
    spread,
)
from compressed_optim import AdamW, OneBitAdam
from compressed_optim.comm.threads import simulate
from compressed_optim.comm.transport import Transport
from compressed_optim.kernels.cpu import CpuKernels
from compressed_optim.kernels.native import Job, Operation

TARGET = 1.2
SAMPLES = 8
PROFILED_STEPS = 7
UNTIMED_STEPS = 2 * STEADY_INTERVAL
BITS = 132 / 1024  # bytes per element of a one-bit message
# Bytes that each kernel reads and writes per element, on two ranks.
BYTES_MOVED = {
    Operation.SURVEY: 4.0,
    Operation.PACK_UPDATE: 18 + 2.5 * BITS,
    Operation.APPLY_UPDATE: 8 + 2 * BITS,
    Operation.PACK_VARIANCE: 10.0,
    Operation.AVERAGE_VARIANCE: 6.0,
    Operation.STORE_BFLOAT16: 4.0,
    Operation.ADAMW: 28.0,
}


def profile_step(
    optimizer: OneBitAdam | AdamW, link: Stopwatch
) -> tuple[dict[Operation, tuple[float, float]], float]:
    """Take a step. Returns each kernel's milliseconds and GB/s, and Python's share of the time."""
    kernels = optimizer._run.kernels
    if not isinstance(kernels, CpuKernels):
        raise SystemExit("This benchmark needs the native kernels.")
    execute = kernels.execute
    calls: list[tuple[Job, float]] = []

    def timed(job: Job) -> None:
        calls.append((job, milliseconds(lambda: execute(job))))

    link.waited = 0.0
    with patch.object(kernels, "execute", timed):
        total = milliseconds(optimizer.step) - link.waited
    spent: dict[Operation, float] = defaultdict(float)
    moved: dict[Operation, float] = defaultdict(float)
    for job, ms in calls:
        spent[job.operation] += ms
        moved[job.operation] += BYTES_MOVED[job.operation] * job.slices.rows[:, 2].sum()
    figures = {operation: (ms, moved[operation] / ms / 1e6) for operation, ms in spent.items()}
    return figures, 1 - sum(spent.values()) / total


def steady_optimizer(model: Transformer, transport: Transport) -> OneBitAdam:
    """An optimizer whose variances have settled, as they have in steady state.

    Real gradients for so many steps would take minutes, so it gets noise of their sizes.
    """
    params = list(model.parameters())
    squares = [torch.zeros_like(p) for p in params]
    for _ in range(SAMPLES):
        model.backward()
        for square, p in zip(squares, params, strict=True):
            square += cast(Tensor, p.grad) ** 2 / SAMPLES
    sizes = [square.sqrt_() for square in squares]
    noise = torch.randn(2 * max(p.numel() for p in params), generator=model.random)
    optimizer = OneBitAdam(
        model.parameters(),
        lr=1e-5,
        freeze_step=32,
        weight_decay=0.01,
        refresh_interval=STEADY_INTERVAL,
        process_group=transport,
    )
    for start in torch.randint(len(noise) // 2, (UNTIMED_STEPS,), generator=model.random).tolist():
        for size, p in zip(sizes, params, strict=True):
            torch.mul(size, noise[start : start + p.numel()].view_as(p), out=p.grad)
        optimizer.step()
    return optimizer


def timed_rank(
    model: Transformer, onebit: OneBitAdam, link: Stopwatch, rounds: int
) -> dict[str, Any]:
    models = {"fused": Transformer(), "onebit": model, "exact": Transformer()}
    exact = AdamW(models["exact"].parameters())
    fused = torch.optim.AdamW(models["fused"].parameters(), fused=True)
    optimizers = {"fused": fused, "onebit": onebit, "exact": exact}
    source, destination = torch.randn(2, models["fused"].size)
    times: dict[str, list[float]] = defaultdict(list)
    kernels: dict[str, list[tuple[float, float]]] = defaultdict(list)
    python: list[float] = []
    for _ in range(rounds + 1):
        for name, optimizer in optimizers.items():
            models[name].backward()
            link.waited = 0.0
            times[name].append(milliseconds(optimizer.step) - link.waited)
    for _ in range(PROFILED_STEPS):  # apart, because profiling slows a step down
        models["exact"].backward()
        of_exact, _ = profile_step(exact, link)
        models["onebit"].backward()
        of_onebit, share = profile_step(onebit, link)
        python.append(100 * share)
        for operation, figures in (of_exact | of_onebit).items():
            kernels[operation.name.lower()].append(figures)
        copy = milliseconds(lambda: destination.copy_(source))
        kernels["plain copy"].append((copy, 2 * source.nbytes / copy / 1e6))

    stats = onebit.stats()
    if stats["phase"] != "compressed" or stats["skipped_steps"]:
        raise RuntimeError(f"the timed steps were not compressed ones: {stats}")
    # The first round allocates the other optimizers' state.
    return {
        "kernel": stats["kernel"],
        "threads": torch.get_num_threads(),
        "step_ms": {name: spread(samples[1:]) for name, samples in times.items()},
        "ratio": ratio(times["onebit"][1:], times["fused"][1:]),
        "python_percent": spread(python),
        "kernels": {
            name: [statistics.median(column) for column in zip(*samples, strict=True)]
            for name, samples in kernels.items()
        },
    }


def measure(thread_counts: list[int], rounds: int) -> list[dict[str, Any]]:
    def rank(transport: Transport) -> list[dict[str, Any]]:
        model, link = Transformer(seed=transport.rank), Stopwatch(transport)
        optimizer, results = steady_optimizer(model, link), []
        for threads in thread_counts:
            torch.set_num_threads(1 if transport.rank else threads)  # for this thread alone
            if transport.rank == 0:
                results.append(timed_rank(model, optimizer, link, rounds))
                continue
            for _ in range(rounds + 1 + PROFILED_STEPS):
                optimizer.step()
        return results

    torch.set_num_threads(1)  # or the peer would keep a pool of its own
    return simulate(2, rank)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    titles = {"fused": "torch AdamW, fused", "onebit": "OneBitAdam", "exact": "AdamW, one rank"}
    results = measure(args.threads, args.rounds)
    for result in results:
        print(f"\n{result['threads']} thread(s), {result['kernel']} kernels, medians")
        rows = {f"{titles[name]}, ms": ms for name, ms in result["step_ms"].items()}
        show(rows | {f"OneBitAdam / fused (target {TARGET})": result["ratio"]})
        show({"outside the kernels, %": result["python_percent"]})
        for name, (ms, rate) in result["kernels"].items():
            print(f"    {name:30}{ms:7.2f} ms {rate:6.1f} GB/s")
    save("step_time", {"runs": results})


if __name__ == "__main__":
    main()
