"""The operations that every back end provides."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from compressed_optim.kernels.tables import GRAD_DTYPES, Coefficients, Slices, TensorList

SKETCH = 16  # floats in a count sketch
TILE = 65536  # elements whose sums the statistics take in float32


class Received(NamedTuple):
    """What the other ranks sent for the slices that this rank owns."""

    messages: Tensor  # a row per rank
    rank: int  # this rank's own row, which only ``average`` reads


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
    def statistics(self, grad: TensorList, seed: int) -> Tensor:
        """Return a row per tensor, on their device: its count sketch, then its sum of squares.

        Element ``i`` joins bin ``i % SKETCH`` with a sign that is a hash of ``seed``, the tensor's
        number and ``i``. A missing tensor's row is zero.
        """

    @abstractmethod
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

    @abstractmethod
    def update_statistics(
        self,
        table: Coefficients,
        grad: TensorList,
        variance: TensorList,
        denominator: TensorList,
        seed: int,
    ) -> Tensor:
        """Likewise, of what ``pack_update`` would take as ``grad / guarded``."""

    @abstractmethod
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

    @abstractmethod
    def pack(
        self,
        slices: Slices,
        values: TensorList,
        residual: TensorList,
        out: Tensor,
        received: Received | None = None,
    ) -> None:
        """Compress ``values + residual``."""

    @abstractmethod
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
        denominator is bfloat16 and the residual is float16.
        """

    @abstractmethod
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
        """As ``pack_update``, but keep the update as floats, and apply it to ``param``."""

    @abstractmethod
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

    @abstractmethod
    def average(
        self, slices: Slices, residual: TensorList, out: Tensor, received: Received
    ) -> None:
        """``pack`` what this rank's own row stands for. The residual is float16."""

    @abstractmethod
    def unpack(self, slices: Slices, values: TensorList, message: Tensor) -> None:
        """Decode a message into ``values``."""

    @abstractmethod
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

    @abstractmethod
    def find_nonzero(
        self, slices: Slices, grad: TensorList, variance: TensorList, mask: TensorList, out: Tensor
    ) -> None:
        """Write the bits of ``mask`` whose ``grad`` or ``variance`` is not zero.

        A missing tensor is zero. In place of a block's scale come four bytes: whether its mask has
        any bit set, whether any was written, and two zeros.
        """

    @abstractmethod
    def pack_variance(
        self,
        slices: Slices,
        table: Coefficients,
        grad: TensorList,
        variance: TensorList,
        out: Tensor,
    ) -> None:
        """Write, as bfloat16, the variance that this step will leave. A missing grad is zero."""

    @abstractmethod
    def average_variance(
        self, slices: Slices, table: Coefficients, messages: Tensor, out: Tensor
    ) -> None:
        """Write ``adamw``'s denominator for the mean of the rows, as bfloat16."""

    @abstractmethod
    def collect(
        self, slices: Slices, values: TensorList, out: Tensor, table: Coefficients | None = None
    ) -> None:
        """Write ``values`` as float32, times any ``momentum_gain``. A missing tensor is zero."""

    @abstractmethod
    def follow(self, slices: Slices, param: TensorList) -> None:
        """Where ``reflect`` would change the mirror's value, take that value instead."""

    @abstractmethod
    def reflect(self, slices: Slices, param: TensorList) -> None:
        """Round ``param`` into its mirror, ties to even. What is finite saturates."""

    @abstractmethod
    def store(self, slices: Slices, values: TensorList, message: Tensor) -> None:
        """Copy a message into ``values``. Both are float32, bfloat16, or in the one-bit format."""
