"""The first pass of every step: one small all-reduce that tells all ranks about the gradients.

Whatever decides which collectives follow is computed from its result, so all ranks agree. Reading
that result is the one place where a step waits for a GPU.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from compressed_optim.kernels.interface import SKETCH, Kernels
from compressed_optim.kernels.tables import Column, Flags, upload
from compressed_optim.kernels.wire import Ints
from compressed_optim.optim.parameters import Floats

# A report has a row per tensor, which starts with its sketch, and then the rows of claims.
_SQUARES, _POWER, _HELD, _WIDTH = range(SKETCH, SKETCH + 4)

_CLAIM_ROWS, _CLAIMS, _HASH_BITS = 3, 11, 23  # the claims and two hashes fill those rows

Extras = Callable[[Column], Tensor]  # given the gradients, more floats for each tensor's row


class Purpose(Enum):
    """Why a rank takes part in a survey."""

    STEP = auto()
    MEASURE = auto()  # the script has asked for a norm
    DISCARD = auto()  # the script has thrown its gradients away, where other ranks may step


class Claims(NamedTuple):
    """What a rank tells the others about itself."""

    settings: int  # a hash of what must be the same on all ranks
    writes: int  # and one of what the script has written into the model
    lacks_state: bool
    has_saved: bool  # since the last survey
    has_skipped_alone: bool
    has_read_norm: bool  # since the last step, with a call that only reads
    has_clamped: bool  # the script has, by hand
    discards_overflow: bool
    purpose: Purpose
    ignored_squares: float  # of the gradients that DDP's ignore list keeps on this rank
    factor: float  # by which the script has scaled this rank's gradients
    overflowed: bool  # says a loss scaler, though the gradients may have been changed since

    def cells(self) -> list[float]:
        purposes = self.purpose is Purpose.MEASURE, self.purpose is Purpose.DISCARD
        flags = self.lacks_state, self.has_saved, self.has_skipped_alone, self.has_read_norm
        level = math.log(self.factor)
        return [
            *(*flags, self.has_clamped, self.discards_overflow, *purposes),
            *(self.ignored_squares, level, level**2, *_bits(self.settings), *_bits(self.writes)),
        ]


class Ranks(NamedTuple):
    """Of which a claim is true."""

    any: bool
    all: bool

    @classmethod
    def of(cls, means: tuple[float, ...]) -> "Ranks":
        return cls(any(means), min(means) == 1)

    @property
    def only_some(self) -> bool:
        return self.any and not self.all


@dataclass(slots=True)
class Survey:
    """Arrays are by tensor."""

    # Of whole tensors, and the same on all ranks:
    alone: bool  # no other peer was asked
    same_settings: bool
    same_factors: bool
    scaled: bool  # by the script, on any rank
    clamped: bool  # likewise
    discards_overflow: bool  # likewise
    read_norm: Ranks
    same_writes: bool
    same_writes_by_share: bool  # peers agree, though their shares may not
    lacks_state: bool  # on any rank
    has_skipped_alone: bool  # likewise
    saved: Ranks
    measuring: Ranks
    discarding: Ranks
    stepping: Flags  # has a gradient on any rank
    finite: Flags
    squared_norms: Floats  # of the mean gradient, estimated
    mean_squared_norms: Floats  # the mean over peers of those of their own
    ignored_squares: float  # the mean over ranks
    extras: Floats  # means over peers, for each share of each tensor
    # Of this rank's share, and the same on its peers:
    present: Flags
    sum_of_squares: Floats  # mean over peers of |g|^2
    local_power: Floats  # mean over peers of |sketch(g)|^2
    mean_power: Floats  # |sketch(mean g)|^2, which estimates |mean g|^2

    @classmethod
    def read(
        cls, sums: Tensor, share: int, peers: int | None, claims: Claims, sizes: Ints
    ) -> "Survey":
        """``sums`` holds, for each share, the sum of its ``peers``' reports; if None, its own."""
        with np.errstate(over="ignore", invalid="ignore"):
            means = sums.cpu().numpy().astype(np.float64) / (peers or 1)
            rows = means[:, :-_CLAIM_ROWS, :_WIDTH]
            cells = means[:, -_CLAIM_ROWS:, :_WIDTH].reshape(len(means), -1).tolist()
            lacking, saved, skipped, read, clamped, broken, measuring, discarding, *numbers = zip(
                *[row[:_CLAIMS] for row in cells], strict=True
            )
            ignored, level, square = (sum(by_share) / len(means) for by_share in numbers)
            settings = [row[_CLAIMS:-_HASH_BITS] for row in cells]
            writes = [row[-_HASH_BITS:] for row in cells]
            power = (rows[:, :, :SKETCH] ** 2).sum(axis=2)
            stepping = np.asarray(rows[:, :, _HELD].any(axis=0))
            return cls(
                alone=peers is None,
                # A bit that differs on any rank has a mean that no rank holds.
                same_settings=settings == [_bits(claims.settings)] * len(means),
                same_factors=square - level**2 < 1e-5 * (1 + square),
                scaled=square > 1e-5,
                clamped=any(clamped),
                discards_overflow=any(broken),
                read_norm=Ranks.of(read),
                same_writes=writes == [_bits(claims.writes)] * len(means),
                same_writes_by_share=set().union(*writes) <= {0, 1},
                lacks_state=any(lacking),
                has_skipped_alone=any(skipped),
                saved=Ranks.of(saved),
                measuring=Ranks.of(measuring),
                discarding=Ranks.of(discarding),
                stepping=stepping,
                finite=np.asarray(np.isfinite(rows).all(axis=(0, 2))),
                squared_norms=power.sum(axis=0),
                mean_squared_norms=rows[:, :, _SQUARES].sum(axis=0),
                ignored_squares=ignored,
                extras=means[:, :-_CLAIM_ROWS, _WIDTH:],
                present=stepping & (sizes > 0),
                sum_of_squares=rows[share, :, _SQUARES],
                local_power=rows[share, :, _POWER],
                mean_power=power[share],
            )

    @property
    def squared_norm(self) -> float:
        return float(self.squared_norms.sum()) + self.ignored_squares

    @property
    def mean_squared_norm(self) -> float:
        return float(self.mean_squared_norms.sum()) + self.ignored_squares

    @property
    def usable(self) -> bool:
        """Whether there is a step to take."""
        return bool(self.finite.all() and self.stepping.any())

    def only(self, chosen: Flags | np.bool_) -> "Survey":
        """As if the other tensors had no gradients."""
        return replace(self, stepping=self.stepping & chosen, present=self.present & chosen)

    def peers_look_identical(self, peers: int) -> bool:
        """Whether several peers had the same gradients, and those were not zero."""
        same = self.local_power <= self.mean_power * (1 + 1e-6 * peers)  # sums round
        return bool(peers > 1 and same.all() and self.local_power.any())


