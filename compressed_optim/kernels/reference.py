"""The kernels in plain PyTorch: the specification of the native ones, down to the last bit."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from compressed_optim.kernels import wire
from compressed_optim.kernels.interface import SKETCH, TILE, Kernels, Received
from compressed_optim.kernels.tables import Coefficients, Scalars, Slices, TensorList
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

    def statistics(self, grad: TensorList, seed: int) -> Tensor:
        report = torch.zeros(len(grad.tensors), SKETCH + 1, dtype=torch.float32, device=grad.device)
        for number, tensor in enumerate(grad.tensors):
            if tensor is None or not tensor.numel():
                continue
            values = tensor.detach().view(-1).float()
            parts = _rows(values, TILE).view(-1, TILE_PARTS, TILE // TILE_PARTS)
            used = min(-(-tensor.numel() // BLOCK) * BLOCK, parts.shape[2])
            rows = (
                parts[:, :, :used]
                .unflatten(2, (-1, STATISTICS_COLUMNS))
                .transpose(1, 2)
                .flatten(1, 2)
            )
            signs = _random_signs(seed, number, rows.numel(), rows.device).view_as(rows)
            sums = torch.cat([_sum(rows * signs, SKETCH), _sum(rows * rows, 1)], dim=1)
            report[number] = sums.sum(0, dtype=torch.float64)
        return report

    def adamw_statistics(
        self,
        table: Coefficients,
        param: TensorList,
        grad: TensorList,
        momentum: TensorList,
        variance: TensorList,
        seed: int,
    ) -> Tensor:
        def direction(c: Scalars[float], p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> Tensor:
            denominator = _adam_denominator(_next_variance(v, g, c), c)
            return (_next_momentum(m, g, c) / denominator).mul(c.lr) + p.mul(c.l2)

        return self.statistics(_derived(direction, table, param, grad, momentum, variance), seed)

    def update_statistics(
        self,
        table: Coefficients,
        grad: TensorList,
        variance: TensorList,
        denominator: TensorList,
        seed: int,
    ) -> Tensor:
        def normalised(c: Scalars[float], g: Tensor, v: Tensor, shared: Tensor) -> Tensor:
            return g / _guarded(shared, _next_variance(v, g, c), c).add(2.0**-126)

        return self.statistics(_derived(normalised, table, grad, variance, denominator), seed)

    def adamw(
        self,
        slices: Slices,
        table: Coefficients,
        param: TensorList,
        grad: TensorList,
        momentum: TensorList,
        variance: TensorList,
        maximum: TensorList,
    ) -> None:
        for run in _stepping(slices, param):
            c, p, m, v = table[run.tensor], run.of(param), run.of(momentum), run.of(variance)
            g = run.of(grad).float()
            g = g + p.mul(c.l2)
            m.copy_(_next_momentum(m, g, c))
            v.copy_(_next_variance(v, g, c))
            if maximum.tensors[run.tensor] is not None:
                v = run.of(maximum).clamp_(min=v)
            p.copy_(_next_parameter(p, m / _adam_denominator(v, c), c))

    def pack(
        self,
        slices: Slices,
        values: TensorList,
        residual: TensorList,
        out: Tensor,
        received: Received | None = None,
    ) -> None:
        for run in _runs(slices):
            _send(run, run.of(values).float(), run.of(residual), out, received)

    def pack_update(
        self,
        slices: Slices,
        table: Coefficients,
        grad: TensorList,
        variance: TensorList,
        denominator: TensorList,
        update_bits: TensorList,
        update_floats: TensorList,
        residual: TensorList,
        out: Tensor,
        received: Received | None = None,
    ) -> None:
        for run in _runs(slices):
            c, v = table[run.tensor], run.of(variance)
            g = run.of(grad).float()
            v.copy_(_next_variance(v, g, c))
            guarded = _guarded(run.of(denominator), v, c)
            if update_floats.tensors[run.tensor] is None:
                last = wire.decode(run.of(update_bits), run.count)
            else:
                last = run.of(update_floats)
            update = _next_momentum(last, g / guarded, c)
            _send(run, update, run.of(residual), out, received)

    def local_step(
        self,
        slices: Slices,
        table: Coefficients,
        param: TensorList,
        grad: TensorList,
        variance: TensorList,
        denominator: TensorList,
        update: TensorList,
    ) -> None:
        for run in _stepping(slices, param):
            c, p, v, u = table[run.tensor], run.of(param), run.of(variance), run.of(update)
            g = run.of(grad).float()
            v.copy_(_next_variance(v, g, c))
            u.copy_(_next_momentum(u, g / _guarded(run.of(denominator), v, c), c))
            p.copy_(_next_parameter(p, u, c))

    def pack_pseudo_gradient(
        self,
        slices: Slices,
        table: Coefficients,
        param: TensorList,
        anchor: TensorList,
        residual: TensorList,
        out: Tensor,
        received: Received | None = None,
    ) -> None:
        for run in _runs(slices):
            c = table[run.tensor]
            moved = run.of(anchor).mul(c.decay) - run.of(param)
            _send(run, moved.mul(c.momentum_gain), run.of(residual), out, received)

    def average(
        self, slices: Slices, residual: TensorList, out: Tensor, received: Received
    ) -> None:
        for run in _runs(slices):
            own = wire.decode(run.within(received.messages[received.rank]), run.count)
            _send(run, own, run.of(residual), out, received)

    def unpack(self, slices: Slices, values: TensorList, message: Tensor) -> None:
        for run in _runs(slices):
            run.of(values).copy_(wire.decode(run.within(message), run.count))

    def apply_update(
        self,
        slices: Slices,
        table: Coefficients,
        param: TensorList,
        update_bits: TensorList,
        message: Tensor,
        mask: TensorList | None = None,
    ) -> None:
        for run in _stepping(slices, param):
            c, p = table[run.tensor], run.of(param)
            moved = _next_parameter(p, wire.decode(run.within(message), run.count), c)
            if mask is not None and mask.held[run.tensor]:
                moved = p.mul(c.decay).where(wire.decode_mask(run.of(mask), run.count), moved)
            p.copy_(moved)
            if update_bits.tensors[run.tensor] is not None:
                run.of(update_bits).copy_(run.within(message))

    def find_nonzero(
        self, slices: Slices, grad: TensorList, variance: TensorList, mask: TensorList, out: Tensor
    ) -> None:
        for run in _runs(slices):
            nonzero = torch.zeros(run.count, dtype=torch.bool, device=out.device)
            for tensors in grad, variance:
                if tensors.held[run.tensor]:
                    nonzero |= run.of(tensors) != 0
            found = _rows(nonzero & wire.decode_mask(run.of(mask), run.count), BLOCK)
            masked = wire.records(run.of(mask), run.count)[:, wire.ONE_BIT.header_bytes :] != 0
            flags = masked.any(dim=1).int() | found.any(dim=1).int() << 8
            run.within(out).copy_(wire.encode(found, flags, run.count))

    def pack_variance(
        self,
        slices: Slices,
        table: Coefficients,
        grad: TensorList,
        variance: TensorList,
        out: Tensor,
    ) -> None:
        for run in _runs(slices):
            c, v = table[run.tensor], run.of(variance)
            missing = grad.tensors[run.tensor] is None
            g = torch.zeros_like(v) if missing else run.of(grad).float()
            run.within(out).view(torch.bfloat16).copy_(_next_variance(v, g, c))

    def average_variance(
        self, slices: Slices, table: Coefficients, messages: Tensor, out: Tensor
    ) -> None:
        for run in _runs(slices):
            mean = torch.zeros(run.count, dtype=torch.float32, device=out.device)
            for message in messages:
                mean += run.within(message).view(torch.bfloat16).float() * (1 / len(messages))
            run.within(out).view(torch.bfloat16).copy_(_adam_denominator(mean, table[run.tensor]))

    def collect(
        self, slices: Slices, values: TensorList, out: Tensor, table: Coefficients | None = None
    ) -> None:
        for run in _runs(slices):
            if values.tensors[run.tensor] is None:
                run.within(out).zero_()
            else:
                floats = run.within(out).view(torch.float32).copy_(run.of(values))
                if table is not None:
                    floats.mul_(table[run.tensor].momentum_gain)

    def follow(self, slices: Slices, param: TensorList) -> None:
        for run in _runs(slices):
            run.follow(param)

    def reflect(self, slices: Slices, param: TensorList) -> None:
        for run in _runs(slices):
            run.reflect(param)

    def store(self, slices: Slices, values: TensorList, message: Tensor) -> None:
        for run in _runs(slices):
            run.of(values).copy_(run.within(message).view(values.dtype))


def rounded(master: Tensor, dtype: torch.dtype) -> Tensor:
    """To the nearest 16-bit value, ties to even. A finite value stays finite."""
    limit = torch.finfo(dtype).max
    nearest = master.clamp(-limit, limit).where(master.isfinite(), master).to(dtype)
    return nearest.masked_fill_(master.isnan(), np.nan)  # casts differ in which NaN they give


class _Run:
    """One slice, and views of it."""

    def __init__(self, row: list[int], slices: Slices) -> None:
        self.tensor, self.start, self.count, self.offset = row
        self.slices, self.bytes = slices, slices.wire.size(self.count)

    def of(self, tensors: TensorList) -> Tensor:
        tensor = tensors[self.tensor]
        if tensors.dtype is torch.uint8:
            return tensor.narrow(0, wire.ONE_BIT.size(self.start), self.bytes)
        return tensor.detach().view(-1).narrow(0, self.start, self.count)

    def within(self, message: Tensor) -> Tensor:
        self.slices.require_room(len(message))
        return message.narrow(0, self.offset, self.bytes)

    def follow(self, param: TensorList) -> None:
        if param.mirror is not None and param.mirror.held[self.tensor]:
            master, seen = self.of(param), self.of(param.mirror)
            master.copy_(master.where(rounded(master, seen.dtype) == seen, seen))

    def reflect(self, param: TensorList) -> None:
        if param.mirror is not None and param.mirror.held[self.tensor]:
            seen = self.of(param.mirror)
            seen.copy_(rounded(self.of(param), seen.dtype))


def _runs(slices: Slices) -> Iterator[_Run]:
    return (_Run(row, slices) for row in slices.rows.tolist())


def _stepping(slices: Slices, param: TensorList) -> Iterator[_Run]:
    """Runs in which ``param`` changes, and its mirror with it."""
    for run in _runs(slices):
        run.follow(param)
        yield run
        run.reflect(param)


def _derived(formula: Callable[..., Tensor], table: Coefficients, *lists: TensorList) -> TensorList:
    held = np.logical_and.reduce([tensors.held for tensors in lists])
    values = [
        formula(table[n], *(tensors[n].detach().view(-1).float() for tensors in lists))
        if has
        else None
        for n, has in enumerate(held)
    ]
    return TensorList(values, lists[0].sizes, torch.float32, lists[0].device)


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


def _send(run: _Run, own: Tensor, residual: Tensor, out: Tensor, received: Received | None) -> None:
    values, ranks = own + residual, 1
    if received is not None and (ranks := len(received.messages)) > 1:
        others = [m for rank, m in enumerate(received.messages) if rank != received.rank]
        values += reduce(torch.add, (wire.decode(run.within(m), run.count) for m in others))
    _compress(values, residual, run.within(out), weight=1 / ranks)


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
