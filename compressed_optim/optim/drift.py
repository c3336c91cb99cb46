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
from compressed_optim.optim.parameters import Parameters, State, indices
from compressed_optim.optim.share import Share

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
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

    def check_soon(self) -> None:
        """Weights are loaded around the time that state is, and perhaps not on every rank."""
        self._next = 0

    def watch(self, stepping: Flags) -> None:
        known = self._watched
        self._watched = stepping.copy()
        self._watched[: len(known)] |= known

    def due(self, step: int) -> bool:
        return bool(self._interval and step >= self._next and self._watched.any())

    def checksum(self, step: int) -> int:
        self._next = step + self._interval
        return zlib.crc32(np.array(self._sums(), np.int64).tobytes())

    def settle(self, step: int, share: Share, state: Mapping[Tensor, State]) -> bool:
        """Compare every rank's checksums, and act on a difference. Returns whether it repaired."""
        self._next = step + self._interval
        parameters, numbers = self._parameters, indices(self._watched)
        first, *others = gather_json(self._transport, self._sums(), parameters.device)
        if not (ranks := [rank for rank, sums in enumerate(others, start=1) if sums != first]):
            return False
        differing = [n for i, n in enumerate(numbers) if any(o[i] != first[i] for o in others)]
        problem = (
            f"After step {step}, the replicas on ranks {ranks} differ from rank 0's in "
            f"{len(differing)} tensor(s), the first of which is {parameters.labels[differing[0]]}. "
            "Something changed or loaded weights on only some ranks, or memory is faulty."
        )
        if not self._repair:
            raise RuntimeError(f"{problem} on_drift='repair' would give all ranks rank 0's values.")
        broadcast([t for number in differing for t in parameters.copies(number)], self._transport)
        # Moments that all peers should hold alike may be the cause, and would part them again.
        states = [state.get(parameters.tensors[number], {}) for number in differing]
        exact = [entry for entry in states if "exp_avg" in entry]
        broadcast([entry[key] for entry in exact for key in _MOMENTS if key in entry], share.peers)
        notify(f"{problem} All ranks now have rank 0's values.")
        return True

    def _sums(self) -> list[int]:
        """One per watched tensor. Sums of integers are the same in any order, on any device."""
        copies = [self._parameters.copies(number) for number in indices(self._watched)]
        sums = [torch.stack([_sum_of_bits(t) for t in tensors]).sum() for tensors in copies]
        values: list[int] = torch.stack(sums).cpu().tolist() if sums else []
        return values


def _sum_of_bits(tensor: Tensor) -> Tensor:
    bits = tensor.detach().view(_INTEGERS[tensor.itemsize])
    return bits.sum(dtype=torch.promote_types(bits.dtype, torch.int32)).long()
