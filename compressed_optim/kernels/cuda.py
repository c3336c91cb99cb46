"""The CUDA kernels: queues each job on torch's current stream, and never waits for the GPU."""

import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from compressed_optim.kernels import driver
from compressed_optim.kernels.interface import SKETCH
from compressed_optim.kernels.jobs import Job, Operation
from compressed_optim.kernels.native import MAX_LISTS, REPORTS, NativeKernels
from compressed_optim.kernels.tables import Coefficients, Slices, Table, TensorList, upload

T = TypeVar("T", bound=Table)

WARPS, THREADS = 4, 128  # in a thread block; see csrc/cuda/job.h
KERNELS = {operation: operation.name.lower() for operation in Operation}
STATISTICS_TOTALS = "statistics_totals"
_JOB = struct.Struct(f"={13 + MAX_LISTS}Q")


class CudaKernels(NativeKernels):
    name = "cuda"

    def __init__(self, device: torch.device) -> None:
        """Raises ``CudaError`` if the kernels cannot be compiled and loaded."""
        self._ordinal = torch.cuda.current_device() if device.index is None else device.index
        self.device = torch.device(device.type, self._ordinal)
        driver.load(self._ordinal)

    def execute(self, job: Job) -> None:
        units = job.slices.units.total
        blocks = units if job.slices.wire is REPORTS else -(-units // WARPS)
        self._launch(KERNELS[job.operation], blocks, job)

    def _statistics(self, job: Job) -> Tensor:
        tiles = job.slices
        if tiles.needs:
            reports = torch.empty(tiles.message_bytes, dtype=torch.uint8, device=self.device)
            self.execute(job._replace(output=reports))
        totals = torch.zeros(len(tiles.sizes), SKETCH + 1, dtype=torch.float32, device=self.device)
        if tiles.needs:
            blocks = -(-len(tiles.rows) * (SKETCH + 1) // WARPS)
            job = Job(Operation.STATISTICS, tiles, [], message=reports, output=totals)
            self._launch(STATISTICS_TOTALS, blocks, job)
        return totals

    def _launch(self, name: str, blocks: int, job: Job) -> None:
        # What torch's own compiler calls. torch.cuda.current_stream() costs as much as a launch.
        stream = torch._C._cuda_getCurrentRawStream(self._ordinal)
        place, slices = (self._ordinal, stream), job.slices
        rows = self._address(slices, _with_first_units, place)
        argument = _JOB.pack(
            len(slices.rows),
            slices.units.total,
            slices.units.nbytes,
            *job.senders,
            job.seed,
            rows,
            rows + slices.rows.nbytes,
            0 if job.table is None else self._address(job.table, _rows, place),
            0 if job.input is None else job.input.data_ptr(),
            0 if job.output is None else job.output.data_ptr(),
            0 if job.mirror is None else self._address(job.mirror, _entries, place),
            *[self._address(each, _entries, place) for each in job.lists],
            *[0] * (MAX_LISTS - len(job.lists)),
        )
        driver.load(self._ordinal).launch(name, blocks, THREADS, stream, argument)

    def _address(self, table: T, lay_out: Callable[[T], NDArray[Any]], place: object) -> int:
        """Each stream has its own copy of a table.

        So the copy is complete before a kernel reads it, and torch's allocator, which reuses
        memory in stream order, keeps it until the last such kernel has run.
        """
        if (copy := table.uploads.get(place)) is None:
            if isinstance(table, Coefficients):  # which differ in every step
                memory = upload(lay_out(table), self.device)
            else:
                memory = _uploaded(lay_out(table).tobytes(), self.device, place)
            copy = table.uploads.setdefault(place, (memory.data_ptr(), memory))
        return copy[0]


@lru_cache(maxsize=64)
def _uploaded(contents: bytes, device: torch.device, place: object) -> Tensor:
    """Each step lists its gradients and parameters anew, and they are mostly where they were."""
    return upload(np.frombuffer(bytearray(contents), np.uint8), device)


def _rows(table: Table) -> NDArray[Any]:
    return table.rows


def _with_first_units(slices: Slices) -> NDArray[np.int64]:
    return np.concatenate([slices.rows.ravel(), slices.units.first])


def _entries(tensors: TensorList) -> NDArray[np.int64]:
    return tensors.entries
