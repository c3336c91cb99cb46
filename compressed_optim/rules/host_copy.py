"""In a hierarchy, each rank keeps enough of its host's other shards for any ranks to resume from.

``state_dict()`` calls no collective, and most scripts call it on one rank. So the ranks of a host
pass each other the last update and the denominators, or an exact tensor's moments in bfloat16.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.sharding import bounds
from compressed_optim.comm.transports.base import Pending, Transport
from compressed_optim.kernels.interface import SKETCH
from compressed_optim.kernels.tables import indices, upload
from compressed_optim.kernels.wire import ONE_BIT, Ints
from compressed_optim.params.flat import unflattened
from compressed_optim.params.hierarchical import HierarchicalPlacement
from compressed_optim.params.placement import Placement
from compressed_optim.rules.adam import MOMENTS, Hyperparameters
from compressed_optim.rules.base import Rule, of_tensor
from compressed_optim.rules.grad_stats import GradStats
from compressed_optim.rules.moments import PENDING, common_moments
from compressed_optim.rules.progress import Progress
from compressed_optim.rules.spec import Snapshot, TensorState
from compressed_optim.rules.state import State

KEY = "host_copy"  # in the header
SUMS = "local_power", "mean_power", "variance_sum", "update_power"  # over a tensor's shards
_STEPS_PER_STRETCH = 8  # denominators and sums change slowly, and each message costs a wait
_ROUNDING = 1 + 2**-7  # of a denominator

Copy = dict[str, Any]  # "step" of its sums, and by number the "states" of whole tensors, flat


class HostCopy:
    def __init__(self, placement: Placement, state: State, progress: Progress) -> None:
        self._placement, self._state, self._progress = placement, state, progress
        self._needed = isinstance(placement, HierarchicalPlacement)
        self.loaded: Copy | None = None  # it stands in until the first step after a load
        self._rows: dict[str, _Rows] = {}
        self._sums: Tensor | None = None  # by rank, key and tensor
        self._step = self._sums_step = -1
        self._cursor = 0.0
        self._seen: set[tuple[int, bool]] = set()  # tensors that have stepped, and in which phase
        self._outdated = True

    def hear(self, stats: GradStats) -> None:
        """Only a tensor's first step in a phase changes which state it has."""
        if self._needed and stats.usable:
            new = {(n, self._progress.compressing) for n in indices(stats.stepping)} - self._seen
            self._seen |= new
            self._outdated |= bool(new)

    def update(self, interval: int) -> None:
        """All ranks of a host must call it, while no exchange is on its way."""
        progress, placement = self._progress, self._placement
        if not self._needed or progress.step == self._step or progress.local_steps:
            return
        states = [self._state[number] for number in range(len(placement.sizes))]
        elapsed = progress.step - self._sums_step
        if self._outdated:
            self._lay_out()
            elapsed = interval
        due = elapsed >= min(interval, _STEPS_PER_STRETCH)
        waiting = [r.gather(states) for key, r in self._rows.items() if key != "denominator"]
        if due and (denominators := self._rows.get("denominator")):
            self._cursor = denominators.gather_stretch(states, self._cursor, elapsed / interval)
        if due or not progress.compressing:
            own = np.stack([self._state.read(key) for key in ("step", *SUMS)])
            self._sums = placement.shards.stack(upload(own, placement.device))
            self._sums_step = progress.step
        for pending in waiting:
            pending.wait()
        self._step, self._outdated, self.loaded = progress.step, False, None

    def saved(self) -> Copy | None:
        """On the CPU."""
        if self._sums is None:
            return self.loaded
        sums, states = self._sums.cpu().numpy(), {}
        for key, rows in self._rows.items():
            for number, whole in rows.joined().items():
                if number not in states:
                    states[number] = dict(
                        zip(SUMS, sums[:, 1:, number].sum(0).tolist(), strict=True)
                    )
                    states[number]["step"] = int(sums[:, 0, number].max())
                states[number][key] = whole
        return {"step": self._sums_step, "states": states}

    def _lay_out(self) -> None:
        placement = self._placement
        held = np.stack([self._state.holding(key) for key in ("denominator", "exp_avg")])
        compressed, exact = placement.on_any_shard(held)
        starts, counts = bounds(placement.parameters.sizes, placement.shards.world_size)
        kinds = {
            "update_bits": (ONE_BIT.size(counts * compressed), torch.uint8),
            "denominator": (counts * compressed, torch.bfloat16),
            **dict.fromkeys(MOMENTS, (counts * exact, torch.bfloat16)),
        }
        self._rows = {}  # frees the old ones first
        for key, (lengths, dtype) in kinds.items():
            if lengths.any():
                self._rows[key] = _Rows(
                    key, starts, lengths, dtype, placement.shards, placement.device
                )


