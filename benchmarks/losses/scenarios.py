"""The small GPT's final loss beside AdamW's, on many ranks and at the rule's weak spots."""

import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks.harness import keep_freed_memory, save
from benchmarks.losses.arguments import new_parser, positive
from benchmarks.losses.cache import FOLDER, Cache
from benchmarks.losses.field import rules_digest
from benchmarks.losses.small_gpt import Run, final_loss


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


def cached_loss(run: Run, fresh: bool) -> float:
    """``fresh`` leaves AdamW's runs alone, which no change to our optimizers affects."""
    name = "AdamW" if run.ranks == 1 else "ZeroOneAdam" if run.local_steps > 1 else "OneBitAdam"
    settings, cache = asdict(run) | {"rules": rules_digest(name)}, Cache(FOLDER / "scenarios")
    return float(cache.once(settings, partial(final_loss, run), fresh and run.ranks > 1))


def report(name: str, ours: list[float], exact: list[float]) -> dict[str, Any]:
    run, target, _ = SCENARIOS[name]
    costs = [100 * (a / b - 1) for a, b in zip(ours, exact, strict=True)]
    print(
        f"{name:22}{run.ranks:5}{statistics.fmean(exact):8.4f}"
        f"{statistics.fmean(ours):8.4f}{statistics.fmean(costs):+7.2f}%"
        f"{f'{target}%' if target else '':>8}  {' '.join(f'{c:+.2f}' for c in costs)}",
        flush=True,
    )
    return {"AdamW": exact, "ours": ours, "cost in %": costs}


def main() -> None:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    add("--seeds", type=positive(int), help="by default, each scenario's own number")
    add("--steps", type=positive(int), default=Run.steps)
    add("--lr", type=positive(float), default=Run.lr)
    add("--jobs", type=positive(int), default=2)
    args, results = parser.parse_args(), {}
    keep_freed_memory()
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(args.jobs, spawn, torch.set_num_threads, (1,)) as pool:
        runs = {
            name: [
                replace(SCENARIOS[name].run, seed=seed, steps=args.steps, lr=args.lr)
                for seed in range(args.seeds or SCENARIOS[name].seeds)
            ]
            for name in args.scenarios
        }
        both = (each for seeds in runs.values() for run in seeds for each in (run.baseline(), run))
        losses = {run: pool.submit(cached_loss, run, args.fresh) for run in dict.fromkeys(both)}
        print(f"{'scenario':22}ranks   AdamW    ours    cost  target  cost by seed")
        try:
            for name, seeds in runs.items():
                exact = [losses[run.baseline()].result() for run in seeds]
                results[name] = report(name, [losses[run].result() for run in seeds], exact)
        finally:
            pool.shutdown(cancel_futures=True)
    save("scenarios", {"steps": args.steps, "lr": args.lr, "scenarios": results})


if __name__ == "__main__":
    main()
