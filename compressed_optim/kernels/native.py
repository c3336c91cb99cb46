"""What the native back ends share: each call is checked, and becomes a job for them to execute.

A new operation needs a member of ``Operation``, a signature and a method here, a function in
csrc/cpu/kernels.h (listed in job.h and run.h), and a kernel of its name in csrc/cuda/kernels.cu.
"""

from abc import abstractmethod
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache, reduce
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from compressed_optim.kernels.interface import SKETCH, TILE, Kernels, Received
from compressed_optim.kernels.tables import Coefficients, Slices, TensorList
from compressed_optim.kernels.wire import BFLOAT16, FLOAT32, ONE_BIT, Format

F32, F16, BF16, BITS = torch.float32, torch.float16, torch.bfloat16, torch.uint8
MAX_LISTS = 6
# The statistics of each tile.
REPORTS = Format(header_bytes=0, word_bytes=4 * (SKETCH + 1), word_elements=TILE)


class Operation(IntEnum):
    """In the order of Operation in csrc/cpu/job.h."""

    STATISTICS = 0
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
    ADAMW_STATISTICS = 12
    UPDATE_STATISTICS = 13
    LOCAL_STEP = 14
    PACK_PSEUDO_GRADIENT = 15
    FOLLOW = 16
    REFLECT = 17
    AVERAGE = 18
    STORE_BITS = 19
    FIND_NONZERO = 20


class _Slot(NamedTuple):
    """What an operation asks of one of its tensor lists."""

    dtype: torch.dtype
    optional: bool = False  # tensors may be missing
    gradient: bool = False  # tensors may have any type in grad_dtypes
    mirrored: bool = False  # the list may have a mirror


_FLOATS, _HALVES, _BFLOATS, _BITS = map(_Slot, (F32, F16, BF16, BITS))
_SOME_FLOATS, _SOME_BITS = _Slot(F32, optional=True), _Slot(BITS, optional=True)
_GRADS, _SOME_GRADS = _Slot(F32, gradient=True), _Slot(F32, optional=True, gradient=True)
_PARAMS = _Slot(F32, mirrored=True)

# Each operation's wire format, and its tensor lists.
_SIGNATURES = {
    Operation.ADAMW: (ONE_BIT, [_PARAMS, _GRADS, _FLOATS, _FLOATS, _SOME_FLOATS]),
    Operation.PACK_FLOAT: (ONE_BIT, [_GRADS, _FLOATS]),
    Operation.PACK_HALF: (ONE_BIT, [_GRADS, _HALVES]),
    Operation.PACK_UPDATE: (ONE_BIT, [_GRADS, _FLOATS, _BFLOATS, _BITS, _SOME_FLOATS, _HALVES]),
    Operation.UNPACK: (ONE_BIT, [_FLOATS]),
    Operation.APPLY_UPDATE: (ONE_BIT, [_PARAMS, _SOME_BITS, _SOME_BITS]),
    Operation.FIND_NONZERO: (ONE_BIT, [_SOME_GRADS, _SOME_FLOATS, _BITS]),
    Operation.PACK_VARIANCE: (BFLOAT16, [_SOME_GRADS, _FLOATS]),
    Operation.AVERAGE_VARIANCE: (BFLOAT16, []),
    Operation.STORE_BFLOAT16: (BFLOAT16, [_BFLOATS]),
    Operation.STORE_FLOAT: (FLOAT32, [_FLOATS]),
    Operation.STORE_BITS: (ONE_BIT, [_BITS]),
    Operation.COLLECT: (FLOAT32, [_SOME_GRADS]),
    Operation.STATISTICS: (REPORTS, [_GRADS]),
    Operation.ADAMW_STATISTICS: (REPORTS, [_FLOATS, _GRADS, _FLOATS, _FLOATS]),
    Operation.UPDATE_STATISTICS: (REPORTS, [_GRADS, _FLOATS, _BFLOATS]),
    Operation.LOCAL_STEP: (ONE_BIT, [_PARAMS, _GRADS, _FLOATS, _BFLOATS, _FLOATS]),
    Operation.PACK_PSEUDO_GRADIENT: (ONE_BIT, [_FLOATS, _FLOATS, _HALVES]),
    Operation.AVERAGE: (ONE_BIT, [_HALVES]),
    Operation.FOLLOW: (ONE_BIT, [_PARAMS]),
    Operation.REFLECT: (ONE_BIT, [_PARAMS]),
}
_STORES = {BF16: Operation.STORE_BFLOAT16, BITS: Operation.STORE_BITS}