def rebuilt(saved: Snapshot, rule: Rule) -> Snapshot:
    """Adam's state of whole tensors. Only the header and the groups are read."""
    header, copy = saved.header, saved.header[KEY]
    hyper, local = rule.hyperparameters(saved.groups), rule.placement.parameters.local
    states: dict[int, TensorState] = {}
    for number, kept in copy["states"].items():
        if not kept["step"]:
            continue
        state = states.setdefault(number, {})
        state["step"] = kept["step"] + header["step"] - copy["step"]
        for key, values in _moments(kept, state["step"], of_tensor(hyper, number)).items():
            if len(values) != local[number].numel():
                raise ValueError(f"the saved copy of {key} has another shape than this model needs")
            state[key] = unflattened(values, local[number].shape, header["dim_orders"][number])
        state |= {key: kept[key] for key in ("local_power", "mean_power")}
        if power := kept["update_power"]:
            state |= {"update_power": power, "update_sketch": [math.sqrt(power / SKETCH)] * SKETCH}
    source = "the last update and the denominators" if header["compressing"] else "bfloat16"
    warning = (
        "Not every rank has loaded its own shard of the optimizer's state, so the moments were "
        f"rebuilt from {source}, and any residuals restart from zero. For an exact resume, save "
        "and load each rank's own state."
    )
    whole = saved.pooling(states, [warning])
    whole.forget_phase()
    return whole


def _moments(kept: TensorState, step: int, hyper: Hyperparameters) -> TensorState:
    if "denominator" not in kept:
        return {key: kept[key].float() for key in MOMENTS}
    eps = float(hyper.eps**0.5 if hyper.eps_inside_sqrt else hyper.eps)
    trained = kept["denominator"].float() > eps * _ROUNDING
    common = common_moments(kept | {"step": step}, None, hyper)
    momentum, variance = (common[key] * trained for key in MOMENTS)
    # The copy of a denominator may be older than a jump in the gradients, but the sum is not.
    then, now = hyper.correction(hyper.beta2, np.array([kept["step"], step])).tolist()
    total = float(variance.numpy().sum(dtype="float64"))  # in the same order on all processors
    growth = max(kept["variance_sum"] * now / then / total, 1.0) if total else 1.0
    return {"exp_avg": momentum, "exp_avg_sq": variance * growth}


class _Rows:
    """One key of the state, in a row for each rank, which holds its shards end to end."""

    def __init__(
        self,
        key: str,
        starts: Ints,
        lengths: Ints,
        dtype: torch.dtype,
        host: Transport,
        device: torch.device,
    ) -> None:
        self._key, self._host, self._starts, self._lengths = key, host, starts, lengths
        self._ends = lengths.cumsum(axis=1)
        self._width = int(self._ends.max())
        self._rows = torch.zeros(host.world_size, self._width, dtype=dtype, device=device)
        self._sent: Tensor | None = None

    def gather(self, states: list[TensorState]) -> Pending:
        self._sent = self._own(states, 0, self._width)
        return self._host.all_gather(self._rows.view(torch.uint8), self._sent.view(torch.uint8))

    def gather_stretch(self, states: list[TensorState], cursor: float, fraction: float) -> float:
        """This fraction of the rows, from the cursor on. Returns the next cursor."""
        if fraction >= 1:
            self.gather(states).wait()
            self._sent = None
            return cursor
        end = min(cursor + fraction, 1)
        first, last = math.floor(cursor * self._width), math.ceil(end * self._width)
        received = self._rows.new_empty(self._host.world_size, last - first)
        sent = self._own(states, first, last)
        self._host.all_gather(received.view(torch.uint8), sent.view(torch.uint8)).wait()
        self._rows[:, first:last] = received
        return end % 1

    def joined(self) -> dict[int, Tensor]:
        rows, whole = self._rows.cpu(), {}
        for number in indices(self._lengths.sum(axis=0) > 0):
            ends, lengths = self._ends[:, number].tolist(), self._lengths[:, number].tolist()
            order = np.argsort(self._starts[:, number]).tolist()
            whole[number] = torch.cat([rows[r, ends[r] - lengths[r] : ends[r]] for r in order])
        return whole

    def _own(self, states: list[TensorState], first: int, last: int) -> Tensor:
        ends, lengths = self._ends[self._host.rank], self._lengths[self._host.rank]
        numbers = indices((lengths > 0) & (ends > first) & (ends - lengths < last))
        key, rows, parts = self._key, self._rows, []
        for number in numbers:
            state = states[number]
            part = state.get(PENDING if key == "update_bits" and PENDING in state else key)
            # The script may have reset it.
            parts.append(rows.new_zeros(int(lengths[number])) if part is None else part)
        if numbers:
            parts[-1] = parts[-1][: last - int(ends[numbers[-1]] - lengths[numbers[-1]])]
            parts[0] = parts[0][first - int(ends[numbers[0]] - lengths[numbers[0]]) :]
        padding = rows.new_zeros(last - max(min(int(ends[-1]), last), first))
        return torch.cat([*parts, padding]).to(rows.dtype)
