"""A compressed step's bytes, collectives and time, by ranks and by parameters.

It fits the doctor's model of a link to some runs, checks it on the others, and projects it. Alone,
it makes two links with comm/testbed.py. Under a launcher, it measures the ranks' own link.
"""

import argparse
import gc
import importlib
import statistics
import time
import warnings
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

from benchmarks import network, traffic
from benchmarks.harness import Stopwatch, save
from compressed_optim import OneBitAdam
from compressed_optim.cli.doctor import model
from compressed_optim.cli.doctor.forecast import DDP, StepCosts, Workload, forecast
from compressed_optim.cli.doctor.schedule import Pace, default_options
from compressed_optim.comm.launchers import detect
from compressed_optim.comm.transports.base import Done, Pending, gather_json
from compressed_optim.comm.transports.torch_distributed import TorchTransport
from compressed_optim.rules.variance_sync import LONGEST_INTERVAL, TURNS

TENSORS, UNTIMED = 50, 3
TIMED = LONGEST_INTERVAL // TURNS  # so that one turn of the variance sync is among them
STEPS_BEFORE = 2000  # so that variance syncs have their steady interval
PACE = Pace.at(STEPS_BEFORE, default_options("OneBitAdam"), replicas=2)  # or any other number
Case = tuple[int, int]  # ranks, and millions of parameters
Row = dict[str, Any]
# The test bed's options, the cases that the model is fitted to, and those that check it.
LINKS: dict[str, tuple[list[str], list[Case], list[Case]]] = {
    # So slow that two cores can keep up with 16 ranks and the relay, and the link sets the pace.
    "10 Mbit, 100 ms": (
        ["--mbit=10", "--round-trip=100"],
        [(2, 1), (2, 4), (4, 1), (4, 4)],
        [(2, 16), (8, 1), (8, 4), (16, 1), (16, 4)],
    ),
    # On a faster one, computation hides all the travel, and no fit can find the bandwidth.
    "250 Mbit": (["--mbit=250"], [(2, 1), (2, 4), (2, 16)], [(2, 64), (2, 128), (2, 250)]),
}
PER_RANK = {
    "bits": "Payload bits per parameter",
    "collectives": "Collectives per step",
    "computation": "CPU seconds per step",
}
# What the projection assumes. Both optimizers' own computation is left out.
GPUS_PER_HOST, LATENCY = 8, 1e-3
WORKLOAD = Workload(parameters=10**9, step_time=1.0, steps=10_000)
WITHIN_HOST = model.Link(GPUS_PER_HOST, 1e-5, 800e9)


class _NoBroadcast(Stopwatch):
    def broadcast(self, values: Tensor, src: int = 0) -> Pending:
        return Done()  # all ranks start from zeros, which would take minutes to cross a slow link


