"""The live rule: one bit per parameter, under a variance that keeps adapting.

docs/algorithm.md gives the mathematics and the reasons.
"""

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.exchange import Exchange
from compressed_optim.comm.layout import Line, plan
from compressed_optim.comm.transport import Transport
from compressed_optim.kernels.interface import Kernels
from compressed_optim.kernels.tables import Coefficients, Column, Flags, Slices, coefficients
from compressed_optim.optim import live_state, refresh
from compressed_optim.optim.live_state import RESIDUAL
from compressed_optim.optim.parameters import Floats, Hyperparameters, Parameters, indices
from compressed_optim.optim.progress import Progress
from compressed_optim.optim.survey import Survey, clip_factor


class LiveRule:
    def __init__(
        self,
        parameters: Parameters,
        kernels: Kernels,
        transport: Transport,
        refresh_interval: int | None,
    ) -> None:
        self._parameters, self._kernels, self._transport = parameters, kernels, transport
        self._refresh_interval = refresh_interval
        self._members: Flags = np.zeros(0, np.bool_)

    def step(
        self,
        grads: Column,
        survey: Survey,
        noise_ratio: Floats,
        hyper: Hyperparameters,
        max_norm: float,
        progress: Progress,
    ) -> None:
        parameters, kernels, present = self._parameters, self._kernels, survey.present
        self._admit(present, hyper)
        steps = parameters.read("step").astype(np.int64) + present
        table = _coefficients(
            survey, noise_ratio, hyper, max_norm, steps, self._transport.world_size
        )
        grads = _with_zeros(grads, present)
        variance = parameters.state_column("exp_avg_sq")
        denominator = parameters.state_column("denominator", torch.bfloat16)
        residual = parameters.state_column("residual", RESIDUAL)
        floats = parameters.state_column("update")
        bits = parameters.flat_column("update_bits", torch.uint8, parameters.sizes)
        server = parameters.flat_column("server_residual", RESIDUAL, self._owned_size)

        due, urgent = self._due_for_refresh(survey, table, progress)
        refreshing = refresh.start_refresh(
            due, table, grads, variance, denominator, kernels, self._transport
        )
        if urgent:  # otherwise it travels beside the update, and serves from the next step on
            refreshing.finish()

        def pack(part: Slices, out: Tensor) -> None:
            kernels.pack_update(
                part, table, grads, variance, denominator, bits, floats, residual, out
            )

        with parameters.writing(present) as params:
            updating = self._exchange.start(
                pack,
                lambda part, received, out: kernels.repack(part, server, received, out),
                lambda part, message: kernels.apply_update(part, table, params, bits, message),
                chosen=present,
            )
            refreshing.advance()
            updating.finish()
            refreshing.finish()
        parameters.write("step", steps, present)
        for number in indices(present & (floats.pointers != 0)):
            del parameters.states[number]["update"]

    def _admit(self, present: Flags, hyper: Hyperparameters) -> None:
        """Lay out the tensors that have ever had a gradient. Frozen ones cost nothing."""
        parameters, transport = self._parameters, self._transport
        members = present | parameters.holding("exp_avg_sq")
        new = indices(members & ~parameters.holding("denominator"))
        for n in new:
            live_state.enter(parameters, n, hyper.beta1[n], hyper.beta2[n], hyper.eps[n])
        if new or not np.array_equal(members, self._members):
            everything = Slices.whole(parameters.sizes, members)
            layout = plan(everything, transport.rank, transport.world_size)
            live_state.assign_owners(parameters, layout, transport.world_size)
            self._exchange = Exchange(layout, transport, parameters.device)
            self._members, self._owned_size = members, layout.owned_size
            self._line = Line(everything)

    def _due_for_refresh(
        self, survey: Survey, table: Coefficients, progress: Progress
    ) -> tuple[Slices, bool]:
        """What to refresh in this step, and whether the step has to wait for it."""
        parameters = self._parameters
        squares = survey.sum_of_squares * table["grad_scale"].astype(np.float64) ** 2
        total = table["beta2"] * parameters.read("variance_sum") + table["variance_gain"] * squares
        parameters.write("variance_sum", total, self._members)
        level = total * table["variance_scale"]
        floor = parameters.sizes * table["eps"].astype(np.float64) ** 2
        stale = level > refresh.STALE_FACTOR * (parameters.read("refreshed_sum") + floor)
        stale &= survey.present

        interval = self._refresh_interval or refresh.interval_at(progress.step + 1)
        due, progress.refresh_cursor = refresh.sweep(self._line, progress.refresh_cursor, interval)
        if urgent := bool(stale.any()):
            due = refresh.with_whole_tensors(due, stale)
        # A tensor that takes several steps to sweep counts as refreshed when the sweep enters it.
        entered = np.zeros_like(stale)
        entered[due.tensor[due.rows[:, 1] == 0]] = True
        parameters.write("refreshed_sum", level, entered)
        return due, urgent


def _coefficients(
    survey: Survey,
    noise_ratio: Floats,
    hyper: Hyperparameters,
    max_norm: float,
    steps: np.ndarray,
    world_size: int,
) -> Coefficients:
    correction = 1 - hyper.beta2 ** np.maximum(steps, 1)
    return coefficients(
        len(steps),
        grad_scale=clip_factor(survey.mean_power.sum(), max_norm),
        beta1=hyper.beta1,
        momentum_gain=1 - hyper.beta1,
        # A tensor that sits out this step may still be refreshed, from its variance as it is.
        beta2=np.where(survey.present, hyper.beta2, 1.0),
        variance_gain=(1 - hyper.beta2) / noise_ratio,
        variance_scale=1 / correction,
        share=1 / (correction * world_size),
        eps=hyper.eps,
        decay=1 - hyper.lr * hyper.weight_decay,
        lr=hyper.lr,
    )


def _with_zeros(grads: Column, present: Flags) -> Column:
    """``grads``, with zeros for those that only other ranks have."""
    if not (missing := indices(present & (grads.pointers == 0))):
        return grads
    zeros = torch.zeros(int(grads.sizes[missing].max()), dtype=grads.dtype, device=grads.device)
    tensors = list(grads.tensors)
    for number in missing:
        tensors[number] = zeros[: int(grads.sizes[number])]
    return Column(tensors, grads.sizes, grads.dtype, grads.device)
