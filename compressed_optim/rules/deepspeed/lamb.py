"""1-bit LAMB (Li et al., arXiv 2104.06069)."""

from typing import Self

import torch
from pydantic import model_validator
from torch import Tensor

from compressed_optim.comm.pipeline import Collectives, Returning
from compressed_optim.rules.deepspeed.all_reduce import (
    RESIDUALS,
    drop_residuals,
    one_bit_means,
    rms,
)
from compressed_optim.rules.deepspeed.base import DeepSpeedRule, FreezingOptions, Gradients
from compressed_optim.rules.deepspeed.member import Member
from compressed_optim.rules.lamb import LambGroup, TrustBounds
from compressed_optim.rules.options import Beta, NonNegative, option
from compressed_optim.rules.spec import Entry, Snapshot, TensorState

_ONCE_FROZEN = {"exp_avg_sq_fresh", "momentum_scale", "factor"}
_FADED = 1e-6  # a momentum this far below the variance's root says nothing of a gradient's size


class DeepSpeedLambOptions(TrustBounds, FreezingOptions):
    coeff_beta: Beta = option(
        0.9, "The decay rate of the mean trust ratio, which is frozen after warm-up", "unused"
    )
    factor_max: NonNegative = option(4.0, "The largest factor on that frozen ratio", "unused")
    factor_min: NonNegative = option(0.5, "The smallest such factor", "unused")
    factor_threshold: NonNegative = option(
        0.1, "The fraction by which the factor may change in a step", "unused"
    )

    @model_validator(mode="after")
    def _factors_in_order(self) -> Self:
        """The live rule takes these too, and leaves them unused in whatever order."""
        return self if self.rule == "live" else self.require_ordered("factor_min", "factor_max")


