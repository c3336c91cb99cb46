"""The native CPU kernels: checks each call, then hands it to csrc/cpu as a job."""

import functools
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compressed_optim.kernels.interface import SKETCH, TILE, Kernels
from compressed_optim.kernels.tables import Coefficients, Column, Slices
from compressed_optim.kernels.wire import BFLOAT16, ONE_BIT, Format, Ints

F32, F16, BF16, BITS = torch.float32, torch.float16, torch.bfloat16, torch.uint8
CPU = torch.device("cpu")
MAX_COLUMNS = 6
_REPORTS = Format(header_bytes=0, word_bytes=4 * (SKETCH + 1), word_elements=TILE)
_JOB = struct.Struct(f"={10 + MAX_COLUMNS}Q")


class Operation(IntEnum):
    """In the order of Operation in csrc/cpu/job.h."""

    SURVEY = 0
    ADAMW = 1
    PACK_FLOAT = 2
    PACK_HALF = 3
    PACK_UPDATE = 4
    REPACK_FLOAT = 5
    REPACK_HALF = 6
    UNPACK = 7
    APPLY_UPDATE = 8
    PACK_VARIANCE = 9
    AVERAGE_VARIANCE = 10
    STORE_DENOMINATOR = 11


# Each operation's wire format, and the types of its columns.
_SIGNATURES = {
    Operation.ADAMW: (ONE_BIT, [F32, F32, F32, F32]),
    Operation.PACK_FLOAT: (ONE_BIT, [F32, F32]),
    Operation.PACK_HALF: (ONE_BIT, [F32, F16]),
    Operation.PACK_UPDATE: (ONE_BIT, [F32, F32, BF16, BITS, F32, F16]),
    Operation.REPACK_FLOAT: (ONE_BIT, [F32]),
    Operation.REPACK_HALF: (ONE_BIT, [F16]),
    Operation.UNPACK: (ONE_BIT, [F32]),
    Operation.APPLY_UPDATE: (ONE_BIT, [F32, BITS]),
    Operation.PACK_VARIANCE: (BFLOAT16, [F32, F32]),
    Operation.AVERAGE_VARIANCE: (BFLOAT16, []),
    Operation.STORE_DENOMINATOR: (BFLOAT16, [BF16]),
}


class Job(NamedTuple):
    operation: Operation
    slices: Slices
    columns: Sequence[Column]
    table: Coefficients | None = None
    input: Tensor | None = None  # one message, or a row of them per peer
    output: Tensor | None = None
    seed: int = 0

    def counts(self) -> tuple[int, ...]:
        """The fields of the C++ Job that come before its pointers."""
        *peers, stride = (0,) if self.input is None else self.input.shape
        threads = torch.get_num_threads()
        return self.operation, threads, len(self.slices.rows), sum(peers), stride, self.seed


