"""What all ranks know of the gradients that the survey cannot read: float64 ones and lazy rows."""

import functools
import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compressed_optim.kernels.tables import Flags, upload
from compressed_optim.optim.parameters import Floats, Hyperparameters, indices
from compressed_optim.optim.share import Share

_DENSE, _SPARSE, _ROWS, _ARITHMETIC, _NORM, _WIDTH = range(6)


class Rows(NamedTuple):
    """A sparse gradient."""

    listed: Tensor  # ascending, and each only once
    values: Tensor  # a row for each


Gradients = dict[int, Tensor | Rows]


class Census:
    """Arrays are by tensor. They may be read once the host has waited for the device."""

    def __init__(self, share: Share, own: Gradients, hyper: Hyperparameters) -> None:
        self._share, self._own, self._hyper = share, own, hyper
        self._parts: list[tuple[list[int], Tensor]] = []

    def ask(self, chosen: Flags, *, wait: bool) -> None:
        """Tell all ranks about these tensors. All must choose the same."""
        if not (numbers := indices(chosen)):
            return
        share = self._share
        known = np.zeros((len(numbers), _WIDTH))
        known[:, _ARITHMETIC] = zlib.crc32(np.array(self._hyper).tobytes(), _build(share.device))
        norms = [torch.zeros((), dtype=torch.float64, device=share.device)] * len(numbers)
        for row, number in enumerate(numbers):
            if (grad := self._own.get(number)) is None:
                continue
            if isinstance(grad, Rows):
                known[row, [_SPARSE, _ROWS]] = 1, len(grad.listed)
                grad = grad.values
            else:
                known[row, _DENSE] = 1
            norms[row] = torch.linalg.vector_norm(grad, dtype=torch.float64)
        report = upload(known, share.device)
        report[:, _NORM] = torch.stack(norms)
        reports = report.new_empty(share.peers.world_size, *report.shape)
        share.peers.all_gather(reports, report).wait()
        self._parts.append((numbers, reports.to("cpu", non_blocking=not wait)))

    def read(self) -> "Findings":
        share = self._share
        table = np.zeros((share.peers.world_size, len(share.sizes), _WIDTH))
        for numbers, reports in self._parts:
            table[:, numbers] = reports.numpy()
        with np.errstate(over="ignore"):
            squares = (table[:, :, _NORM] ** 2).sum(axis=0)
        limits = np.where(share.parameters.doubles, *(np.finfo(t).max for t in "df"))
        return Findings(
            dense=np.asarray(table[:, :, _DENSE].any(axis=0)),
            sparse=np.asarray(table[:, :, _SPARSE].any(axis=0)),
            rows=table[:, :, _ROWS].T.astype(np.int64).tolist(),
            squares=squares,
            finite=squares <= limits / share.peers.world_size,
            same_arithmetic=bool((table[:, :, _ARITHMETIC] == table[0, :, _ARITHMETIC]).all()),
        )


class Findings(NamedTuple):
    """By tensor, and the same on all ranks."""

    dense: Flags  # on any rank
    sparse: Flags
    rows: list[list[int]]  # how many each rank lists
    squares: Floats  # the sum over ranks of |g|^2
    finite: Flags  # and so is the square of the ranks' sum
    same_arithmetic: bool  # torch's own operations give all ranks the same bits


@functools.cache
def _build(device: torch.device) -> int:
    """A hash of what decides how torch rounds."""
    processor = torch.backends.cpu.get_cpu_capability()
    if device.type == "cuda":
        processor = torch.cuda.get_device_name(device)
    return zlib.crc32(f"{torch.__version__} {torch.__config__.show()} {processor}".encode())
