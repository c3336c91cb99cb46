"""The masks of zero_gradients.py, for a rule that has no variance to tell them by.

Each replica notes which masked elements get a gradient in its window, and the exchange unites them.
"""

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.pipeline import Collectives
from compressed_optim.kernels import wire
from compressed_optim.kernels.tables import Flags, Floats, TensorList, indices
from compressed_optim.params.placement import Placement
from compressed_optim.rules.spec import Entry, TensorState
from compressed_optim.rules.state import State
from compressed_optim.rules.zero_gradients import POWER, Found, most_found

MASK, FOUND = "outer_mask", "outer_found"
SPEC = {
    MASK: Entry("bits", "replicated", "sometimes", absent_is_zero=True),
    FOUND: Entry("bits", "any", "sometimes", absent_is_zero=True),  # as find_nonzero writes it
}


class WindowMasks:
    def __init__(self, placement: Placement, state: State) -> None:
        self._placement, self._state = placement, state
        self._scratch: Found | None = None

    def cover(self, new: Flags) -> None:
        """Mask all of these tensors."""
        for number in indices(new):
            size = int(self._placement.sizes[number])
            self._state[number][MASK] = wire.full_mask(size, self._placement.device)
            self._state[number][FOUND] = self._state.zeros(FOUND, number)

    def note(self, grads: TensorList) -> None:
        if not (masked := self._state.holding(MASK)).any():
            self._scratch = None
            return
        if self._scratch is None or not np.array_equal(self._scratch.chosen, masked):
            self._scratch = self._room(masked)
        found, masks = self._scratch, self._state.tensors(MASK)
        records = found.records.view(-1)
        self._placement.kernels.find_nonzero(found.slices, grads, found.nothing, masks, records)
        for number in indices(masked & grads.held):
            self._state[number][FOUND] |= found.of(number)

    def column(self) -> Tensor:
        """For the statistics: in how many blocks of each tensor this replica has found any."""
        sizes, device = self._placement.sizes, self._placement.device
        column = torch.zeros(len(sizes), dtype=torch.float32, device=device)
        for number in indices(self._state.holding(FOUND)):
            column[number] = self._state[number][FOUND][1 :: wire.ONE_BIT.size(wire.BLOCK)].sum()
        return column.pow(POWER)

    def unite(self, chosen: Flags, column: Floats) -> Collectives:
        """Unmask what any replica has found in these tensors, given the mean of the columns."""
        state, replicas = self._state, self._placement.replicas
        counts = most_found(column, self._placement.sizes, replicas.world_size) * chosen
        if not (numbers := indices(counts > 0)):
            return
        found = self._room(counts > 0)
        for number in numbers:
            found.of(number).copy_(state[number][FOUND])
            state[number][FOUND].zero_()
        yield from found.unmask(state.tensors(MASK), counts, replicas)
        empty = np.zeros_like(chosen)
        empty[numbers] = torch.stack([state[n][MASK].max() == 0 for n in numbers]).tolist()
        state.discard(MASK, empty)
        state.discard(FOUND, empty)

    def saved(self) -> dict[int, TensorState]:
        masked = indices(self._state.holding(MASK))
        return {n: {key: self._state[n][key].clone() for key in SPEC} for n in masked}

    def load(self, saved: dict[int, TensorState]) -> None:
        """Tensors that have been covered since stay so."""
        for number, own in saved.items():
            self._state[number].update({key: value.clone() for key, value in own.items()})

    def _room(self, chosen: Flags) -> Found:
        placement = self._placement
        return Found(placement.sizes, chosen, placement.replicas.world_size, placement.device)
