"""Each entrant's final loss and bytes beside DDP's, by model and seed, on one number of ranks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.losses.cache import Cache, is_first
from benchmarks.losses.field import DDP
from benchmarks.losses.models import TASKS
from benchmarks.losses.training import Curve, Point, Trial, train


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
    entrants: list[str]  # DDP trains even if it is not among them
    ranks: int
    seeds: int
    steps: int | None  # by default, the task's
    lr: float | None  # by default, the task's
    search: bool
    fresh: bool
    cache: Cache
    images: Path
    _trained: set[Trial] = field(default_factory=set)

    def run(self) -> list[dict[str, Any]]:
        """Train whatever the cache lacks, and return each model's results. Every rank calls it."""
        return [self._results(model) for model in self.models]

    def _results(self, model: str) -> dict[str, Any]:
        task = TASKS[model]
        steps = self.steps or task.steps

        def final(name: str, lr: float, seed: int = 0) -> Point:
            return self._final(Trial(model, name, lr, steps, self.ranks, seed))

        tried = search(lambda lr: final(DDP, lr)["loss"], task.lr) if self.search else {}
        adam = min(tried, key=tried.__getitem__, default=task.lr)
        rows: dict[str, Any] = {}
        for seed in range(self.seeds):
            for name in dict.fromkeys([DDP, *self.entrants]):
                lr = self.lr or (task.lamb_lr if "Lamb" in name else adam)
                row = rows.setdefault(name, {"lr": lr, "seeds": []})
                row["seeds"].append(final(name, lr, seed))
        return {"model": model, "ranks": self.ranks, "steps": steps, "search": tried, "rows": rows}

    def _final(self, trial: Trial) -> Point:
        def run() -> Curve:
            curve = train(trial, self.images)
            self._trained.add(trial)
            if is_first():
                last = curve["points"][-1]
                print(
                    f"  {trial.model}, {trial.ranks} ranks, {trial.entrant}, lr {trial.lr}, seed "
                    f"{trial.seed}: {last['loss']:.4f}, {last['sent'] / 1e6:.1f} MB",
                    flush=True,
                )
            return curve

        fresh = self.fresh and trial.entrant in self.entrants and trial not in self._trained
        curve: Curve = self.cache.once(trial.settings(), run, fresh)
        return curve["points"][-1]