class CpuKernels(Kernels):
    def __init__(self, instruction_set: str, run: Callable[[str, bytes], None]) -> None:
        self.name = instruction_set
        self._native_run = run

    def survey(self, grad: Column, seed: int) -> Tensor:
        _require(grad.dtype is F32 and grad.device == CPU, "a column has the wrong type")
        slices, first_tile = _survey_plan(grad.sizes.tobytes(), grad.held.tobytes())
        sums = np.empty((slices.message_bytes // _REPORTS.word_bytes, SKETCH + 1), np.float32)
        output = torch.from_numpy(sums)
        self.execute(Job(Operation.SURVEY, slices, [grad], output=output, seed=seed & 0xFFFFFFFF))
        report = np.zeros((len(grad.sizes), SKETCH + 1), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            report[slices.tensor] = np.add.reduceat(sums, first_tile, dtype=np.float64)
        return torch.from_numpy(report)

    def adamw(
        self,
        slices: Slices,
        table: Coefficients,
        param: Column,
        grad: Column,
        momentum: Column,
        variance: Column,
    ) -> None:
        self._run(Operation.ADAMW, slices, [param, grad, momentum, variance], table)

    def pack(self, slices: Slices, values: Column, residual: Column, out: Tensor) -> None:
        operation = Operation.PACK_HALF if residual.dtype is F16 else Operation.PACK_FLOAT
        self._run(operation, slices, [values, residual], output=out)

    def pack_update(
        self,
        slices: Slices,
        table: Coefficients,
        grad: Column,
        variance: Column,
        denominator: Column,
        update_bits: Column,
        update_floats: Column,
        residual: Column,
        out: Tensor,
    ) -> None:
        columns = [grad, variance, denominator, update_bits, update_floats, residual]
        self._run(Operation.PACK_UPDATE, slices, columns, table, output=out, optional=update_floats)

    def repack(self, slices: Slices, residual: Column, received: Tensor, out: Tensor) -> None:
        _require(received.dim() == 2, "there must be a row for each peer")
        operation = Operation.REPACK_HALF if residual.dtype is F16 else Operation.REPACK_FLOAT
        self._run(operation, slices, [residual], input=received, output=out)

    def unpack(self, slices: Slices, values: Column, message: Tensor) -> None:
        self._run(Operation.UNPACK, slices, [values], input=message)

    def apply_update(
        self,
        slices: Slices,
        table: Coefficients,
        param: Column,
        update_bits: Column,
        message: Tensor,
    ) -> None:
        self._run(Operation.APPLY_UPDATE, slices, [param, update_bits], table, input=message)

    def pack_variance(
        self, slices: Slices, table: Coefficients, grad: Column, variance: Column, out: Tensor
    ) -> None:
        self._run(
            Operation.PACK_VARIANCE, slices, [grad, variance], table, output=out, optional=grad
        )

    def average_variance(
        self, slices: Slices, table: Coefficients, received: Tensor, out: Tensor
    ) -> None:
        _require(received.dim() == 2, "there must be a row for each peer")
        self._run(Operation.AVERAGE_VARIANCE, slices, [], table, input=received, output=out)

    def store_denominator(self, slices: Slices, denominator: Column, message: Tensor) -> None:
        self._run(Operation.STORE_DENOMINATOR, slices, [denominator], input=message)

    def execute(self, job: Job) -> None:
        """Run a job that has been checked."""
        pointers = [
            job.slices.address,
            0 if job.table is None else job.table.address,
            0 if job.input is None else job.input.data_ptr(),
            0 if job.output is None else job.output.data_ptr(),
            *(column.address for column in job.columns),
            *[0] * (MAX_COLUMNS - len(job.columns)),
        ]
        self._native_run(self.name, _JOB.pack(*job.counts(), *pointers))

    def _run(
        self,
        operation: Operation,
        slices: Slices,
        columns: list[Column],
        table: Coefficients | None = None,
        *,
        input: Tensor | None = None,
        output: Tensor | None = None,
        optional: Column | None = None,
    ) -> None:
        if not slices.needs:
            return
        wire, dtypes = _SIGNATURES[operation]
        _require(slices.wire is wire, "the slices are for another wire format")
        _require(table is None or len(table) == len(slices.sizes), "coefficients are missing")
        for column, dtype in zip(columns, dtypes, strict=True):
            _require(column.dtype is dtype and column.device == CPU, "a column has the wrong type")
            _require(
                column.sizes is slices.sizes or np.array_equal(column.sizes, slices.sizes),
                "the slices are for tensors of other sizes",
            )
            _require(
                column is optional or column.missing.isdisjoint(slices.needs),
                "a tensor is missing from a column that needs it",
            )
        for message in (input, output):
            if message is not None:
                _require(
                    message.dtype is BITS and message.is_cpu and message.is_contiguous(),
                    "a message must be contiguous bytes",
                )
                shape = message.shape
                _require(all(shape) and shape[-1] >= slices.message_bytes, "a message is too short")
        self.execute(Job(operation, slices, columns, table, input, output))


@functools.lru_cache(maxsize=16)
def _survey_plan(sizes: bytes, held: bytes) -> tuple[Slices, Ints]:
    """Where each tensor's tiles report, and the number of its first tile."""
    slices = Slices.whole(np.frombuffer(sizes, np.int64), np.frombuffer(held, np.bool_), _REPORTS)
    return slices, slices.rows[:, 3] // _REPORTS.word_bytes


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(f"refused a kernel call: {problem}")
