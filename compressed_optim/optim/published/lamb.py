"""1-bit LAMB (Li et al., arXiv 2104.06069)."""

import torch
from torch import Tensor

from compressed_optim.optim.published.all_reduce import drop_residuals, one_bit_means, rms
from compressed_optim.optim.published.base import Gradients, PublishedRule
from compressed_optim.optim.published.member import Member
from compressed_optim.optim.published.restoring import Layout

_FADED = 1e-6  # a momentum this far below the variance's root says nothing of a gradient's size


class PublishedLamb(PublishedRule):
    """The trust ratio freezes with the variance. A factor follows how stale that has become."""

    LAYOUT = Layout(
        numbers=frozenset({"trust_ratio", "trust_average"}),
        later_tensors=frozenset({"exp_avg_sq_fresh"}),
        later_numbers=frozenset({"momentum_scale", "factor"}),
        fused=True,
    )

    def trust_ratios(self) -> list[float]:
        run = self.run
        tensors = run.parameters.tensors if run.progress.step else []
        return [run.state.get(p, {}).get("trust_ratio", 1.0) for p in tensors]

    def _move_exactly(self, members: list[Member]) -> None:
        beta = self.run.options["coeff_beta"]
        directions = [member.direction() for member in members]
        sizes = self._agreed(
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

    def _compressed_step(self, members: list[Member], own: Gradients) -> None:
        if not own:
            return
        fused = [member for member in members if member.state and not member.non_freeze]
        if any("factor" not in member.state for member in fused):
            self._freeze(fused)
        # A tensor with no gradient on any rank keeps its place, and so do the others' residuals.
        scaled = {m.number: m.momentum_with(g) * m.state["momentum_scale"] for m, g in own}
        parts = [(scaled[m.number] if m.number in scaled else m.zeros()).view(-1) for m in fused]
        (mean,) = one_bit_means(self.run.share.peers, [torch.cat(parts)], [fused[0].state])
        for member, part in zip(fused, mean.split([len(part) for part in parts]), strict=True):
            if member.number in scaled:
                state = member.state
                momentum = member.masked(part.view(member.param.shape) / state["momentum_scale"])
                implied = (momentum - state["exp_avg"] * member.beta1) / (1 - member.beta1)
                member.update_variance("exp_avg_sq_fresh", implied)
                state["exp_avg"] = momentum
        self._move_by_factors([member for member, _ in own])

    def _freeze(self, fused: list[Member]) -> None:
        """Scale the momenta to one size, since they are to share one scale on the wire."""
        rows = [[rms(m.state["exp_avg"]), rms(m.state["exp_avg_sq"].sqrt())] for m in fused]
        sizes = [own if own > _FADED * root > 0 else root for own, root in self._agreed(rows)]
        common = sum(sizes) / max(sum(size > 0 for size in sizes), 1)
        for member, size in zip(fused, sizes, strict=True):
            state = member.state
            drop_residuals(state)  # a group that stops being non_freeze changes the fused vector
            state["momentum_scale"] = common / size if size else 1.0
            state.setdefault("exp_avg_sq_fresh", state["exp_avg_sq"].clone())
            state.setdefault("factor", 1.0)
            if size and not state["trust_average"]:
                self.run.notify_once(
                    "no trust",
                    f"The frozen trust ratio of {self.run.parameters.labels[member.number]} is 0, "
                    "so it no longer moves: DeepSpeed's rule averages only ratios other than 1, "
                    "and its warm-up had none. Warm up for longer, keep min_coeff and max_coeff "
                    "away from 1, or use rule='live'.",
                )

    def _move_by_factors(self, members: list[Member]) -> None:
        options, directions, rows = self.run.options, [], []
        for member in members:
            directions.append(member.frozen_direction())
            frozen = member.denominator()
            staleness = (frozen / member.denominator("exp_avg_sq_fresh")).max().double()
            rows.append([staleness, rms(member.state["exp_avg"] / frozen), rms(directions[-1])])
        for member, direction, row in zip(members, directions, self._agreed(rows), strict=True):
            (factor, adaptive, whole), state = row, member.state
            if adaptive < whole:  # the part of the step that is weight decay is not stale
                factor = 1 + (factor - 1) * adaptive / whole
            factor = _clip(factor, options["factor_min"], options["factor_max"])
            last, change = state["factor"], options["factor_threshold"]
            state["factor"] = _clip(factor, last * (1 - change), last * (1 + change))
            state["trust_ratio"] = state["trust_average"] * state["factor"]
            member.param.sub_(direction * (member.lr * state["trust_ratio"]))

    def _agreed(self, rows: list[list[Tensor]]) -> list[list[float]]:
        """Rank 0's values, because sums round differently on other processors."""
        table = torch.stack([torch.stack(row) for row in rows]).float()
        self.run.share.peers.broadcast(table).wait()
        values: list[list[float]] = table.tolist()
        return values


def _clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
