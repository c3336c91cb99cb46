"""Quick checksums. Sums of integers are the same in any order, and on any device."""

import torch
from torch import Tensor

from compressed_optim.params.complex_pairs import as_real

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def sum_of_bits(tensor: Tensor) -> Tensor:
    values = as_real(tensor.detach())
    bits = values.view(_INTEGERS[values.itemsize])
    return bits.sum(dtype=torch.promote_types(bits.dtype, torch.int32)).long()


def sums_of_bits(tensors: list[Tensor]) -> list[int]:
    """With one wait for a GPU."""
    sums = [sum_of_bits(tensor).to(tensors[0].device) for tensor in tensors]
    return torch.stack(sums).tolist() if sums else []
