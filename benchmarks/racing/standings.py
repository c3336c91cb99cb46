"""What the race's runs come to, and whether they meet its targets."""

import math
from itertools import pairwise
from typing import Any

from benchmarks.losses.field import CONTENDERS, DDP, DILOCO, DILOCO_OVERLAP, OURS
from benchmarks.losses.targets import verdict
from benchmarks.losses.training import Curve, Point, at_step
from benchmarks.racing.links import LINKS
from compressed_optim.cli.doctor.forecast import Workload, forecast

FORECAST_ERROR = 15  # percent
WINDOWED = DILOCO, DILOCO_OVERLAP
JUDGED = *CONTENDERS, *WINDOWED
SLOWDOWN = 1.1  # of their steps, against those with no communication
Rows = dict[str, dict[str, Any]]  # of one link, by entrant


def seconds_to(target: float, points: list[Point]) -> float | None:
    """When the loss first falls that far, interpolated between evaluations."""
    if points[0]["loss"] <= target:
        return points[0]["seconds"]
    for above, below in pairwise(points):
        if below["loss"] <= target:
            part = (above["loss"] - target) / (above["loss"] - below["loss"])
            return above["seconds"] + part * (below["seconds"] - above["seconds"])
    return None


def extra_seconds_per_byte(measured_on: str, link: str) -> float:
    if link == measured_on:
        return 0.0
    return LINKS[link].nominal().travel(1) - LINKS[measured_on].nominal().travel(1)


def modelled(curve: Curve, measured_on: str, link: str) -> Curve:
    """The same run, with the extra travel of its bytes on a slower link."""
    points = [point.copy() for point in curve["points"]]
    for point in points:
        point["seconds"] += point["sent"] * extra_seconds_per_byte(measured_on, link)
    return curve | {"points": points}


def standing(name: str, link: str, curve: Curve, steps: int, target: float) -> dict[str, Any]:
    """A run that was stopped early has no figures for the schedule."""
    row: dict[str, Any] = {"seconds to target": seconds_to(target, curve["points"])}
    if end := at_step(curve["points"], steps):
        row |= {"seconds": end["seconds"], "MB": end["sent"] / 1e6, "loss": end["loss"]}
        row["cost"] = 100 * (end["loss"] / target - 1)
        row |= {"slowdown": end["seconds"] / end["alone"]} if name in WINDOWED else {}
    if end and curve["step_time"] and link in LINKS and LINKS[link].mbit < math.inf:
        workload = Workload(curve["parameters"], curve["step_time"], steps)
        if plan := forecast(workload, LINKS[link].nominal()).get(name):
            row |= {"forecast": plan.seconds, "error": 100 * (plan.seconds / end["seconds"] - 1)}
    return row | dict(curve)


def judge(links: dict[str, Rows]) -> dict[str, bool]:
    """Whether each target is met, of those whose entrants were in the race."""
    targets = {}
    for link, rows in links.items():
        peers = {name: row for name, row in rows.items() if name not in OURS}
        for name in (name for name in JUDGED if name in rows):
            own = rows[name]["seconds to target"]
            ahead = [
                peer
                for peer, row in peers.items()
                if (theirs := row["seconds to target"]) and (own is None or theirs <= own)
            ]
            said = f"{link}: {name} reaches AdamW's loss before every peer that raced"
            said += f" (behind {'; '.join(ahead)})" if ahead else ""
            targets[said] = own is not None and not ahead
            if slowdown := rows[name].get("slowdown"):
                said = f"{link}: {name} takes at most {SLOWDOWN} times as long as its own steps"
                targets[f"{said} ({slowdown:.3f})"] = slowdown <= SLOWDOWN
        for name in (DDP, *CONTENDERS, DILOCO):
            if "error" in (row := rows.get(name, {})) and not row["modelled"]:
                said = f"{link}: {name}'s forecast is within {FORECAST_ERROR}%"
                targets[f"{said} ({row['error']:+.1f}%)"] = abs(row["error"]) <= FORECAST_ERROR
    return targets


def show(links: dict[str, Rows]) -> None:
    for link, rows in links.items():
        print(f"\n{link:26}seconds       MB    loss     cost  to AdamW's loss  forecast")
        for name, row in rows.items():
            print(_line(name, row))
    print()
    for target, met in judge(links).items():
        print(f"{verdict(met):7}{target}")


def _line(name: str, row: dict[str, Any]) -> str:
    last, arrival = row["points"][-1], row["seconds to target"]
    schedule = f"{'diverged' if math.isinf(last['loss']) else 'stopped'} at step {last['step']}"
    if "seconds" in row:
        schedule = f"{row['seconds']:7.1f}{row['MB']:9.1f}{row['loss']:8.4f}{row['cost']:+8.2f}%"
    time = f"> {last['seconds']:.1f} s" if arrival is None else f"{arrival:.1f} s"
    plan = f"  {row['forecast']:.1f} s ({row['error']:+.1f}%)" if "forecast" in row else ""
    return f"{name:26}{schedule:>33}{time:>17}{plan}{'  modelled' if row['modelled'] else ''}"
