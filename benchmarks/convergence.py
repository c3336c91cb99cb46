"""Loss against steps, bytes and modelled time, beside AdamW and every peer of the race.

The entrants train three models on two Gloo ranks, which are a launcher's if there is one. A small
GPT then tries ours on many simulated ranks, and at their weak spots. Finished runs are cached, so
the command resumes. With --fine-tune, it fine-tunes a pretrained model instead.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

from benchmarks import network
from benchmarks.harness import keep_freed_memory, on_gloo_ranks, save
from benchmarks.losses import clock
from benchmarks.losses.cache import Cache
from benchmarks.losses.contest import Contest
from benchmarks.losses.field import field
from benchmarks.losses.models import IMAGE_FILES, TASKS
from benchmarks.losses.plot import plot
from benchmarks.losses.scenarios import SCENARIOS, Study
from benchmarks.losses.standings import show, standings
from benchmarks.racing import deepspeed_peer
from compressed_optim.comm.launchers import detect

RESULTS = Path("runs", "benchmarks")
ENTRANTS = list(field(steps=0))
RANKS, SEEDS = 2, 3


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, help="by default 3, but 1 for most scenarios")
    parser.add_argument(
        "--lr", type=float, help="for the small GPT or fine-tuning: skip the search"
    )
    models = parser.add_argument_group("the three models")
    models.add_argument("--models", nargs="+", choices=TASKS, help="only these")
    models.add_argument("--entrants", nargs="+", choices=ENTRANTS, help="only these, and DDP")
    models.add_argument("--race", type=Path, help=f"by default {RESULTS / 'race.json'}")
    models.add_argument(
        "--images",
        type=Path,
        default="/usr/share/datasets/fashion-mnist",
        help="Fashion-MNIST's folder; by default %(default)s",
    )
    small = parser.add_argument_group("the small GPT")
    small.add_argument("--scenarios", nargs="+", choices=SCENARIOS, help="only these")
    small.add_argument("--jobs", type=int, default=2)
    tuning = parser.add_argument_group("fine-tuning, under a launcher")
    tuning.add_argument(
        "--fine-tune",
        nargs="?",
        const="distilbert/distilgpt2",
        metavar="MODEL",
        help="by default %(const)s",
    )
    tuning.add_argument("--fine-tune-steps", type=int, default=200, metavar="STEPS")
    cache = parser.add_mutually_exclusive_group()
    cache.add_argument("--fresh", action="store_true", help="empty the cache first")
    cache.add_argument("--cached", action="store_true", help="train nothing; report and plot")
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)  # deepspeed passes it
    args = parser.parse_args()

    everything = not (args.models or args.entrants or args.scenarios or args.fine_tune)
    args.models = args.models or (list(TASKS) if everything or args.entrants else [])
    args.scenarios = args.scenarios or (list(SCENARIOS) if everything else [])
    args.entrants = args.entrants or ENTRANTS
    if problem := _problem(args):
        parser.error(problem)
    return args


def _problem(args: argparse.Namespace) -> str | None:
    """Whatever would otherwise fail an hour in, or be ignored."""
    numbers = args.seeds, args.lr, args.jobs, args.fine_tune_steps
    if any(value is not None and not value > 0 for value in numbers):
        return "--seeds, --lr, --jobs and --fine-tune-steps must be positive"
    if (launch := detect()) and launch.world_size != RANKS:
        return f"it trains on {RANKS} ranks, but the launcher started {launch.world_size}"
    others = args.models or args.scenarios or args.seeds or args.fresh or args.cached
    if args.fine_tune and others:
        return "--fine-tune runs alone, with one seed and no cache; drop the other parts' options"
    if args.fine_tune and not launch:
        return "--fine-tune needs a launcher's ranks; use `make bench-fine-tuning`"
    if args.lr and not (args.scenarios or args.fine_tune):
        return "--lr is the small GPT's; give --scenarios too, or drop it"
    if args.race and not args.models:
        return "--race times the three models; give --models too, or drop it"
    if args.race and not args.race.is_file():
        return f"there is no {args.race}; `make bench-race` writes {RESULTS / 'race.json'}"
    if args.cached or not args.models:
        return None
    missing = [name for name in IMAGE_FILES if not (args.images / name).is_file()]
    if missing and any(TASKS[model].images for model in args.models):
        return (
            f"{args.images} lacks {missing[0]}. Run `apt-get install dataset-fashion-mnist`, or "
            "get the four files from github.com/zalandoresearch/fashion-mnist and pass their "
            "folder as --images. `--models gpt` needs none."
        )
    if any("DeepSpeed" in name for name in args.entrants) and not deepspeed_peer.installed():
        return (
            f"DeepSpeed's entrants need deepspeed=={deepspeed_peer.VERSION}; use "
            "`make bench-convergence`, or leave them out of --entrants"
        )
    return None


def load_race(path: Path) -> clock.Race:
    links = json.loads(path.read_text()).get("links", {}) if path.exists() else {}
    if clock.LINK not in links:
        print(f"{path} has no race at {clock.LINK}, so there is no time to model.")
        print("Run `make bench-race`, and then this with --cached.")
    race: clock.Race = links.get(clock.LINK, {})
    return race


def main() -> None:
    args = arguments()
    if args.fine_tune:
        from benchmarks.losses import fine_tuning  # only it needs transformers

        fine_tuning.compare(args.fine_tune, args.fine_tune_steps, args.lr)
        return
    cache = Cache(RESULTS / "convergence-cache")
    contest = Contest(args.models, args.entrants, args.seeds or SEEDS, cache, args.images)
    study = Study(args.scenarios, args.seeds, args.lr, cache)
    launch = detect()
    first = not (launch and launch.rank)
    race = load_race(args.race or RESULTS / "race.json") if args.models and first else {}
    if args.fresh and first and cache.folder.exists():
        shutil.rmtree(cache.folder)
    keep_freed_memory()
    if args.models and not args.cached:
        if launch:
            network.on_own_link(contest.run, launch)
        else:
            on_gloo_ranks(contest.run, RANKS)
    if not first:
        return
    if args.scenarios and not args.cached:
        study.run(args.jobs)

    results: dict[str, Any] = {}
    if models := standings(contest, race):
        results["models"] = models
        for model, result in models.items():
            show(model, result)
    if args.scenarios:
        results |= study.report()
    if not results:
        raise SystemExit(f"{cache.folder} has none of these runs; drop --cached to train them.")
    path = save("convergence", results)
    if models:
        plot(models, path.with_suffix(".png"))


if __name__ == "__main__":
    main()
