"""OneBitDiLoCo's final loss and bytes at the sockets, in whole runs with default options.

It starts its own Gloo ranks. Finished runs are cached, so it resumes.
"""

import argparse
from functools import partial
from typing import Any, NamedTuple

from benchmarks.harness import keep_freed_memory, on_gloo_ranks, save
from benchmarks.losses import targets
from benchmarks.losses.arguments import new_parser, positive
from benchmarks.losses.cache import FOLDER, Cache
from benchmarks.losses.contest import search
from benchmarks.losses.field import DDP, DILOCO, DILOCO_MUON, MUON
from benchmarks.losses.models import TASKS
from benchmarks.losses.targets import Target
from benchmarks.losses.training import Point, Trial, train

STEPS, SAVING = 2400, 400
CACHE = Cache(FOLDER / "diloco")


class Case(NamedTuple):
    model: str
    entrant: str
    ranks: int
    cost: float | None  # the most, in percent of AdamW's loss
    seeds: int = 1


CASES = {
    "gpt-2": Case("gpt", DILOCO, 2, 0.5),
    "gpt-4": Case("gpt", DILOCO, 4, 0.5),
    "gpt-16": Case("gpt", DILOCO, 16, 2),
    "muon-2": Case("gpt", DILOCO_MUON, 2, 0),
    "muon-4": Case("gpt", DILOCO_MUON, 4, 0),
    "exact-muon": Case("gpt", MUON, 2, None),
    "four-texts": Case("gpt-four-texts", DILOCO, 4, 2),
    "convnet": Case("convnet", DILOCO, 4, 1, seeds=3),
}


def _train(trial: Trial) -> None:
    CACHE.put(trial.settings(), train(trial)["points"][-1])


def final(trial: Trial, fresh: bool = False) -> Point:
    if fresh or CACHE.get(trial.settings()) is None:
        on_gloo_ranks(partial(_train, trial), trial.ranks)
    point: Point = CACHE.get(trial.settings())
    return point


def ddp(case: Case, lr: float, steps: int, seed: int = 0) -> Point:
    """Without batch norms its loss is the same on any ranks, so it runs on two.

    Its bytes on more are then those of a ring.
    """
    ranks = case.ranks if TASKS[case.model].images else 2
    point = final(Trial(case.model, DDP, lr, steps, ranks, seed))
    return point | {"sent": round(point["sent"] * (1 - 1 / case.ranks) / (1 - 1 / ranks))}


def result(case: Case, args: argparse.Namespace) -> dict[str, Any]:
    lr, tried, seeds = TASKS[case.model].lr, {}, range(args.seeds or case.seeds)
    if args.search:
        tried = search(lambda each: ddp(case, each, args.steps)["loss"], lr)
        lr = min(tried, key=tried.__getitem__)
    trials = [Trial(case.model, case.entrant, lr, args.steps, case.ranks, seed) for seed in seeds]
    exact = [ddp(case, lr, args.steps, seed) for seed in seeds]
    target = None if case.cost is None else Target(SAVING, case.cost)
    row = targets.compare([final(trial, args.fresh) for trial in trials], exact, target)
    return row | {"lr": lr, "search": tried}


def main() -> None:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--steps", type=positive(int), default=STEPS)
    add("--seeds", type=positive(int), help="by default 1, and 3 for the ConvNet")
    add("--search", action="store_true", help="find AdamW's best learning rate, and train at it")
    args, rows = parser.parse_args(), {}
    keep_freed_memory()
    print(targets.HEADER)
    for name in args.cases:
        rows[name] = result(CASES[name], args)
        print(targets.line(name, rows[name]), rows[name]["search"] or "", flush=True)
    save("diloco", {"steps": args.steps, "rows": rows})


if __name__ == "__main__":
    main()
