"""What an owner makes of the replicas' pseudo-gradients, before it shares the result."""

import torch
from torch import Tensor

from compressed_optim.kernels import wire
from compressed_optim.kernels.interface import Kernels
from compressed_optim.kernels.wire import BLOCK, ONE_BIT
from compressed_optim.rules.orthogonal import orthogonalized

_WORDS_PER_BLOCK = ONE_BIT.size(BLOCK) // ONE_BIT.word_bytes
_TINY = torch.finfo(torch.float32).tiny


def mean_direction(
    own: Tensor, messages: list[Tensor], kernels: Kernels, first: int, row_length: int
) -> Tensor:
    """The mean of ``own`` and what the messages stand for, as long as a typical one of them.

    A plain mean would shrink with the root of the number of replicas wherever noise parts them,
    and an outer learning rate that made up for that would overshoot wherever they agree. Any that
    is not finite is left out. All the arguments are used up. Nothing waits for a GPU.

    Args:
        first: The element at which the first whole row of a matrix begins.
        row_length: The singular values of those rows are flattened, unless it is 0.
    """
    count, squares = len(own), own.square().sum()
    finite = squares.isfinite()
    total, values = own.masked_fill_(~finite, 0), torch.empty_like(own)
    squares, replicas = squares.where(finite, 0).double(), finite.double()
    lengths = (count - BLOCK * torch.arange(wire.blocks(count), device=own.device)).clamp(max=BLOCK)
    for message in messages:
        scales = message.view(torch.float32)[::_WORDS_PER_BLOCK]
        theirs = (scales.square() * lengths).sum()
        finite = theirs.isfinite()
        scales.masked_fill_(~finite, 0)
        kernels.decode(message, values)
        total += values
        squares += theirs.where(finite, 0)
        replicas += finite
    # Replicas that cancel each other get no more than if they were merely independent.
    wanted = torch.minimum(squares.sqrt(), _norm(total)) / replicas.clamp(min=1).sqrt()
    if row_length > 1 and (rows := (count - first) // row_length) > 1:
        matrix = total[first:][: rows * row_length].view(rows, row_length)
        flat = orthogonalized(matrix)
        torch.mul(flat, _norm(matrix) / _norm(flat).clamp(min=_TINY), out=matrix)
    return total.mul_((wanted / _norm(total).clamp(min=_TINY)).float())


def _norm(values: Tensor) -> Tensor:
    """Torch's own adds in sequence on a CPU, and so is far off for a large tensor."""
    return values.square().sum().sqrt()
