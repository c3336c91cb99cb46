"""On a GPU: a compressed step beside fused AdamW's, and each large kernel beside a device copy.

One rank runs, against a mirror that answers each collective with a copy on the device. All of
``step()`` counts: Python, the wait for the survey, the refreshes, and the mirror's copies.
"""

import argparse
import gc
import math
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from benchmarks.harness import STEADY_INTERVAL, milliseconds, ratio, save, show, spread
from benchmarks.step_time import BYTES_MOVED
from compressed_optim import AdamW, OneBitAdam
from compressed_optim.comm.transport import Done, Pending, Transport
from compressed_optim.kernels.native import Job, NativeKernels, Operation

STEP_TARGET, BANDWIDTH_TARGET = 1.25, 0.8
LARGE = Operation.SURVEY, Operation.PACK_UPDATE, Operation.APPLY_UPDATE, Operation.ADAMW
BYTES_PER_PARAMETER = 34  # at the peak, with two optimizers
REPEATS = 4  # in one timing, so that a call's Python can overlap the last one's kernels


class Gpt(NamedTuple):
    layers: int
    width: int
    rows: int  # of the token and position embeddings

    def shapes(self) -> list[tuple[int, ...]]:
        """Those of GPT-2, arranged in two equal halves for the mirror."""
        width = self.width
        linears = (3 * width, width), (width, width), (4 * width, width), (width, 4 * width)
        layer = [*linears, *((rows,) for rows, _ in linears), *[(width,)] * 4]
        return 2 * [(self.rows // 2, width), *layer * (self.layers // 2), (width,)]

    def size(self) -> int:
        return sum(map(math.prod, self.shapes()))


MODELS = {"124M": Gpt(12, 768, 51328), "1B": Gpt(30, 1600, 51328), "toy": Gpt(2, 32, 100)}


class Mirror(Transport):
    """Rank 0 of two, whose peer has the same gradients with the model's halves swapped.

    The halves must have the same shapes. Each rank then owns one, and sends what it receives.
    """

    name, rank, world_size = "mirror", 0, 2

    def all_reduce(self, values: Tensor) -> Pending:
        values.add_(values)
        return Done()

    def all_to_all(self, received: Tensor, sent: Tensor) -> Pending:
        received.copy_(sent[1])
        return Done()

    def all_gather(self, received: Tensor, sent: Tensor) -> Pending:
        received.copy_(sent)
        return Done()

    def broadcast(self, values: Tensor) -> Pending:
        return Done()


def with_gradients(model: Gpt, device: torch.device) -> list[nn.Parameter]:
    """The gradients are of one size, so that the variances are settled from the first step."""
    params = [nn.Parameter(torch.randn(shape, device=device)) for shape in model.shapes()]
    for p in params:
        p.grad = torch.randn_like(p).sign_().mul_(1e-3)
    return params


def steady_optimizer(params: list[nn.Parameter]) -> OneBitAdam:
    """It has been through every refresh of the sweep, so it has all its plans."""
    optimizer = OneBitAdam(
        params,
        lr=1e-5,
        freeze_step=2,
        weight_decay=0.01,
        refresh_interval=STEADY_INTERVAL,
        process_group=Mirror(),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All ranks have the same gradients")
        for _ in range(STEADY_INTERVAL + 4):
            optimizer.step()
    return optimizer


def time_in_turn(
    works: dict[str, Callable[[], object]], device: torch.device, rounds: int
) -> dict[str, list[float]]:
    """Milliseconds per call, until the device has finished."""

    def repeat(work: Callable[[], object]) -> None:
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
    optimizer: OneBitAdam | AdamW, size: int, device: torch.device, rounds: int
) -> dict[str, dict[str, float]]:
    """Of each large kernel over a copy's, from repeating the launches that one step made."""
    kernels = optimizer._run.kernels
    if not isinstance(kernels, NativeKernels):
        raise SystemExit("This benchmark needs the native kernels.")
    with patch.object(kernels, "execute", wraps=kernels.execute) as execute:
        optimizer.step()
    jobs: list[Job] = [call.args[0] for call in execute.call_args_list]
    source, destination = torch.randn(2, size // 2, device=device)
    works: dict[str, Callable[[], object]] = {"copy": partial(destination.copy_, source)}
    moved = {}
    for operation in LARGE:
        if own := [job for job in jobs if job.operation is operation]:
            name = operation.name.lower()
            works[name] = partial(_execute_all, kernels, own)
            moved[name] = BYTES_MOVED[operation] * sum(job.slices.rows[:, 2].sum() for job in own)
    times = time_in_turn(works, device, rounds)
    copy = [2 * source.nbytes / ms for ms in times["copy"]]
    return {name: ratio([moved[name] / ms for ms in times[name]], copy) for name in moved}


def _execute_all(kernels: NativeKernels, jobs: list[Job]) -> None:
    for job in jobs:
        kernels.execute(job)


def measure(model: Gpt, device: torch.device, rounds: int) -> dict[str, Any]:
    params = with_gradients(model, device)
    onebit = steady_optimizer(params)
    steps: dict[str, Callable[[], object]] = {
        "fused": torch.optim.AdamW(params, lr=1e-5, fused=True).step,
        "onebit": onebit.step,
    }
    times = time_in_turn(steps, device, rounds)
    stats = onebit.stats()
    finite = all(p.isfinite().all() for p in params)
    if stats["phase"] != "compressed" or stats["skipped_steps"] or not finite:
        raise RuntimeError(f"the timed steps were not sound compressed ones: {stats}")
    del steps
    gc.collect()  # an optimizer's state goes only with its cycles
    rates = bandwidths(onebit, model.size(), device, rounds)
    del onebit
    gc.collect()
    rates = bandwidths(AdamW(params, lr=1e-5), model.size(), device, rounds) | rates
    return {
        "parameters": model.size(),
        "tensors": len(params),
        "kernel": stats["kernel"],
        "step_ms": {name: spread(samples) for name, samples in times.items()},
        "ratio": ratio(times["onebit"], times["fused"]),
        "bandwidth_over_copy": rates,
    }


def report(result: dict[str, Any]) -> None:
    print("\n{parameters:,} parameters in {tensors} tensors, {kernel} kernels".format(**result))
    titles = {"fused": "torch AdamW, fused, ms", "onebit": "OneBitAdam, ms"}
    show({titles[name]: ms for name, ms in result["step_ms"].items()})
    show({f"OneBitAdam / fused (target {STEP_TARGET})": result["ratio"]})
    print(f"  Bandwidth over a copy's (target {BANDWIDTH_TARGET})")
    show({f"  {name}": rate for name, rate in result["bandwidth_over_copy"].items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["124M", "1B"])
    parser.add_argument("--device", type=torch.device, default=torch.device("cuda", 0))
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("quartiles need at least two rounds")
    device, on_gpu = args.device, args.device.type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU. To try the script itself: --device cpu --models toy")
    name = torch.cuda.get_device_name(device) if on_gpu else str(device)
    print(f"{name}, medians")
    results = {}
    for label in args.models:
        gc.collect()
        torch.cuda.empty_cache()
        needed = BYTES_PER_PARAMETER * MODELS[label].size()
        if on_gpu and torch.cuda.mem_get_info(device)[0] < needed:
            print(f"\n{label} is left out: it needs {needed / 2**30:.0f} GiB of free GPU memory.")
            continue
        results[label] = measure(MODELS[label], device, args.rounds)
        report(results[label])
    save("gpu", {"device": name, "runs": results})


if __name__ == "__main__":
    main()
