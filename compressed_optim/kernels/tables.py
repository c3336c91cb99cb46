"""What a kernel is given: columns of tensors, slices of them, and each tensor's coefficients.

Native kernels trust raw pointers, so these classes check types and bounds when they are built.
"""

import operator
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from compressed_optim.kernels.wire import BLOCK, ONE_BIT, Format, Ints

Flags = NDArray[np.bool_]

Value = TypeVar("Value")


class Scalars(NamedTuple, Generic[Value]):
    """The fields of Coefficients in csrc/common/format.h. Kernels says how each is used."""

    beta1: Value
    momentum_gain: Value
    beta2: Value
    variance_gain: Value
    variance_scale: Value
    share: Value
    eps: Value
    decay: Value
    lr: Value


class Coefficients:
    """The float32 scalars of one step, in a row per tensor."""

    def __init__(self, scalars: Scalars[NDArray[np.float64]]) -> None:
        self.rows = np.array(scalars, np.float32).T.copy()
        self.address: int = self.rows.ctypes.data

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, tensor: int) -> Scalars[float]:
        return Scalars(*self.rows[tensor].tolist())


class Column:
    """One contiguous tensor, or None, for each entry of ``sizes``.

    A uint8 column is in the one-bit format: ``sizes`` counts the elements that it stands for.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor | None],
        sizes: Ints,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        lengths = ONE_BIT.size(sizes) if dtype is torch.uint8 else sizes
        pointers = []
        for tensor, length in zip(tensors, lengths.tolist(), strict=True):
            if tensor is None:
                pointers.append(0)
            elif (
                tensor.dtype is dtype
                and tensor.numel() == length
                and tensor.is_contiguous()
                and tensor.device == device
            ):
                pointers.append(tensor.data_ptr())
            else:
                raise ValueError(
                    f"tensor {len(pointers)} must be {length} contiguous {dtype} elements on "
                    f"{device}, but is {tensor.numel()} {tensor.dtype} elements on "
                    f"{tensor.device} with strides {tensor.stride()}"
                )
        self.tensors = tuple(tensors)  # keeps the pointers valid
        self.sizes = sizes
        self.dtype = dtype
        self.device = device
        self._pointers = pointers
        self._table = np.array(pointers, np.uint64)
        self.address: int = self._table.ctypes.data
        self.held: Flags = self._table != 0  # neither None nor empty
        self.missing = frozenset(n for n, pointer in enumerate(pointers) if not pointer)

    def still_holds(self, tensors: Sequence[Tensor | None]) -> bool:
        """Whether these are this column's tensors, and have not moved."""
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        return pointers == self._pointers and all(map(operator.is_, tensors, self.tensors))


class Slices:
    """Block-aligned runs of elements, and where each lies in a message of the given format.

    ``rows`` holds ``(tensor, start, count, byte offset)``.
    """

    def __init__(self, rows: Ints, sizes: Ints, wire: Format) -> None:
        self.rows = np.ascontiguousarray(rows, np.int64).reshape(-1, 4)
        self.sizes = sizes
        self.wire = wire
        self.tensor, start, count, offset = self.rows.T
        left = sizes[self.tensor] - start - count
        misaligned = (start % BLOCK != 0) | (offset % wire.word_bytes != 0)
        ragged = (count % BLOCK != 0) & (left != 0)
        if (self.rows < 0).any() or (misaligned | ragged | (left < 0) | (count == 0)).any():
            raise ValueError("a slice must be whole blocks, or the end, of its tensor")
        self.message_bytes = int((offset + wire.size(count)).max(initial=0))
        self.needs = frozenset(self.tensor.tolist())
        self.address: int = self.rows.ctypes.data

    @classmethod
    def whole(cls, sizes: Ints, chosen: Flags, wire: Format = ONE_BIT) -> "Slices":
        """All of each chosen tensor, back to back."""
        tensor = np.flatnonzero(chosen & (sizes > 0))
        length = wire.size(sizes[tensor])
        rows = [tensor, np.zeros_like(tensor), sizes[tensor], length.cumsum() - length]
        return cls(np.stack(rows, axis=1), sizes, wire)

    def only(self, chosen: Flags) -> "Slices":
        """The slices of the chosen tensors, in their places in the message."""
        keep = chosen[self.tensor]
        return self if keep.all() else Slices(self.rows[keep], self.sizes, self.wire)