class Job(NamedTuple):
    operation: Operation
    slices: Slices
    lists: Sequence[TensorList]
    table: Coefficients | None = None
    input: Tensor | None = None  # one message, or a row of them per replica
    output: Tensor | None = None
    # As in either C++ Job:
    replicas: int = 0
    stride: int = 0
    rank: int = 0
    seed: int = 0

    @property
    def mirror(self) -> TensorList | None:
        return self.lists[0].mirror if self.lists else None


class NativeKernels(Kernels):
    device: torch.device

    @abstractmethod
    def execute(self, job: Job) -> None:
        """Run a job that has been checked."""

    @abstractmethod
    def _statistics(self, job: Job) -> Tensor:
        """Run a job whose slices place their tiles' reports back to back, and add those up."""

    def statistics(self, grad: TensorList, seed: int) -> Tensor:
        return self._run_statistics(Operation.STATISTICS, [grad], None, seed)

    def adamw_statistics(
        self,
        table: Coefficients,
        param: TensorList,
        grad: TensorList,
        momentum: TensorList,
        variance: TensorList,
        seed: int,
    ) -> Tensor:
        lists = [param, grad, momentum, variance]
        return self._run_statistics(Operation.ADAMW_STATISTICS, lists, table, seed)

    def update_statistics(
        self,
        table: Coefficients,
        grad: TensorList,
        variance: TensorList,
        denominator: TensorList,
        seed: int,
    ) -> Tensor:
        return self._run_statistics(
            Operation.UPDATE_STATISTICS, [grad, variance, denominator], table, seed
        )

    def adamw(
        self,
        slices: Slices,
        table: Coefficients,
        param: TensorList,
        grad: TensorList,
        momentum: TensorList,
        variance: TensorList,
        maximum: TensorList,
    ) -> None:
        self._run(Operation.ADAMW, slices, [param, grad, momentum, variance, maximum], table)

    def pack(
        self,
        slices: Slices,
        values: TensorList,
        residual: TensorList,
        out: Tensor,
        received: Received | None = None,
    ) -> None:
        operation = Operation.PACK_HALF if residual.dtype is F16 else Operation.PACK_FLOAT
        self._run(operation, slices, [values, residual], output=out, received=received)

    def pack_update(
        self,
        slices: Slices,
        table: Coefficients,
        grad: TensorList,
        variance: TensorList,
        denominator: TensorList,
        update_bits: TensorList,
        update_floats: TensorList,
        residual: TensorList,
        out: Tensor,
        received: Received | None = None,
    ) -> None:
        lists = [grad, variance, denominator, update_bits, update_floats, residual]
        self._run(Operation.PACK_UPDATE, slices, lists, table, output=out, received=received)

    def local_step(
        self,
        slices: Slices,
        table: Coefficients,
        param: TensorList,
        grad: TensorList,
        variance: TensorList,
        denominator: TensorList,
        update: TensorList,
    ) -> None:
        self._run(Operation.LOCAL_STEP, slices, [param, grad, variance, denominator, update], table)

    def pack_pseudo_gradient(
        self,
        slices: Slices,
        table: Coefficients,
        param: TensorList,
        anchor: TensorList,
        residual: TensorList,
        out: Tensor,
        received: Received | None = None,
    ) -> None:
        lists = [param, anchor, residual]
        self._run(
            Operation.PACK_PSEUDO_GRADIENT, slices, lists, table, output=out, received=received
        )

    def average(
        self, slices: Slices, residual: TensorList, out: Tensor, received: Received
    ) -> None:
        self._run(Operation.AVERAGE, slices, [residual], output=out, received=received)

    def unpack(self, slices: Slices, values: TensorList, message: Tensor) -> None:
        self._run(Operation.UNPACK, slices, [values], input=message)

    def apply_update(
        self,
        slices: Slices,
        table: Coefficients,
        param: TensorList,
        update_bits: TensorList,
        message: Tensor,
        mask: TensorList | None = None,
    ) -> None:
        lists = [param, update_bits] if mask is None else [param, update_bits, mask]
        self._run(Operation.APPLY_UPDATE, slices, lists, table, input=message)

    def find_nonzero(
        self, slices: Slices, grad: TensorList, variance: TensorList, mask: TensorList, out: Tensor
    ) -> None:
        self._run(Operation.FIND_NONZERO, slices, [grad, variance, mask], output=out)

    def pack_variance(
        self,
        slices: Slices,
        table: Coefficients,
        grad: TensorList,
        variance: TensorList,
        out: Tensor,
    ) -> None:
        self._run(Operation.PACK_VARIANCE, slices, [grad, variance], table, output=out)

    def average_variance(
        self, slices: Slices, table: Coefficients, messages: Tensor, out: Tensor
    ) -> None:
        received = Received(messages, 0)
        self._run(Operation.AVERAGE_VARIANCE, slices, [], table, output=out, received=received)

    def collect(
        self, slices: Slices, values: TensorList, out: Tensor, table: Coefficients | None = None
    ) -> None:
        self._run(Operation.COLLECT, slices, [values], table, output=out)

    def follow(self, slices: Slices, param: TensorList) -> None:
        self._run(Operation.FOLLOW, slices, [param])

    def reflect(self, slices: Slices, param: TensorList) -> None:
        self._run(Operation.REFLECT, slices, [param])

    def store(self, slices: Slices, values: TensorList, message: Tensor) -> None:
        operation = _STORES.get(values.dtype, Operation.STORE_FLOAT)
        self._run(operation, slices, [values], input=message)

    def _run(
        self,
        operation: Operation,
        slices: Slices,
        lists: list[TensorList],
        table: Coefficients | None = None,
        *,
        input: Tensor | None = None,
        output: Tensor | None = None,
        received: Received | None = None,
    ) -> None:
        if not slices.needs:
            return
        self._check(operation, slices, lists, table)
        replicas = stride = rank = 0
        if received is not None:
            input, rank = received
            replicas, stride = self._checked_shape(input, slices, 2)
            if not 0 <= rank < replicas:
                _refuse("a rank has no message")
        elif input is not None:
            self._checked_shape(input, slices, 1)
        if output is not None:
            self._checked_shape(output, slices, 1)
        self.execute(Job(operation, slices, lists, table, input, output, replicas, stride, rank))

    def _run_statistics(
        self, operation: Operation, lists: list[TensorList], table: Coefficients | None, seed: int
    ) -> Tensor:
        held = reduce(np.logical_and, [each.held for each in lists])
        tiles = _tiles(lists[0].sizes.astype(np.int64, copy=False).tobytes(), held.tobytes())
        self._check(operation, tiles, lists, table)
        return self._statistics(Job(operation, tiles, lists, table, seed=seed & 0xFFFFFFFF))

    def _check(
        self,
        operation: Operation,
        slices: Slices,
        lists: list[TensorList],
        table: Coefficients | None,
    ) -> None:
        (wire, slots), sizes, device = _SIGNATURES[operation], slices.sizes, self.device
        if slices.wire is not wire:
            _refuse("the slices are for another wire format")
        if table is not None and len(table.rows) != len(sizes):
            _refuse("the coefficients are for other tensors")
        for each, (dtype, optional, gradient, mirrored) in zip(lists, slots, strict=False):
            readable = gradient or not each.mixed
            if each.dtype is not dtype or each.device != device or not readable:
                _refuse("a tensor list has the wrong type, or is on another device")
            if each.mirror is not None and not mirrored:
                _refuse("the operation would ignore a tensor list's mirror")
            if each.sizes is not sizes and each.sizes.tolist() != sizes.tolist():
                _refuse("the slices are for tensors of other sizes")
            if not optional and each.missing and not each.missing.isdisjoint(slices.needs):
                _refuse("a tensor is missing from a list that needs it")

    def _checked_shape(self, message: Tensor, slices: Slices, dimensions: int) -> torch.Size:
        if not (
            message.dtype is BITS and message.device == self.device and message.is_contiguous()
        ):
            _refuse(f"a message must be contiguous bytes on {self.device}")
        shape, address = message.shape, message.data_ptr()
        if len(shape) != dimensions or not address:
            _refuse("a message has the wrong shape, or no memory")
        slices.require_room(length := shape[-1])
        if (address | (length if dimensions > 1 and shape[0] > 1 else 0)) % slices.wire.word_bytes:
            _refuse("a message must start on a whole word")
        return shape


@lru_cache(maxsize=16)
def _tiles(sizes: bytes, held: bytes) -> Slices:
    return Slices.whole(np.frombuffer(sizes, np.int64), np.frombuffer(held, np.bool_), REPORTS)


def _refuse(problem: str) -> NoReturn:
    raise ValueError(f"refused a kernel call: {problem}")
