"""With two levels, each rank keeps enough of its host's other slices for any ranks to resume from.

``state_dict()`` calls no collective, and most scripts call it on one rank. So the ranks of a host
pass each other the last update and the denominators, or an exact tensor's moments in bfloat16.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.slicing import bounds
from compressed_optim.comm.transport import Pending, Transport
from compressed_optim.kernels.tables import Flags, upload
from compressed_optim.kernels.wire import ONE_BIT, Ints
from compressed_optim.optim import refresh
from compressed_optim.optim.host_share import HostShare
from compressed_optim.optim.parameters import State, indices
from compressed_optim.optim.run import Run

SUMS = "local_power", "mean_power", "variance_sum", "update_power"  # over a tensor's slices
_STEPS_PER_STRETCH = 8  # denominators and sums change slowly, and each message costs a wait

Copy = dict[str, Any]  # "step" of its sums, and by number the "states" of whole tensors, flat


class HostCopy:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._rows: dict[str, _Rows] = {}
        self._sums: Tensor | None = None  # by rank, key and tensor
        self._step = self._sums_step = -1
        self._cursor = 0.0
        self._seen: set[tuple[int, bool]] = set()  # tensors that have stepped, and in which phase
        self._outdated = True

    def hear(self, stepped: Flags) -> None:
        """Only a tensor's first step in a phase changes which state it has."""
        progress = self._run.progress
        if isinstance(self._run.share, HostShare):
            new = {(number, progress.compressing) for number in indices(stepped)} - self._seen
            self._seen |= new
            self._outdated |= bool(new)

    def update(self) -> None:
        """All ranks of a host must call it, while no exchange is on its way."""
        run, share, step = self._run, self._run.share, self._run.progress.step
        if not isinstance(share, HostShare) or step == self._step or run.progress.local_steps:
            return
        states = [run.state.get(tensor, {}) for tensor in run.parameters.tensors]
        interval, elapsed = refresh.interval_at(step, run.options), step - self._sums_step
        if self._outdated:
            self._lay_out(share, states)
            elapsed = interval
        due = elapsed >= min(interval, _STEPS_PER_STRETCH)
        waiting = [r.gather(states) for key, r in self._rows.items() if key != "denominator"]
        if due and (denominators := self._rows.get("denominator")):
            self._cursor = denominators.gather_stretch(states, self._cursor, elapsed / interval)
        if due or not run.progress.compressing:
            own = [[state.get(key, 0) for state in states] for key in ("step", *SUMS)]
            self._sums = share.of_every_share(upload(np.array(own, np.float64), share.device))
            self._sums_step = step
        for pending in waiting:
            pending.wait()
        self._step, self._outdated, run.host_copy = step, False, None

    def saved(self) -> Copy | None:
        """On the CPU. Until the first step after a load, it is the one that was loaded."""
        if self._sums is None:
            return self._run.host_copy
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

    def _lay_out(self, share: HostShare, states: list[State]) -> None:
        own = np.array([[key in s for s in states] for key in ("denominator", "exp_avg")], np.uint8)
        held = share.of_every_share(upload(own, share.device)).cpu().numpy()
        live, exact = np.asarray(held.any(axis=0))
        starts, counts = bounds(share.parameters.sizes, share.ranks_per_host)
        kinds = {
            "update_bits": (ONE_BIT.size(counts * live), torch.uint8),
            "denominator": (counts * live, torch.bfloat16),
            "exp_avg": (counts * exact, torch.bfloat16),
            "exp_avg_sq": (counts * exact, torch.bfloat16),
        }
        self._rows = {}  # frees the old ones first
        for key, (lengths, dtype) in kinds.items():
            if lengths.any():
                self._rows[key] = _Rows(key, starts, lengths, dtype, share.host, share.device)


class _Rows:
    """One key of the state, in a row for each rank, which holds its slices end to end."""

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

    def gather(self, states: list[State]) -> Pending:
        self._sent = self._own(states, 0, self._width)
        return self._host.all_gather(self._rows.view(torch.uint8), self._sent.view(torch.uint8))

    def gather_stretch(self, states: list[State], cursor: float, fraction: float) -> float:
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

    def _own(self, states: list[State], first: int, last: int) -> Tensor:
        ends, lengths = self._ends[self._host.rank], self._lengths[self._host.rank]
        numbers = indices((lengths > 0) & (ends > first) & (ends - lengths < last))
        key, rows, parts = self._key, self._rows, []
        for number in numbers:
            state = states[number]
            part = state.get("late_bits" if key == "update_bits" and "late_bits" in state else key)
            # The script may have reset it.
            parts.append(rows.new_zeros(int(lengths[number])) if part is None else part)
        if numbers:
            parts[-1] = parts[-1][: last - int(ends[numbers[-1]] - lengths[numbers[-1]])]
            parts[0] = parts[0][first - int(ends[numbers[0]] - lengths[numbers[0]]) :]
        padding = rows.new_zeros(last - max(min(int(ends[-1]), last), first))
        return torch.cat([*parts, padding]).to(rows.dtype)
