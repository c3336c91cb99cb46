"""Room for float32 copies of gradients."""

import numpy as np
import torch
from torch import Tensor

from compressed_optim.kernels.interface import Kernels
from compressed_optim.kernels.tables import Coefficients, Column, Flags, Scalars, Slices
from compressed_optim.kernels.wire import FLOAT32, Ints

ALIGNMENT = 4  # elements: a GPU's widest loads need 16 bytes


def make_room(
    sizes: Ints, numbers: list[int], views: list[Tensor | None], device: torch.device
) -> tuple[Tensor, Slices]:
    """One buffer for the numbered tensors, and their places in it. It fills in their ``views``."""
    counts = sizes[numbers]
    padded = counts + -counts % ALIGNMENT
    starts = padded.cumsum() - padded
    buffer = torch.zeros(int((starts + counts).max(initial=0)), dtype=torch.float32, device=device)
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
        self._column = Column(views, sizes, torch.float32, device)

    def of(self, values: Column, factor: float, kernels: Kernels) -> Column:
        """``values`` times ``factor``. They last until the next call."""
        table = Coefficients(Scalars(momentum_gain=np.array(factor), lr=np.ones(len(values.sizes))))
        kernels.collect(self._slices, values, self._buffer.view(torch.uint8), table)
        return self._column
