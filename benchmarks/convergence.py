"""OneBitAdam's final validation loss beside torch's AdamW, on the same batches.

A GPT of 0.36M parameters learns Python's standard library for 800 steps, 100 of them exact, at the
learning rate that suits AdamW best. Ranks are threads, each with its own replica and the
real optimizer and kernels.
"""

import argparse
import functools
import itertools
import math
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import save
from compressed_optim import OneBitAdam
from compressed_optim.comm.threads import simulate
from compressed_optim.comm.transport import Transport
from compressed_optim.train.data import VOCABULARY, load_corpus
from compressed_optim.train.model import GPT

CONTEXT, BATCH = 32, 32
RATES = (2e-3, 4e-3, 8e-3, 1.6e-2)

corpus = functools.cache(lambda: load_corpus(None, CONTEXT))


@dataclass(frozen=True)
class Run:
    event: str = "none"  # what changes three eighths of the way through
    ranks: int = 1  # with one, the optimizer is torch's AdamW
    error_feedback: bool = True
    seed: int = 0
    lr: float = 4e-3
    steps: int = 800
    width: int = 64


# Each scenario, and the most that it may cost in percent.
SCENARIOS: dict[str, tuple[Run, float | None]] = {
    "plain": (Run(ranks=4), 0.5),
    "no-error-feedback": (Run(ranks=4, error_feedback=False), None),
    "late-rows": (Run("late rows", ranks=4), 0.5),
    "jump": (Run("jump", ranks=32), 1.5),
    "unfrozen-layer": (Run("unfrozen layer", ranks=32), 1.5),
    "zero-gradient-layer": (Run("zero-gradient layer", ranks=32), 1.5),
}


class Gradients:
    """Every rank's own gradients, step by step.

    Replicas are identical, so the first rank to reach a step computes them all, in a warm cache.
    """

    def __init__(self, run: Run, only: int | None = None) -> None:
        """A rank that is a process of its own needs ``only`` its gradients."""
        self.run, self.only, self.step = run, only, -1
        self.random = torch.Generator().manual_seed(run.seed)
        self.by_rank: list[list[Tensor | None]] = []

    def give(self, model: GPT, step: int, rank: int) -> None:
        if step > self.step:
            self.step, early = step, step < self.run.steps * 3 // 8
            shares = corpus().batch(BATCH, self.random).chunk(self.run.ranks)
            self.by_rank = [
                self.compute(model, windows, early) if self.only in (None, number) else []
                for number, windows in enumerate(shares)
            ]
        for parameter, grad in zip(model.parameters(), self.by_rank[rank], strict=True):
            parameter.grad = grad

    def compute(self, model: GPT, windows: Tensor, early: bool) -> list[Tensor | None]:
        event = self.run.event
        if event == "late rows" and early:  # the last quarter of the vocabulary
            windows = windows.where(windows < VOCABULARY * 3 // 4, windows - VOCABULARY // 2)
        model.zero_grad()
        for part in windows.split(8):
            scale = len(part) / len(windows) * (1000 if event == "jump" and not early else 1)
            (model.loss(part) * scale).backward()
        if early and event in ("unfrozen layer", "zero-gradient layer"):
            # LoRA's first factor starts with zeros, where a frozen layer has no gradient at all.
            model.blocks[1].zero_grad(set_to_none=event == "unfrozen layer")
        return [parameter.grad for parameter in model.parameters()]


def train(run: Run, gradients: Gradients, transport: Transport) -> GPT:
    model = GPT(VOCABULARY, CONTEXT, run.width, layers=2, seed=run.seed)
    settings: dict[str, Any] = {"lr": run.lr, "betas": (0.9, 0.99), "weight_decay": 0.01}
    optimizer: torch.optim.Optimizer
    if run.ranks == 1:
        optimizer = torch.optim.AdamW(model.parameters(), **settings)
    else:
        settings |= {"freeze_step": run.steps // 8, "process_group": transport}
        optimizer = OneBitAdam(model.parameters(), **settings)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda t: min(10 * (t + 1) / run.steps, 0.55 + 0.45 * math.cos(math.pi * t / run.steps)),
    )
    for step in range(run.steps):
        gradients.give(model, step, transport.rank)
        optimizer.step()
        schedule.step()
        if not run.error_feedback:
            for state in optimizer.state.values():
                state.get("residual", torch.empty(0)).zero_()
    return model


def final_loss(run: Run) -> float:
    model, *replicas = simulate(run.ranks, functools.partial(train, run, Gradients(run)))
    for replica in replicas:
        if not all(map(torch.equal, model.parameters(), replica.parameters())):
            raise RuntimeError(f"replicas drifted apart in {run}")
    return model.evaluate(corpus().validation(2048))


def with_baselines(scenario: Run, seeds: int, lr: float) -> list[Run]:
    runs = [replace(scenario, seed=seed, lr=lr) for seed in range(seeds)]
    return runs + [replace(run, ranks=1, error_feedback=True) for run in runs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--lr", type=float, help="skip the search for AdamW's best rate")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    results: dict[str, Any] = {}
    # Otherwise glibc returns the activations' memory at each step, which takes a third longer.
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(2**25), MALLOC_TRIM_THRESHOLD_=str(2**30))
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(args.jobs, spawn, torch.set_num_threads, (1,)) as pool:
        start = functools.cache(lambda run: pool.submit(final_loss, run))

        def measure(runs: list[Run]) -> list[float]:
            return [future.result() for future in [start(run) for run in runs]]

        if (lr := args.lr) is None:
            search = dict(zip(RATES, measure([Run(lr=rate) for rate in RATES]), strict=True))
            results["AdamW by rate"], lr = search, min(search, key=search.__getitem__)
            print("AdamW:", ", ".join(f"{loss:.4f} at {rate}" for rate, loss in search.items()))
        print(f"{'scenario':22}ranks   AdamW  OneBitAdam   cost  target  cost by seed")
        runs = {name: with_baselines(SCENARIOS[name][0], args.seeds, lr) for name in args.scenarios}
        for run in itertools.chain(*runs.values()):  # all at once, so that no core idles
            start(run)
        for name in runs:
            scenario, target = SCENARIOS[name]
            both = measure(runs[name])
            ours, exact = both[: args.seeds], both[args.seeds :]
            costs = [100 * (a / b - 1) for a, b in zip(ours, exact, strict=True)]
            results[name] = {"lr": lr, "AdamW": exact, "OneBitAdam": ours, "cost in %": costs}
            print(
                f"{name:22}{scenario.ranks:5}{statistics.fmean(exact):8.4f}"
                f"{statistics.fmean(ours):12.4f}{statistics.fmean(costs):+6.2f}%"
                f"{f'{target}%' if target else '':>8}  {' '.join(f'{c:+.2f}' for c in costs)}",
                flush=True,
            )
    save("convergence", results)


if __name__ == "__main__":
    main()
