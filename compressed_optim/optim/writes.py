"""Notices what a script writes into its weights, so that no step undoes it.

A hash of each rank's writes rides on the survey. Ranks that have written alike send nothing more.
"""

import zlib
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from compressed_optim.optim.checksums import sums_of_bits
from compressed_optim.optim.samples import WITHIN_ROWS, Samples

if TYPE_CHECKING:
    from compressed_optim.optim.run import Run

# The kinds of write.
ONCE = "once"  # it replaces what training had done, as a rollback does
HABIT = "habit"  # it comes in every step, as a clamp does, and so is a part of training
LOADED = "loaded"  # the weights that were saved with the state
NOT_LOADED = "not loaded"  # the state was, but its weights were not

HABIT_STEPS = 3
# In learning rates, local steps move a tensor by less than this: in the root mean square, and most.
_USUAL_MOVE = 2.0, 32.0


class Writes:
    """The optimizer's parameters go by their numbers, and ``others`` by -1, -2 and so on."""

    def __init__(self) -> None:
        self.others: list[Tensor] = []  # an attached model's parameters that no step changes
        self.exempt: set[int] = set()  # whose habitual writes differ by rank, and do no harm
        self.starting = True  # no survey has compared the ranks since the start or a load
        self._versions: tuple[list[int], list[int]] = [], []
        self._samples = Samples()  # of the last step
        self._rows = Samples(WITHIN_ROWS)  # of the last exchange
        self._before_load: set[int] | None = None  # the tensors written then, until the next look

    def copies(self, run: "Run", number: int) -> list[Tensor]:
        return self.others[~number : ~number + 1] if number < 0 else run.parameters.copies(number)

    def accept(self, run: "Run") -> None:
        """Take the weights as they are, after the optimizer's own work on them."""
        self._versions = _versions(run.parameters.tensors), _versions(self.others)
        local = run.progress.compressing and "local_step_clipper" in run.options
        self._samples.keep(run.parameters.local if local else [])

    def expect_load(self, written: set[int]) -> None:
        """Weights are loaded before or after the state is, and perhaps on rank 0 alone."""
        self._rows.keep([])
        self._before_load, self.starting = written | (self._before_load or set()), True

    def look(self, run: "Run") -> None:
        """Note in the progress what has been written since ``accept``."""
        parameters, progress = run.parameters, run.progress
        if run.replicas.world_size == 1:
            return
        written = {*_changed(self._versions[0], parameters.tensors)}
        written |= {~place for place in _changed(self._versions[1], self.others)}
        sampled = self._samples.changed(parameters.local)
        # A clamp through .data shows only now and then, and in few elements.
        slight = {number for number, share in sampled.items() if share < 0.5} - written
        written.update(sampled)
        if not written and self._before_load is None:
            return
        loading, self._before_load = self._before_load, None
        kinds = (
            self._by_streak(run, written) if loading is None else _by_sums(run, written | loading)
        )
        kinds |= dict.fromkeys(slight if loading is None else (), HABIT)
        trained = [n for n in kinds if n >= 0 and parameters.tensors[n].requires_grad]
        # Other tensors may differ on purpose, so it counts only whether a rank has written them.
        marks = {n: 0 for n, kind in kinds.items() if kind != HABIT}
        if not progress.local_steps:
            sums = sums_of_bits([parameters.local[number] for number in trained])
            marks |= dict(zip(trained, sums, strict=True))
        else:  # replicas differ anyway, so the next exchange must look at them
            unusual = _unusual(run, [n for n in trained if kinds[n] == HABIT])
            own = unusual + [n for n in trained if kinds[n] in (ONCE, NOT_LOADED)]
            marks |= dict.fromkeys(own, run.share.peers.rank + 1)
        exempt = {number for number in self.exempt if kinds.get(number) == HABIT}
        for number in marks.keys() - exempt - parameters.ignored:
            progress.writes[number] = [marks[number], kinds[number]]
        self.accept(run)

    def look_at_rows(self, run: "Run", *, alone: bool) -> None:
        """Before a survey. ``look`` misses a few rows that are reset through ``.data``."""
        progress, tensors = run.progress, run.parameters.local
        if not progress.local_steps:
            self._rows.keep(tensors if alone and run.options["rule"] == "live" else [])
        elif not alone:
            limit = _USUAL_MOVE[1] * max(progress.window_lr, default=0)
            for number in self._rows.changed(tensors, limit).keys() - run.parameters.ignored:
                if run.parameters.tensors[number].requires_grad:
                    progress.writes.setdefault(number, [run.share.peers.rank + 1, ONCE])

    def checksum(self, run: "Run") -> int:
        writes = run.progress.writes
        return zlib.crc32(repr(sorted(writes.items())).encode()) if writes else 0

    def finish(self, run: "Run") -> None:
        """All ranks now have the same writes. No update that is older may move those tensors."""
        progress, self.starting = run.progress, False
        for place, number in enumerate(progress.late_tensors if progress.writes else ()):
            if progress.writes.get(number, [0, HABIT])[1] in (ONCE, NOT_LOADED):
                progress.late_lr[place], progress.late_decay[place] = 0.0, 1.0
                if number < len(progress.ahead_lr):
                    progress.ahead_lr[number] = 0.0
        progress.writes = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy's tensors have other versions, and belong to no attached model."""
        return Writes, ()

    def _by_streak(self, run: "Run", written: set[int]) -> dict[int, str]:
        step, streaks = run.progress.step, run.progress.write_streaks
        for number in written:
            first, last = streaks.get(number, (step, step))
            if number < 0 or not run.parameters.tensors[number].requires_grad:
                first += step - last - (step > last)  # such as a moving average's, at any interval
            elif last < step - 1:
                first = step
            streaks[number] = [first, step]
        return {n: HABIT if step - streaks[n][0] + 1 >= HABIT_STEPS else ONCE for n in written}


