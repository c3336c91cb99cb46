"""The native CPU kernels: checks each call, then hands it to csrc/cpu as a job."""

import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from compressed_optim.kernels.interface import SKETCH, TILE, Kernels, Received
from compressed_optim.kernels.tables import Coefficients, Column, Slices
from compressed_optim.kernels.wire import BFLOAT16, FLOAT32, ONE_BIT, Format, Ints

F32, F16, BF16, BITS = torch.float32, torch.float16, torch.bfloat16, torch.uint8
MAX_COLUMNS = 6
_REPORTS = Format(header_bytes=0, word_bytes=4 * (SKETCH + 1), word_elements=TILE)
_JOB = struct.Struct(f"={11 + MAX_COLUMNS}Q")


class Operation(IntEnum):
    """In the order of Operation in csrc/cpu/job.h."""

    SURVEY = 0
    ADAMW = 1
    PACK_FLOAT = 2
    PACK_HALF = 3
    PACK_UPDATE = 4
    UNPACK = 5
    APPLY_UPDATE = 6
    PACK_VARIANCE = 7
    AVERAGE_VARIANCE = 8
    STORE_BFLOAT16 = 9
    STORE_FLOAT = 10
    COLLECT = 11


# Each operation's wire format, and the types of its columns.
_SIGNATURES = {
    Operation.ADAMW: (ONE_BIT, [F32, F32, F32, F32]),
    Operation.PACK_FLOAT: (ONE_BIT, [F32, F32]),
    Operation.PACK_HALF: (ONE_BIT, [F32, F16]),
    Operation.PACK_UPDATE: (ONE_BIT, [F32, F32, BF16, BITS, F32, F16]),
    Operation.UNPACK: (ONE_BIT, [F32]),
    Operation.APPLY_UPDATE: (ONE_BIT, [F32, BITS]),
    Operation.PACK_VARIANCE: (BFLOAT16, [F32, F32]),
    Operation.AVERAGE_VARIANCE: (BFLOAT16, []),
    Operation.STORE_BFLOAT16: (BFLOAT16, [BF16]),
    Operation.STORE_FLOAT: (FLOAT32, [F32]),
    Operation.COLLECT: (FLOAT32, [F32]),
}


class Job(NamedTuple):
    operation: Operation
    slices: Slices
    columns: Sequence[Column]
    table: Coefficients | None = None
    input: Tensor | None = None  # one message, or a row of them per peer
    output: Tensor | None = None
    rank: int = 0
    seed: int = 0

    def counts(self) -> tuple[int, ...]:
        """The fields of the C++ Job that come before its pointers."""
        shape = () if self.input is None else self.input.shape
        peers, stride = shape if len(shape) == 2 else (0, 0)
        threads, rows = torch.get_num_threads(), len(self.slices.rows)
        return self.operation, threads, rows, peers, stride, self.rank, self.seed


class _Tiles(NamedTuple):
    """Where the survey's tiles report, for one set of gradients."""

    key: tuple[bytes, bytes]
    slices: Slices
    first: Ints  # tile of each slice
    output: Tensor
    sums: NDArray[np.float32]  # the same memory

    @classmethod
    def plan(cls, key: tuple[bytes, bytes], slices: Slices) -> "_Tiles":
        sums = np.empty((slices.message_bytes // _REPORTS.word_bytes, SKETCH + 1), np.float32)
        first = slices.rows[:, 3] // _REPORTS.word_bytes
        return cls(key, slices, first, torch.from_numpy(sums), sums)


class CpuKernels(Kernels):
    _tiles: _Tiles | None = None

    def __init__(self, instruction_set: str, run: Callable[[str, bytes], None]) -> None:
        self.name = instruction_set
        self._native_run = run

    def survey(self, grad: Column, seed: int) -> Tensor:
        if grad.dtype is not F32 or not grad.on_cpu:
            _refuse("a column has the wrong type")
        key = grad.sizes.tobytes(), grad.held.tobytes()
        if self._tiles is None or self._tiles.key != key:
            self._tiles = _Tiles.plan(key, Slices.whole(grad.sizes, grad.held, _REPORTS))
        _, slices, first, output, sums = self._tiles
        self.execute(Job(Operation.SURVEY, slices, [grad], output=output, seed=seed & 0xFFFFFFFF))
        report = np.zeros((len(grad.sizes), SKETCH + 1), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            report[slices.tensor] = np.add.reduceat(sums.astype(np.float64), first)
        return torch.from_numpy(report)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_tiles": None}  # a copy must not write through our pointers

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

    def pack(
        self,
        slices: Slices,
        values: Column,
        residual: Column,
        out: Tensor,
        received: Received | None = None,
    ) -> None:
        operation = Operation.PACK_HALF if residual.dtype is F16 else Operation.PACK_FLOAT
        self._run(operation, slices, [values, residual], output=out, received=received)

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
        received: Received | None = None,
    ) -> None:
        columns = [grad, variance, denominator, update_bits, update_floats, residual]
        self._run(
            Operation.PACK_UPDATE,
            slices,
            columns,
            table,
            output=out,
            received=received,
            optional=update_floats,
        )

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
        columns = [param, update_bits]
        self._run(
            Operation.APPLY_UPDATE, slices, columns, table, input=message, optional=update_bits
        )

    def pack_variance(
        self, slices: Slices, table: Coefficients, grad: Column, variance: Column, out: Tensor
    ) -> None:
        self._run(
            Operation.PACK_VARIANCE, slices, [grad, variance], table, output=out, optional=grad
        )

    def average_variance(
        self, slices: Slices, table: Coefficients, messages: Tensor, out: Tensor
    ) -> None:
        self._run(
            Operation.AVERAGE_VARIANCE,
            slices,
            [],
            table,
            output=out,
            received=Received(messages, 0),
        )

    def collect(self, slices: Slices, values: Column, out: Tensor) -> None:
        self._run(Operation.COLLECT, slices, [values], output=out, optional=values)

    def store(self, slices: Slices, values: Column, message: Tensor) -> None:
        operation = Operation.STORE_BFLOAT16 if values.dtype is BF16 else Operation.STORE_FLOAT
        self._run(operation, slices, [values], input=message)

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
        received: Received | None = None,
        optional: Column | None = None,
    ) -> None:
        if not slices.needs:
            return
        wire, dtypes = _SIGNATURES[operation]
        if slices.wire is not wire:
            _refuse("the slices are for another wire format")
        if table is not None and len(table.rows) != len(slices.sizes):
            _refuse("the coefficients are for other tensors")
        for column, dtype in zip(columns, dtypes, strict=True):
            if column.dtype is not dtype or not column.on_cpu:
                _refuse("a column has the wrong type")
            if column.sizes is not slices.sizes and not np.array_equal(column.sizes, slices.sizes):
                _refuse("the slices are for tensors of other sizes")
            if column is not optional and not column.missing.isdisjoint(slices.needs):
                _refuse("a tensor is missing from a column that needs it")
        rank = 0
        if received is not None:
            input, rank = received
            if input.dim() != 2 or not 0 <= rank < input.size(0):
                _refuse("a rank has no message")
        for message in (input, output):
            if message is None:
                continue
            if not (message.dtype is BITS and message.is_cpu and message.is_contiguous()):
                _refuse("a message must be contiguous bytes")
            if min(message.size(-1), message.numel()) < slices.message_bytes:
                _refuse("a message is too short")
        self.execute(Job(operation, slices, columns, table, input, output, rank))


def _refuse(problem: str) -> NoReturn:
    raise ValueError(f"refused a kernel call: {problem}")
