"""The rule of Adam, AdamW and AdamScale: exact steps, on lazy rows and in float64 too."""

from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.pipeline import Collectives, Returning
from compressed_optim.kernels.tables import (
    Coefficients,
    Floats,
    Mirror,
    Slices,
    TensorList,
    indices,
)
from compressed_optim.params.fsdp import FsdpPlacement
from compressed_optim.rules.adam import AdamGroup, Hyperparameters
from compressed_optim.rules.base import Measure
from compressed_optim.rules.exact import ExactRule, adam_scalars, as_adam
from compressed_optim.rules.grad_stats import GradStats
from compressed_optim.rules.options import AboveZero, AdamOptions, Flag, option
from compressed_optim.rules.sparse_gradients import (
    Gradients,
    Rows,
    SparseStats,
    reports_on,
    sum_of_float64,
    sum_of_rows,
)


class ExactOptions(AdamOptions):
    l2_decay: bool = False  # for the groups that do not say how they decay

    @property
    def exact_steps(self) -> None:
        return None


class ExactGroup(AdamGroup):
    amsgrad: Flag = option(False, "Divide by the largest variance so far")
    lazy_mode: Flag = option(False, "Update only the rows that a sparse gradient has")


class AdamScaleGroup(ExactGroup):
    new_param_scale: AboveZero = option(5.0, "The cap on the factor that lengthens early steps")


class _Apart(NamedTuple):
    """A step's gradients that the kernels cannot read, and the statistics of both kinds."""

    own: Gradients
    stats: SparseStats
    dense_stats: GradStats


