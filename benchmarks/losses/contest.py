"""Which runs there are: a search for each family's learning rate, then each entrant by seed."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch.distributed as dist

from benchmarks.losses.cache import Cache
from benchmarks.losses.field import field
from benchmarks.losses.models import TASKS
from benchmarks.losses.training import Curve, Trial, train
from benchmarks.racing.entrants import DDP

SEARCHERS = {"Adam": DDP, "LAMB": "OneBitLamb"}
Measure = Callable[[Trial], Curve]


def scheduled_loss(model: str, curve: Curve) -> float:
    """At the end of the schedule, before any extra steps."""
    return dict(curve["losses"]).get(TASKS[model].steps, math.inf)


def search(loss_at: Callable[[float], float], start: float) -> dict[float, float]:
    """Losses by rate, over factors of two, until the best has a worse one on either side."""
    losses = {start: loss_at(start)}
    while True:
        best = min(losses, key=losses.__getitem__)
        if not (untried := [lr for lr in (best / 2, best * 2) if lr not in losses]):
            return dict(sorted(losses.items()))
        losses[untried[0]] = loss_at(untried[0])


@dataclass(frozen=True)
class Contest:
    models: list[str]
    entrants: list[str]
    seeds: int  # for DDP, ours and any close peer; the others have one
    cache: Cache
    images: Path

    def entries(self) -> Iterator[tuple[str, str, int]]:
        """Each model, entrant and seed, with first seeds first."""
        for seed in range(self.seeds):
            for model in self.models:
                for name, entrant in field(TASKS[model].steps).items():
                    wanted = name in self.entrants and (entrant.ours or entrant.close or not seed)
                    if wanted or name == DDP:
                        yield model, name, seed

    def trial(self, model: str, name: str, seed: int, measure: Measure) -> Trial:
        """At its family's best rate, with DDP's loss for the same seed as its target."""
        losses = self.rates(model, field(TASKS[model].steps)[name].family, measure)
        return self._aimed(Trial(model, name, min(losses, key=losses.__getitem__), seed), measure)

    def rates(self, model: str, family: str, measure: Measure) -> dict[float, float]:
        def loss_at(lr: float) -> float:
            trial = self._aimed(Trial(model, SEARCHERS[family], lr), measure)
            return scheduled_loss(model, measure(trial))

        return search(loss_at, TASKS[model].rates[family])

    def _aimed(self, trial: Trial, measure: Measure) -> Trial:
        if trial.entrant == DDP:
            return trial
        baseline = measure(self.trial(trial.model, DDP, trial.seed, measure))
        return replace(trial, target=scheduled_loss(trial.model, baseline))

    def cached(self, trial: Trial) -> Curve:
        curve: Curve = self.cache.get(trial.settings())
        return curve

    def run(self) -> None:
        """Train whatever the cache lacks. Every rank calls it."""
        for entry in self.entries():
            self._trained(self.trial(*entry, self._trained))

    def _trained(self, trial: Trial) -> Curve:
        """Only rank 0 has the cache, because hosts need not share a disk."""
        first, settings = dist.get_rank() == 0, trial.settings()
        known = [self.cached(trial) if first and self.cache.has(settings) else None]
        dist.broadcast_object_list(known)
        if known[0]:
            return known[0]
        start, curve = time.process_time(), train(trial, self.images)
        if first:
            self.cache.put(settings, curve)
            print(
                f"  {trial.model}, {trial.entrant}, lr {trial.lr}, seed {trial.seed}: "
                f"{scheduled_loss(trial.model, curve):.4f}; {len(curve['sent'])} steps in "
                f"{time.process_time() - start:.0f} s of CPU",
                flush=True,
            )
        return curve
