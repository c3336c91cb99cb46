"""The gradients that our kernels cannot read, lazy rows and float64 ones: statistics and sums.

Nothing here takes time or memory in proportion to a whole table of which only rows are listed.
"""

import functools
import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.fusing import fuse
from compressed_optim.comm.group import Group
from compressed_optim.comm.pipeline import Pipeline, Returning, sum_in_parts
from compressed_optim.kernels.tables import Flags, Floats, indices, upload
from compressed_optim.rules.adam import Hyperparameters

_DENSE, _SPARSE, _ROWS, _ARITHMETIC, _NORM, _WIDTH = range(6)


class Rows(NamedTuple):
    """A sparse gradient."""

    listed: Tensor  # ascending, and each only once
    values: Tensor  # a row for each

    @classmethod
    def of(cls, grad: Tensor, dtype: torch.dtype) -> "Rows":
        """A row is listed if any of its elements is, even with a value of zero."""
        grad = grad.detach().to_sparse_coo().to(dtype).coalesce()
        first, *others = grad.indices()
        if not others:
            return cls(first, grad.values())
        listed, places = first.unique_consecutive(return_inverse=True)
        values = grad.values().new_zeros(len(listed), *grad.shape[1:])
        return cls(listed, values.index_put_((places, *others), grad.values()))


Gradients = dict[int, Tensor | Rows]
Reports = tuple[list[int], Tensor]  # some tensors' numbers, and every rank's row for each


class SparseStats(NamedTuple):
    """By tensor, and the same on all ranks."""

    dense: Flags  # on any rank
    sparse: Flags
    rows: list[list[int]]  # how many each rank lists
    squares: Floats  # the sum over ranks of |g|^2
    finite: Flags  # and so is the square of the ranks' sum
    same_arithmetic: bool  # torch's own operations give all ranks the same bits

    @classmethod
    def of(cls, parts: list[Reports], doubles: Flags, ranks: int) -> "SparseStats":
        table = np.zeros((ranks, len(doubles), _WIDTH))
        for numbers, reports in parts:
            table[:, numbers] = reports.numpy()
        with np.errstate(over="ignore"):
            squares = (table[:, :, _NORM] ** 2).sum(axis=0)
        return cls(
            dense=np.asarray(table[:, :, _DENSE].any(axis=0)),
            sparse=np.asarray(table[:, :, _SPARSE].any(axis=0)),
            rows=table[:, :, _ROWS].T.astype(np.int64).tolist(),
            squares=squares,
            finite=squares <= np.where(doubles, *(np.finfo(t).max for t in "df")) / ranks,
            same_arithmetic=bool((table[:, :, _ARITHMETIC] == table[0, :, _ARITHMETIC]).all()),
        )


def reports_on(
    chosen: Flags, own: Gradients, hyper: Hyperparameters, group: Group, *, wait: bool
) -> list[Reports]:
    """All ranks must choose the same. It may be read once the host has waited for the device."""
    if not (numbers := indices(chosen)):
        return []
    known = np.zeros((len(numbers), _WIDTH))
    known[:, _ARITHMETIC] = zlib.crc32(np.array(hyper).tobytes(), torch_build(group.device))
    norms = [torch.zeros((), dtype=torch.float64, device=group.device)] * len(numbers)
    for row, number in enumerate(numbers):
        if (grad := own.get(number)) is None:
            continue
        if isinstance(grad, Rows):
            known[row, [_SPARSE, _ROWS]] = 1, len(grad.listed)
            grad = grad.values
        else:
            known[row, _DENSE] = 1
        norms[row] = torch.linalg.vector_norm(grad, dtype=torch.float64)
    report = upload(known, group.device)
    report[:, _NORM] = torch.stack(norms)
    return [(numbers, group.stack(report).to("cpu", non_blocking=not wait))]


def sum_of_float64(group: Group, own: dict[int, Tensor]) -> Returning[dict[int, Tensor]]:
    """Of flat tensors. One rank gets its own back."""
    sums, buffers = dict(own), []
    for numbers in fuse({n: grad.nbytes for n, grad in own.items() if group.world_size > 1}):
        buffers.append(torch.cat([own[number] for number in numbers]))
        parts = buffers[-1].split_with_sizes([len(own[number]) for number in numbers])
        sums.update(zip(numbers, parts, strict=True))
    yield from Pipeline(sum_in_parts(group, buffer, torch.float64) for buffer in buffers)
    return sums


def sum_of_rows(
    group: Group, own: Rows | None, counts: list[int], table: Tensor
) -> Returning[Rows]:
    """The rows that any rank lists, added in rank order. Each lists ``counts[rank]``."""
    if own is not None and group.world_size == 1:
        return own
    listed = torch.zeros(max(counts), dtype=torch.int64, device=table.device)
    values = table.new_zeros(max(counts), *table.shape[1:])
    if not max(counts):
        return Rows(listed, values)
    if own is not None:
        listed[: len(own.listed)], values[: len(own.listed)] = own
    everyone = Rows(*(part.new_empty(group.world_size, *part.shape) for part in (listed, values)))
    yield from [
        group.all_gather(everyone.listed, listed),
        group.all_gather(everyone.values, values),
    ]
    mentions = torch.cat([row[:count] for row, count in zip(everyone.listed, counts, strict=True)])
    union, places = mentions.unique(return_inverse=True)
    total = table.new_zeros(len(union), *table.shape[1:])
    # A call for each rank has no duplicates, whose order a GPU would leave to chance.
    for where, rows in zip(places.split(counts), everyone.values, strict=True):
        total.index_add_(0, where, rows[: len(where)])
    return Rows(union, total)


@functools.cache
def torch_build(device: torch.device) -> int:
    """A hash of what decides how torch rounds."""
    processor = torch.backends.cpu.get_cpu_capability()
    if device.type == "cuda":
        processor = torch.cuda.get_device_name(device)
    return zlib.crc32(f"{torch.__version__} {torch.__config__.show()} {processor}".encode())
