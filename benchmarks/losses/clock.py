"""Wall-clock time on a slow link, modelled from the race's step times.

It is the time that a run would take with the race's model, at its own bits per parameter.
"""

from collections import defaultdict
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.losses.training import Curve
from benchmarks.racing.entrants import DDP, NO_COMMUNICATION, POST_LOCAL

LINK, MB_PER_SECOND = "100 Mbit", 100 / 8
Race = dict[str, dict[str, Any]]  # one link's rows


def step_seconds(race: Race, name: str) -> float:
    """By the ratio within rounds, in which the machine's changes of pace cancel."""
    ratio = race[name]["over no communication"]["median"]
    return float(ratio * race[NO_COMMUNICATION]["seconds"]["median"])


def can_time(curve: Curve, race: Race) -> bool:
    return all((POST_LOCAL if name == NO_COMMUNICATION else name) in race for name in curve["like"])


def elapsed(curve: Curve, race: Race) -> NDArray[np.float64]:
    """Seconds after each step from 0: the race's for such steps, plus any bytes beyond theirs."""
    scale = race[DDP]["MB"] / (4 * curve["parameters"])  # DDP sends four bytes a parameter
    surplus: dict[str, float] = defaultdict(float)
    base, seconds = 0.0, [0.0]
    for name, sent in zip(curve["like"], curve["sent"], strict=True):
        base += step_seconds(race, name)
        # Summed first, because local steps send in bursts.
        surplus[name] += (sent * scale - race[name]["MB"]) * _seconds_per_mb(race, name)
        seconds.append(base + sum(max(total, 0) for total in surplus.values()))
    return np.array(seconds)


def _seconds_per_mb(race: Race, name: str) -> float:
    """What a plain step sends is post-local SGD's average, whose cost the race has measured."""
    if name != NO_COMMUNICATION:
        return 1 / MB_PER_SECOND
    return float(
        (step_seconds(race, POST_LOCAL) - step_seconds(race, name)) / race[POST_LOCAL]["MB"]
    )


def steps_to(target: float, losses: list[tuple[int, float]]) -> float | None:
    """When the loss first falls that far, interpolated between evaluations."""
    if losses[0][1] <= target:
        return losses[0][0]
    for (start, above), (end, loss) in pairwise(losses):
        if loss <= target:
            return start + (end - start) * (above - target) / (above - loss)
    return None
