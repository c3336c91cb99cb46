"""The first pass of every step: one small all-reduce that tells all ranks about the gradients.

Whatever decides which collectives follow is computed from its result, so all ranks agree. Reading
that result is the one place where a step waits for a GPU.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compressed_optim.kernels.interface import SKETCH, Kernels
from compressed_optim.kernels.tables import Column, Flags, upload
from compressed_optim.kernels.wire import Ints
from compressed_optim.optim.parameters import Floats

# A report has a row per tensor, which starts with its sketch, and then a row of claims.
_SQUARES, _POWER, _HELD, _WIDTH = range(SKETCH, SKETCH + 4)

Extras = Callable[[Column], Tensor]  # given the gradients, more floats for each tensor's row


class Claims(NamedTuple):
    """What a rank tells the others about itself."""

    settings: int  # a hash of what must be the same on all ranks
    lacks_state: bool
    has_saved: bool  # since the last survey
    overflowed: bool = False  # says a loss scaler, though the gradients may have been changed since

    def row(self) -> list[int]:
        bits = [self.settings >> bit & 1 for bit in range(_WIDTH - 2)]
        return [self.lacks_state, self.has_saved, *bits]


@dataclass(slots=True)
class Survey:
    """Arrays are by tensor."""

    # Of whole tensors, and the same on all ranks:
    same_settings: bool
    lacks_state: bool  # on any rank
    only_some_saved: bool
    stepping: Flags  # has a gradient on any rank
    finite: Flags
    squared_norm: float  # of the mean gradient, estimated
    mean_squared_norm: float  # the mean over peers of that of their own
    extras: Floats  # means over peers, for each share of each tensor
    # Of this rank's share, and the same on its peers:
    present: Flags
    sum_of_squares: Floats  # mean over peers of |g|^2
    local_power: Floats  # mean over peers of |sketch(g)|^2
    mean_power: Floats  # |sketch(mean g)|^2, which estimates |mean g|^2

    @classmethod
    def read(cls, sums: Tensor, share: int, peers: int, claims: Claims, sizes: Ints) -> "Survey":
        """``sums`` holds, for each share, the sum of its peers' reports."""
        with np.errstate(over="ignore", invalid="ignore"):
            means = sums.cpu().numpy().astype(np.float64) / peers
            rows = means[:, :-1, :_WIDTH]
            lacking, saved, *bits = means[:, -1, :_WIDTH].T.tolist()  # each by share
            power = (rows[:, :, :SKETCH] ** 2).sum(axis=2)
            stepping = np.asarray(rows[:, :, _HELD].any(axis=0))
            return cls(
                # A bit that differs on any rank has a mean that no rank holds.
                same_settings=bits == [[bit] * len(means) for bit in claims.row()[2:]],
                lacks_state=any(lacking),
                only_some_saved=0 < sum(saved) < len(saved),
                stepping=stepping,
                finite=np.asarray(np.isfinite(rows).all(axis=(0, 2))),
                squared_norm=float(power.sum()),
                mean_squared_norm=float(rows[:, :, _SQUARES].sum()),
                extras=means[:, :-1, _WIDTH:],
                present=stepping & (sizes > 0),
                sum_of_squares=rows[share, :, _SQUARES],
                local_power=rows[share, :, _POWER],
                mean_power=power[share],
            )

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
    known = np.zeros((len(held) + 1, _WIDTH), np.float32)
    known[:-1, _HELD], known[-1] = held, claims.row()
    if own.is_cpu:  # where NumPy's few operations cost a fraction of torch's
        known[:-1, :_POWER] = rows = own.numpy()
        with np.errstate(over="ignore", invalid="ignore"):
            known[:-1, _POWER] = np.square(rows[:, :SKETCH], dtype=np.float64).sum(axis=1)
    report = upload(known, own.device)
    if not own.is_cpu:
        report[:-1, :_POWER] = own
        report[:-1, _POWER] = own[:, :SKETCH].double().square_().sum(dim=1)
    if claims.overflowed:
        report[int(held.argmax()), _SQUARES] = np.inf
    if extras is None:
        return report
    return torch.cat([report, torch.nn.functional.pad(extras(grads), (0, 0, 0, 1))], dim=1)


def clip_factor(squared_norm: float, max_norm: float) -> float:
    """As ``torch.nn.utils.clip_grad_norm_`` scales gradients. A ``max_norm`` of 0 means never."""
    return min(1.0, max_norm / (float(np.sqrt(squared_norm)) + 1e-6)) if max_norm else 1.0
