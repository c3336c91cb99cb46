"""Quick checksums. Sums of integers are the same in any order, and on any device."""

import hashlib
from functools import cache
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.fusing import pieces
from compressed_optim.params.complex_pairs import as_real

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PIECE = 2**17  # elements: their products stay in a processor's cache


def sum_of_bits(tensor: Tensor) -> Tensor:
    """The quickest, for repeated checks. It misses a permutation, and pairs of flipped signs."""
    values = as_real(tensor.detach())
    bits = values.view(_INTEGERS[values.itemsize])
    return bits.sum(dtype=torch.promote_types(bits.dtype, torch.int32)).long()


def sums_of_bits(tensors: list[Tensor]) -> list[int]:
    """With one wait for a GPU."""
    sums = [sum_of_bits(tensor).to(tensors[0].device) for tensor in tensors]
    return torch.stack(sums).tolist() if sums else []


def digests(tensors: list[Tensor]) -> list[int]:
    """Safe to take for the tensors themselves: they depend on every bit, and on where it is.

    Each piece is a dot product with fixed random numbers, modulo 2**64. Two pieces that differ
    have the same one with a probability of at most 2**-33.
    """
    sums = [[_dot(piece) for piece in pieces(t.detach(), _PIECE)] for t in tensors]
    flat = [value.to(tensors[0].device) for own in sums for value in own]
    values = iter(torch.stack(flat).tolist() if flat else [])  # one wait for a GPU
    texts = (repr([*islice(values, len(own))]).encode() for own in sums)
    return [int.from_bytes(hashlib.blake2b(text, digest_size=7).digest()) for text in texts]


def _dot(piece: Tensor) -> Tensor:
    values = as_real(piece).resolve_neg()
    if values.itemsize == 8:  # in halves, because a product would lose the upper bits
        values = values.clone(memory_format=torch.contiguous_format).view(-1).view(torch.int32)
    bits = values.view(_INTEGERS[values.itemsize]).reshape(-1).long()
    return bits.mul_(_multipliers(bits.device)[: len(bits)]).sum()


@cache
def _multipliers(device: torch.device) -> Tensor:
    stream = hashlib.shake_128().digest(8 * 4 * _PIECE)  # a complex128 has four halves
    return torch.tensor(np.frombuffer(stream, "<i8"), device=device)
