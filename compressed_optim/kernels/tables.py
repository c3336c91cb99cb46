"""What a kernel is given: lists of tensors, slices of them, and each tensor's coefficients.

Native kernels trust raw pointers, so these classes check types and bounds when they are built.
"""

import copy
import math
import operator
from array import array
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from compressed_optim.kernels.wire import BLOCK, ONE_BIT, Format, Ints

Flags = NDArray[np.bool_]
Floats = NDArray[np.float64]

Value = TypeVar("Value")

# The types that a gradient can have. In the order of Type in csrc/common/format.h.
GRAD_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
NARROW_DTYPES = GRAD_DTYPES[1:]
_TYPES = {dtype: number for number, dtype in enumerate(GRAD_DTYPES)}
_LARGEST_OFFSET = 2**56  # so that no sum of sizes overflows


def indices(chosen: Flags) -> list[int]:
    numbers: list[int] = chosen.nonzero()[0].tolist()
    return numbers


def among(numbers: Iterable[int], count: int) -> Flags:
    """The reverse of ``indices``."""
    flags = np.zeros(count, np.bool_)
    flags[list(numbers)] = True
    return flags


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """``array`` on ``device``, without waiting for it. On the CPU they share their memory."""
    values = torch.from_numpy(array)
    if device.type == "cpu":
        return values
    # A copy from memory that is not pinned may wait for the stream.
    return (values.pin_memory() if device.type == "cuda" else values).to(device, non_blocking=True)


class Table:
    """Never changes once it is built, so a back end may keep copies of it on devices."""

    rows: NDArray[Any]

    @cached_property
    def address(self) -> int:
        return self.rows.ctypes.data

    @cached_property
    def uploads(self) -> dict[object, tuple[int, Tensor]]:
        """Each copy's address, and its memory."""
        return {}

    def __getstate__(self) -> dict[str, object]:
        return {k: v for k, v in vars(self).items() if k not in ("address", "uploads")}


_ZERO: Any = 0.0
_ONE: Any = 1.0


class Scalars(NamedTuple, Generic[Value]):
    """The fields of Coefficients in csrc/common/format.h. Kernels says how each is used."""

    beta1: Value = _ZERO
    momentum_gain: Value = _ONE
    beta2: Value = _ZERO
    variance_gain: Value = _ONE
    variance_scale: Value = _ONE
    floor_scale: Value = _ONE
    eps: Value = _ZERO
    decay: Value = _ONE
    lr: Value = _ONE
    inner_eps: Value = _ZERO
    l2: Value = _ZERO


class Coefficients(Table):
    """The float32 scalars of one step, in a row per tensor. ``lr`` must be an array."""

    def __init__(self, scalars: Scalars[Floats]) -> None:
        shape = len(scalars.lr), len(scalars)
        memory = array("f", bytes(4 * shape[0] * shape[1]))  # NumPy is slow to tell an address
        self.rows = np.ndarray(shape, np.float32, memory)
        self.address = memory.buffer_info()[0]
        for field, values in enumerate(scalars):
            self.rows[:, field] = values

    def __getitem__(self, tensor: int) -> Scalars[float]:
        return Scalars(*self.rows[tensor].tolist())


class TensorList(Table):
    """One contiguous tensor, or None, for each entry of ``sizes``.

    A uint8 list is in the one-bit format: ``sizes`` counts the elements that it stands for.

    A float32 list of gradients may hold tensors of any of the types in ``accepts``, which
    kernels read as float32. ``Kernels.grad_dtypes`` has the types that a back end can read.
    """

    mirror: "Mirror | None" = None

    def __init__(
        self,
        tensors: Sequence[Tensor | None],
        sizes: Ints,
        dtype: torch.dtype,
        device: torch.device,
        accepts: Collection[torch.dtype] = (),
    ) -> None:
        lengths = ONE_BIT.size(sizes) if dtype is torch.uint8 else sizes
        index = -1 if device.index is None else device.index
        on_cpu = device.type == "cpu"
        self.mixed = False  # whether any tensor has another type than the list
        for tensor, length in zip(tensors, lengths.tolist(), strict=True):
            if tensor is not None and not (
                (tensor.dtype is dtype or self._admit(tensor.dtype, dtype, accepts))
                and tensor.numel() == length
                and tensor.is_contiguous()
                and (tensor.is_cpu if on_cpu else tensor.get_device() == index)
            ):
                raise ValueError(
                    f"expected {length} contiguous {dtype} elements on {device}, but got "
                    f"{tensor.numel()} {tensor.dtype} elements on {tensor.device} with strides "
                    f"{tensor.stride()}"
                )
        self.tensors = tuple(tensors)  # keeps the pointers valid
        self.sizes, self.dtype, self.device, self.accepts = sizes, dtype, device, accepts
        self._pointers = _pointers(tensors)
        self.rows = np.frombuffer(self._pointers, np.int64)
        self.address = self._pointers.buffer_info()[0]
        self.held: Flags = self.rows.astype(np.bool_)  # the tensors that are neither None nor empty
        self.missing = frozenset(indices(~self.held))
        if self.missing and any(tensors[n] is not None and lengths[n] for n in self.missing):
            raise ValueError("a tensor has no memory: its storage was freed, or is not a real one")
        if math.gcd(*self._pointers) % dtype.itemsize:
            self._require_aligned()

    @classmethod
    def empty(cls, sizes: Ints, device: torch.device) -> "TensorList":
        return TensorList([None] * len(sizes), sizes, torch.float32, device)

    def _require_aligned(self) -> None:
        if any(t is not None and t.data_ptr() % t.element_size() for t in self.tensors):
            raise ValueError("a tensor does not start on a whole element in memory")

    def _admit(self, other: torch.dtype, own: torch.dtype, accepts: Collection[object]) -> bool:
        self.mixed = True
        return own is torch.float32 and other in GRAD_DTYPES and other in accepts

    def mirrored(self, mirror: "Mirror") -> "TensorList":
        """The same tensors, as the masters of those in ``mirror``."""
        same = mirror.device == self.device and np.array_equal(mirror.sizes, self.sizes)
        if not (same and self.missing <= mirror.missing):
            raise ValueError("each tensor of a mirror needs a master of its size, on its device")
        linked = copy.copy(self)
        linked.mirror = mirror
        return linked

    @cached_property
    def entries(self) -> Ints:
        """Each tensor's address and type, as Entry in csrc."""
        entries = np.empty((len(self.rows), 2), np.int64)
        entries[:, 0] = self.rows
        if self.mixed:
            entries[:, 1] = [0 if t is None else _TYPES[t.dtype] for t in self.tensors]
        else:
            entries[:, 1] = _TYPES.get(self.dtype, 0)
        return entries

    def __getitem__(self, number: int) -> Tensor:
        if (tensor := self.tensors[number]) is None:
            raise ValueError(f"tensor {number} is missing from a list that needs it")
        return tensor

    def still_holds(self, tensors: Sequence[Tensor | None]) -> bool:
        """Whether these are this list's tensors, and have not moved."""
        same = len(tensors) == len(self.tensors) and all(map(operator.is_, tensors, self.tensors))
        return same and (len(self.missing) == len(tensors) or _pointers(tensors) == self._pointers)


