"""The most that a whole run with default options may send and lose, and how runs compare."""

import statistics
from typing import Any, NamedTuple


class Target(NamedTuple):
    saving: int  # it sends at most one in so many of DDP's bytes
    cost: float  # in percent of AdamW's loss


STEPS = 1000  # the length of run that these are for, by entrant and ranks
TARGETS = {
    ("OneBitAdam", 2): Target(20, 0.5),
    ("OneBitAdam", 8): Target(20, 0.5),
    ("ZeroOneAdam", 2): Target(50, 1.0),
    ("ZeroOneAdam", 8): Target(40, 1.0),
}
FINE_TUNING = {"OneBitAdam": Target(14, 0.5), "OneBitDiLoCo": Target(100, 0.5)}
HEADER = f"{'':26}{'lr':>7}    loss{'MB':>9}  {'of DDP and target':26}cost and target; by seed"


def compare(runs: list[Any], exact: list[Any], target: Target | None) -> dict[str, Any]:
    """Means over seeds. Each run has a ``loss`` and bytes ``sent``, as has DDP's of its seed."""
    costs = [100 * (run["loss"] / ddp["loss"] - 1) for run, ddp in zip(runs, exact, strict=True)]
    cost = statistics.fmean(costs)
    sent, ddps = (statistics.fmean(run["sent"] for run in each) for each in (runs, exact))
    loss = statistics.fmean(run["loss"] for run in runs)
    row = {"loss": loss, "MB": sent / 1e6, "saving": ddps / sent, "cost": cost, "by seed": costs}
    if not target:
        return row
    met = {"saving met": ddps / sent >= target.saving, "cost met": cost <= target.cost}
    return row | met | {"target": target._asdict()}


def line(name: str, row: dict[str, Any]) -> str:
    share, cost = f"1/{row['saving']:.1f}", f"{row['cost']:+.2f}%"
    if target := row.get("target"):
        share += f" (1/{target['saving']}, {verdict(row['saving met'])})"
        cost += f" ({target['cost']}%, {verdict(row['cost met'])})"
    seeds = " ".join(f"{each:+.2f}" for each in row["by seed"])
    return f"{name:26}{row['lr']:7g}{row['loss']:8.4f}{row['MB']:9.1f}  {share:26}{cost}; {seeds}"


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"
