"""The kernels in plain PyTorch: the specification of the native ones, down to the last bit."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from compressed_optim.kernels import wire
from compressed_optim.kernels.interface import SKETCH, TILE, Kernels
from compressed_optim.kernels.jobs import Job, Operation
from compressed_optim.kernels.tables import Coefficients, Scalars, TensorList
from compressed_optim.kernels.wire import BLOCK

Word = TypeVar("Word", int, Tensor)

# A sum adds rows in sequence, then folds their columns in halves. See csrc/common/format.h.
BLOCK_COLUMNS = 128
STATISTICS_COLUMNS = 32
TILE_PARTS = 4
SIGN_ROWS = 32  # rows that take their signs from one hash
RESIDUAL_LIMIT = 2.0**56  # a block's squares must stay finite, or it could never be sent
WORD = 0xFFFFFFFF


class ReferenceKernels(Kernels):
    name = "reference"

    def run(self, job: Job) -> None:
        for row in job.slices.rows.tolist():
            run = _Run(job, *row)
            mirror = None if job.mirror is None else run.of(job.mirror)
            values = [run.of(tensors) for tensors in job.lists]
            if mirror is not None and job.operation is not Operation.REFLECT:
                _follow(values[0], mirror)
            if function := _FUNCTIONS[job.operation]:
                function(run, *values)
            if mirror is not None and job.operation is not Operation.FOLLOW:
                mirror.copy_(rounded(values[0], mirror.dtype))

    def run_statistics(
        self, operation: Operation, lists: list[TensorList], table: Coefficients | None, seed: int
    ) -> Tensor:
        count, device = len(lists[0].tensors), lists[0].device
        report = torch.zeros(count, SKETCH + 1, dtype=torch.float32, device=device)
        for number in range(count):
            if lists[0].sizes[number] and all(tensors.held[number] for tensors in lists):
                values = [tensors[number].detach().view(-1).float() for tensors in lists]
                if table is not None:
                    values = [_MEASURED[operation](table[number], *values)]
                report[number] = _statistics(values[0], seed, number)
        return report


def rounded(master: Tensor, dtype: torch.dtype) -> Tensor:
    """To the nearest 16-bit value, ties to even. A finite value stays finite."""
    limit = torch.finfo(dtype).max
    nearest = master.clamp(-limit, limit).where(master.isfinite(), master).to(dtype)
    return nearest.masked_fill_(master.isnan(), np.nan)  # casts differ in which NaN they give


class _Run(NamedTuple):
    """One slice of a job, and views of it."""

    job: Job
    tensor: int
    start: int
    size: int
    offset: int

    @property
    def c(self) -> Scalars[float]:
        assert self.job.table is not None
        return self.job.table[self.tensor]

    @property
    def message(self) -> Tensor:
        return self.within(self.job.message)

    @property
    def messages(self) -> list[Tensor]:
        return [] if self.job.received is None else [*map(self.within, self.job.received.messages)]

    @property
    def out(self) -> Tensor:
        return self.within(self.job.output)

    def of(self, tensors: TensorList) -> Any:
        """None if the tensor is missing."""
        if (tensor := tensors.tensors[self.tensor]) is None:
            return None
        if tensors.dtype is torch.uint8:
            return tensor.narrow(0, wire.ONE_BIT.size(self.start), wire.ONE_BIT.size(self.size))
        return tensor.detach().view(-1).narrow(0, self.start, self.size)

    def within(self, message: Tensor | None) -> Tensor:
        assert message is not None
        self.job.slices.require_room(len(message))
        return message.narrow(0, self.offset, self.job.slices.wire.size(self.size))


def _adamw(run: _Run, p: Tensor, g: Tensor, m: Tensor, v: Tensor, maximum: Tensor | None) -> None:
    c = run.c
    g = g.float() + p.mul(c.l2)
    m.copy_(_next_momentum(m, g, c))
    v.copy_(_next_variance(v, g, c))
    if maximum is not None:
        v = maximum.clamp_(min=v)
    p.copy_(_next_parameter(p, m / _adam_denominator(v, c), c))


def _pack(run: _Run, own: Tensor, residual: Tensor) -> None:
    values, messages = own.float() + residual, run.messages
    if others := [m for rank, m in enumerate(messages) if rank != run.job.senders[2]]:
        values += reduce(torch.add, (wire.decode(message, run.size) for message in others))
    _compress(values, residual, run.out, weight=1 / max(len(messages), 1))


def _pack_update(
    run: _Run,
    g: Tensor,
    v: Tensor,
    shared: Tensor,
    bits: Tensor,
    floats: Tensor | None,
    residual: Tensor,
) -> None:
    c, g = run.c, g.float()
    v.copy_(_next_variance(v, g, c))
    last = wire.decode(bits, run.size) if floats is None else floats.float()
    _pack(run, _next_momentum(last, g / _guarded(shared, v, c), c), residual)


def _local_step(run: _Run, p: Tensor, g: Tensor, v: Tensor, shared: Tensor, u: Tensor) -> None:
    c, g = run.c, g.float()
    v.copy_(_next_variance(v, g, c))
    direction = _next_momentum(u.float(), g / _guarded(shared, v, c), c)
    p.copy_(_next_parameter(p, direction, c))
    limit = torch.finfo(u.dtype).max
    u.copy_(direction.clamp(-limit, limit))


def _pack_pseudo_gradient(run: _Run, p: Tensor, anchor: Tensor, residual: Tensor) -> None:
    moved = anchor.mul(run.c.decay) - p
    _pack(run, moved.mul(run.c.momentum_gain), residual)


def _average(run: _Run, residual: Tensor) -> None:
    _, _, rank = run.job.senders
    _pack(run, wire.decode(run.messages[rank], run.size), residual)


def _unpack(run: _Run, values: Tensor) -> None:
    values.copy_(wire.decode(run.message, run.size))


def _apply_update(run: _Run, p: Tensor, bits: Tensor | None, mask: Tensor | None = None) -> None:
    moved = _next_parameter(p, wire.decode(run.message, run.size), run.c)
    if mask is not None:
        moved = p.mul(run.c.decay).where(wire.decode_mask(mask, run.size), moved)
    p.copy_(moved)
    if bits is not None:
        bits.copy_(run.message)


def _find_nonzero(run: _Run, g: Tensor | None, v: Tensor | None, mask: Tensor) -> None:
    nonzero = torch.zeros(run.size, dtype=torch.bool, device=mask.device)
    for values in g, v:
        if values is not None:
            nonzero |= values != 0
    found = _rows(nonzero & wire.decode_mask(mask, run.size), BLOCK)
    masked = wire.records(mask, run.size)[:, wire.ONE_BIT.header_bytes :] != 0
    flags = masked.any(dim=1).int() | found.any(dim=1).int() << 8
    run.out.copy_(wire.encode(found, flags, run.size))


def _pack_variance(run: _Run, g: Tensor | None, v: Tensor) -> None:
    g = torch.zeros_like(v) if g is None else g.float()
    run.out.view(torch.bfloat16).copy_(_next_variance(v, g, run.c))


def _average_variance(run: _Run) -> None:
    mean, messages = run.out.new_zeros(run.size, dtype=torch.float32), run.messages
    for message in messages:
        mean += message.view(torch.bfloat16).float() * (1 / len(messages))
    run.out.view(torch.bfloat16).copy_(_adam_denominator(mean, run.c))


def _collect(run: _Run, values: Tensor | None) -> None:
    if values is None:
        run.out.zero_()
        return
    floats = run.out.view(torch.float32).copy_(values)
    if run.job.table is not None:
        floats.mul_(run.c.momentum_gain)


def _store(run: _Run, values: Tensor) -> None:
    values.copy_(run.message.view(values.dtype))


def _follow(master: Tensor, mirror: Tensor) -> None:
    master.copy_(master.where(rounded(master, mirror.dtype) == mirror, mirror))


def _adamw_direction(c: Scalars[float], p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> Tensor:
    denominator = _adam_denominator(_next_variance(v, g, c), c)
    return (_next_momentum(m, g, c) / denominator).mul(c.lr) + p.mul(c.l2)


def _normalised(c: Scalars[float], g: Tensor, v: Tensor, shared: Tensor) -> Tensor:
    return g / _guarded(shared, _next_variance(v, g, c), c).add(2.0**-126)


_FUNCTIONS: dict[Operation, Callable[..., None] | None] = {
    Operation.ADAMW: _adamw,
    Operation.PACK_FLOAT: _pack,
    Operation.PACK_HALF: _pack,
    Operation.PACK_UPDATE: _pack_update,
    Operation.LOCAL_STEP: _local_step,
    Operation.PACK_PSEUDO_GRADIENT: _pack_pseudo_gradient,
    Operation.AVERAGE: _average,
    Operation.UNPACK: _unpack,
    Operation.APPLY_UPDATE: _apply_update,
    Operation.FIND_NONZERO: _find_nonzero,
    Operation.PACK_VARIANCE: _pack_variance,
    Operation.AVERAGE_VARIANCE: _average_variance,
    Operation.COLLECT: _collect,
    Operation.STORE_BFLOAT16: _store,
    Operation.STORE_FLOAT: _store,
    Operation.STORE_BITS: _store,
    Operation.FOLLOW: None,
    Operation.REFLECT: None,
}
_MEASURED: dict[Operation, Callable[..., Tensor]] = {
    Operation.ADAMW_STATISTICS: _adamw_direction,
    Operation.UPDATE_STATISTICS: _normalised,
}


def _statistics(values: Tensor, seed: int, number: int) -> Tensor:
    parts = _rows(values, TILE).view(-1, TILE_PARTS, TILE // TILE_PARTS)
    used = min(-(-len(values) // BLOCK) * BLOCK, parts.shape[2])
    rows = parts[:, :, :used].unflatten(2, (-1, STATISTICS_COLUMNS)).transpose(1, 2).flatten(1, 2)
    signs = _random_signs(seed, number, rows.numel(), rows.device).view_as(rows)
    sums = torch.cat([_sum(rows * signs, SKETCH), _sum(rows * rows, 1)], dim=1)
    return sums.sum(0, dtype=torch.float64)


def _next_momentum(momentum: Tensor, grad: Tensor, c: Scalars[float]) -> Tensor:
    return momentum.mul(c.beta1) + grad.mul(c.momentum_gain)


def _next_variance(variance: Tensor, grad: Tensor, c: Scalars[float]) -> Tensor:
    return variance.mul(c.beta2) + (grad * grad).mul(c.variance_gain)


def _adam_denominator(variance: Tensor, c: Scalars[float]) -> Tensor:
    return _root(variance.mul(c.variance_scale).add(c.inner_eps)).add(c.eps)


def _guarded(shared: Tensor, variance: Tensor, c: Scalars[float]) -> Tensor:
    return torch.maximum(shared.float(), _root(variance * c.floor_scale))


def _next_parameter(param: Tensor, direction: Tensor, c: Scalars[float]) -> Tensor:
    return param.mul(c.decay) - direction.mul(c.lr)


def _compress(values: Tensor, residual: Tensor, out: Tensor, weight: float) -> None:
    count = len(values)
    x = _rows(values, BLOCK)
    real = (count - BLOCK * torch.arange(len(x), device=x.device)).clamp(max=BLOCK)
    scales = _root(_sum((x * x).unflatten(1, (-1, BLOCK_COLUMNS)), 1) / real[:, None].float())
    finite = scales.isfinite()
    sent = (scales * weight).where(finite, np.nan).flatten()
    out.copy_(wire.encode(x.signbit() & finite, sent, count))
    limit = min(torch.finfo(residual.dtype).max, RESIDUAL_LIMIT)
    lost = (x - scales.copysign(x)).clamp(-limit, limit)
    residual.copy_(lost.where(finite, _rows(residual, BLOCK)).flatten()[:count])


def _root(x: Tensor) -> Tensor:
    # Torch's float32 root comes from a vector library that does not always round correctly.
    return x.double().sqrt().float()


def _rows(values: Tensor, width: int) -> Tensor:
    return F.pad(values, (0, -len(values) % width)).view(-1, width)


def _sum(rows: Tensor, keep: int) -> Tensor:
    """Reduce each matrix of ``rows`` to ``keep`` sums, in the fixed order."""
    if rows.is_cpu:  # where, unlike sum(), this adds one row after another
        first = torch.zeros((), dtype=torch.int64, device=rows.device).expand_as(rows)
        total = torch.zeros_like(rows[:, :1]).scatter_add_(1, first, rows).squeeze(1)
    else:  # another order, but one that is the same each time
        total = rows.sum(1)
    while total.shape[1] > keep:
        total = torch.add(*total.chunk(2, dim=1))
    return total


def _mix(x: Word) -> Word:
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & WORD
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & WORD
    return x ^ (x >> 16)


def _random_signs(seed: int, tensor: int, count: int, device: torch.device) -> Tensor:
    key = _mix((_mix(seed & WORD) + tensor) & WORD)
    words = _mix((key + torch.arange(count // SIGN_ROWS, device=device)) & WORD).int()
    shifts = torch.arange(SIGN_ROWS, dtype=torch.int32, device=device)
    return torch.where(
        (words.view(-1, 1, STATISTICS_COLUMNS) << shifts[:, None]) < 0, -1, 1
    ).float()
