"""Checks now and then that replicas are identical, and mends them if they are not."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.fusing import broadcast
from compressed_optim.comm.transport import Transport, gather_json
from compressed_optim.kernels.tables import Flags
from compressed_optim.notices import notify
from compressed_optim.optim.checksums import sum_of_bits
from compressed_optim.optim.parameters import Parameters, State, indices
from compressed_optim.optim.share import Share

_MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"


class Drift:
    """It watches the tensors that have taken a step. Others may differ by rank on purpose."""

    def __init__(
        self, parameters: Parameters, transport: Transport, options: dict[str, Any]
    ) -> None:
        self._parameters, self._transport = parameters, transport
        self._interval = options["drift_check_interval"] if transport.world_size > 1 else 0
        self._repair = options["on_drift"] == "repair"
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

    def due(self, step: int) -> bool:
        return bool(self._interval and step >= self._next and self._watched.any())

    def checksum(self, step: int) -> int:
        self._next, self._checks = step + self._interval, self._checks + 1
        return zlib.crc32(np.array(self._sums(), np.int64).tobytes())

    def settle(self, step: int, share: Share, state: Mapping[Tensor, State]) -> bool:
        """Compare every rank's checksums, and act on a difference. Returns whether it repaired."""
        self._next = step + self._interval
        parameters, numbers = self._parameters, indices(self._watched)
        broken = sum(not parameters.local[number].isfinite().all() for number in numbers)
        finite = not parameters.summed_over_shards(torch.tensor([broken], device=parameters.device))
        reports = gather_json(self._transport, [finite, self._sums()], parameters.device)
        sums = [own for _, own in reports]
        source = self._most_trusted(sums, [rank for rank, (ok, _) in enumerate(reports) if ok])
        if not (ranks := [rank for rank, own in enumerate(sums) if own != sums[source]]):
            return False
        differing = [n for i, n in enumerate(numbers) if len({own[i] for own in sums}) > 1]
        problem = (
            f"After step {step}, the replicas on ranks {ranks} differ from rank {source}'s in "
            f"{len(differing)} tensor(s), the first of which is {parameters.labels[differing[0]]}. "
            "Something wrote through .data on only some ranks, or memory is faulty."
        )
        if not self._repair:
            raise RuntimeError(f"{problem} on_drift='repair' would give them that rank's values.")
        for number in differing:
            broadcast(parameters.copies(number), self._transport, source=source)
        # Moments that all peers should hold alike may be the cause, and would part them again.
        sound = gather_json(share.peers, self._transport.rank not in ranks, parameters.device)
        for entry in (state.get(parameters.tensors[number], {}) for number in differing):
            moments = [entry[key] for key in _MOMENTS if key in entry and "exp_avg" in entry]
            broadcast(moments, share.peers, source=int(np.argmax(sound)))
        notify(f"{problem} All ranks now have rank {source}'s values.")
        return True

    def _most_trusted(self, sums: list[list[int]], finite: list[int]) -> int:
        """The first rank of the commonest finite replica; just after a load, the first finite."""
        candidates = finite or [0]
        if self._checks <= 1:
            return candidates[0]
        return max(candidates, key=lambda rank: sums.count(sums[rank]))

    def _sums(self) -> list[int]:
        """One per watched tensor."""
        copies = [self._parameters.copies(number) for number in indices(self._watched)]
        sums = [torch.stack([sum_of_bits(t) for t in tensors]).sum() for tensors in copies]
        if not sums:
            return []
        values: list[int] = self._parameters.summed_over_shards(torch.stack(sums)).cpu().tolist()
        return values
