"""Sparse gradients as rows. Nothing here takes time or memory in proportion to a whole table."""

import torch
from torch import Tensor

from compressed_optim.comm.transport import Transport
from compressed_optim.optim.census import Rows


def rows_of(grad: Tensor, dtype: torch.dtype) -> Rows:
    """A row is listed if any of its elements is, even with a value of zero."""
    grad = grad.detach().to_sparse_coo().to(dtype).coalesce()
    first, *others = grad.indices()
    if not others:
        return Rows(first, grad.values())
    listed, places = first.unique_consecutive(return_inverse=True)
    values = grad.values().new_zeros(len(listed), *grad.shape[1:])
    return Rows(listed, values.index_put_((places, *others), grad.values()))


def add_up(peers: Transport, own: Rows | None, counts: list[int], table: Tensor) -> Rows:
    """The rows that any rank lists, added in rank order. Each lists ``counts[rank]``."""
    if own is not None and peers.world_size == 1:
        return own
    listed = torch.zeros(max(counts), dtype=torch.int64, device=table.device)
    values = table.new_zeros(max(counts), *table.shape[1:])
    if not max(counts):
        return Rows(listed, values)
    if own is not None:
        listed[: len(own.listed)], values[: len(own.listed)] = own
    everyone = Rows(*(part.new_empty(peers.world_size, *part.shape) for part in (listed, values)))
    for pending in (
        peers.all_gather(everyone.listed, listed),
        peers.all_gather(everyone.values, values),
    ):
        pending.wait()
    mentions = torch.cat([row[:count] for row, count in zip(everyone.listed, counts, strict=True)])
    union, places = mentions.unique(return_inverse=True)
    total = table.new_zeros(len(union), *table.shape[1:])
    # A call for each rank has no duplicates, whose order a GPU would leave to chance.
    for where, rows in zip(places.split(counts), everyone.values, strict=True):
        total.index_add_(0, where, rows[: len(where)])
    return Rows(union, total)
