"""What the commands that train have in common in their arguments."""

import argparse
import math
from collections.abc import Callable
from typing import TypeVar

from benchmarks.losses import deepspeed_peer
from benchmarks.losses.models import TASKS

Number = TypeVar("Number", int, float)


def positive(kind: Callable[[str], Number]) -> Callable[[str], Number]:
    def number(text: str) -> Number:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be positive and finite, but is {text}")
        return value

    return number


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--fresh", action="store_true", help="train those named again, if cached")
    parser.add_argument("--local_rank", type=int, help=argparse.SUPPRESS)  # deepspeed passes it
    return parser


def check_runs(
    parser: argparse.ArgumentParser, models: list[str], entrants: list[str], ranks: list[int]
) -> None:
    """Fail now for whatever would otherwise fail an hour in."""
    for model in models:
        batch = TASKS[model].batch
        if any(count < 2 or batch % count for count in ranks):
            parser.error(f"the ranks must be at least 2, and divide {model}'s batch of {batch}")
    if any("DeepSpeed" in name for name in entrants) and not deepspeed_peer.installed():
        parser.error(
            f"DeepSpeed's entrants need deepspeed=={deepspeed_peer.VERSION}; the make target "
            "installs it when ARGS names one"
        )
