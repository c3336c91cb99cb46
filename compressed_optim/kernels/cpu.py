"""The native CPU kernels: hands each job to csrc/cpu."""

import struct
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from compressed_optim.kernels.interface import SKETCH
from compressed_optim.kernels.jobs import Job
from compressed_optim.kernels.native import MAX_LISTS, REPORTS, NativeKernels
from compressed_optim.kernels.tables import TensorList

_JOB = struct.Struct(f"={13 + MAX_LISTS}Q")


def counts(job: Job) -> tuple[int, ...]:
    """The fields of the Job in csrc/cpu/job.h that come before its pointers."""
    threads, slices = torch.get_num_threads(), len(job.slices.rows)
    return job.operation, threads, slices, *job.senders, job.seed


def narrow(job: Job) -> tuple[TensorList | None, TensorList | None]:
    """The tensor lists of that Job's ``gradients`` and ``mirror``."""
    for each in job.lists:
        if each.mixed:
            return each, job.mirror
    return None, job.mirror


class CpuKernels(NativeKernels):
    device = torch.device("cpu")

    def __init__(self, instruction_set: str, run: Callable[[str, bytes], None]) -> None:
        self.name = instruction_set
        self._native_run = run

    def execute(self, job: Job) -> None:
        gradients, mirror = narrow(job)
        argument = _JOB.pack(
            *counts(job),
            job.slices.address,
            0 if job.table is None else job.table.address,
            0 if job.input is None else job.input.data_ptr(),
            0 if job.output is None else job.output.data_ptr(),
            0 if gradients is None else gradients.entries.ctypes.data,
            0 if mirror is None else mirror.entries.ctypes.data,
            *[each.address for each in job.lists],
            *[0] * (MAX_LISTS - len(job.lists)),
        )
        self._native_run(self.name, argument)

    def _statistics(self, job: Job) -> Tensor:
        tiles = job.slices
        sums = np.empty((tiles.message_bytes // REPORTS.word_bytes, SKETCH + 1), np.float32)
        self.execute(job._replace(output=torch.from_numpy(sums)))
        report = np.zeros((len(tiles.sizes), SKETCH + 1), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            report[tiles.tensor] = np.add.reduceat(sums, tiles.units.first[:-1], dtype=np.float64)
        return torch.from_numpy(report)
