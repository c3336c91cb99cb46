"""Tokens to train on and tokens to validate on, and the windows that are drawn from them."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compressed_optim.cli.train.cache import Entry

PARTS = ["train", "held_out"]
_WIDE = 2**28  # from this range on, torch takes twice the random bits for each number


@dataclass(frozen=True)
class Corpus:
    train: Tensor
    held_out: Tensor
    entry: Entry  # of the cache, from which they are mapped
    context: int
    vocabulary: list[bytes]  # the 256 bytes, then the commonest longer pieces; or none
    highest: int  # token
    checksum: str
    summary: str  # of what was read, and what was left out
    problem: str | None = None  # why the files were not parsed, but read as raw text

    def batch(self, count: int, random: torch.Generator) -> Tensor:
        return self._windows("train", _drawn(self._choices("train"), count, random))

    def validation(self, count: int) -> Tensor:
        """Windows spread evenly over the held-out text."""
        last = self._choices("held_out") - 1
        return self._windows("held_out", torch.arange(count) * last // max(count - 1, 1))

    @property
    def held_out_windows(self) -> int:
        return len(self.held_out) // self.context

    def _choices(self, part: str) -> int:
        return len(getattr(self, part)) - self.context

    def _span(self, part: str, choice: int) -> tuple[int, int]:
        return choice, choice + self.context + 1

    def _windows(self, part: str, choices: Tensor) -> Tensor:
        tokens = getattr(self, part).numpy()
        windows = np.full((len(choices), self.context + 1), ~0, np.int64)
        for window, choice in zip(windows, choices.tolist(), strict=True):
            start, end = self._span(part, choice)
            window[: end - start] = tokens[start:end]
            self.entry.release(part, start, end)
        return torch.from_numpy(windows)

    def __getstate__(self) -> dict[str, Any]:
        """Local ranks map the tokens too, and get no copy."""
        return {name: value for name, value in vars(self).items() if name not in PARTS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state | tensors(state["entry"]))


class Conversations(Corpus):
    """Each window is one conversation, padded. A token with no loss is inverted, so negative."""

    @property
    def held_out_windows(self) -> int:
        return self._choices("held_out")

    def _choices(self, part: str) -> int:
        return len(self.entry.arrays[bounds(part)]) - 1

    def _span(self, part: str, choice: int) -> tuple[int, int]:
        start, end = self.entry.arrays[bounds(part)][choice : choice + 2].tolist()
        self.entry.release(bounds(part), choice, choice + 2)
        return start, end


def bounds(part: str) -> str:
    """The array that says where each conversation begins, and where the last ends."""
    return f"{part}_bounds"


def tensors(entry: Entry) -> dict[str, Any]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return {part: torch.from_numpy(entry.arrays[part]) for part in PARTS}


def targets(windows: Tensor) -> int:
    """How many of their tokens have a loss."""
    return int((windows[..., 1:] >= 0).sum())


def _drawn(choices: int, count: int, random: torch.Generator) -> Tensor:
    """It moves ``random`` alike for any data, so a site can go on from another's checkpoint."""
    if choices < _WIDE:
        return torch.randint(choices, (count,), generator=random)
    seed = torch.randint(_WIDE - 1, (count,), generator=random).tolist()
    return torch.from_numpy(np.random.default_rng(seed).integers(choices, size=count))
