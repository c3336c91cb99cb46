"""The published one-bit mean: one scale for a whole vector, and a residual at both stages."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from compressed_optim.comm.pipeline import Returning
from compressed_optim.comm.transports.base import Transport
from compressed_optim.rules.spec import TensorState

RESIDUALS = ("worker_error", "server_error")
_SCALE_BYTES = 4


def residual_sizes(size: int, world_size: int) -> dict[str, int]:
    """A vector is padded with zeros, which count in its scale as they do in DeepSpeed."""
    padded = size + -size % (world_size * math.lcm(world_size, 8))
    return dict(zip(RESIDUALS, (padded, padded // world_size), strict=True))


def drop_residuals(state: TensorState) -> None:
    for key in RESIDUALS:
        state.pop(key, None)


def one_bit_means(
    transport: Transport, vectors: Sequence[Tensor], states: Sequence[TensorState]
) -> Returning[list[Tensor]]:
    """Each vector's compressed mean over ranks, the same bits on all, in two collectives.

    A vector's residuals are kept in its entry of ``states``. One rank compresses nothing.
    """
    ranks = transport.world_size
    if ranks == 1 or not vectors:
        return list(vectors)
    for vector, state in zip(vectors, states, strict=True):
        for key, size in residual_sizes(vector.numel(), ranks).items():
            if key not in state:
                state[key] = vector.new_zeros(size)
        state["worker_error"][: vector.numel()] += vector.reshape(-1)
    workers, servers = ([state[key] for state in states] for key in RESIDUALS)
    chunks = [len(server) for server in servers]

    sent = _compress(workers, ranks)
    received = torch.empty_like(sent)
    yield transport.all_to_all(received, sent)
    for server, rows in zip(servers, _decompress(received, chunks), strict=True):
        server += rows.div_(ranks).sum(dim=0)
    yield transport.all_gather(received, _compress(servers, 1)[0])
    return [
        rows.view(-1)[: vector.numel()].view(vector.shape)
        for vector, rows in zip(vectors, _decompress(received, chunks), strict=True)
    ]


def rms(values: Tensor) -> Tensor:
    """In float64, where the squares of float32 values neither overflow nor vanish."""
    norm: Tensor = torch.linalg.vector_norm(values, dtype=torch.float64)
    return norm / math.sqrt(max(values.numel(), 1))


def _compress(vectors: list[Tensor], rows: int) -> Tensor:
    """Rows of all the scales and then a chunk of each vector's signs. Vectors keep the error."""
    scales = torch.stack([rms(vector) for vector in vectors]).float()
    signs = []
    for vector, scale in zip(vectors, scales, strict=True):
        negative = vector < 0
        vector -= torch.where(negative, -scale, scale)
        signs.append(negative.view(rows, len(vector) // rows))
    bits = torch.cat(signs, dim=1).to(torch.uint8).unflatten(1, (-1, 8)) << _shifts(scales)
    header = scales.view(torch.uint8).expand(rows, -1)
    message = torch.cat([header, bits.sum(dim=2, dtype=torch.uint8)], dim=1)
    return F.pad(message, (0, -message.shape[1] % _SCALE_BYTES))  # so that scales stay aligned


def _decompress(message: Tensor, chunks: list[int]) -> list[Tensor]:
    """For each vector, the values of its chunk in each row."""
    header = _SCALE_BYTES * len(chunks)
    scales = message[:, :header].view(torch.float32).split(1, dim=1)
    bits = (message[:, header:, None] >> _shifts(message)) & 1
    negative = bits.bool().flatten(1)[:, : sum(chunks)].split(chunks, dim=1)
    return [torch.where(n, -scale, scale) for n, scale in zip(negative, scales, strict=True)]


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)
