"""A compressed step's bytes, collectives and time, by ranks and by parameters.

It fits the doctor's model of a link to some runs, checks it on the others, and projects it. Alone,
it makes two links with comm/testbed.py. Under a launcher, it measures the ranks' own link.
"""

import argparse
import importlib
import statistics
import time
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from matplotlib.figure import Figure

from benchmarks import network
from benchmarks.harness import STEADY_INTERVAL, Stopwatch, save
from compressed_optim import OneBitAdam
from compressed_optim.comm.launchers import detect
from compressed_optim.comm.torch_distributed import TorchTransport
from compressed_optim.doctor import model

TENSORS, UNTIMED, TIMED = 50, 4, 9
Case = tuple[int, int]  # ranks, and millions of parameters
Row = dict[str, Any]
# The test bed's options, the cases that the model is fitted to, and those that check it.
LINKS: dict[str, tuple[list[str], list[Case], list[Case]]] = {
    "50 Mbit, 40 ms": (
        ["--mbit=50", "--round-trip=40"],
        [(2, 1), (2, 4), (4, 1), (4, 4)],
        [(2, 16), (8, 1), (8, 4), (16, 1), (16, 4)],
    ),
    "1 Gbit": (["--mbit=1000"], [(2, 1), (2, 16)], [(2, 4), (2, 64), (2, 250)]),
}
# What the projection assumes. Both optimizers' own computation is left out.
GPUS_PER_HOST, PARAMETERS, COMPUTE, LATENCY = 8, 10**9, 1.0, 1e-3
WITHIN_HOST = model.Link(GPUS_PER_HOST, 1e-5, 800e9)


