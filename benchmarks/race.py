"""Step time and bytes at the interface, for every entrant on each of four links.

Alone, it makes the links with comm/testbed.py. Under a launcher, it races on the ranks' own link.
"""

import argparse
import importlib
import math
import statistics
import time
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.distributed as dist

from benchmarks import network
from benchmarks.harness import Transformer, keep_freed_memory, save, spread
from benchmarks.racing import targets
from benchmarks.racing.entrants import DDP, NO_COMMUNICATION, Entrant, entrants
from benchmarks.racing.plot import plot
from benchmarks.racing.targets import Results
from compressed_optim.comm.launchers import detect

LINKS = {
    "unshaped": [],
    "1 Gbit": ["--mbit=1000"],
    "100 Mbit": ["--mbit=100"],
    "100 Mbit, 20 ms": ["--mbit=100", "--round-trip=20"],
}
# The time that an entrant gets per round, in steps with no communication.
WITH_A_TARGET, WITHOUT = 5.0, 0.3
FEWEST_TURNS = 3
CLOSE = 3.0  # times no communication. A slower rival needs no more turns than anyone else.
TRIAL_SECONDS = 1.5  # for each of several settings
SLOW_STEP = 6.0  # times no communication, beside which a first step's allocations do not matter
BACKGROUND_STEPS = 3  # in a turn, so that its lead-in is not most of it


class Turn(NamedTuple):
    middle: float  # on rank 0's clock
    seconds: float  # per step
    sent: float  # by the busiest host, per step
    stepping: float  # seconds per step in step(), on the rank that waited least
    skew: float  # seconds per step by which the slowest rank's passes outlasted the mean


class Runner:
    def __init__(self, name: str, entrant: Entrant, setting: str) -> None:
        self.name, self.entrant, self.setting = name, entrant, setting
        self.model = Transformer(seed=dist.get_rank())
        self.step = entrant.settings[setting](self.model)
        self.timed = entrant.period * (BACKGROUND_STEPS if entrant.background else 1)
        self.steps = self.timed + entrant.background
        self.turns: list[Turn] = []

    def take_turn(self) -> None:
        """With exchanges in the background, the timed steps are like those amid a long run.

        The first has an exchange to wait for, which an untimed step starts. The one that the last
        starts ends untimed, before anyone else's turn.
        """
        dist.barrier()
        before, _ = network.link_bytes()
        self._take(self.steps - self.timed)
        start = time.perf_counter()
        parts = self._take(self.timed)
        end = time.perf_counter()
        if self.entrant.background:
            # This waits for the exchange. synchronize() would also spare the next steps some work.
            cast(Any, self.step).__self__.state_dict()
        dist.barrier()
        own = [(start + end) / 2, end - start, network.link_bytes()[0] - before, *parts]
        ranks = torch.empty(dist.get_world_size(), len(own), dtype=torch.float64)
        dist.all_gather(list(ranks), ranks.new_tensor(own))
        middles, seconds, sent = ranks.T[:3].tolist()
        passes, stepping = ranks[:, 3::2].numpy(), ranks[:, 4::2].numpy()
        causes = stepping.min(axis=0).mean(), passes.max(axis=0).mean() - passes.mean()
        # Ranks that never communicate do not wait for the slowest at each step.
        took = statistics.fmean(seconds) if self.name == NO_COMMUNICATION else max(seconds)
        self.turns.append(Turn(middles[0], took / self.timed, max(sent) / self.steps, *causes))

    def spent(self) -> float:
        return self.steps * sum(turn.seconds for turn in self.turns)

    def _take(self, steps: int) -> list[float]:
        """Returns the seconds of each step's passes and of its ``step()``, in turn."""
        times = [time.perf_counter()]
        for work in (self.model.backward, self.step) * steps:
            work()
            times.append(time.perf_counter())
        return [end - start for start, end in pairwise(times)]


def fastest(name: str, entrant: Entrant) -> Runner:
    """The entrant at its best setting, after at least one turn."""
    runners = [Runner(name, entrant, setting) for setting in entrant.settings]
    for runner in runners:
        runner.take_turn()
    while len(runners) > 1 and min(runner.spent() for runner in runners) < TRIAL_SECONDS:
        for runner in runners:
            runner.take_turn()
    return min(runners, key=lambda runner: min(turn.seconds for turn in runner.turns))


def turns_wanted(runner: Runner, baseline: Runner, rounds: int, share: float) -> int:
    """As many as fit in its share of the race, within bounds."""
    own, unit = (statistics.median(turn.seconds for turn in r.turns) for r in (runner, baseline))
    return round(min(max(rounds * share * unit / (own * runner.steps), FEWEST_TURNS), rounds))


