"""Step time and bytes at the interface, for every entrant on each of four links.

Alone, it makes the links with comm/testbed.py. Under a launcher, it races on the ranks' own link.
"""

import argparse
import importlib
import math
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import network
from benchmarks.entrants import DDP, NO_COMMUNICATION, Entrant, Step, entrants
from benchmarks.harness import Transformer, ratio, save, spread
from benchmarks.race_plot import plot
from compressed_optim.comm.launchers import detect

LINKS = {
    "unshaped": [],
    "1 Gbit": ["--mbit=1000"],
    "100 Mbit": ["--mbit=100"],
    "100 Mbit, 20 ms": ["--mbit=100", "--round-trip=20"],
}
TURN_SECONDS = 1.0


@dataclass
class Runner:
    model: Transformer
    step: Step
    steps: int  # in a turn
    seconds: list[float] = field(default_factory=list)
    sent: list[float] = field(default_factory=list)

    def take_turn(self) -> None:
        """Records the slowest rank's seconds and the busiest host's bytes, per step."""
        dist.barrier()
        start, (before, _) = time.perf_counter(), network.link_bytes()
        for _ in range(self.steps):
            self.model.backward()
            self.step()
        seconds = time.perf_counter() - start
        dist.barrier()
        figures = torch.tensor([seconds, network.link_bytes()[0] - before]) / self.steps
        dist.all_reduce(figures, dist.ReduceOp.MAX)
        self.seconds.append(float(figures[0]))
        self.sent.append(float(figures[1]))


def ready(entrant: Entrant) -> tuple[str, Runner]:
    """Its fastest setting, with as many whole periods in a turn as fill it."""
    tried = {}
    for setting, build in entrant.settings.items():
        model = Transformer(seed=dist.get_rank())
        tried[setting] = runner = Runner(model, build(model), entrant.period)
        runner.take_turn()
        runner.steps *= math.ceil(TURN_SECONDS / (runner.seconds[0] * runner.steps))
        while len(entrant.settings) > 1 and sum(runner.seconds) < 2 * TURN_SECONDS:
            runner.take_turn()
    setting = min(tried, key=lambda name: min(tried[name].seconds))
    return setting, Runner(tried[setting].model, tried[setting].step, tried[setting].steps)


def race(rounds: int, chosen: list[str] | None) -> dict[str, Any]:
    """Every rank calls it, and gets the same result."""
    field = {
        name: entrant
        for name, entrant in entrants().items()
        if not chosen or name in (*chosen, NO_COMMUNICATION, DDP)
    }
    prepared = {name: ready(entrant) for name, entrant in field.items()}
    runners = {name: runner for name, (_, runner) in prepared.items()}
    for _ in range(rounds):
        for runner in runners.values():
            runner.take_turn()
    for name, runner in runners.items():
        if not all(p.isfinite().all() for p in runner.model.parameters()):
            raise RuntimeError(f"{name} diverged, so its timings mean nothing")
    return {
        name: {
            "setting": prepared[name][0],
            "ours": field[name].ours,
            "steps per exchange": field[name].period,
            "seconds": spread(runner.seconds),
            "over no communication": ratio(runner.seconds, runners[NO_COMMUNICATION].seconds),
            "over DDP": ratio(runner.seconds, runners[DDP].seconds),
            "MB": spread(runner.sent)["mean"] / 1e6,
        }
        for name, runner in runners.items()
    }


def show(link: str, results: dict[str, Any]) -> None:
    print(f"\n{link:24}s/step  over no communication  over DDP  MB/step")
    for name, row in results.items():
        over = row["over no communication"]
        print(
            f"{name:24}{row['seconds']['median']:6.3f}{over['median']:7.2f} "
            f"({over['q1']:5.2f} to {over['q3']:5.2f}){row['over DDP']['median']:9.2f}"
            f"{row['MB']:9.2f}  {row['setting']}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--links", nargs="+", choices=LINKS, help="of the test bed; by default all")
    parser.add_argument("--entrants", nargs="+", choices=entrants(), help="besides the baselines")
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
        show(*next(iter(links.items())))
    else:
        for link in args.links or LINKS:
            links[link] = network.on_hosts(work, 2, link=LINKS[link])[0]
            show(link, links[link])
    plot(links, save("race", {"links": links}).with_suffix(".png"))


if __name__ == "__main__":
    importlib.import_module("benchmarks.race").main()  # ranks cannot import __main__
