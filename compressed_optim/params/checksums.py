"""Quick checksums. Sums of integers are the same in any order, and on any device."""

import hashlib
from functools import cache
from itertools import chain, islice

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
    if not tensors:
        return []
    cut = [list(pieces(as_real(tensor.detach()), _PIECE)) for tensor in tensors]
    # Allocated up front: small results between large temporaries would fragment the heap.
    sums = torch.empty(sum(map(len, cut)), dtype=torch.int64, device=tensors[0].device)
    for place, piece in enumerate(chain(*cut)):
        sums[place] = _dot(piece)
    values = iter(sums.tolist())  # one wait for a GPU
    texts = (repr([*islice(values, len(own))]).encode() for own in cut)
    return [int.from_bytes(hashlib.blake2b(text, digest_size=7).digest()) for text in texts]


def _dot(piece: Tensor) -> Tensor:
    values = piece.resolve_neg()
    if values.itemsize == 8:  # in halves, because a product would lose the upper bits
        values = values.clone(memory_format=torch.contiguous_format).view(-1).view(torch.int32)
    bits = values.view(_INTEGERS[values.itemsize])
    wide = bits.to(torch.int64, memory_format=torch.contiguous_format).view(-1)
    return wide.mul_(_multipliers(wide.device)[: len(wide)]).sum()


@cache
def _multipliers(device: torch.device) -> Tensor:
    stream = hashlib.shake_128().digest(8 * 2 * _PIECE)  # enough for halves
    return torch.tensor(np.frombuffer(stream, "<i8"), device=device)
