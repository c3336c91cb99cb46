"""Wall-clock time on a slow link, modelled from the race's step times.

It is the time that a run would take with the race's model, at its own bits per parameter.
"""

from collections import defaultdict
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.entrants import DDP, NO_COMMUNICATION, OVERLAP
from benchmarks.losses.training import Curve

LINK, MB_PER_SECOND = "100 Mbit", 100 / 8
Race = dict[str, dict[str, Any]]  # one link's rows


def step_seconds(race: Race, name: str) -> float:
    """By the ratio within rounds, in which the machine's changes of pace cancel."""
    ratio = race[name]["over no communication"]["median"]
    return float(ratio * race[NO_COMMUNICATION]["seconds"]["median"])


def elapsed(curve: Curve, race: Race) -> NDArray[np.float64]:
    """Seconds after each step from 0: the race's for such steps, plus any bytes beyond theirs."""
    scale = race[DDP]["MB"] / (4 * curve["parameters"])  # DDP sends four bytes a parameter
    hidden = step_seconds(race, NO_COMMUNICATION)
    surplus: dict[str, float] = defaultdict(float)
    base, seconds = 0.0, [0.0]
    for name, sent in zip(curve["like"], curve["sent"], strict=True):
        base += step_seconds(race, name)
        sending, steady = sent * scale / MB_PER_SECOND, race[name]["MB"] / MB_PER_SECOND
        if name == OVERLAP:  # an exchange has the next step to travel in, and no longer
            base += max(sending - max(steady, hidden), 0)
        else:  # summed first, because local steps send in bursts
            surplus[name] += sending - steady
        seconds.append(base + sum(max(total, 0) for total in surplus.values()))
    return np.array(seconds)


def steps_to(target: float, losses: list[tuple[int, float]]) -> float | None:
    """When the loss first falls that far, interpolated between evaluations."""
    if losses[0][1] <= target:
        return losses[0][0]
    for (start, above), (end, loss) in pairwise(losses):
        if loss <= target:
            return start + (end - start) * (above - target) / (above - loss)
    return None
