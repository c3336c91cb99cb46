"""The first pass of every step: one small all-reduce that tells all ranks about the gradients.

Whatever decides which collectives follow is computed from its result, so all ranks agree.
"""

from dataclasses import dataclass

import numpy as np
import torch

from compressed_optim.comm.transport import Transport
from compressed_optim.kernels.interface import SKETCH, Kernels
from compressed_optim.kernels.tables import Column, Flags
from compressed_optim.optim.parameters import Floats

_WIDTH = SKETCH + 3


@dataclass(frozen=True)
class Survey:
    """Arrays are by tensor."""

    same_settings: bool
    present: Flags  # on any rank
    finite: Flags
    sum_of_squares: Floats  # mean over ranks of |g|^2
    local_power: Floats  # mean over ranks of |sketch(g)|^2
    mean_power: Floats  # |sketch(mean g)|^2, which estimates |mean g|^2

    def ranks_look_identical(self, world_size: int) -> bool:
        """Whether several ranks had the same gradients, and those were not zero."""
        same = self.local_power <= self.mean_power * (1 + 1e-6 * world_size)  # sums round
        return bool(world_size > 1 and same.all() and self.local_power.any())


def take_survey(
    grads: Column, step: int, settings: int, kernels: Kernels, transport: Transport
) -> Survey:
    """``settings`` is a hash of what must be the same on all ranks."""
    own = kernels.survey(grads, step).cpu().numpy()
    report = np.empty((len(own) + 1, _WIDTH), np.float32)
    report[-1] = bits = [settings >> bit & 1 for bit in range(_WIDTH)]
    with np.errstate(over="ignore", invalid="ignore"):
        report[:-1, : SKETCH + 1] = own
        report[:-1, SKETCH + 1] = _power(own)
        report[:-1, SKETCH + 2] = grads.held
        if grads.on_cpu:
            transport.all_reduce(torch.from_numpy(report)).wait()
        else:
            transport.all_reduce(shared := torch.from_numpy(report).to(grads.device)).wait()
            report = shared.cpu().numpy()
        means = report.astype(np.float64) / transport.world_size
        mean = means[:-1]
        return Survey(
            # A bit that differs on any rank has a mean that no rank holds.
            same_settings=means[-1].tolist() == bits,
            present=mean[:, SKETCH + 2] > 0,
            finite=np.asarray(np.isfinite(mean).all(axis=1)),
            sum_of_squares=mean[:, SKETCH],
            local_power=mean[:, SKETCH + 1],
            mean_power=_power(mean),
        )


def clip_factor(squared_norm: float, max_norm: float) -> float:
    """As ``torch.nn.utils.clip_grad_norm_`` scales gradients. A ``max_norm`` of 0 means never."""
    return min(1.0, max_norm / (float(np.sqrt(squared_norm)) + 1e-6)) if max_norm else 1.0


def _power(report: np.ndarray) -> Floats:
    power: Floats = (report[:, :SKETCH].astype(np.float64) ** 2).sum(axis=1)
    return power
