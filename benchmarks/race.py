"""The seconds to AdamW's final loss, in whole runs of a GPT of 3M parameters with default options.

Alone, it makes the links with comm/testbed.py. Under a launcher, it races on the ranks' own link.
Finished runs are cached, so it resumes. The cache notices changes in compressed_optim/rules alone.

glibc is told to keep freed memory, so that page faults do not slow methods that allocate in each
step. Under a launcher, set MALLOC_MMAP_MAX_=0 and MALLOC_TRIM_THRESHOLD_=2147483648 yourself.
"""

import argparse
import math
from dataclasses import replace
from functools import partial

from benchmarks import network
from benchmarks.harness import keep_freed_memory, save
from benchmarks.losses.arguments import check_runs, new_parser, positive
from benchmarks.losses.cache import FOLDER, Cache, is_first
from benchmarks.losses.field import CONTENDERS, DDP, ENTRANTS, OURS
from benchmarks.losses.models import TASKS
from benchmarks.losses.training import Curve, Limit, Trial, finished, train
from benchmarks.racing import standings
from benchmarks.racing.links import HOSTS, LINKS, OWN
from benchmarks.racing.plot import plot
from benchmarks.racing.standings import JUDGED, Rows
from compressed_optim.comm.launchers import detect

MODELS = ["gpt", "gpt-large-batch"]
USUAL_ENTRANTS = [DDP, *CONTENDERS, "DDP, fp16 hook", "PowerSGD, rank 1", "PowerSGD, rank 4"]
USUAL_LINKS = ["1 Gbit", "100 Mbit"]
PATIENCE = 1.25


def arguments() -> argparse.Namespace:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--model", choices=MODELS, default=MODELS[0], help="with 256 or 1,024 tokens per rank")
    add("--links", nargs="+", choices=LINKS, help="by default 1 Gbit and 100 Mbit")
    add("--entrants", nargs="+", choices=ENTRANTS, default=USUAL_ENTRANTS, help="and DDP")
    add(
        "--modelled",
        nargs="*",
        choices=ENTRANTS,
        help="run these only at 1 Gbit, or on a faster one of --links; by default DDP",
    )
    add("--steps", type=positive(int), default=TASKS[MODELS[0]].steps)
    add("--lr", type=positive(float), help="for every entrant; by default the model's")
    add(
        "--patience",
        type=float,
        help="stop a peer that is short of AdamW's loss after this many times the seconds that "
        f"the slowest of ours needed; by default {PATIENCE}, and inf stops none",
    )
    args = parser.parse_args()
    if launch := detect():
        if args.links or args.modelled:
            parser.error("under a launcher there is one link; drop --links and --modelled")
        args.links, args.fastest, args.ranks = [OWN], OWN, launch.world_size
    else:
        args.links = [link for link in LINKS if link in (args.links or USUAL_LINKS)]
        # A later race on a slow link alone can then model from the runs of the usual one.
        args.fastest = next(link for link in LINKS if link in (*args.links, USUAL_LINKS[0]))
        args.ranks = HOSTS
    if args.modelled and args.links == [args.fastest]:
        parser.error("--modelled needs a slower link among --links")
    if not set(args.modelled or []) <= {DDP, *args.entrants}:
        parser.error("--modelled names an entrant that --entrants lacks")
    if args.patience is not None and not (args.patience >= 1 and {*JUDGED} & {*args.entrants}):
        parser.error("--patience must be at least 1, with an entrant of ours that has a target")
    args.modelled = [DDP] if args.modelled is None else args.modelled
    check_runs(parser, [args.model], args.entrants, [args.ranks])
    return args


class Race:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.cache = args, Cache(FOLDER / "race")
        self.links: dict[str, Rows] = {}
        self.trained: set[Trial] = set()

    def run(self) -> None:
        """DDP sets the target and ours set the time limit, so the peers come after them."""
        args, task, target = self.args, TASKS[self.args.model], math.inf
        for link in args.links:
            rows = self.links[link] = {}
            for name in (name for name in ENTRANTS if name in (DDP, *args.entrants)):
                lr = args.lr or (task.lamb_lr if "Lamb" in name else task.lr)
                on = args.fastest if name in args.modelled else link
                trial = Trial(args.model, name, lr, args.steps, args.ranks, link=on)
                if name != DDP:
                    trial = replace(trial, target=target)
                extra = standings.extra_seconds_per_byte(on, link)
                curve = self._curve(
                    trial, Limit(math.inf if name in OURS else self._limit(rows), extra)
                )
                if name == DDP and math.isinf(target := curve["points"][-1]["loss"]):
                    raise SystemExit("AdamW diverged, so there is no target; lower --lr.")
                if on != link:
                    curve = standings.modelled(curve, on, link)
                row = standings.standing(name, link, curve, args.steps, target)
                rows[name] = {"lr": lr, "modelled": on != link} | row
                self._save()
        if is_first():
            standings.show(self.links)

    def _limit(self, rows: Rows) -> float:
        needed = [row["seconds to target"] or math.inf for n, row in rows.items() if n in JUDGED]
        return float((self.args.patience or PATIENCE) * max(needed, default=math.inf))

    def _curve(self, trial: Trial, limit: Limit) -> Curve:
        """From the cache, unless the run there was stopped sooner than this limit would stop it."""
        curve: Curve | None = self.cache.get(trial.settings())
        fresh = self.args.fresh and trial.entrant in self.args.entrants
        stale = fresh and trial not in self.trained
        if curve and not stale and finished(curve["points"], trial, limit):
            return curve
        if is_first():
            print(f"Training with {trial.entrant} on {trial.link}", flush=True)
        work = partial(train, trial, limit=limit)
        shape = LINKS.get(str(trial.link))
        new: Curve = network.on_hosts(work, HOSTS, link=shape.options())[0] if shape else work()
        self.cache.put(trial.settings(), new)
        self.trained.add(trial)
        return new

    def _save(self) -> None:
        if is_first():
            results = {"steps": self.args.steps, "targets": standings.judge(self.links)}
            plot(self.links, save("race", results | {"links": self.links}).with_suffix(".png"))


def main() -> None:
    race = Race(arguments())
    if launch := detect():
        network.on_own_link(race.run, launch)
    else:
        keep_freed_memory()
        race.run()


if __name__ == "__main__":
    main()