def run_rounds(runners: dict[str, Runner], rounds: int, shares: dict[str, float]) -> None:
    """Each begins and ends with a step with no communication, and has the entrants that are due.

    Ours and its nearest rival are due in every round, and come first.
    """
    baseline = runners[NO_COMMUNICATION]
    baseline.take_turn()  # its trial was long ago, and its memory has gone cold
    others = [runner for runner in runners.values() if runner is not baseline]
    wanted = {r.name: turns_wanted(r, baseline, rounds, shares[r.name]) for r in others}
    results = standings(runners)
    for name, runner in runners.items():
        if results[name]["over no communication"]["median"] < SLOW_STEP:  # or its trial counts
            runner.turns.clear()
    baseline.take_turn()
    for done in range(1, rounds + 1):
        rival = targets.rival(results)
        close = results[rival]["over no communication"]["median"] < CLOSE
        always = [targets.OURS, rival] if close else [targets.OURS]
        # Each lags by another fraction of a turn, so that rounds are of about one length.
        due = [
            runner
            for number, runner in enumerate(others)
            if runner.name not in always
            and len(runner.turns) < wanted[runner.name] * done / rounds - number / len(others)
        ]
        for runner in [runners[name] for name in always if name in runners] + due + [baseline]:
            runner.take_turn()
        results |= standings(runners)


def standings(runners: dict[str, Runner]) -> Results:
    """Of those that have had a turn. Each turn is set against the baseline's just around it."""
    when, unit, *_ = np.array(runners[NO_COMMUNICATION].turns).T
    results = {}
    for name, runner in runners.items():
        if runner.turns:
            middles, seconds, sent, stepping, skew = np.array(runner.turns).T
            results[name] = {
                "setting": runner.setting,
                "ours": runner.entrant.ours,
                "steps per exchange": runner.entrant.period,
                "turns": len(runner.turns),
                "seconds": spread(seconds.tolist()),
                "over no communication": spread(
                    (seconds / np.interp(middles, when, unit)).tolist()
                ),
                "seconds in step()": spread(stepping.tolist()),
                "seconds of skew": spread(skew.tolist()),
                "MB": float(sent.mean()) / 1e6,
            }
    return results


def race(rounds: int, chosen: list[str] | None, link: str = "") -> Results:
    """Every rank calls it, and gets the same result."""
    runners = {
        name: fastest(name, entrant)
        for name, entrant in entrants().items()
        if not chosen or name in (*chosen, NO_COMMUNICATION, DDP)
    }
    shares = dict.fromkeys(runners, WITHOUT)
    for target in targets.TARGETS:
        if target.link == link:
            shares |= dict.fromkeys([target.entrant, target.against], WITH_A_TARGET)
    run_rounds(runners, rounds, shares | dict.fromkeys(chosen or [], math.inf))
    for name, runner in runners.items():
        if not all(p.isfinite().all() for p in runner.model.parameters()):
            raise RuntimeError(f"{name} diverged, so its timings mean nothing")
    results = standings(runners)
    ddp = results[DDP]["over no communication"]["median"]
    for row in results.values():
        row["over DDP"] = {key: over / ddp for key, over in row["over no communication"].items()}
    return results


def show(link: str, results: Results) -> None:
    print(f"\n{link:24}s/step  over no communication  over DDP  MB/step  turns  step() ms  skew ms")
    for name, row in results.items():
        over = row["over no communication"]
        print(
            f"{name:24}{row['seconds']['median']:6.3f}{over['median']:7.2f} "
            f"({over['q1']:5.2f} to {over['q3']:5.2f}){row['over DDP']['median']:9.2f}"
            f"{row['MB']:9.2f}{row['turns']:7}{row['seconds in step()']['median'] * 1e3:11.0f}"
            f"{row['seconds of skew']['median'] * 1e3:9.0f}  {row['setting']}",
            flush=True,
        )


def report(links: dict[str, Results]) -> None:
    """Show the newest link, and save all, so that a later failure loses none."""
    show(*list(links.items())[-1])
    path = save("race", {"links": links, "targets": targets.judge(links)})
    plot(links, path.with_suffix(".png"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40, help="slow entrants sit most out")
    parser.add_argument("--links", nargs="+", choices=LINKS, help="of the test bed; by default all")
    parser.add_argument(
        "--entrants", nargs="+", choices=entrants(), help="these in every round, and the baselines"
    )
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)  # deepspeed passes it
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("--rounds must be at least 2")
    work, links = partial(race, args.rounds, args.entrants), {}
    if launch := detect():
        if args.links:
            parser.error("under a launcher, the race is on the ranks' own link; drop --links")
        links["this cluster"] = network.on_own_link(work, launch)
        if launch.rank:
            return
        report(links)
    else:
        keep_freed_memory()
        for link in args.links or LINKS:
            links[link] = network.on_hosts(partial(work, link), 2, link=LINKS[link])[0]
            report(links)
    targets.show(targets.judge(links))


if __name__ == "__main__":
    importlib.import_module("benchmarks.race").main()  # ranks cannot import __main__
