"""What the cached curves come to: final losses, and steps, bytes and time to AdamW's."""

import contextlib
import math
import statistics
from typing import Any

import numpy as np

from benchmarks.losses import clock
from benchmarks.losses.cache import NotRun
from benchmarks.losses.contest import SEARCHERS, Contest, scheduled_loss
from benchmarks.losses.field import field
from benchmarks.losses.models import TASKS
from benchmarks.losses.training import Curve, Trial
from benchmarks.racing.entrants import DDP

SECONDS = "modelled seconds"


def standings(contest: Contest, race: clock.Race) -> dict[str, Any]:
    """By model. Runs that the cache lacks are left out, as is time for those the race lacks."""
    results: dict[str, Any] = {}
    for model, name, seed in contest.entries():
        with contextlib.suppress(NotRun):
            trial = contest.trial(model, name, seed, contest.cached)
            curve, entrant = contest.cached(trial), field(TASKS[model].steps)[name]
            about = {"parameters": curve["parameters"], "loss by rate": {}, "entrants": {}}
            result = results.setdefault(model, about)
            search = contest.rates(model, entrant.family, contest.cached)
            result["loss by rate"][SEARCHERS[entrant.family]] = {
                lr: _finite(loss) for lr, loss in search.items()
            }
            row = {"ours": entrant.ours, "lr": trial.lr, "options": entrant.options, "seeds": []}
            result["entrants"].setdefault(name, row)["seeds"].append(outcome(trial, curve, race))
    return results


def outcome(trial: Trial, curve: Curve, race: clock.Race) -> dict[str, Any]:
    final = scheduled_loss(trial.model, curve)
    target = final if trial.entrant == DDP else trial.target
    spent = {"steps": np.arange(len(curve["sent"]) + 1), "MB": np.cumsum([0, *curve["sent"]]) / 1e6}
    if clock.can_time(curve, race):
        spent[SECONDS] = clock.elapsed(curve, race)

    def at(steps: Any) -> dict[str, Any]:
        return {key: np.interp(steps, spent["steps"], v).tolist() for key, v in spent.items()}

    steps, losses = zip(*curve["losses"], strict=True)
    reached = clock.steps_to(target, curve["losses"])
    return {
        "seed": trial.seed,
        "loss": _finite(final),
        "cost in %": _finite(100 * (final / target - 1)),
        "scheduled": at(TASKS[trial.model].steps),
        "reached": reached is not None,
        "until reached or given up": at(reached or steps[-1]),
        "curve": {"loss": [_finite(loss) for loss in losses], **at(steps)},
    }


def show(model: str, result: dict[str, Any]) -> None:
    """Means over seeds. MB are for the schedule, and steps and seconds are to AdamW's loss."""
    task = TASKS[model]
    print(f"\n{task.title}: {result['parameters']:,} parameters, {task.steps} steps")
    print(f"{'':26}{'lr':>7}    loss{'MB':>8}  steps  {SECONDS}  cost by seed, %")
    for name, row in result["entrants"].items():
        seeds = row["seeds"]
        if any(seed["loss"] is None for seed in seeds):
            print(f"{name:26}{row['lr']:7g}  diverged")
            continue
        short = sum(not seed["reached"] for seed in seeds)
        ends = [seed["until reached or given up"] for seed in seeds]
        steps, seconds = (
            f"{'>' if short else ''}{_mean(ends, key):.0f}" if key in ends[0] else "no race"
            for key in ("steps", SECONDS)
        )
        print(
            f"{name:26}{row['lr']:7g}{_mean(seeds, 'loss'):8.4f}"
            f"{_mean([seed['scheduled'] for seed in seeds], 'MB'):8.0f}{steps:>7}{seconds:>18}  "
            + " ".join(f"{seed['cost in %']:+.2f}" for seed in seeds)
            + (f"  not reached in {short} of {len(seeds)}" if short else "")
        )


def _mean(rows: list[dict[str, Any]], key: str) -> float:
    return statistics.fmean(row[key] for row in rows)


def _finite(value: float) -> float | None:
    """JSON has no infinity."""
    return value if math.isfinite(value) else None
