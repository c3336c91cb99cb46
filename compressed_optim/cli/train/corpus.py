"""Tokens to train on and tokens to validate on, and the windows that are drawn from them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compressed_optim.cli.train import cache

_WIDE = 2**28  # from this range on, torch takes twice the random bits for each number


@dataclass(frozen=True)
class Corpus:
    train: Tensor
    held_out: Tensor
    context: int
    vocabulary: list[bytes]  # the 256 bytes, then the commonest longer pieces; or none
    highest: int  # token
    checksum: str
    summary: str  # of what was read, and what was left out
    folder: Path  # in the cache
    problem: str | None  # why the files were not parsed, but read as raw text

    def batch(self, count: int, random: torch.Generator) -> Tensor:
        return self._windows(self.train, _drawn(len(self.train) - self.context, count, random))

    def validation(self, count: int) -> Tensor:
        """Windows spread evenly over the held-out text."""
        return self._windows(self.held_out, _spread(len(self.held_out) - self.context, count))

    @property
    def held_out_windows(self) -> int:
        return len(self.held_out) // self.context

    def _windows(self, tokens: Tensor, starts: Tensor) -> Tensor:
        places = starts[:, None] + torch.arange(self.context + 1)
        return torch.from_numpy(tokens.numpy()[places.numpy()].astype(np.int64))

    def __getstate__(self) -> dict[str, Any]:
        """Local ranks map the tokens too, and get no copy."""
        return {name: value for name, value in vars(self).items() if not torch.is_tensor(value)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state | cache.mapped(state["folder"]))


@dataclass(frozen=True)
class Conversations(Corpus):
    """Each window is one conversation. A token that has no loss is inverted, and so negative."""

    train_bounds: Tensor  # where each begins, and where the last ends
    held_out_bounds: Tensor

    def batch(self, count: int, random: torch.Generator) -> Tensor:
        numbers = _drawn(len(self.train_bounds) - 1, count, random)
        return self._padded(self.train, self.train_bounds, numbers)

    def validation(self, count: int) -> Tensor:
        numbers = _spread(self.held_out_windows, count)
        return self._padded(self.held_out, self.held_out_bounds, numbers)

    @property
    def held_out_windows(self) -> int:
        return len(self.held_out_bounds) - 1

    def _padded(self, tokens: Tensor, bounds: Tensor, numbers: Tensor) -> Tensor:
        windows = torch.full((len(numbers), self.context + 1), ~0)
        for window, start, end in zip(windows, bounds[numbers], bounds[numbers + 1], strict=True):
            window[: end - start] = tokens[start:end]
        return windows


def targets(windows: Tensor) -> int:
    """How many of their tokens have a loss."""
    return int((windows[..., 1:] >= 0).sum())


def _drawn(choices: int, count: int, random: torch.Generator) -> Tensor:
    """It moves ``random`` alike for any data, so a site can go on from another's checkpoint."""
    if choices < _WIDE:
        return torch.randint(choices, (count,), generator=random)
    seed = torch.randint(_WIDE - 1, (count,), generator=random).tolist()
    return torch.from_numpy(np.random.default_rng(seed).integers(choices, size=count))


def _spread(choices: int, count: int) -> Tensor:
    return torch.arange(count) * (choices - 1) // max(count - 1, 1)
