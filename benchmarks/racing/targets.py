"""What the race is meant to show, and whether it did."""

import math
from typing import Any, NamedTuple

from benchmarks.racing.entrants import DDP, NO_COMMUNICATION, OVERLAP

OURS = "OneBitAdam"
FLOOR = "its floor"  # a step with no communication, plus its bytes over the bandwidth
RIVAL = "the fastest peer that exchanges every step"
Results = dict[str, dict[str, Any]]  # of one link, by entrant


class Target(NamedTuple):
    link: str
    entrant: str
    against: str
    at_most: float


TARGETS = [
    Target("unshaped", OURS, DDP, 1.0),
    Target("1 Gbit", OURS, NO_COMMUNICATION, 1.12),
    Target("1 Gbit", OURS, RIVAL, 1.0),
    Target("100 Mbit", OURS, FLOOR, 1.1),
    Target("100 Mbit", OURS, RIVAL, 1.0),
    Target("100 Mbit", "ZeroOneAdam", NO_COMMUNICATION, 1.15),
    Target("100 Mbit", OVERLAP, NO_COMMUNICATION, 1.15),
]
MB_PER_SECOND = {"100 Mbit": 12.5}


def rival(results: Results) -> str:
    peers = [
        name
        for name, row in results.items()
        if not row["ours"] and row["steps per exchange"] == 1 and name != NO_COMMUNICATION
    ]
    return min(peers, key=lambda name: _pace(results[name])[0])


def judge(links: dict[str, Results]) -> list[dict[str, Any]]:
    """Each target whose link and entrant were in the race."""
    rows = []
    for link, entrant, against, at_most in TARGETS:
        if entrant not in (results := links.get(link, {})):
            continue
        pace, error = _pace(results[entrant])
        if against == FLOOR:
            travel = results[entrant]["MB"] / MB_PER_SECOND[link]
            other, other_error = 1 + travel / results[NO_COMMUNICATION]["seconds"]["median"], 0.0
        else:
            peer = rival(results) if against == RIVAL else against
            other, other_error = _pace(results[peer])
            against = f"{against} ({peer})" if against == RIVAL else against
        row = {"link": link, "entrant": entrant, "against": against, "at most": at_most}
        ratio = pace / other
        figures = {"ratio": ratio, "standard error": ratio * math.hypot(error, other_error)}
        rows.append(row | figures | {"met": ratio <= at_most})
    return rows


def show(rows: list[dict[str, Any]]) -> None:
    if rows:
        print("\nTargets, each with its standard error")
    for row in rows:
        print(
            f"{'met' if row['met'] else 'MISSED':7}{row['ratio']:.3f} ± "
            f"{row['standard error']:.3f}, at most {row['at most']:.2f}: "
            f"{row['link']}, {row['entrant']} over {row['against']}"
        )


def _pace(row: dict[str, Any]) -> tuple[float, float]:
    """The median over no communication, and its relative standard error."""
    over = row["over no communication"]
    # For normal noise, that error is 1.25 deviations over the root, and the quartiles span 1.35.
    error = 1.25 / 1.35 * (over["q3"] - over["q1"]) / math.sqrt(row["turns"])
    return over["median"], error / over["median"]
