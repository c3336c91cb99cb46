"""The wire formats.

A tensor is cut into blocks of 1,024 elements; only its last can be shorter. In the one-bit format
a block is a float32 scale and then one bit per element, rounded up to whole 32-bit words. Element
``i`` is bit ``i % 8`` of byte ``i // 8``, a set bit means minus the scale, and all is
little-endian. Variances and denominators travel as plain bfloat16, and exact values as float32.

A *mask* is laid out as the one-bit format is. Its scales, and its bits past the end, are zero.
"""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int64]
Count = TypeVar("Count", int, Ints)

BLOCK = 1024


@dataclass(frozen=True)
class Format:
    """How many bytes blocks take: a header, then words that each hold some elements."""

    header_bytes: int
    word_bytes: int
    word_elements: int

    def size(self, count: Count) -> Count:
        """Bytes for ``count`` elements that start on a block boundary."""
        return blocks(count) * self.header_bytes - (-count // self.word_elements) * self.word_bytes


ONE_BIT = Format(header_bytes=4, word_bytes=4, word_elements=32)
BFLOAT16 = Format(header_bytes=0, word_bytes=2, word_elements=1)
FLOAT32 = Format(header_bytes=0, word_bytes=4, word_elements=1)


def blocks(count: Count) -> Count:
    return -(-count // BLOCK)


def encode(negative: Tensor, scales: Tensor, count: int) -> Tensor:
    """The bytes for signs ``[blocks, BLOCK]`` and their scales, of which ``count`` are real."""
    shifts = torch.arange(8, dtype=torch.uint8, device=scales.device)
    bits = (negative.view(len(scales), -1, 8).to(torch.uint8) << shifts).sum(-1, dtype=torch.uint8)
    records = torch.cat([scales.contiguous().view(torch.uint8).view(len(scales), -1), bits], dim=1)
    return records.flatten()[: ONE_BIT.size(count)]


def decode(payload: Tensor, count: int) -> Tensor:
    """The ``count`` floats that the start of a one-bit payload stands for."""
    rows = records(payload, count)
    scales = rows[:, : ONE_BIT.header_bytes].clone().view(torch.float32)
    return (scales * (1 - 2 * _bits(rows).float())).flatten()[:count]


def full_mask(count: int, device: torch.device) -> Tensor:
    """A mask in which all ``count`` bits are set."""
    mask = torch.full((ONE_BIT.size(count),), 255, dtype=torch.uint8, device=device)
    words = mask.view(torch.int32)
    words[:: ONE_BIT.size(BLOCK) // ONE_BIT.word_bytes].zero_()
    if used := count % ONE_BIT.word_elements:
        words[-1].fill_((1 << used) - 1)
    return mask


def decode_mask(mask: Tensor, count: int) -> Tensor:
    """A boolean for each of ``count`` elements."""
    return _bits(records(mask, count)).view(torch.bool).flatten()[:count]


def records(payload: Tensor, count: int) -> Tensor:
    """A row of bytes for each block. The last is filled up with zeros."""
    size, record = ONE_BIT.size(count), ONE_BIT.size(BLOCK)
    return F.pad(payload[:size], (0, -size % record)).view(-1, record)


def _bits(rows: Tensor) -> Tensor:
    shifts = torch.arange(8, dtype=torch.uint8, device=rows.device)
    return ((rows[:, ONE_BIT.header_bytes :, None] >> shifts) & 1).flatten(1)
