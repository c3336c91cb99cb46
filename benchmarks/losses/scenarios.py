"""The small GPT's final loss beside AdamW's, on many ranks and at the rule's weak spots."""

import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import torch

from benchmarks.losses.cache import Cache
from benchmarks.losses.small_gpt import Run, final_loss

RATES = (2e-3, 4e-3, 8e-3, 1.6e-2)


class Scenario(NamedTuple):
    run: Run
    target: float | None = None  # the most that it may cost, in percent
    seeds: int = 1


SCENARIOS = {
    "plain": Scenario(Run(ranks=4), 0.5, seeds=3),
    "overlap": Scenario(Run(ranks=4, overlap=True), seeds=3),
    "no-error-feedback": Scenario(Run(ranks=4, error_feedback=False)),
    "16-ranks": Scenario(Run(ranks=16)),
    "64-ranks": Scenario(Run(ranks=64, batch=64)),
    "beta2-0.95": Scenario(Run(ranks=4, betas=(0.9, 0.95))),
    "beta2-0.999": Scenario(Run(ranks=4, betas=(0.9, 0.999))),
    "beta1-0.98": Scenario(Run(ranks=4, betas=(0.98, 0.99))),
    "no-noise": Scenario(Run(ranks=4, data="fixed")),
    "by-rank": Scenario(Run(ranks=16, data="by rank")),
    "by-rank-4-local": Scenario(Run(ranks=16, data="by rank", local_steps=4)),
    "by-rank-16-local": Scenario(Run(ranks=16, data="by rank", local_steps=16)),
    "late-rows": Scenario(Run("late rows", ranks=4), 0.5),
    "late-half": Scenario(Run("half the rows late", ranks=4)),
    "late-half-32-ranks": Scenario(Run("half the rows late", ranks=32)),
    "jump": Scenario(Run("jump", ranks=32), 1.5),
    "unfrozen-layer": Scenario(Run("unfrozen layer", ranks=32), 1.5),
    "zero-gradient-layer": Scenario(Run("zero-gradient layer", ranks=32), 1.5),
}


@dataclass(frozen=True)
class Study:
    names: list[str]
    seeds: int | None  # by default, each scenario's own number
    lr: float | None  # by default, AdamW's best in the plain scenario
    cache: Cache

    def run(self, jobs: int) -> None:
        """Train whatever the cache lacks."""
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(jobs, spawn, torch.set_num_threads, (1,)) as pool:
            if self.lr is None:
                list(pool.map(self._train, [Run(lr=rate) for rate in RATES]))
            ours = [run for name in self.names for run in self._runs(name)]
            both = dict.fromkeys(each for run in ours for each in (run.baseline(), run))
            list(pool.map(self._train, both))

    def report(self) -> dict[str, Any]:
        """Print and return the figures of those that the cache has."""
        results: dict[str, Any] = {}
        if self.lr is None:
            if not all(self.cache.has(asdict(Run(lr=rate))) for rate in RATES):
                print("\nThe cache lacks the small GPT's search for a rate; give its runs' --lr.")
                return results
            results["AdamW by rate"] = search = self._search()
            print("\nAdamW:", ", ".join(f"{loss:.4f} at {rate}" for rate, loss in search.items()))
        print(f"{'scenario':22}ranks   AdamW    ours    cost  target  cost by seed")
        for name in self.names:
            scenario, target, _ = SCENARIOS[name]
            runs = [run for run in self._runs(name) if self.cache.has(asdict(run))]
            if not runs:
                print(f"{name:22}not run")
                continue
            ours, exact = [self._loss(r) for r in runs], [self._loss(r.baseline()) for r in runs]
            costs = [100 * (a / b - 1) for a, b in zip(ours, exact, strict=True)]
            kind = "ZeroOneAdam" if scenario.local_steps > 1 else "OneBitAdam"
            results[name] = {"lr": runs[0].lr, "AdamW": exact, kind: ours, "cost in %": costs}
            print(
                f"{name:22}{scenario.ranks:5}{statistics.fmean(exact):8.4f}"
                f"{statistics.fmean(ours):8.4f}{statistics.fmean(costs):+7.2f}%"
                f"{f'{target}%' if target else '':>8}  {' '.join(f'{c:+.2f}' for c in costs)}"
            )
        return results

    def _runs(self, name: str) -> list[Run]:
        lr = self.lr or min(RATES, key=self._search().__getitem__)
        run, _, seeds = SCENARIOS[name]
        return [replace(run, seed=seed, lr=lr) for seed in range(self.seeds or seeds)]

    def _search(self) -> dict[float, float]:
        return {rate: self._loss(Run(lr=rate)) for rate in RATES}

    def _loss(self, run: Run) -> float:
        return float(self.cache.get(asdict(run)))

    def _train(self, run: Run) -> None:
        if not self.cache.has(asdict(run)):
            self.cache.put(asdict(run), loss := final_loss(run))
            changed = {key: v for key, v in asdict(run).items() if v != getattr(Run(), key)}
            print(f"  small GPT, {changed}: {loss:.4f}", flush=True)
