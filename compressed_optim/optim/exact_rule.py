"""The rule of Adam, AdamW and AdamScale: one step over dense, float64 and lazy sparse gradients."""

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.fusing import broadcast
from compressed_optim.kernels.tables import Coefficients, Column, Flags, Mirror, Slices
from compressed_optim.optim import float64, lazy_rows
from compressed_optim.optim.census import Census, Findings, Gradients, Rows
from compressed_optim.optim.exact import MAXIMUM, MOMENTS, ExactUpdate, adam_scalars, prepare
from compressed_optim.optim.float64 import Operands
from compressed_optim.optim.parameters import Floats, Hyperparameters, indices
from compressed_optim.optim.rule import Rule
from compressed_optim.optim.run import Run
from compressed_optim.optim.survey import Survey


class ExactRule(Rule):
    """Float64 gradients and lazy rows are kept *apart* from the survey and from ``ExactUpdate``."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._update = ExactUpdate(run)
        self._apart: tuple[Gradients, Findings] | None = None  # in this step

    def survey(self, hyper: Hyperparameters) -> tuple[Column, Survey]:
        self._apart = None
        if not (self.run.parameters.doubles.any() or hyper.lazy_mode.any()):
            return super().survey(hyper)
        self.early.close()
        own = self._gradients_apart(hyper)
        grads, survey, found = self._survey(own, hyper)
        self._apart = own, found
        return grads, survey

    def update(self, grads: Column, survey: Survey, hyper: Hyperparameters) -> Flags:
        run, (apart, self._apart) = self.run, (self._apart, None)
        if apart:
            return self._mixed_step(grads, survey, hyper, *apart)
        if survey.usable:
            run.share.bind(run.state, survey.present)
            self._update.step(grads, survey, run.eased(hyper), early=self.early)
            run.progress.step += 1
        return survey.stepping

    def squared_norms(self, survey: Survey) -> Floats | None:
        return None if self._apart else super().squared_norms(survey)

    def _mixed_step(
        self, grads: Column, survey: Survey, hyper: Hyperparameters, own: Gradients, found: Findings
    ) -> Flags:
        run, share, doubles = self.run, self.run.share, self.run.parameters.doubles
        apart = found.dense | found.sparse
        stepping = survey.stepping | apart
        if survey.finite.all() and not found.finite.all():
            run.count_skip(found.finite)
        if not (survey.finite.all() and found.finite.all() and stepping.any()):
            return stepping

        squares = found.squares[apart].sum() / share.peers.world_size
        run.grad_norm = (float(run.grad_norm or 0) ** 2 + squares) ** 0.5
        hyper = run.eased(hyper)
        sums = self._add_up(own, found)
        share.bind(run.state, survey.present)
        for number in indices(doubles):  # the kernels' columns cannot hold their state
            share.states[number] = {}
        clip = self._update.step(grads, survey, hyper, others=self._squared_norm(sums, found))
        self._step_apart(sums, hyper, clip, same_arithmetic=found.same_arithmetic)
        run.progress.step += 1
        return stepping

    def _gradients_apart(self, hyper: Hyperparameters) -> Gradients:
        parameters = self.run.parameters
        own: Gradients = {}
        for number in indices(parameters.doubles | (hyper.lazy_mode > 0)):
            p = parameters.tensors[number]
            if (grad := p.grad) is None or not p.numel() or number in parameters.ignored:
                continue
            grad = parameters.to_descend(number, grad)
            if hyper.lazy_mode[number] and grad.layout is not torch.strided and grad.sparse_dim():
                parameters.require_as_added(number)
                listed, values = lazy_rows.rows_of(grad, parameters.precise(number).dtype)
                own[number] = Rows(listed, self._unscaled(values))
            elif parameters.doubles[number]:
                parameters.require_as_added(number)
                own[number] = self._unscaled(grad.to_dense().double())
        return own

    def _unscaled(self, grad: Tensor) -> Tensor:
        factor = self.run.parameters.unscaling
        return grad if factor == 1 else grad * factor

    def _survey(self, own: Gradients, hyper: Hyperparameters) -> tuple[Column, Survey, Findings]:
        run, doubles = self.run, self.run.parameters.doubles
        census = Census(run.share, own, hyper)
        census.ask(doubles, wait=False)  # the survey's wait serves both
        with run.parameters.withholding(own):
            grads, survey = run.survey(hyper)
        # Only the survey shows that all ranks have the same lazy groups.
        census.ask((hyper.lazy_mode > 0) & ~doubles, wait=True)
        found = census.read()
        if survey.finite.all() and (disputed := found.sparse & survey.stepping).any():
            with run.parameters.withholding(own.keys() - indices(disputed)):
                grads, survey = run.survey(hyper)
            found = found._replace(sparse=found.sparse & ~disputed)
        return grads, survey, found

    def _add_up(self, own: Gradients, found: Findings) -> Gradients:
        """A tensor whose gradient is dense on any rank is summed whole."""
        share, parameters = self.run.share, self.run.parameters
        whole: dict[int, Tensor | None] = {}
        for number in indices(found.dense):
            if isinstance(grad := own.get(number), Rows):
                table = torch.zeros_like(parameters.local[number])
                grad = table.index_copy_(0, grad.listed, grad.values)
            whole[number] = grad
        sums: Gradients = {**float64.add_up(share, whole)}
        for number in indices(found.sparse & ~found.dense):
            rows = own.get(number)
            assert not isinstance(rows, Tensor)
            table = parameters.precise(number)
            sums[number] = lazy_rows.add_up(share.peers, rows, found.rows[number], table)
        return sums

    def _squared_norm(self, sums: Gradients, found: Findings) -> Tensor | float:
        if not (sums and self.run.max_norm):
            return 0.0
        if self.run.share.peers.world_size == 1:
            return float(found.squares[list(sums)].sum())
        values = [total.values if isinstance(total, Rows) else total for total in sums.values()]
        norms = [torch.linalg.vector_norm(part, dtype=torch.float64) for part in values]
        return torch.stack(norms).square_().sum()

    def _step_apart(
        self,
        sums: Gradients,
        hyper: Hyperparameters,
        clip: Tensor | float,
        *,
        same_arithmetic: bool,
    ) -> None:
        """Step contiguous forms of the tensors or of their listed rows, and put those back."""
        run, parameters = self.run, self.run.parameters
        scale = clip / run.share.peers.world_size
        steps = np.ones(len(parameters), np.int64)
        doubles: dict[int, Operands] = {}
        copies: list[tuple[Tensor, Tensor | slice, Tensor]] = []
        for number, total in sums.items():
            seen, p = parameters.local[number], parameters.precise(number)
            state = run.state[parameters.tensors[number]]
            prepare(state, run.share, number, p.dtype, amsgrad=bool(hyper.amsgrad[number]))
            steps[number] = state["step"] = state.get("step", 0) + 1
            wholes = [p, *(state[key] for key in (*MOMENTS, MAXIMUM) if key in state)]
            where, grad = total if isinstance(total, Rows) else (slice(None), total)
            if not grad.numel():
                continue
            if not isinstance(total, Rows):
                wholes = [torch.atleast_1d(parameters.arranged(number, t)) for t in wholes]
            parts = [t.contiguous() if grad is total else t[where].contiguous() for t in wholes]
            copies += [
                (t, where, part) for t, part in zip(wholes, parts, strict=True) if part is not t
            ]
            mirror = None
            if p is not seen:  # only the listed rows are compared with their master, and rounded
                mirror = seen[where].contiguous()
                copies.append((seen, where, mirror))
            if isinstance(scale, Tensor) or scale != 1:
                grad = (grad * scale).to(p.dtype)
            param, momentum, variance, *maximum = (part.view(-1) for part in parts)
            operands = Operands(
                param, grad.contiguous().view(-1), momentum, variance, next(iter(maximum), None)
            )
            if parameters.doubles[number]:
                doubles[number] = operands
            else:
                self._step_float32(operands, mirror, number, hyper, steps)
        float64.step(doubles, hyper, steps)
        if not same_arithmetic:
            broadcast([operands.param for operands in doubles.values()], run.share.peers)
        for whole, where, part in copies:
            whole[where] = part
        torch.autograd.graph.increment_version([parameters.tensors[number] for number in sums])

    def _step_float32(
        self,
        operands: Operands,
        mirror: Tensor | None,
        number: int,
        hyper: Hyperparameters,
        steps: np.ndarray,
    ) -> None:
        run, sizes = self.run, np.array([len(operands.param)])
        own = Hyperparameters(*(field[[number]] for field in hyper))
        table = Coefficients(adam_scalars(own, steps[[number]], 1.0))
        columns = [Column([tensor], sizes, torch.float32, run.device) for tensor in operands]
        if mirror is not None:
            columns[0] = columns[0].mirrored(Mirror([mirror], sizes, run.device))
        run.kernels.adamw(Slices.whole(sizes, sizes > 0), table, *columns)