def one_case(ranks: int, millions: int, group: dist.ProcessGroup) -> Row:
    size = millions * 10**6
    params = [torch.zeros(size // TENSORS, requires_grad=True) for _ in range(TENSORS)]
    random = torch.Generator().manual_seed(dist.get_rank())
    for p in params:
        p.grad = torch.randn(p.shape, generator=random)
    link = Stopwatch(TorchTransport(group, torch.device("cpu")))
    optimizer = OneBitAdam(
        params,
        freeze_step=1,
        refresh_interval=STEADY_INTERVAL,
        process_group=link,
        hierarchical=False,
    )
    readings = []
    for _ in range(UNTIMED + TIMED):
        optimizer.step()
        bits = 8 * optimizer.stats()["bytes_sent"] / size
        readings.append([time.perf_counter(), time.thread_time(), bits, link.collectives])
    medians = np.median(np.diff(readings[UNTIMED - 1 :], axis=0), axis=0).tolist()
    names = "seconds", "computation", "bits", "collectives"
    return {"ranks": ranks, "parameters": size, **dict(zip(names, medians, strict=True))}


def measure(cases: list[Case]) -> list[Row]:
    """Every rank calls it. Rank 0 gets a row for each case."""
    rows = []
    for ranks, millions in cases:
        group = dist.new_group(list(range(ranks)))
        if dist.get_rank() < ranks:
            rows.append(one_case(ranks, millions, group))
        dist.barrier()
    return rows


def on_link(row: Row, latency: float, bandwidth: float) -> float:
    link = model.Link(row["ranks"], latency, bandwidth)
    return link.compressed_seconds(row["parameters"])


def fit(rows: list[Row], fitted: int) -> dict[str, Any]:
    """The link that explains the first rows best, by relative error; and its error on every row."""
    terms = [[on_link(row, 1, np.inf), on_link(row, 0, 1)] for row in rows[:fitted]]
    waits = np.array([[row["seconds"] - row["computation"]] for row in rows[:fitted]])
    latency, per_bit = np.linalg.lstsq(terms / waits, np.ones(fitted), rcond=None)[0].tolist()
    for number, row in enumerate(rows):
        row["fitted"] = number < fitted
        row["modelled"] = row["computation"] + on_link(row, latency, 1 / per_bit)
    return {"latency": latency, "bandwidth": 1 / per_bit, "runs": rows}


def project(gpus: Iterable[int] = (16, 128, 1024)) -> list[Row]:
    rows = []
    for gbit in (1, 10, 100):
        for count in gpus:
            link = model.Link(count // GPUS_PER_HOST, LATENCY, gbit * 1e9)
            times = model.forecast(PARAMETERS, COMPUTE, model.StepCosts(0, 0), link, WITHIN_HOST)
            rows.append({"GPUs": count, **asdict(link), **times._asdict()})
    return rows


def show(name: str, link: dict[str, Any]) -> None:
    print(
        f"\n{name}: fitted {link['latency'] * 1e3:.2f} ms and {link['bandwidth'] / 1e6:.0f} Mbit/s"
    )
    print("ranks  parameters   bits  collectives   own ms  step ms  modelled ms")
    for row in link["runs"]:
        print(
            f"{row['ranks']:5}{row['parameters']:12,}{row['bits']:7.3f}{row['collectives']:13.0f}"
            + "".join(f"{row[key] * 1e3:9.1f}" for key in ("computation", "seconds", "modelled"))
            + f" {row['modelled'] / row['seconds'] - 1:+.0%}{' (fitted)' * row['fitted']}",
            flush=True,
        )
    errors = [
        abs(row["modelled"] / row["seconds"] - 1) for row in link["runs"] if not row["fitted"]
    ]
    print(f"Median error on the runs that it was not fitted to: {statistics.median(errors):.0%}")


def plot(links: dict[str, dict[str, Any]], projection: list[Row], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    check, future = figure.subplots(1, 2)
    for name, link in links.items():
        measured, modelled = ([row[key] for row in link["runs"]] for key in ("seconds", "modelled"))
        check.loglog(measured, modelled, "o", label=name)
    check.axline((0.1, 0.1), (1, 1), color="silver", zorder=0)
    check.set(title="The model against real ranks", xlabel="measured, s", ylabel="modelled, s")
    for bandwidth in sorted({row["bandwidth"] for row in projection}):
        rows = [row for row in projection if row["bandwidth"] == bandwidth]
        gains = [row["overlapped"] / row["compressed"] for row in rows]
        future.loglog([row["GPUs"] for row in rows], gains, label=f"{bandwidth / 1e9:g} Gbit")
    future.set(title="Speed-up over DDP at 1B parameters (modelled)", xlabel="GPUs")
    check.legend()
    future.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)  # deepspeed passes it
    parser.parse_args()
    links = {}
    if launch := detect():
        if launch.world_size < 2:
            parser.error("a link needs at least two ranks")
        fitted = [(2, 1), (2, 16)]
        others = [(2, 4), (2, 64)] + [(2**n, 16) for n in range(2, launch.world_size.bit_length())]
        rows = network.on_own_link(partial(measure, fitted + others), launch)
        if launch.rank:
            return
        links["this cluster"] = fit(rows, len(fitted))
    else:
        for name, (options, fitted, others) in LINKS.items():
            cases = fitted + others
            rows = network.on_hosts(partial(measure, cases), max(cases)[0], link=options)[0]
            links[name] = fit(rows, len(fitted))
    for name, link in links.items():
        show(name, link)
    print(
        f"\nModelled: seconds per step of {PARAMETERS:,} parameters, {COMPUTE} of them computation"
    )
    print(" GPUs  Gbit     DDP  OneBitAdam")
    for row in (projection := project()):
        gbit = row["bandwidth"] / 1e9
        print(f"{row['GPUs']:5}{gbit:6g}{row['overlapped']:8.2f}{row['compressed']:12.2f}")
    path = save("scaling", {"links": links, "modelled": projection})
    plot(links, projection, path.with_suffix(".png"))


if __name__ == "__main__":
    importlib.import_module("benchmarks.scaling").main()  # ranks cannot import __main__