def in_steady_state(size: int, link: Stopwatch) -> OneBitAdam:
    """It resumes a late state of AdamW's, so that no exact step has to cross the link."""
    params = [torch.zeros(size // TENSORS, requires_grad=True) for _ in range(TENSORS)]
    random, adamw = torch.Generator().manual_seed(link.rank), torch.optim.AdamW(params)
    for p in params:
        p.grad = torch.randn(p.shape, generator=random)
        moments = {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.ones_like(p)}
        adamw.state[p] = {"step": torch.tensor(STEPS_BEFORE), **moments}
    optimizer = OneBitAdam(params, process_group=link, hierarchical=False)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        optimizer.load_state_dict(adamw.state_dict())
    return optimizer


def one_case(ranks: int, millions: int, group: dist.ProcessGroup) -> Row:
    size, link = millions * 10**6, _NoBroadcast(TorchTransport(group, torch.device("cpu")))
    optimizer, readings = in_steady_state(size, link), []
    for _ in range(UNTIMED + TIMED):
        optimizer.step()
        now, bits = time.perf_counter(), 8 * optimizer.stats()["bytes_sent"] / size
        # Busy is all but the waiting. It exceeds the CPU time where ranks share cores.
        readings.append([now, now - link.waited / 1000, time.thread_time(), bits, link.collectives])
    own = np.diff(readings[UNTIMED - 1 :], axis=0).mean(axis=0).tolist()
    everyone = np.array(gather_json(link, own, torch.device("cpu")))
    names = "seconds", "busy", "computation", "bits", "collectives"
    row = dict(zip(names, np.median(everyone, axis=0).tolist(), strict=True))
    row["busy"] = float(everyone[:, 1].max())  # all wait for the slowest
    row["collectives"] += ranks > 2  # Gloo's transport then sums the statistics in two
    return {"ranks": ranks, "parameters": size, **row}


def measure(cases: list[Case]) -> list[Row]:
    """Every rank calls it. Rank 0 gets a row for each case."""
    groups = {ranks: dist.new_group(list(range(ranks))) for ranks in sorted(dict(cases))}
    rows = []
    for ranks, millions in cases:
        if dist.get_rank() < ranks:
            rows.append(one_case(ranks, millions, groups[ranks]))
        gc.collect()  # the largest cases do not fit in memory together
        dist.barrier()
    return rows


def modelled(row: Row, latency: float, bandwidth: float) -> float:
    link = model.Link(row["ranks"], latency, bandwidth)
    size = PACE.exchange_size(row["parameters"])
    return float(row["busy"] + link.compressed_seconds(size, cost=row["busy"]))


def fit(rows: list[Row], fitted: int) -> dict[str, Any]:
    """The link that explains the first rows best, by relative error; and its error on every row."""

    def ratios(latency: float, bandwidth: float) -> NDArray[np.float64]:
        return np.array([modelled(r, latency, bandwidth) / r["seconds"] for r in rows[:fitted]])

    def best_with(bandwidth: float) -> tuple[float, float, float]:
        """The model is linear in the latency, but not in the bandwidth."""
        base = ratios(0, bandwidth)
        slope = ratios(1, bandwidth) - base
        latency = max(float(slope @ (1 - base) / (slope @ slope)), 0.0)
        return float(np.square(base + latency * slope - 1).sum()), latency, bandwidth

    _, latency, bandwidth = min(map(best_with, np.geomspace(1e5, 1e12, 3000).tolist()))
    for number, row in enumerate(rows):
        row["fitted"], row["modelled"] = number < fitted, modelled(row, latency, bandwidth)
    return {"latency": latency, "bandwidth": bandwidth, "runs": rows}


def project(gpus: Iterable[int] = (16, 128, 1024)) -> list[Row]:
    rows = []
    for gbit in (1, 10, 100):
        for count in gpus:
            link = model.Link(count // GPUS_PER_HOST, LATENCY, gbit * 1e9)
            runs = forecast(WORKLOAD, link, StepCosts(0, 0), WITHIN_HOST)
            times = {name: run.seconds / WORKLOAD.steps for name, run in runs.items()}
            rows.append({"GPUs": count, **asdict(link), **times})
    return rows


def show(name: str, link: dict[str, Any]) -> None:
    print(
        f"\n{name}: fitted {link['latency'] * 1e3:.2f} ms and {link['bandwidth'] / 1e6:.1f} Mbit/s"
    )
    print("ranks  parameters   bits  collectives   CPU ms  busy ms  step ms  modelled ms")
    times = "computation", "busy", "seconds", "modelled"
    for row in link["runs"]:
        print(
            f"{row['ranks']:5}{row['parameters']:12,}{row['bits']:7.3f}{row['collectives']:13.1f}"
            + "".join(f"{row[key] * 1e3:9.1f}" for key in times)
            + f" {row['modelled'] / row['seconds'] - 1:+.0%}{' (fitted)' * row['fitted']}",
            flush=True,
        )
    errors = [
        abs(row["modelled"] / row["seconds"] - 1) for row in link["runs"] if not row["fitted"]
    ]
    print(f"Median error on the runs that it was not fitted to: {statistics.median(errors):.0%}")


def plot_per_rank(axes: Axes, rows: list[Row], key: str) -> None:
    for ranks in sorted({row["ranks"] for row in rows}):
        points = sorted((row["parameters"], row[key]) for row in rows if row["ranks"] == ranks)
        axes.semilogx(*zip(*points, strict=True), "o-", label=f"{ranks} ranks")
    axes.set_ylim(bottom=0)


def plot(links: dict[str, dict[str, Any]], projection: list[Row], path: Path) -> None:
    figure = Figure(figsize=(11, 7), layout="constrained")
    panels = figure.subplot_mosaic("aabbcc;dddeee")
    for panel, (key, title) in zip("abc", PER_RANK.items(), strict=True):
        plot_per_rank(panels[panel], [row for link in links.values() for row in link["runs"]], key)
        panels[panel].set(title=title, xlabel="parameters")
    panels["a"].legend()
    check, future = panels["d"], panels["e"]
    for name, link in links.items():
        points = np.array([[row["seconds"], row["modelled"]] for row in link["runs"]])
        fitted = np.array([row["fitted"] for row in link["runs"]])
        (dots,) = check.loglog(*points[~fitted].T, "o", label=name)
        check.loglog(*points[fitted].T, "x", color=dots.get_color(), label="fitted to")
    check.axline((0.1, 0.1), (1, 1), color="silver", zorder=0)
    check.set(title="The model against real ranks", xlabel="measured, s", ylabel="modelled, s")
    for bandwidth in sorted({row["bandwidth"] for row in projection}):
        rows = [row for row in projection if row["bandwidth"] == bandwidth]
        gains = [row[DDP] / row["OneBitAdam"] for row in rows]
        future.loglog([row["GPUs"] for row in rows], gains, label=f"{bandwidth / 1e9:g} Gbit")
    future.set(title="Speed-up over DDP at 1B parameters (modelled)", xlabel="GPUs")
    check.legend()
    future.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--between-hosts", action="store_true", help="count a hierarchical run's traffic instead"
    )
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)  # deepspeed passes it
    if parser.parse_args().between_hosts:
        if detect():
            parser.error("--between-hosts makes its own hosts; start it without a launcher")
        save("between-hosts", traffic.between_hosts())
        return
    links = {}
    if launch := detect():
        if launch.world_size < 2:
            parser.error("a link needs at least two ranks")
        fitted = [(2, 1), (2, 4), (2, 16)]
        others = [(2, 64)] + [(2**n, 16) for n in range(2, launch.world_size.bit_length())]
        rows = network.on_own_link(partial(measure, fitted + others), launch)
        if launch.rank:
            return
        links["this cluster"] = fit(rows, len(fitted))
        show("this cluster", links["this cluster"])
    else:
        for name, (options, fitted, others) in LINKS.items():
            cases = fitted + others
            rows = network.on_hosts(partial(measure, cases), max(cases)[0], link=options)[0]
            links[name] = fit(rows, len(fitted))
            show(name, links[name])
    print(
        f"\nModelled: mean seconds per step of {WORKLOAD.parameters:,} parameters over "
        f"{WORKLOAD.steps:,} steps, {WORKLOAD.step_time} of them computation"
    )
    print(" GPUs  Gbit     DDP  OneBitAdam")
    for row in (projection := project()):
        gbit = row["bandwidth"] / 1e9
        print(f"{row['GPUs']:5}{gbit:6g}{row[DDP]:8.2f}{row['OneBitAdam']:12.2f}")
    path = save("scaling", {"links": links, "modelled": projection})
    plot(links, projection, path.with_suffix(".png"))


if __name__ == "__main__":
    importlib.import_module("benchmarks.scaling").main()  # ranks cannot import __main__
