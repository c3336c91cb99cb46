"""The operations that every back end provides.

A new one needs a method here, a member of ``Operation``, a function in reference.py, a signature
in native.py, a function in csrc/cpu/kernels.h (listed in job.h and run.h), and a kernel of its name
in csrc/cuda/kernels.cu.
"""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from compressed_optim.kernels.jobs import Job, Operation, Received
from compressed_optim.kernels.tables import GRAD_DTYPES, Coefficients, Slices, TensorList

SKETCH = 16  # floats in a count sketch
TILE = 65536  # elements whose sums the statistics take in float32
_STORES = {torch.bfloat16: Operation.STORE_BFLOAT16, torch.uint8: Operation.STORE_BITS}


class Kernels(ABC):
    """Passes over slices of tensors. All back ends give the same bits as the reference.

    Messages are uint8 tensors, and lists are float32 unless stated. In the formulas, the names
    that are not arguments are coefficients. Each tensor of ``grad``, and of the ``values`` that
    ``pack`` and ``collect`` read, may have any of the types in ``grad_dtypes``.

    To *compress* a block is to send its signs and its root mean square, and to keep what that
    loses as the residual (float32 or float16; it saturates). A block that is not finite is sent
    as NaN and leaves its residual as it was. Given ``received``, the sum of the other ranks'
    messages, in rank order, is added first, and the scale that is sent is divided by the ranks.

    The ``param`` of ``adamw``, ``local_step`` and ``apply_update`` may have a ``mirror``. They
    then ``follow`` it before they start and ``reflect`` into it afterwards, in the same pass.
    """

    name: str
    grad_dtypes: tuple[torch.dtype, ...] = GRAD_DTYPES

    @abstractmethod
    def run(self, job: Job) -> None:
        """What a back end provides, for all operations but the statistics."""

    @abstractmethod
    def run_statistics(
        self, operation: Operation, lists: list[TensorList], table: Coefficients | None, seed: int
    ) -> Tensor: ...

    def statistics(self, grad: TensorList, seed: int) -> Tensor:
        """Return a row per tensor, on their device: its count sketch, then its sum of squares.

        Element ``i`` joins bin ``i % SKETCH`` with a sign that is a hash of ``seed``, the tensor's
        number and ``i``. A missing tensor's row is zero.
        """
        return self.run_statistics(Operation.STATISTICS, [grad], None, seed)

    def adamw_statistics(
        self,
        table: Coefficients,
        param: TensorList,
        grad: TensorList,
        momentum: TensorList,
        variance: TensorList,
        seed: int,
    ) -> Tensor:
        """The statistics of what ``adamw`` would subtract if ``l2`` were 0, plus ``l2 * param``.

        Nothing is changed. A tensor that is missing from any list has a row of zeros.
        """
        lists = [param, grad, momentum, variance]
        return self.run_statistics(Operation.ADAMW_STATISTICS, lists, table, seed)

    def update_statistics(
        self,
        table: Coefficients,
        grad: TensorList,
        variance: TensorList,
        denominator: TensorList,
        seed: int,
    ) -> Tensor:
        """Likewise, of what ``pack_update`` would take as ``grad / guarded``."""
        lists = [grad, variance, denominator]
        return self.run_statistics(Operation.UPDATE_STATISTICS, lists, table, seed)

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
        """Take an exact step::

        grad = grad + l2 * param
        momentum = beta1 * momentum + momentum_gain * grad
        variance = beta2 * variance + variance_gain * grad**2
        denominator = sqrt(variance * variance_scale + inner_eps) + eps
        param = decay * param - lr * momentum / denominator

        Where a tensor has a ``maximum``, that keeps the largest variance, and takes its place in
        the denominator.
        """
        self.run(Job(Operation.ADAMW, slices, [param, grad, momentum, variance, maximum], table))

    def pack(
        self,
        slices: Slices,
        values: TensorList,
        residual: TensorList,
        out: Tensor,
        received: Received | None = None,
    ) -> None:
        """Compress ``values + residual``."""
        operation = Operation.PACK_HALF if residual.dtype is torch.half else Operation.PACK_FLOAT
        self.run(Job(operation, slices, [values, residual], None, out, received))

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
        """Update the variance, and compress this rank's next update::

        variance = beta2 * variance + variance_gain * grad**2
        guarded = max(denominator, sqrt(variance * floor_scale))
        compress(beta1 * update + momentum_gain * grad / guarded + residual)

        The update is read as floats where a tensor has them, and as bits elsewhere. The
        denominator is bfloat16, and those floats and the residual are float16.
        """
        lists = [grad, variance, denominator, update_bits, update_floats, residual]
        self.run(Job(Operation.PACK_UPDATE, slices, lists, table, out, received))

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
        """As ``pack_update``, but apply the update, and keep it as float16, which saturates."""
        lists = [param, grad, variance, denominator, update]
        self.run(Job(Operation.LOCAL_STEP, slices, lists, table))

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
        """Compress how far this rank has moved. The residual is float16::

        compress(momentum_gain * (decay * anchor - param) + residual)
        """
        lists = [param, anchor, residual]
        self.run(Job(Operation.PACK_PSEUDO_GRADIENT, slices, lists, table, out, received))

    def average(
        self, slices: Slices, residual: TensorList, out: Tensor, received: Received
    ) -> None:
        """``pack`` what this rank's own row stands for. The residual is float16."""
        self.run(Job(Operation.AVERAGE, slices, [residual], None, out, received))

    def unpack(self, slices: Slices, values: TensorList, message: Tensor) -> None:
        """Decode a message into ``values``."""
        self.run(Job(Operation.UNPACK, slices, [values], message=message))

    def encode(self, values: Tensor, residual: Tensor, out: Tensor) -> None:
        """``pack`` one contiguous tensor."""
        whole = _whole(values)
        own, lost = (TensorList([t], whole.sizes, t.dtype, t.device) for t in (values, residual))
        self.pack(whole, own, lost, out)

    def decode(self, message: Tensor, out: Tensor) -> None:
        """``unpack`` one contiguous tensor."""
        whole = _whole(out)
        self.unpack(whole, TensorList([out], whole.sizes, out.dtype, out.device), message)

    def apply_update(
        self,
        slices: Slices,
        table: Coefficients,
        param: TensorList,
        update_bits: TensorList,
        message: Tensor,
        mask: TensorList | None = None,
    ) -> None:
        """Set ``param = decay * param - lr * message``, and keep the message as the update.

        A tensor that is missing from ``update_bits`` keeps nothing. Where a tensor has a ``mask``,
        the elements whose bits are set only decay.
        """
        lists = [param, update_bits] if mask is None else [param, update_bits, mask]
        self.run(Job(Operation.APPLY_UPDATE, slices, lists, table, message=message))

    def find_nonzero(
        self, slices: Slices, grad: TensorList, variance: TensorList, mask: TensorList, out: Tensor
    ) -> None:
        """Write the bits of ``mask`` whose ``grad`` or ``variance`` is not zero.

        A missing tensor is zero. In place of a block's scale come four bytes: whether its mask has
        any bit set, whether any was written, and two zeros.
        """
        self.run(Job(Operation.FIND_NONZERO, slices, [grad, variance, mask], output=out))

    def pack_variance(
        self,
        slices: Slices,
        table: Coefficients,
        grad: TensorList,
        variance: TensorList,
        out: Tensor,
    ) -> None:
        """Write, as bfloat16, the variance that this step will leave. A missing grad is zero."""
        self.run(Job(Operation.PACK_VARIANCE, slices, [grad, variance], table, out))

    def average_variance(
        self, slices: Slices, table: Coefficients, messages: Tensor, out: Tensor
    ) -> None:
        """Write ``adamw``'s denominator for the mean of the rows, as bfloat16."""
        self.run(Job(Operation.AVERAGE_VARIANCE, slices, [], table, out, Received(messages, 0)))

    def collect(
        self, slices: Slices, values: TensorList, out: Tensor, table: Coefficients | None = None
    ) -> None:
        """Write ``values`` as float32, times any ``momentum_gain``. A missing tensor is zero."""
        self.run(Job(Operation.COLLECT, slices, [values], table, out))

    def follow(self, slices: Slices, param: TensorList) -> None:
        """Where ``reflect`` would change the mirror's value, take that value instead."""
        self.run(Job(Operation.FOLLOW, slices, [param]))

    def reflect(self, slices: Slices, param: TensorList) -> None:
        """Round ``param`` into its mirror, ties to even. What is finite saturates."""
        self.run(Job(Operation.REFLECT, slices, [param]))

    def store(self, slices: Slices, values: TensorList, message: Tensor) -> None:
        """Copy a message into ``values``. Both are float32, bfloat16, or in the one-bit format."""
        operation = _STORES.get(values.dtype, Operation.STORE_FLOAT)
        self.run(Job(operation, slices, [values], message=message))


def _whole(tensor: Tensor) -> Slices:
    return Slices.whole(np.array([tensor.numel()], np.int64), np.array([True]))
