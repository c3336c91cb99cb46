"""Float32 masters of 16-bit parameters.

A master counts wherever it rounds to its parameter. Elsewhere the user has changed the parameter,
which then counts instead. Nothing else links the two, so it matters neither how nor when weights
are loaded.
"""

import torch
from torch import Tensor

from compressed_optim.kernels.reference import rounded
from compressed_optim.kernels.tables import NARROW_DTYPES


def current(master: Tensor, param: Tensor) -> Tensor:
    """``master`` itself, or a copy that follows the changes to ``param``."""
    if param.dtype not in NARROW_DTYPES:
        return master
    param = param.detach().to(master.device)  # state can be saved after the model has moved
    same = rounded(master, param.dtype) == param
    return master if same.all() else master.clone().copy_(master.where(same, param))


def hand_back(master: Tensor, param: Tensor) -> None:
    """Give a parameter that was cast to float32 the digits that only its master had."""
    same = torch.zeros_like(param, dtype=torch.bool)
    for dtype in NARROW_DTYPES:
        same |= rounded(master, dtype) == param
    param.detach().copy_(master.where(same, param))
