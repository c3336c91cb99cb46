"""Fuses tensors into buckets, and gives each rank a chunk of each bucket to average.

The blocks of all tensors stand in one line, which is cut into a region per rank, of equal bytes.
Bucket ``k`` is the ``k``-th piece of every region. So a rank owns the same elements, and results
are the same, however many buckets there are.
"""

from dataclasses import dataclass

import numpy as np

from compressed_optim.comm.transports.base import Transport
from compressed_optim.kernels.tables import Flags, Slices
from compressed_optim.kernels.wire import BLOCK, Ints, blocks

# More buckets hide more of the packing behind the link, and each costs two collectives.
BUCKET_BYTES = 768 * 1024
NCCL_BUCKET_BYTES = 16 * 2**20  # a GPU packs a smaller one faster than the host can queue it
MIN_CHUNK_BYTES = 32 * 1024
MAX_BUCKETS = 8


@dataclass(frozen=True)
class Bucket:
    chunk_bytes: int
    everything: Slices  # placed in a message of one chunk per rank
    others: Slices  # the same, without this rank's chunk
    owned: Slices  # this rank's chunk, placed in a message of its own

    def only(self, chosen: Flags) -> "Bucket":
        parts = self.everything, self.others, self.owned
        return Bucket(self.chunk_bytes, *(slices.only(chosen) for slices in parts))


class Line:
    """The blocks of some slices, numbered end to end."""

    def __init__(self, slices: Slices) -> None:
        self.slices = slices
        self.block_bytes = slices.wire.size(BLOCK)
        count = slices.rows[:, 2]
        self.first_block = np.concatenate([[0], blocks(count).cumsum()])
        self.first_byte = np.concatenate([[0], slices.wire.size(count).cumsum()])
        self.blocks, self.bytes = int(self.first_block[-1]), int(self.first_byte[-1])

    def block_near(self, byte: Ints) -> Ints:
        """The block boundaries nearest to some byte positions."""
        row = np.searchsorted(self.first_byte, byte, side="right") - 1
        within = (byte - self.first_byte[row] + self.block_bytes // 2) // self.block_bytes
        nearest: Ints = self.first_block[row] + within
        return nearest

    def byte_at(self, block: Ints) -> Ints:
        row = np.searchsorted(self.first_block, block, side="right") - 1
        byte: Ints = self.first_byte[row] + (block - self.first_block[row]) * self.block_bytes
        return byte

    def cut(self, edges: Ints) -> tuple[Ints, Ints]:
        """The rows that lie between ascending block numbers, and the piece that each is in.

        Each row's offset counts from the start of its piece.
        """
        bounds = np.union1d(edges, self.first_block.clip(edges[0], edges[-1]))
        begin, end = bounds[:-1], bounds[1:]
        row = np.searchsorted(self.first_block, begin, side="right") - 1
        piece = np.searchsorted(edges, begin, side="right") - 1
        tensor, start, count, _ = self.slices.rows[row].T
        skipped = (begin - self.first_block[row]) * BLOCK
        count = np.minimum(count - skipped, (end - begin) * BLOCK)
        offset = self.byte_at(begin) - self.byte_at(edges)[piece]
        return np.stack([tensor, start + skipped, count, offset], axis=1), piece


def bucket_count(message_bytes: int, world_size: int, *, nccl: bool = False) -> int:
    target = max(NCCL_BUCKET_BYTES if nccl else BUCKET_BYTES, MIN_CHUNK_BYTES * world_size)
    return min(max(message_bytes // target, 1), MAX_BUCKETS)


def plan_for(slices: Slices, link: Transport) -> list[Bucket]:
    """The transport decides, and not the device, since ranks may mix CPUs and GPUs."""
    return plan(slices, link.rank, link.world_size, nccl=link.name == "nccl")


def plan(slices: Slices, rank: int, world_size: int, *, nccl: bool = False) -> list[Bucket]:
    line, sizes, wire = Line(slices), slices.sizes, slices.wire
    count = bucket_count(line.bytes, world_size, nccl=nccl)
    pieces = world_size * count
    edges = line.block_near(np.arange(pieces + 1) * line.bytes // pieces)
    rows, piece = line.cut(edges)
    owner, bucket = np.divmod(piece, count)
    chunk_bytes = np.diff(line.byte_at(edges)).reshape(world_size, count).max(axis=0)

    placed = rows.copy()
    placed[:, 3] += owner * chunk_bytes[bucket]
    buckets = []
    for k in np.flatnonzero(chunk_bytes):
        length = int(chunk_bytes[k])
        here, whole = bucket == k, world_size * length
        buckets.append(
            Bucket(
                length,
                everything=Slices(placed[here], sizes, wire, whole),
                others=Slices(placed[here & (owner != rank)], sizes, wire, whole),
                owned=Slices(rows[here & (owner == rank)], sizes, wire, length),
            )
        )
    return buckets
