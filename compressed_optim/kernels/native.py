"""What the native back ends share: each job is checked before they execute it."""

from abc import abstractmethod
from functools import lru_cache, reduce
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from compressed_optim.kernels.interface import SKETCH, TILE, Kernels
from compressed_optim.kernels.jobs import Job, Operation
from compressed_optim.kernels.tables import Coefficients, Slices, TensorList
from compressed_optim.kernels.wire import BFLOAT16, FLOAT32, ONE_BIT, Format

F32, F16, BF16, BITS = torch.float32, torch.float16, torch.bfloat16, torch.uint8
MAX_LISTS = 6
# The statistics of each tile.
REPORTS = Format(header_bytes=0, word_bytes=4 * (SKETCH + 1), word_elements=TILE)


class _Slot(NamedTuple):
    """What an operation asks of one of its tensor lists."""

    dtype: torch.dtype
    optional: bool = False  # tensors may be missing
    gradient: bool = False  # tensors may have any type in grad_dtypes
    mirrored: bool = False  # the list may have a mirror


_FLOATS, _HALVES, _BFLOATS, _BITS = map(_Slot, (F32, F16, BF16, BITS))
_SOME_FLOATS, _SOME_BITS = _Slot(F32, optional=True), _Slot(BITS, optional=True)
_SOME_HALVES = _Slot(F16, optional=True)
_GRADS, _SOME_GRADS = _Slot(F32, gradient=True), _Slot(F32, optional=True, gradient=True)
_PARAMS = _Slot(F32, mirrored=True)

# Each operation's wire format, and its tensor lists.
_SIGNATURES = {
    Operation.ADAMW: (ONE_BIT, [_PARAMS, _GRADS, _FLOATS, _FLOATS, _SOME_FLOATS]),
    Operation.PACK_FLOAT: (ONE_BIT, [_GRADS, _FLOATS]),
    Operation.PACK_HALF: (ONE_BIT, [_GRADS, _HALVES]),
    Operation.PACK_UPDATE: (ONE_BIT, [_GRADS, _FLOATS, _BFLOATS, _BITS, _SOME_HALVES, _HALVES]),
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
    Operation.LOCAL_STEP: (ONE_BIT, [_PARAMS, _GRADS, _FLOATS, _BFLOATS, _HALVES]),
    Operation.PACK_PSEUDO_GRADIENT: (ONE_BIT, [_FLOATS, _FLOATS, _HALVES]),
    Operation.AVERAGE: (ONE_BIT, [_HALVES]),
    Operation.FOLLOW: (ONE_BIT, [_PARAMS]),
    Operation.REFLECT: (ONE_BIT, [_PARAMS]),
}


class NativeKernels(Kernels):
    device: torch.device

    @abstractmethod
    def execute(self, job: Job) -> None:
        """Run a job that has been checked."""

    @abstractmethod
    def _statistics(self, job: Job) -> Tensor:
        """Run a job whose slices place their tiles' reports back to back, and add those up."""

    def run(self, job: Job) -> None:
        if not (slices := job.slices).needs:
            return
        self._check(job)
        if job.received is not None:
            replicas, _ = self._checked_shape(job.received.messages, slices, 2)
            if not 0 <= job.received.rank < replicas:
                _refuse("a rank has no message")
        for message in job.message, job.output:
            if message is not None:
                self._checked_shape(message, slices, 1)
        self.execute(job)

    def run_statistics(
        self, operation: Operation, lists: list[TensorList], table: Coefficients | None, seed: int
    ) -> Tensor:
        held = reduce(np.logical_and, [each.held for each in lists])
        tiles = _tiles(lists[0].sizes.astype(np.int64, copy=False).tobytes(), held.tobytes())
        self._check(job := Job(operation, tiles, lists, table, seed=seed & 0xFFFFFFFF))
        return self._statistics(job)

    def _check(self, job: Job) -> None:
        operation, slices, lists, table = job[:4]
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
