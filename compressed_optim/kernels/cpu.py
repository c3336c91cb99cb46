"""The native CPU kernels: hands each job to csrc/cpu."""

import struct
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from compressed_optim.kernels.interface import SKETCH
from compressed_optim.kernels.native import MAX_COLUMNS, REPORTS, Job, NativeKernels
from compressed_optim.kernels.tables import Column

_JOB = struct.Struct(f"={13 + MAX_COLUMNS}Q")


def counts(job: Job) -> tuple[int, ...]:
    """The fields of the Job in csrc/cpu/job.h that come before its pointers."""
    return job.operation, torch.get_num_threads(), len(job.slices.rows), *job.exchange()


def narrow(job: Job) -> tuple[Column | None, Column | None]:
    """The columns of that Job's ``gradients`` and ``mirror``."""
    for column in job.columns:
        if column.mixed:
            return column, job.mirror
    return None, job.mirror


class CpuKernels(NativeKernels):
    device = torch.device("cpu")

    def __init__(self, instruction_set: str, run: Callable[[str, bytes], None]) -> None:
        self.name = instruction_set
        self._native_run = run

    def execute(self, job: Job) -> None:
        pointers = [
            job.slices.address,
            0 if job.table is None else job.table.address,
            *job.messages(),
            *(0 if column is None else column.entries.ctypes.data for column in narrow(job)),
            *(column.address for column in job.columns),
            *[0] * (MAX_COLUMNS - len(job.columns)),
        ]
        self._native_run(self.name, _JOB.pack(*counts(job), *pointers))

    def _survey(self, job: Job) -> Tensor:
        tiles = job.slices
        sums = np.empty((tiles.message_bytes // REPORTS.word_bytes, SKETCH + 1), np.float32)
        self.execute(job._replace(output=torch.from_numpy(sums)))
        first = tiles.rows[:, 3] // REPORTS.word_bytes
        report = np.zeros((len(tiles.sizes), SKETCH + 1), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            report[tiles.tensor] = np.add.reduceat(sums.astype(np.float64), first)
        return torch.from_numpy(report)