class DeepSpeedLamb(DeepSpeedRule):
    """The trust ratio freezes with the variance. A factor follows how stale that has become."""

    options: DeepSpeedLambOptions
    group_options: LambGroup
    optimizer = "OneBitLamb"
    state_spec = {
        **dict.fromkeys(("trust_average", "trust_ratio"), Entry("number", "replicated")),
        **dict.fromkeys(("momentum_scale", "factor"), Entry("number", "replicated", "sometimes")),
        "exp_avg_sq_fresh": Entry("elements", "replicated", "sometimes"),
    }

    def trust_ratios(self) -> list[float]:
        tensors = self.placement.parameters.tensors if self.progress.step else []
        return [self.state.by_parameter.get(p, {}).get("trust_ratio", 1.0) for p in tensors]

    def move_exactly(self, members: list[Member]) -> Collectives:
        beta = self.options.coeff_beta
        directions = [member.direction() for member in members]
        sizes = yield from self._agreed(
            [[rms(m.param.contiguous()), rms(u)] for m, u in zip(members, directions, strict=True)]
        )
        for member, direction, (weight, length) in zip(members, directions, sizes, strict=True):
            trust, average = 1.0, member.state.get("trust_average", 0.0)
            if weight and length:
                trust = _clip(weight / length, member.min_coeff, member.max_coeff)
            if trust != 1:
                average = beta * average + (1 - beta) * trust
            member.state |= {"trust_ratio": trust, "trust_average": average}
            member.param.sub_(direction * (member.lr * trust))

    def compressed_step(self, members: list[Member], own: Gradients) -> Collectives:
        if not own:
            return
        fused = [member for member in members if member.state and not member.non_freeze]
        if any("factor" not in member.state for member in fused):
            yield from self._freeze(fused)
        # A tensor with no gradient on any rank keeps its place, and so do the others' residuals.
        scaled = {m.number: m.momentum_with(g) * m.state["momentum_scale"] for m, g in own}
        parts = [(scaled[m.number] if m.number in scaled else m.zeros()).view(-1) for m in fused]
        (mean,) = yield from one_bit_means(self.replicas, [torch.cat(parts)], [fused[0].state])
        for member, part in zip(fused, mean.split([len(part) for part in parts]), strict=True):
            if member.number in scaled:
                state = member.state
                momentum = member.masked(part.view(member.param.shape) / state["momentum_scale"])
                implied = (momentum - state["exp_avg"] * member.beta1) / (1 - member.beta1)
                member.update_variance("exp_avg_sq_fresh", implied)
                state["exp_avg"] = momentum
        yield from self._move_by_factors([member for member, _ in own])

    def from_deepspeed(self, theirs: TensorState) -> TensorState:
        average, factor = float(theirs["lamb_coeff_freeze"]), float(theirs["last_factor"])
        state = self.moments(theirs) | {"trust_average": average, "trust_ratio": average * factor}
        if "scaling_coeff" in theirs:
            state |= {"momentum_scale": float(theirs["scaling_coeff"]), "factor": factor}
            state["exp_avg_sq_fresh"] = theirs["exp_avg_sq_fresh"]
        return state

    def implied_keys(self, state: TensorState) -> set[str]:
        frozen = state.keys() & {*_ONCE_FROZEN, *RESIDUALS}
        return super().implied_keys(state) | (_ONCE_FROZEN if frozen else set())

    def compressed_size(self, saved: Snapshot, number: int) -> int:
        """The first compressed tensor keeps the residuals of them all."""
        return sum(s["exp_avg"].numel() for s in saved.states.values() if "factor" in s)

    def _freeze(self, fused: list[Member]) -> Collectives:
        """Scale the momenta to one size, since they are to share one scale on the wire."""
        rows = [[rms(m.state["exp_avg"]), rms(m.state["exp_avg_sq"].sqrt())] for m in fused]
        agreed = yield from self._agreed(rows)
        sizes = [own if own > _FADED * root > 0 else root for own, root in agreed]
        labels = self.placement.parameters.labels
        common = sum(sizes) / max(sum(size > 0 for size in sizes), 1)
        for member, size in zip(fused, sizes, strict=True):
            state = member.state
            drop_residuals(state)  # a group that stops being non_freeze changes the fused vector
            state["momentum_scale"] = common / size if size else 1.0
            state.setdefault("exp_avg_sq_fresh", state["exp_avg_sq"].clone())
            state.setdefault("factor", 1.0)
            if size and not state["trust_average"]:
                self.warn_once(
                    "no trust",
                    f"The frozen trust ratio of {labels[member.number]} is 0, "
                    "so it no longer moves: DeepSpeed's rule averages only ratios other than 1, "
                    "and its warm-up had none. Warm up for longer, keep min_coeff and max_coeff "
                    "away from 1, or use rule='live'.",
                )

    def _move_by_factors(self, members: list[Member]) -> Collectives:
        options, directions, rows = self.options, [], []
        for member in members:
            directions.append(member.frozen_direction())
            frozen = member.denominator()
            staleness = (frozen / member.denominator("exp_avg_sq_fresh")).max().double()
            rows.append([staleness, rms(member.state["exp_avg"] / frozen), rms(directions[-1])])
        agreed = yield from self._agreed(rows)
        for member, direction, row in zip(members, directions, agreed, strict=True):
            (factor, adaptive, whole), state = row, member.state
            if adaptive < whole:  # the part of the step that is weight decay is not stale
                factor = 1 + (factor - 1) * adaptive / whole
            factor = _clip(factor, options.factor_min, options.factor_max)
            last, change = state["factor"], options.factor_threshold
            state["factor"] = _clip(factor, last * (1 - change), last * (1 + change))
            state["trust_ratio"] = state["trust_average"] * state["factor"]
            member.param.sub_(direction * (member.lr * state["trust_ratio"]))

    def _agreed(self, rows: list[list[Tensor]]) -> Returning[list[list[float]]]:
        """Rank 0's values, because sums round differently on other processors."""
        table = torch.stack([torch.stack(row) for row in rows]).float()
        yield self.replicas.broadcast(table)
        values: list[list[float]] = table.tolist()
        return values


def _clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
