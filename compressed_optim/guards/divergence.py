"""Checks now and then that replicas are identical, and repairs them if they are not."""

import zlib

import numpy as np
import torch

from compressed_optim.kernels.tables import Flags, indices
from compressed_optim.params.checksums import sum_of_bits
from compressed_optim.params.placement import Placement
from compressed_optim.rules.base import Rule
from compressed_optim.warnings import warn


class Divergence:
    """It watches the tensors that have taken a step. Others may differ by rank on purpose."""

    def __init__(self) -> None:
        self.checking = False  # in the latest gradient statistics
        self._watched: Flags = np.zeros(0, np.bool_)
        self._next = 0
        self._checks = 0  # since the start or a load

    def check_soon(self) -> None:
        self._next = 0

    def expect_new_weights(self) -> None:
        """Weights are loaded around the time that state is, and perhaps on rank 0 alone."""
        self._next = self._checks = 0

    def watch(self, stepping: Flags) -> None:
        if (known := self._watched).tobytes() == stepping.tobytes():
            return
        self._watched = stepping.copy()
        self._watched[: len(known)] |= known

    def due(self, rule: Rule) -> bool:
        if rule.progress.step < self._next or rule.progress.local_steps:
            return False
        several = rule.placement.weight_replicas.world_size > 1
        return bool(several and rule.options.drift_check_interval and self._watched.any())

    def checksum(self, rule: Rule, *, local: bool) -> int:
        """Of the weights if a check is due, and otherwise 0."""
        self.checking = not local and self.due(rule)
        if not self.checking:
            return 0
        self._next = rule.progress.step + rule.options.drift_check_interval
        self._checks += 1
        return zlib.crc32(np.array(self._sums(rule.placement), np.int64).tobytes())

    def settle(self, rule: Rule) -> None:
        """Compare every rank's checksums, and act on a difference."""
        placement, step, numbers = rule.placement, rule.progress.step, indices(self._watched)
        parameters, group = placement.parameters, placement.weight_replicas
        self._next = step + rule.options.drift_check_interval
        broken = sum(not parameters.local[number].isfinite().all() for number in numbers)
        finite = not placement.summed_over_weight_shards(
            torch.tensor([broken], device=group.device)
        )
        reports = group.gather([finite, self._sums(placement)])
        sums = [own for _, own in reports]
        source = self._most_trusted(sums, [rank for rank, (ok, _) in enumerate(reports) if ok])
        if not (ranks := [rank for rank, own in enumerate(sums) if own != sums[source]]):
            return
        differing = [n for i, n in enumerate(numbers) if len({own[i] for own in sums}) > 1]
        problem = (
            f"After step {step}, the replicas on ranks {ranks} differ from rank {source}'s in "
            f"{len(differing)} tensor(s), the first of which is {parameters.labels[differing[0]]}. "
            "Something wrote through .data on only some ranks, or memory is faulty."
        )
        if rule.options.on_drift == "raise":
            raise RuntimeError(f"{problem} on_drift='repair' would give them that rank's values.")
        # State that all replicas should hold alike may be the cause, and would part them again.
        sound = int(np.argmax(placement.replicas.gather(group.rank not in ranks)))
        for number in differing:
            group.broadcast_tensors(parameters.copies(number), source)
            placement.replicas.broadcast_tensors(rule.replicated(rule.state[number]), sound)
        rule.progress.repairs += 1
        warn(f"{problem} All ranks now have rank {source}'s values.")

    def _most_trusted(self, sums: list[list[int]], finite: list[int]) -> int:
        """The first rank of the commonest finite replica; just after a load, the first finite."""
        candidates = finite or [0]
        if self._checks <= 1:
            return candidates[0]
        return max(candidates, key=lambda rank: sums.count(sums[rank]))

    def _sums(self, placement: Placement) -> list[int]:
        """One per watched tensor."""
        copies = [placement.parameters.copies(number) for number in indices(self._watched)]
        sums = [torch.stack([sum_of_bits(t) for t in tensors]).sum() for tensors in copies]
        return placement.summed_over_weight_shards(torch.stack(sums)).tolist() if sums else []
