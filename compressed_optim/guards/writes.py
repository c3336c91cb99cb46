"""Finds what a script writes into its weights, so that no step undoes it.

A hash of each rank's writes rides on the gradient statistics. Ranks that agree send nothing more.
"""

import zlib
from typing import Any, ClassVar

import torch
from torch import Tensor

from compressed_optim.guards.base import Guard
from compressed_optim.guards.samples import Samples
from compressed_optim.params.checksums import digests, sums_of_bits
from compressed_optim.params.parameters import Parameters
from compressed_optim.rules.base import Rule
from compressed_optim.rules.spec import Header

# The kinds of write.
ONCE = "once"  # it replaces what training had done, as a rollback does
HABIT = "habit"  # it comes in every step, as a clamp does, and so is a part of training
LOADED = "loaded"  # the weights that were saved with the state
NOT_LOADED = "not loaded"  # the state was, but its weights were not

HABIT_STEPS = 3
# In learning rates, local steps move a tensor by less than this: in the root mean square, and most.
_USUAL_MOVE = 2.0, 32.0


class Writes(Guard):
    """The optimizer's parameters go by their numbers, and ``others`` by -1, -2 and so on."""

    SAVED: ClassVar = {"writes": {}, "write_streaks": {}, "weight_sums": [], "widest_window": 0.0}
    writes: dict[int, list[Any]]  # a checksum and the kind of each that others have yet to hear of
    write_streaks: dict[int, list[int]]  # the first and the last of the steps in a row that had one
    weight_sums: list[int]  # of the weights that the state was saved with
    widest_window: float  # the largest sum of learning rates in any local steps so far

    def __init__(self) -> None:
        super().__init__()
        self.others: list[Tensor] = []  # an attached model's parameters that no step changes
        self.exempt: set[int] = set()  # whose habitual writes differ by rank, and do no harm
        self.starting = True  # the ranks have not been compared since the start or a load
        self._versions: tuple[list[int], list[int]] = [], []
        self._samples = Samples()  # of the last step
        self._rows = Samples()  # of the last exchange
        self._before_load: set[int] | None = None  # the tensors written then, until the next look

    def copies(self, parameters: Parameters, number: int) -> list[Tensor]:
        return [self.others[~number]] if number < 0 else parameters.copies(number)

    def accept(self, rule: Rule) -> None:
        """Take the weights as they are, after the optimizer's own work on them."""
        parameters, local = rule.placement.parameters, rule.takes_local_steps
        self._versions = _versions(parameters.tensors), _versions(self.others)
        watched = parameters.local if local and rule.progress.compressing else []
        self._samples.keep(watched, within_rows=not rule.steps_are_bounded)

    def forget(self, rule: Rule) -> None:
        """What was written into the trained tensors has been taken back."""
        tensors = rule.placement.parameters.tensors
        self.writes = {
            n: w for n, w in self.writes.items() if n < 0 or not tensors[n].requires_grad
        }

    def load(self, header: Header) -> None:
        """Weights are loaded before or after the state is, and perhaps on rank 0 alone."""
        self._rows = Samples()
        self._before_load, self.starting = {*self.writes, *(self._before_load or ())}, True
        super().load(header)

    def trust(self, rule: Rule) -> None:
        """What was loaded, and written before that, is no news to any other rank."""
        self.writes, self.weight_sums, self.starting, self._before_load = {}, [], False, None
        self.accept(rule)

    def look(self, rule: Rule) -> None:
        """Note what has been written since ``accept``."""
        parameters = rule.placement.parameters
        if rule.placement.weight_replicas.world_size == 1:
            return
        written = {*_changed(self._versions[0], parameters.tensors)}
        written |= {~place for place in _changed(self._versions[1], self.others)}
        sampled = self._samples.changed(parameters.local)
        if sampled and not rule.steps_are_bounded:  # so ``checksum`` cannot tell a reset row
            limit = _USUAL_MOVE[1] * float(rule.hyperparameters().lr.max())
            written.update(self._samples.changed(parameters.local, limit))
        # A clamp through .data shows only now and then, and in few elements.
        slight = {number for number, fraction in sampled.items() if fraction < 0.5} - written
        written.update(sampled)
        if not written and self._before_load is None:
            return
        loading, self._before_load = self._before_load, None
        if loading is None:
            kinds = self._by_streak(rule, written) | dict.fromkeys(slight, HABIT)
        else:
            kinds = self._by_sums(rule, written | loading)
        ours = (number for number in kinds if number >= 0)
        trained = [n for n in ours if parameters.tensors[n].requires_grad or rule.has_parted(n)]
        # Other tensors may differ on purpose, so it counts only whether a rank has written them.
        marks = {n: 0 for n, kind in kinds.items() if kind != HABIT}
        if not rule.progress.local_steps:
            for habit, checksums in ((True, sums_of_bits), (False, digests)):
                some = [number for number in trained if (kinds[number] == HABIT) == habit]
                marks.update(zip(some, checksums([parameters.local[n] for n in some]), strict=True))
        else:  # replicas differ anyway, so the next exchange must look at them
            habits = [number for number in trained if kinds[number] == HABIT]
            kinds |= dict.fromkeys(_unusual(rule, habits, self.widest_window), ONCE)
            own = [n for n in trained if kinds[n] in (ONCE, NOT_LOADED)]
            marks |= dict.fromkeys(own, rule.replicas.rank + 1)
        exempt = {number for number in self.exempt if kinds.get(number) == HABIT}
        for number in marks.keys() - exempt - parameters.ignored:
            self.writes[number] = [marks[number], kinds[number]]
        self.accept(rule)

    def checksum(self, rule: Rule, *, local: bool) -> int:
        """It first looks for rows that were reset through ``.data``, which ``look`` misses."""
        progress, parameters = rule.progress, rule.placement.parameters
        if not progress.local_steps:
            watched = parameters.local if local and rule.steps_are_bounded else []
            self._rows.keep(watched, within_rows=True)
        elif not local:
            limit = _USUAL_MOVE[1] * max(progress.window_lr, default=0)
            for number in self._rows.changed(parameters.local, limit).keys() - parameters.ignored:
                if parameters.tensors[number].requires_grad:
                    self.writes.setdefault(number, [rule.replicas.rank + 1, ONCE])
        return zlib.crc32(repr(sorted(self.writes.items())).encode()) if self.writes else 0

    def finish(self) -> set[int]:
        """All ranks now have the same writes. Returns those that no update may undo."""
        writes, self.writes, self.starting = self.writes, {}, False
        return {number for number, (_, kind) in writes.items() if kind in (ONCE, NOT_LOADED)}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy's tensors have other versions, and belong to no attached model."""
        return Writes, (), self.saved()

    def _by_streak(self, rule: Rule, written: set[int]) -> dict[int, str]:
        step, streaks = rule.progress.step, self.write_streaks
        for number in written:
            first, last = streaks.get(number, (step, step))
            if number < 0 or not rule.placement.parameters.tensors[number].requires_grad:
                first += step - last - (step > last)  # such as a moving average's, at any interval
            elif last < step - 1:
                first = step
            streaks[number] = [first, step]
        return {n: HABIT if step - streaks[n][0] + 1 >= HABIT_STEPS else ONCE for n in written}

    def _by_sums(self, rule: Rule, written: set[int]) -> dict[int, str]:
        kinds, saved, self.weight_sums = {}, self.weight_sums, []
        for number, (then, now) in enumerate(zip(saved, weight_sums(rule), strict=False)):
            if then != now:
                kinds[number] = ONCE if number in written else NOT_LOADED
        return dict.fromkeys(written - self.writes.keys(), LOADED) | kinds


def weight_sums(rule: Rule) -> list[int]:
    """What tells a load's weights from others, where the state would go wrong with others."""
    return sums_of_bits(rule.placement.parameters.local) if rule.needs_its_weights else []


def _unusual(rule: Rule, numbers: list[int], widest_window: float) -> list[int]:
    """The tensors that are further from the last exchange than local steps could take them."""
    moves = {
        number: torch.stack([move.square().mean().sqrt(), move.abs().max()])
        for number in numbers
        if (move := rule.distance_moved(number)) is not None
    }
    sizes = torch.stack([*moves.values()]).tolist() if moves else []
    usual, most = _USUAL_MOVE
    least = widest_window * rule.all_steps_are_local  # a clamp also takes back an outer step
    return [
        number
        for number, (rms, largest) in zip(moves, sizes, strict=True)
        if max(rms / usual, largest / most) > max(rule.progress.window_lr[number], least)
    ]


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