class Mirror(TensorList):
    """The bfloat16 and float16 parameters that some of a list's tensors are the masters of."""

    def __init__(self, tensors: Sequence[Tensor | None], sizes: Ints, device: torch.device) -> None:
        super().__init__(tensors, sizes, torch.bfloat16, device)

    def _admit(self, other: torch.dtype, own: torch.dtype, accepts: Collection[object]) -> bool:
        self.mixed = True
        return other is torch.float16


def _pointers(tensors: Sequence[Tensor | None]) -> "array[int]":
    with suppress(TypeError):  # one is None
        return array("Q", [*map(Tensor.data_ptr, tensors)])  # type: ignore[arg-type]
    return array("Q", [0 if tensor is None else tensor.data_ptr() for tensor in tensors])


class Units(NamedTuple):
    """The blocks of some slices (or their format's words, if longer), numbered end to end."""

    first: Ints  # of each slice, and then the total
    total: int
    nbytes: int  # of a whole one in a message


class Slices(Table):
    """Block-aligned runs of elements, and where each lies in a message of the given format.

    ``rows`` holds ``(tensor, start, count, byte offset)``. ``length`` is that of the message in
    bytes, if it is known: other slices may share the message, so it may go on after these end.
    """

    def __init__(self, rows: Ints, sizes: Ints, wire: Format, length: int | None = None) -> None:
        self.rows = np.ascontiguousarray(rows, np.int64).reshape(-1, 4)
        self.sizes, self.wire, self.length = sizes, wire, length
        self.tensor, start, count, offset = self.rows.T
        if (self.rows.view(np.uint64) > _LARGEST_OFFSET).any() or (self.tensor >= len(sizes)).any():
            raise ValueError("a slice must be whole blocks of a tensor that exists")
        left = sizes[self.tensor] - start - count
        misaligned = (start % BLOCK != 0) | (offset % wire.word_bytes != 0)
        ragged = (count % BLOCK != 0) & (left != 0)
        if (misaligned | ragged | (left < 0) | (count == 0)).any():
            raise ValueError("a slice must be whole blocks, or the end, of its tensor")
        self.message_bytes = int((offset + wire.size(count)).max(initial=0))
        self.needs = frozenset(self.tensor.tolist())

    def require_room(self, length: int) -> None:
        """Refuse a message of any size but the right one."""
        short = length < max(self.message_bytes, self.length or 0)
        if short or (self.length is not None and length > self.length):
            expected = f"at least {self.message_bytes}" if self.length is None else self.length
            raise ValueError(
                f"a message is too {'short' if short else 'long'}: it has {length} bytes, and "
                f"should have {expected}"
            )

    @classmethod
    def whole(cls, sizes: Ints, chosen: Flags, wire: Format = ONE_BIT) -> "Slices":
        """All of each chosen tensor, back to back."""
        tensor = np.flatnonzero(chosen & (sizes > 0))
        length = wire.size(sizes[tensor])
        rows = [tensor, np.zeros_like(tensor), sizes[tensor], length.cumsum() - length]
        return cls(np.stack(rows, axis=1), sizes, wire, int(length.sum()))

    @cached_property
    def units(self) -> Units:
        unit = max(BLOCK, self.wire.word_elements)
        first = np.concatenate([[0], (-(-self.rows[:, 2] // unit)).cumsum()])
        return Units(first, int(first[-1]), self.wire.size(unit))

    def only(self, chosen: Flags) -> "Slices":
        """The slices of the chosen tensors, in their places in the message."""
        keep = chosen[self.tensor]
        return self if keep.all() else Slices(self.rows[keep], self.sizes, self.wire, self.length)
