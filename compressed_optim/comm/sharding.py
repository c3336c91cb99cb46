"""Gives each rank of a host a shard of every tensor, and moves shards between those ranks."""

from collections import deque
from itertools import cycle

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from compressed_optim.comm import fusing
from compressed_optim.comm.buckets import Bucket, Line
from compressed_optim.comm.transports.base import Pending, Transport
from compressed_optim.kernels.interface import Kernels
from compressed_optim.kernels.tables import Coefficients, Flags, Slices, TensorList, upload
from compressed_optim.kernels.wire import BLOCK, FLOAT32, ONE_BIT, Format, Ints, blocks

IN_FLIGHT = 2  # buckets of floats: one travels while the next is filled
ALIGNMENT = 256  # of each rank's chunk, in bytes
_BLOCK_BYTES = FLOAT32.size(BLOCK)


def bounds(sizes: Ints, ranks: int) -> tuple[Ints, Ints]:
    """Where each rank's shard of each tensor starts, and its length, in a row per rank.

    They depend on nothing but the tensor's size and number, so frozen or added tensors neither
    move other shards nor unbalance them. The order rotates, which shares out the small tensors.
    """
    place = (np.arange(ranks)[:, None] + np.arange(len(sizes))) % ranks
    start, end = (np.minimum(blocks(sizes) * p // ranks * BLOCK, sizes) for p in (place, place + 1))
    return start, end - start


def plan(sizes: Ints, chosen: Flags, wire: Format, rank: int, ranks: int) -> Bucket:
    """A message in which each rank's chunk holds its shards of the chosen tensors."""
    starts, counts = bounds(sizes, ranks)
    lengths = wire.size(counts * chosen)
    chunk_bytes = -(-int(lengths.sum(axis=1).max()) // ALIGNMENT) * ALIGNMENT
    owner, tensor = lengths.nonzero()
    offsets = lengths.cumsum(axis=1) - lengths
    rows = np.stack(
        [tensor, *(table[owner, tensor] for table in (starts, counts, offsets))], axis=1
    )
    return _bucket(rows, owner, chunk_bytes, sizes, wire, rank, ranks)


def _float_buckets(sizes: Ints, chosen: Flags, rank: int, ranks: int) -> list[Bucket]:
    """Each rank's shards stand in a line of whole blocks, and each bucket takes the next stretch.

    So a large tensor spans buckets, and is still in one piece when they are laid end to end.
    """
    whole = plan(sizes, chosen, FLOAT32, rank, ranks)
    owners = whole.everything.rows[:, 3] // max(whole.chunk_bytes, 1)
    lines = [Line(Slices(whole.everything.rows[owners == r], sizes, FLOAT32)) for r in range(ranks)]
    longest = max(line.blocks for line in lines)
    stretch = max(fusing.FUSED_BYTES // (ranks * _BLOCK_BYTES), 1)
    edges = np.append(np.arange(0, longest, stretch), longest)
    parts = []
    for number, line in enumerate(lines):
        if line.blocks:
            rows, piece = line.cut(edges.clip(max=line.blocks))
            before = blocks(rows[:, 2]).cumsum() - blocks(rows[:, 2])
            rows[:, 3] = (before - edges[piece]) * _BLOCK_BYTES
            parts.append(np.column_stack([rows, piece, np.full(len(rows), number)]))
    table = np.concatenate([np.zeros((0, 6), np.int64), *parts])
    buckets = []
    for number, length in enumerate(np.diff(edges).tolist()):
        rows = table[table[:, 4] == number]
        buckets.append(
            _bucket(rows[:, :4], rows[:, 5], length * _BLOCK_BYTES, sizes, FLOAT32, rank, ranks)
        )
    return buckets


def _bucket(
    rows: Ints, owner: Ints, chunk_bytes: int, sizes: Ints, wire: Format, rank: int, ranks: int
) -> Bucket:
    placed = rows.copy()
    placed[:, 3] += owner * chunk_bytes
    return Bucket(
        chunk_bytes,
        everything=Slices(placed, sizes, wire, ranks * chunk_bytes),
        others=Slices(placed[owner != rank], sizes, wire, ranks * chunk_bytes),
        owned=Slices(rows[owner == rank], sizes, wire, chunk_bytes),
    )


class FloatShards:
    """Exact means of this rank's shards, and the way back, for a set of tensors."""

    def __init__(
        self, sizes: Ints, members: Flags, host: Transport, kernels: Kernels, device: torch.device
    ) -> None:
        self.members, self._host, self._kernels = members, host, kernels
        self._buckets = _float_buckets(sizes, members, host.rank, host.world_size)
        lengths = [bucket.chunk_bytes // 4 for bucket in self._buckets]
        self._memory = torch.zeros(sum(lengths), dtype=torch.float32, device=device)
        self._chunks = self._memory.split_with_sizes(lengths)
        # Each has a row for every rank, and one to send from.
        self._spare = [
            self._memory.new_zeros((host.world_size + 1) * n) for n in lengths[:IN_FLIGHT]
        ]
        counts = bounds(sizes, host.world_size)[1][host.rank]
        taken = blocks(counts * members) * BLOCK
        places = zip((taken.cumsum() - taken).tolist(), (counts * members).tolist(), strict=True)
        means = [self._memory.narrow(0, start, n) if n else None for start, n in places]
        self._means = TensorList(means, counts, torch.float32, device)

    def scatter(self, values: TensorList) -> TensorList:
        """This rank's shards of the host's mean. They last until the next call."""
        waiting: deque[Pending] = deque()
        for bucket, chunk, spare in zip(self._buckets, self._chunks, cycle(self._spare)):
            rows, _ = self._message(bucket, spare)
            if len(waiting) == IN_FLIGHT:
                waiting.popleft().wait()
            self._kernels.collect(bucket.everything, values, _bytes(rows))
            waiting.append(self._host.reduce_scatter(chunk, rows))
        for pending in waiting:
            pending.wait()
        self._memory.mul_(1 / self._host.world_size)
        return self._means

    def gather(self, values: TensorList, chosen: Flags) -> None:
        """Overwrite the other shards of the chosen tensors with their owners' values."""
        waiting: deque[tuple[Pending, Slices, Tensor]] = deque()

        def store() -> None:
            pending, slices, rows = waiting.popleft()
            pending.wait()
            self._kernels.store(slices, values, _bytes(rows))

        needed = [bucket for bucket in self._buckets if chosen[bucket.everything.tensor].any()]
        for bucket, spare in zip(needed, cycle(self._spare)):
            rows, chunk = self._message(bucket, spare)
            if len(waiting) == IN_FLIGHT:
                store()
            self._kernels.collect(bucket.owned.only(chosen), values, _bytes(chunk))
            waiting.append((self._host.all_gather(rows, chunk), bucket.others.only(chosen), rows))
        while waiting:
            store()

    def _message(self, bucket: Bucket, spare: Tensor) -> tuple[Tensor, Tensor]:
        ranks = self._host.world_size
        rows = spare[: (ranks + 1) * bucket.chunk_bytes // 4].view(ranks + 1, -1)
        return rows[:ranks], rows[ranks]


class BitShards:
    """Lets a host's ranks repeat each other's one-bit steps, which is 31 times less to move."""

    def __init__(
        self, sizes: Ints, members: Flags, host: Transport, kernels: Kernels, device: torch.device
    ) -> None:
        self.members, self._host, self._kernels = members, host, kernels
        self._bucket = bucket = plan(sizes, members, ONE_BIT, host.rank, host.world_size)
        self._own = torch.zeros(bucket.chunk_bytes, dtype=torch.uint8, device=device)
        self._all = self._own.new_zeros(host.world_size, bucket.chunk_bytes)
        self._not_kept = TensorList([None] * len(sizes), sizes, torch.uint8, device)
        tensor, _, count, offset = bucket.owned.rows.T
        row = np.repeat(np.arange(len(tensor)), blocks(count))
        block = np.arange(len(row)) - (blocks(count).cumsum() - blocks(count))[row]
        self._scale_words = upload((offset[row] + block * ONE_BIT.size(BLOCK)) // 4, device)
        self._scale_tensors = upload(tensor[row], device)

    def gather(
        self,
        params: TensorList,
        bits: TensorList,
        masks: TensorList | None,
        lr: NDArray[np.float32],
        decay: Coefficients,
    ) -> None:
        """Move the other shards of ``params`` as their owners have moved them.

        Each owner has learning rates of its own, and puts them into the scales that it sends. That
        rounds as its own step did. ``decay`` holds each tensor's decay, and learning rates of one.
        ``masks`` are those of whole tensors.
        """
        owned = self._bucket.owned
        if parts := [t for n in owned.tensor.tolist() if (t := bits.tensors[n]) is not None]:
            torch.cat(parts, out=self._own[: owned.message_bytes])
            words, factors = self._own.view(torch.float32), upload(lr, self._own.device)
            scaled = words.index_select(0, self._scale_words) * factors[self._scale_tensors]
            words.index_copy_(0, self._scale_words, scaled)
        self._host.all_gather(self._all, self._own).wait()
        others, message = self._bucket.others, self._all.view(-1)
        self._kernels.apply_update(others, decay, params, self._not_kept, message, masks)


class MaskShards:
    """Keeps the masks of whole tensors, put together from those of a host's shards."""

    def __init__(
        self, sizes: Ints, host: Transport, kernels: Kernels, device: torch.device
    ) -> None:
        self.current: Flags = np.zeros(len(sizes), np.bool_)  # the same on all the host's ranks
        self._host, self._kernels = host, kernels
        self._whole = TensorList([None] * len(sizes), sizes, torch.uint8, device)

    def gather(self, own: TensorList | None, needed: Flags) -> TensorList | None:
        """Given this rank's masks, if it has any. It sends only those that are not current."""
        if (stale := needed & ~self.current & (self._whole.sizes > 0)).any():
            self._update(own, stale)
            self.current |= stale
        return self._whole if self._whole.held.any() else None

    def _update(self, own: TensorList | None, stale: Flags) -> None:
        sizes, device, host = self._whole.sizes, self._whole.device, self._host
        bucket = plan(sizes, stale, ONE_BIT, host.rank, host.world_size)
        sent = torch.zeros(bucket.chunk_bytes, dtype=torch.uint8, device=device)
        for number, _, count, offset in bucket.owned.rows.tolist():
            if own is not None and own.held[number]:
                sent.narrow(0, offset, ONE_BIT.size(count)).copy_(own[number])
        received = sent.new_empty(host.world_size, len(sent))
        host.all_gather(received, sent).wait()
        masks, numbers = list(self._whole.tensors), stale.nonzero()[0].tolist()
        for number in numbers:
            masks[number] = sent.new_empty(ONE_BIT.size(int(sizes[number])))
        wholes = TensorList(masks, sizes, torch.uint8, device)
        self._kernels.store(bucket.everything, wholes, received.view(-1))
        largest = torch.stack([wholes[number].max() for number in numbers]).tolist()
        for number, byte in zip(numbers, largest, strict=True):
            masks[number] = masks[number] if byte else None
        self._whole = TensorList(masks, sizes, torch.uint8, device)


def _bytes(floats: Tensor) -> Tensor:
    return floats.view(-1).view(torch.uint8)
