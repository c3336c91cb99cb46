"""Flattens a matrix's singular values, with matrix products alone."""

from functools import cache

import torch
from torch import Tensor

# Keller Jordan's quintic, which takes singular values to between about 0.7 and 1.2 in five steps.
_LINEAR, _CUBIC, _QUINTIC, _STEPS = 3.4445, -4.775, 2.0315, 5


def orthogonalized(matrix: Tensor) -> Tensor:
    """By Newton-Schulz iteration, in the matrix's type. The last bits depend on the hardware."""
    tall = matrix.shape[0] > matrix.shape[1]
    wide = (matrix.T if tall else matrix).float()
    wide = wide / wide.abs().max().clamp(min=torch.finfo(wide.dtype).tiny)  # squares may underflow
    x = wide.div_(wide.norm().clamp(min=1)).to(_fastest_type(matrix.device))
    with torch.autocast(matrix.device.type, enabled=False):
        for _ in range(_STEPS):
            gram = x @ x.T
            x = torch.addmm(x, gram.addmm(gram, gram, beta=_CUBIC, alpha=_QUINTIC), x, beta=_LINEAR)
    return (x.T if tall else x).to(matrix.dtype)


@cache
def _fastest_type(device: torch.device) -> torch.dtype:
    """bfloat16 is precise enough, but very slow where it is emulated."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32
