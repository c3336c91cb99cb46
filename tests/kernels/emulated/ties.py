"""Allows for a defect of Bochs 2.7: vcvtps2ph rounds a tie away from zero, and not to even."""

import numpy as np
import torch

from compressed_optim.kernels.reference import _compress, rounded
from compressed_optim.kernels.tables import Slices, TensorList
from tests.kernels.contract import CPU, F16, F32


def round_away(kernels):
    """Whether the kernels store 2049, which is halfway between two float16s, as 2050."""
    sizes = np.array([4])
    slices = Slices.whole(sizes, sizes > 0)
    values = torch.tensor([2 * 2049.0, 0, 0, 0])  # the scale is 2049, and so is the first's loss
    residual = torch.zeros(4, dtype=F16)
    out = torch.empty(slices.message_bytes, dtype=torch.uint8)
    kernels.pack(
        slices, TensorList([values], sizes, F32, CPU), TensorList([residual], sizes, F16, CPU), out
    )
    return residual[0].item() == 2050


def compress_rounding_away(values, residual, out, weight):
    """The reference's compression, with the same defect."""
    lost = residual.float()
    _compress(values, lost, out, weight)
    if residual.dtype is F16:
        residual.copy_(rounded_away(lost, F16))


def rounded_away(values, dtype):
    """The reference's rounding, with the same defect."""
    # Setting the lowest bit moves a tie outwards, and takes no other value across one.
    outwards = (values.view(torch.int32) | 1).view(F32).where(values.isfinite(), values)
    return rounded(outwards if dtype is F16 else values, dtype)
