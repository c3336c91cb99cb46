"""The final loss and the bytes at the sockets of whole runs with default options, beside DDP's.

It starts its own Gloo ranks, or uses a launcher's. Finished runs are cached, so it resumes.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import network
from benchmarks.harness import keep_freed_memory, on_gloo_ranks, save
from benchmarks.losses import targets
from benchmarks.losses.arguments import check_runs, new_parser, positive
from benchmarks.losses.cache import FOLDER, Cache
from benchmarks.losses.contest import Contest
from benchmarks.losses.field import CONTENDERS, DDP, ENTRANTS
from benchmarks.losses.models import IMAGE_FILES, IMAGES, TASKS
from compressed_optim.comm.launchers import detect


def arguments() -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=TASKS, default=["gpt", "trainer-gpt", "resnet", "convnet"])
    add("--entrants", nargs="+", choices=ENTRANTS, default=[DDP, *CONTENDERS], help="and DDP")
    add("--ranks", nargs="+", type=int, help="by default 2 and 8, which share one global batch")
    add("--seeds", type=positive(int), default=3)
    add("--steps", type=positive(int), help="by default 1,000, but 400 for the ResNet")
    add("--images", type=Path, help=f"Fashion-MNIST's folder; by default {IMAGES}")
    rate = parser.add_mutually_exclusive_group().add_argument
    rate("--lr", type=positive(float), help="for every entrant; by default the task's")
    rate("--search", action="store_true", help="find AdamW's best learning rate, and train at it")
    args = parser.parse_args()
    if (launch := detect()) and args.ranks:
        parser.error("under a launcher, it trains on the launcher's ranks; drop --ranks")
    args.ranks = [launch.world_size] if launch else args.ranks or [2, 8]
    check_runs(parser, args.models, args.entrants, args.ranks)
    needs_images = any(TASKS[model].images for model in args.models)
    if args.images and not needs_images:
        parser.error("none of these models trains on images; drop --images")
    args.images = args.images or IMAGES
    if needs_images and (missing := [n for n in IMAGE_FILES if not (args.images / n).is_file()]):
        parser.error(
            f"{args.images} lacks {missing[0]}. Run `apt-get install dataset-fashion-mnist`, or "
            "get the four files from github.com/zalandoresearch/fashion-mnist and pass their "
            "folder as --images. `--models gpt` needs none."
        )
    return args


def report(result: dict[str, Any]) -> None:
    """Add the comparison with DDP to a model's result, and print it."""
    steps, rows = result["steps"], result["rows"]
    note = "" if steps == targets.STEPS else f" (the targets are for {targets.STEPS:,})"
    print(f"\n{TASKS[result['model']].title}, {result['ranks']} ranks, {steps:,} steps{note}")
    if result["search"]:
        tried = ", ".join(f"{loss:.4f} at {lr}" for lr, loss in result["search"].items())
        print(f"AdamW's best learning rate is {rows[DDP]['lr']}: {tried}")
    print(targets.HEADER)
    for name, row in rows.items():
        target = targets.TARGETS.get((name, result["ranks"]))
        row |= targets.compare(row["seeds"], rows[DDP]["seeds"], target)
        print(targets.line(name, row), flush=True)


def main() -> None:
    args, launch, results = arguments(), detect(), []
    options = {key: v for key, v in vars(args).items() if key not in ("ranks", "local_rank")}
    keep_freed_memory()
    for ranks in args.ranks:
        contest = Contest(**options, ranks=ranks, cache=Cache(FOLDER / "convergence"))
        if launch:
            network.on_own_link(contest.run, launch)
            if launch.rank:
                return
        else:
            on_gloo_ranks(contest.run, ranks)
        for result in replace(contest, fresh=False).run():  # all of it is in the cache now
            report(result)
            results.append(result)
        save("convergence", {"results": results})


if __name__ == "__main__":
    main()