def report_on(
    grads: Column, held: Flags, seed: int, claims: Claims, extras: Extras | None, kernels: Kernels
) -> Tensor:
    """This rank's report, on the gradients' device."""
    own = kernels.survey(grads, seed)
    count, cells = len(held), claims.cells()
    more = None if extras is None else extras(grads)
    known = np.zeros(
        (count + _CLAIM_ROWS, _WIDTH + (0 if more is None else more.shape[1])), np.float32
    )
    known[:count, _HELD], known[count:, :_WIDTH] = held, np.reshape(cells, (-1, _WIDTH))
    if own.is_cpu:  # where NumPy's few operations cost a fraction of torch's
        known[:count, :_POWER] = rows = own.numpy()
        with np.errstate(over="ignore", invalid="ignore"):
            known[:count, _POWER] = np.square(rows[:, :SKETCH], dtype=np.float64).sum(axis=1)
        if more is not None:
            known[:count, _WIDTH:] = more.numpy()
    report = upload(known, own.device)
    if not own.is_cpu:
        report[:count, :_POWER] = own
        report[:count, _POWER] = own[:, :SKETCH].double().square_().sum(dim=1)
        if more is not None:
            report[:count, _WIDTH:] = more
    if claims.overflowed:
        report[int(held.argmax()), _SQUARES] = np.inf
    return report


@lru_cache(maxsize=4)
def _bits(hashed: int) -> list[int]:
    return [hashed >> bit & 1 for bit in range(_HASH_BITS)]


def clip_factor(squared_norm: float, max_norm: float) -> float:
    """As ``torch.nn.utils.clip_grad_norm_`` scales gradients. A ``max_norm`` of 0 means never."""
    return min(1.0, max_norm / (float(np.sqrt(squared_norm)) + 1e-6)) if max_norm else 1.0