class SparseRule(ExactRule):
    options: ExactOptions
    group_options: ExactGroup
    trains_float64 = True

    def setup(self) -> None:
        self._apart: _Apart | None = None

    def step(
        self, grads: TensorList, stats: GradStats, hyper: Hyperparameters, max_norm: float
    ) -> Collectives:
        if self._apart is None:
            yield from super().step(grads, stats, hyper, max_norm)
            return
        own, found, dense = self._apart
        sums = yield from self._add_up(own, found)
        self.state.hide(self.placement.parameters.doubles)
        others = self._squared_norm(sums, found) if sums and max_norm else 0.0
        mean = yield from self.mean_gradient(grads, dense, max_norm, others)
        yield from self.adam_step(mean, dense, hyper)
        scale = mean.clip / self.replicas.world_size
        self._step_apart(sums, scale, hyper, same_arithmetic=found.same_arithmetic)

    def end_step(self, stats: GradStats) -> None:
        self._apart = None
        super().end_step(stats)

    def group_values(self, group: dict[str, Any]) -> list[float]:
        if group.get("lazy_mode") and isinstance(self.placement, FsdpPlacement):
            raise ValueError(
                "a group has lazy_mode, but a sharded model's gradients are dense. Drop it, or "
                "keep those tables out of FSDP and give them an optimizer of their own."
            )
        return super().group_values(group)

    def statistics(self, hyper: Hyperparameters, measure: Measure) -> tuple[TensorList, GradStats]:
        self._apart, doubles, group = None, self.placement.parameters.doubles, self.replicas
        if not (doubles.any() or hyper.lazy_mode.any()):
            return super().statistics(hyper, measure)
        self.early.close()
        own = self._gradients_apart(hyper)
        reports = reports_on(doubles, own, hyper, group, wait=False)  # the next wait serves both
        grads, dense = measure(own)
        # Only now is it known that all ranks have the same lazy groups.
        reports += reports_on((hyper.lazy_mode > 0) & ~doubles, own, hyper, group, wait=True)
        found = SparseStats.of(reports, doubles, group.world_size)
        if dense.finite.all() and (disputed := found.sparse & dense.stepping).any():
            grads, dense = measure(own.keys() - indices(disputed))
            found = found._replace(sparse=found.sparse & ~disputed)
        self._apart, apart = _Apart(own, found, dense), found.dense | found.sparse
        squares = np.where(apart, found.squares / group.world_size, 0)
        return grads, replace(
            dense,
            stepping=dense.stepping | apart,
            finite=dense.finite & found.finite,
            squared_norms=dense.squared_norms + squares,
            own_squared_norms=dense.own_squared_norms + squares,
        )

    def squared_norms(self, stats: GradStats, *, together: bool) -> Floats | None:
        return None if self._apart else super().squared_norms(stats, together=together)

    def _gradients_apart(self, hyper: Hyperparameters) -> Gradients:
        parameters = self.placement.parameters
        own: Gradients = {}

        def unscaled(grad: Tensor) -> Tensor:
            return grad if parameters.unscaling == 1 else grad * parameters.unscaling

        for number in indices(parameters.doubles | (hyper.lazy_mode > 0)):
            p = parameters.tensors[number]
            if (grad := p.grad) is None or not p.numel() or number in parameters.ignored:
                continue
            grad = parameters.to_descend(number, grad)
            if hyper.lazy_mode[number] and grad.layout is not torch.strided and grad.sparse_dim():
                parameters.require_as_added(number)
                listed, values = Rows.of(grad, parameters.precise(number).dtype)
                own[number] = Rows(listed, unscaled(values))
            elif parameters.doubles[number]:
                parameters.require_as_added(number)
                own[number] = unscaled(grad.to_dense().double())
        return own

    def _add_up(self, own: Gradients, found: SparseStats) -> Returning[Gradients]:
        """A tensor whose gradient is dense on any rank is summed whole."""
        parameters, whole = self.placement.parameters, {}
        for number in indices(found.dense):
            if not isinstance(grad := own.get(number), Tensor):
                table = torch.zeros_like(parameters.local[number])
                grad = table if grad is None else table.index_copy_(0, grad.listed, grad.values)
            whole[number] = self.placement.shard_of(number, grad).contiguous()
        sums: Gradients = {**(yield from sum_of_float64(self.replicas, whole))}
        for number in indices(found.sparse & ~found.dense):
            rows, table = own.get(number), parameters.precise(number)
            assert not isinstance(rows, Tensor)
            sums[number] = yield from sum_of_rows(self.replicas, rows, found.rows[number], table)
        return sums

    def _squared_norm(self, sums: Gradients, found: SparseStats) -> Tensor | float:
        if self.replicas.world_size == 1:
            return float(found.squares[list(sums)].sum())
        values = [total.values if isinstance(total, Rows) else total for total in sums.values()]
        norms = [torch.linalg.vector_norm(part, dtype=torch.float64) for part in values]
        return torch.stack(norms).square_().sum()

    def _step_apart(
        self,
        sums: Gradients,
        scale: Tensor | float,
        hyper: Hyperparameters,
        *,
        same_arithmetic: bool,
    ) -> None:
        """Step contiguous forms of the tensors or of their listed rows, and put those back."""
        parameters = self.placement.parameters
        steps = np.ones(len(parameters), np.int64)
        doubles: dict[int, list[Tensor]] = {}
        copies: list[tuple[Tensor, Tensor | slice, Tensor]] = []
        for number, total in sums.items():
            seen, p = parameters.local[number], parameters.precise(number)
            state = self.state.by_parameter[parameters.tensors[number]]
            self.prepare(state, number, p.dtype, amsgrad=bool(hyper.amsgrad[number]))
            steps[number] = state["step"] = state.get("step", 0) + 1
            wholes = [p, *self.moments(state).values()]
            where, grad = total if isinstance(total, Rows) else (slice(None), total)
            if not grad.numel():
                continue
            if not isinstance(total, Rows):
                wholes = [torch.atleast_1d(parameters.arranged(number, t)) for t in wholes]
            parts = [t.contiguous() if grad is total else t[where].contiguous() for t in wholes]
            copies += [
                (t, where, own) for t, own in zip(wholes, parts, strict=True) if own is not t
            ]
            mirror = None
            if p is not seen:  # only the listed rows are compared with their master, and rounded
                mirror = seen[where].contiguous()
                copies.append((seen, where, mirror))
            if isinstance(scale, Tensor) or scale != 1:
                grad = (grad * scale).to(p.dtype)
            operands = [t.view(-1) for t in (parts[0], grad.contiguous(), *parts[1:])]
            if parameters.doubles[number]:
                doubles[number] = operands
            else:
                own = Hyperparameters(*(field[[number]] for field in hyper))
                self._step_float32(operands, mirror, own, steps[[number]])
        _step_float64(doubles, hyper, steps)
        if not same_arithmetic:
            self.replicas.broadcast_tensors(param for param, *_ in doubles.values())
        for whole, where, part in copies:
            whole[where] = part
        torch.autograd.graph.increment_version([parameters.tensors[number] for number in sums])

    def _step_float32(
        self,
        operands: list[Tensor],
        mirror: Tensor | None,
        hyper: Hyperparameters,
        steps: np.ndarray,
    ) -> None:
        """``operands`` are the parameter, the gradient, the moments and any maximum."""
        sizes, device = np.array([len(operands[0])]), self.placement.device
        lists = [TensorList([t], sizes, torch.float32, device) for t in [*operands, None][:5]]
        if mirror is not None:
            lists[0] = lists[0].mirrored(Mirror([mirror], sizes, device))
        table = Coefficients(adam_scalars(hyper, steps, 1.0))
        self.kernels.adamw(Slices.whole(sizes, sizes > 0), table, *lists)


class AdamScaleRule(SparseRule):
    group_options: AdamScaleGroup


def _step_float64(
    tensors: dict[int, list[Tensor]], hyper: Hyperparameters, steps: np.ndarray
) -> None:
    """One pass of torch's fused kernel over each tensor, and one call for those that are alike."""
    hyper = as_adam(hyper, steps)
    fields = hyper.lr, hyper.beta1, hyper.beta2, hyper.weight_decay, hyper.eps
    table = np.stack([*fields, hyper.amsgrad, hyper.l2_decay, steps], axis=1).tolist()
    alike: dict[tuple[float, ...], list[list[Tensor]]] = defaultdict(list)
    for number, operands in tensors.items():
        alike[tuple(table[number])].append(operands)
    for (lr, beta1, beta2, decay, eps, amsgrad, l2, count), batch in alike.items():
        params, grads, momenta, variances, *maxima = map(list, zip(*batch, strict=True))
        counts = [torch.full((), count, dtype=torch.float32, device=params[0].device)] * len(batch)
        (torch._fused_adam_ if l2 else torch._fused_adamw_)(
            params,
            grads,
            momenta,
            variances,
            maxima[0] if amsgrad else [],
            counts,
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            weight_decay=decay,
            eps=eps,
            amsgrad=bool(amsgrad),
            maximize=False,
        )