def saved_sums(run: "Run") -> list[int]:
    """What tells a load's weights from others, where the state would go wrong with others."""
    needed = run.progress.local_steps or run.progress.late_tensors
    return sums_of_bits(run.parameters.local) if needed else []


def _by_sums(run: "Run", written: set[int]) -> dict[int, str]:
    kinds, (saved, run.progress.weight_sums) = {}, (run.progress.weight_sums, [])
    for number, (then, now) in enumerate(zip(saved, saved_sums(run), strict=False)):
        if then != now:
            kinds[number] = ONCE if number in written else NOT_LOADED
    return dict.fromkeys(written - run.progress.writes.keys(), LOADED) | kinds


def _unusual(run: "Run", numbers: list[int]) -> list[int]:
    """The tensors that are further from the last exchange than local steps could take them."""
    parameters, progress = run.parameters, run.progress
    found, moves = [], {}
    for number in numbers:
        if "update" not in (state := run.state.get(parameters.tensors[number], {})):
            found += [number] * ("anchor" in state)  # DeepSpeed's rule keeps only its own steps
        elif (anchor := state.get("anchor")) is not None:
            own = parameters.copies(number)[-1].detach()
            own = own if own.shape == anchor.shape else run.share.own_part(number, own)
            move = own.sub(anchor, alpha=progress.window_decay[number]).abs_()
            moves[number] = torch.stack([move.square().mean().sqrt(), move.max()])
    for number, sizes in zip(
        moves, torch.stack([*moves.values()]).tolist() if moves else (), strict=True
    ):
        limits = (limit * progress.window_lr[number] for limit in _USUAL_MOVE)
        found += [number] * any(map(float.__gt__, sizes, limits))
    return found


def _versions(tensors: list[Tensor]) -> list[int]:
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:  # one was made in inference mode, and cannot be written outside it
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def _changed(before: list[int], tensors: list[Tensor]) -> list[int]:
    if (now := _versions(tensors)) == before:
        return []
    return [
        place for place, pair in enumerate(zip(before, now, strict=False)) if pair[0] != pair[1]
    ]
