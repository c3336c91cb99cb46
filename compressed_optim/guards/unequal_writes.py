"""Gives all replicas what a script has written on only some, or during local steps."""

from dataclasses import dataclass
from typing import Any

import torch

from compressed_optim.comm.group import Group
from compressed_optim.guards.writes import HABIT, NOT_LOADED, ONCE, Writes
from compressed_optim.params import modules
from compressed_optim.params.checksums import digests
from compressed_optim.rules.base import Rule

# In sums of learning rates, local steps part replicas by less: as a root mean square, at most.
_WIDEST_SPREAD = 4, 100


@dataclass
class UnequalWrites:
    """Every rank must take part, or in a ``local`` step every rank of a host."""

    writes: Writes
    rule: Rule
    local: bool

    def reconcile(self) -> None:
        writes, rule, parameters = self.writes, self.rule, self.rule.placement.parameters
        reports = [list(map(dict, replica)) for replica in self._gather([*writes.writes.items()])]
        written = sorted({number for replica in reports for shard in replica for number in shard})
        found = {n: [[shard.get(n) for shard in replica] for replica in reports] for n in written}
        found = {n: each for n, each in found.items() if each.count(each[0]) < len(each)}
        sums = self._gather([sum(digests(writes.copies(parameters, number))) for number in found])
        for place, (number, each) in enumerate(found.items()):
            kinds = [{write[1] for write in replica if write} for replica in each]
            writers = [r for r, own in enumerate(kinds) if ONCE in own]
            writers = writers or [r for r, own in enumerate(kinds) if own - {NOT_LOADED}]
            writers = writers or [*range(len(each))]
            values = [tuple(shard[place] for shard in replica) for replica in sums]
            if len(set(values)) > 1:
                agreed = len({values[r] for r in writers}) == 1
                # Only a tensor that was in training when it was written has a checksum.
                trained = any(write and write[0] for replica in each for write in replica)
                if agreed or trained or (number >= 0 and parameters.tensors[number].requires_grad):
                    self._make_equal(number, writers, agreed=agreed, habit=kinds[0] == {HABIT})
            by_precedence = [each[r] for r in writers] + each
            writes.writes[number] = next(w for replica in by_precedence for w in replica if w)
            if not self.local and 0 <= number < len(rule.progress.window_lr):
                rule.restart_window(number)

    @property
    def _replicas(self) -> Group:
        return self.rule.placement.shards if self.local else self.rule.placement.weight_replicas

    def _gather(self, value: object) -> list[list[Any]]:
        if self.local:
            return [[each] for each in self._replicas.gather(value)]
        return self.rule.placement.gather_by_replica(value)

    def _make_equal(self, number: int, writers: list[int], *, agreed: bool, habit: bool) -> None:
        writes, rule, parameters = self.writes, self.rule, self.rule.placement.parameters
        label = parameters.labels[number] if number >= 0 else "a parameter that is not trained"
        problem = (
            f"Before step {rule.progress.step + 1}, the script wrote to {label} on ranks {writers}"
        )
        if not agreed:
            if parameters.tensors[number] in modules.renormalized():
                writes.exempt.add(number)
                return
            unparted = writes.starting and not writes.widest_window
            if not unparted and self._average(number, writers):
                if habit and not writes.widest_window:  # it only rounds differently on each rank
                    writes.exempt.add(number)
                return
            problem += ", with different values"
            if not writes.starting:  # where rank 0's weights win, as when DDP starts
                raise RuntimeError(
                    f"{problem}, so replicas would stay apart. Write the same values on every rank "
                    "(seed any random ones alike), or write them on one rank only."
                )
        if not agreed or len(writers) < self._replicas.world_size:
            if rule.options.on_drift == "raise":
                raise RuntimeError(
                    f"{problem}. on_drift='repair' would give all ranks the first's."
                )
            rule.warn_once("written", f"{problem}. All ranks now have rank {writers[0]}'s values.")
            self._replicas.broadcast_tensors(writes.copies(parameters, number), writers[0])

    def _average(self, number: int, writers: list[int]) -> bool:
        """Take the writers' exact mean, if local steps or rounding can explain how they differ."""
        copies = self.rule.placement.parameters.copies(number)
        wrote = self._replicas.rank in writers
        tensor, precise = copies[0].detach(), copies[-1].detach()
        own = precise if wrote else torch.zeros_like(precise)
        mean = own.clone(memory_format=torch.contiguous_format)
        if mean.numel():
            self._replicas.all_reduce(mean).wait()
        mean /= len(writers)
        rounding = 4 * torch.finfo(tensor.dtype).eps * (mean.abs() + mean.square().mean().sqrt())
        gaps = (precise - mean).abs_().sub_(rounding).clamp_(min=0)
        usual, most = (limit * self.writes.widest_window for limit in _WIDEST_SPREAD)
        wide = wrote and bool(gaps.square().mean().sqrt() > usual or (gaps > most).any())
        if any(map(any, self._gather(wide))):
            return False
        precise.copy_(mean)
        tensor.copy_(mean)
        return True
