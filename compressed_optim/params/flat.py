"""Flat views of tensors in any memory format, and flat float32 copies of gradients."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from compressed_optim.kernels.interface import Kernels
from compressed_optim.kernels.tables import Coefficients, Flags, Scalars, Slices, TensorList
from compressed_optim.kernels.wire import FLOAT32, Ints

ALIGNMENT = 4  # elements: a GPU's widest loads need 16 bytes


Order = tuple[int, ...] | None  # dimensions from the outermost in memory; None if as declared


def memory_order(tensor: Tensor) -> Order:
    if tensor.is_contiguous():
        return None
    strides = tensor.stride()
    return tuple(sorted(range(tensor.dim()), key=strides.__getitem__, reverse=True))


def arranged(tensor: Tensor, order: Order) -> Tensor:
    """A view with its dimensions in this order. It is contiguous if the tensor lies that way."""
    return tensor if order is None else tensor.permute(order)


def zeros(shape: Sequence[int], order: Order, dtype: torch.dtype, device: torch.device) -> Tensor:
    layout = order or tuple(range(len(shape)))
    return torch.empty_permuted(shape, layout, dtype=dtype, device=device).zero_()


def unflattened(values: Tensor, shape: Sequence[int], order: Order) -> Tensor:
    """The tensor whose elements, in this order, are the flat ``values``."""
    whole = zeros(shape, order, values.dtype, values.device)
    arranged(whole, order).view(-1).copy_(values)
    return whole


def room_needed(counts: Ints) -> int:
    """The elements of a buffer for tensors of these sizes."""
    return int(counts.sum() + (-counts[:-1] % ALIGNMENT).sum())


def make_room(
    sizes: Ints,
    numbers: list[int],
    views: list[Tensor | None],
    device: torch.device,
    memory: Tensor | None = None,
) -> tuple[Tensor, Slices]:
    """One buffer for the numbered tensors, and their places in it. It fills in their ``views``."""
    counts = sizes[numbers]
    padded = counts + -counts % ALIGNMENT
    starts, length = padded.cumsum() - padded, room_needed(counts)
    if memory is None:
        memory = torch.zeros(length, dtype=torch.float32, device=device)
    buffer = memory[:length]
    for number, start, count in zip(numbers, starts.tolist(), counts.tolist(), strict=True):
        views[number] = buffer.narrow(0, start, count)
    rows = np.stack(
        [np.array(numbers, np.int64), np.zeros_like(counts), counts, 4 * starts], axis=1
    )
    return buffer, Slices(rows, sizes, FLOAT32, buffer.nbytes)


class FloatCopies:
    """For gradients without their loss scale, which 16 bits could not hold."""

    def __init__(self, sizes: Ints, chosen: Flags, device: torch.device) -> None:
        self.chosen = chosen
        views: list[Tensor | None] = [None] * len(sizes)
        self._buffer, self._slices = make_room(sizes, chosen.nonzero()[0].tolist(), views, device)
        self._copies = TensorList(views, sizes, torch.float32, device)

    def of(self, values: TensorList, factor: float, kernels: Kernels) -> TensorList:
        """``values`` times ``factor``. They last until the next call."""
        table = Coefficients(Scalars(momentum_gain=np.array(factor), lr=np.ones(len(values.sizes))))
        kernels.collect(self._slices, values, self._buffer.view(torch.uint8), table)
        return self._copies
