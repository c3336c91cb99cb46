"""Holds still the elements whose gradient has always been zero, on every replica.

One bit cannot say zero, so each tensor masks them, and ``apply_update`` only decays them. A mask
starts full and only shrinks. Each replica finds the masked elements that have a gradient or a
variance, the gradient statistics say how many blocks hold any, and those travel beside the update.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from compressed_optim.comm.pipeline import Collectives, Pipeline
from compressed_optim.comm.transports.base import Transport
from compressed_optim.kernels import wire
from compressed_optim.kernels.tables import Flags, Floats, Slices, TensorList, indices, upload
from compressed_optim.kernels.wire import BLOCK, ONE_BIT, Ints
from compressed_optim.params.placement import Placement
from compressed_optim.rules.grad_stats import GradStats
from compressed_optim.rules.moments import MASK
from compressed_optim.rules.progress import Progress
from compressed_optim.rules.state import State

# The statistics only add. The root of a sum of such powers bounds the largest count, and closely.
POWER = 4
_EMPTY = -1.0  # in place of that power: the mask has no bit left
_RECORD = ONE_BIT.size(BLOCK)


@dataclass
class MaskedProgress(Progress):
    has_masks: bool = False  # compressed state that lacks them gets them


class ZeroGradients:
    def __init__(self, placement: Placement, state: State, progress: MaskedProgress) -> None:
        self._placement, self._state, self._progress = placement, state, progress
        self._found: Found | None = None
        self._dense: Flags | None = None  # the tensors with state, if none has or is due a mask

    def masks(self) -> TensorList | None:
        return self._state.tensors(MASK) if self._dense is None else None

    def extras(self, grads: TensorList) -> Tensor:
        """The statistics' last column: in how many blocks this replica would unmask any element.

        Ranks whose states differ must still meet there, so it is there in every phase.
        """
        state, sizes, device = self._state, self._placement.sizes, self._placement.device
        if self._nothing_to_find(grads.held):
            return torch.zeros(len(sizes), 1, dtype=torch.float32, device=device)
        known = state.holding("denominator") & self._progress.has_masks
        due_a_mask = (grads.held | state.holding("exp_avg_sq")) & ~known
        column = upload((wire.blocks(sizes) * due_a_mask).astype(np.float32) ** POWER, device)
        if found := self._find(grads, by_variance=self._progress.local_steps > 0):
            masked, nonzero = found.counts()
            column[found.numbers] += nonzero.pow(POWER).where(masked > 0, _EMPTY)
        return column[:, None]

    def start(self, grads: TensorList, stats: GradStats, link: Transport) -> Pipeline:
        """Begin to unmask what any replica has found. All that step must have the rule's state."""
        state, placement, powers = self._state, self._placement, stats.extras[:, :, -1]
        if self._dense is not None and not (self._progress.local_steps or powers.any()):
            return Pipeline()
        placement.masks_changing(np.asarray((powers > 0).any(axis=0)))
        own, members = powers[placement.shards.rank], state.holding("denominator")
        state.discard(MASK, own < 0)
        if not self._progress.has_masks:
            self._mask_everything(members)
        masks = state.tensors(MASK)
        settled = not masks.held.any() and np.array_equal(members, state.holding("exp_avg_sq"))
        self._dense = members if settled else None
        counts = most_found(own, placement.sizes, link.world_size) * masks.held
        found = self._found
        if found is None or not np.array_equal(found.chosen, masks.held):
            found = self._find(grads, by_variance=True)
        return found.unmask(masks, counts, link) if found and counts.any() else Pipeline()

    def _nothing_to_find(self, held: Flags) -> bool:
        progress, dense = self._progress, self._dense
        if dense is None or len(dense) != len(held) or progress.local_steps:
            return False
        return progress.compressing and not (held & ~dense).any()

    def _mask_everything(self, members: Flags) -> None:
        """For compressed state that was saved without masks. The variances then clear them."""
        for number in indices(members):
            state, size = self._state[number], int(self._placement.sizes[number])
            if MASK not in state:
                state[MASK] = wire.full_mask(size, self._placement.device)
            if "anchor" in state and "update" in state:  # local steps would follow it
                state["update"].masked_fill_(state["exp_avg_sq"] == 0, 0)
        self._progress.has_masks, self._found = True, None

    def _find(self, grads: TensorList, *, by_variance: bool) -> "Found | None":
        placement, masks = self._placement, self._state.tensors(MASK)
        if not masks.held.any():
            self._found = None
            return None
        if self._found is None or not np.array_equal(self._found.chosen, masks.held):
            replicas = placement.replicas.world_size
            self._found = Found(placement.sizes, masks.held, replicas, placement.device)
        found, records = self._found, self._found.records.view(-1)
        variance = self._state.tensors("exp_avg_sq") if by_variance else found.nothing
        placement.kernels.find_nonzero(found.slices, grads, variance, masks, records)
        return found


def most_found(powers: Floats, sizes: Ints, replicas: int) -> Ints:
    """A bound on any replica's count of blocks in each tensor, given the mean of their powers."""
    bounds = (powers.clip(min=0) * replicas) ** (1 / POWER) * (1 + 1e-4)  # float32 has rounded
    counts: Ints = np.minimum(bounds.astype(np.int64), wire.blocks(sizes))
    return counts


class Found:
    """What ``find_nonzero`` wrote for the chosen tensors, in a whole record for each block."""

    def __init__(self, sizes: Ints, chosen: Flags, replicas: int, device: torch.device) -> None:
        self.chosen, self._sizes = chosen, sizes
        self.nothing = TensorList.empty(sizes, device)
        numbers = np.flatnonzero(chosen)
        self._first = np.append(0, (wire.blocks(sizes) * chosen).cumsum())
        rows = [numbers, np.zeros_like(numbers), sizes[numbers], self._first[numbers] * _RECORD]
        self.slices = Slices(np.stack(rows, axis=1), sizes, ONE_BIT)
        self.numbers = upload(numbers, device)
        self._edges = upload(np.append(self._first[numbers], self._first[-1]), device)
        padded = -(-int(self._first[-1]) // replicas) * replicas
        self.records = torch.zeros(padded, _RECORD, dtype=torch.uint8, device=device)
        self._buffers: list[Tensor] = []  # another stream may use them until the next step

    def of(self, number: int) -> Tensor:
        """A view of one tensor's records, laid out as its mask is."""
        records = self.records[int(self._first[number]) :].view(-1)
        return records[: ONE_BIT.size(int(self._sizes[number]))]

    def counts(self) -> Tensor:
        """Each tensor's blocks that have masked elements, and those in which any was found."""
        self._buffers = []
        totals = F.pad(self.records[:, :2].T.cumsum(dim=1), (1, 0))
        return totals[:, self._edges].diff().float()

    def unmask(self, masks: TensorList, counts: Ints, link: Transport) -> Pipeline:
        """No replica has found more blocks of a tensor than ``counts`` says."""
        replicas, listed = link.world_size, int(counts.sum())
        in_full = 2 * len(self.records) // replicas

        def stages() -> Collectives:
            yield from self._unite_listed(listed, link) if listed <= in_full else self._unite(link)
            for number in indices(counts > 0):
                masks[number].bitwise_and_(~self.of(number))

        return Pipeline([stages()], (replicas - 1) * min(listed, in_full) * _RECORD)

    def _unite_listed(self, count: int, link: Transport) -> Collectives:
        """Each replica sends so many records to all, with their numbers in place of their flags."""
        words = self.records.view(torch.int32)
        numbers = words[:, 0].topk(count, sorted=False).indices
        sent = words[numbers]
        sent[:, 0] = numbers
        received = sent.new_empty(link.world_size, *sent.shape)
        self._buffers = [sent, received]
        yield link.all_gather(received.view(torch.uint8), sent.view(torch.uint8))
        for theirs in received:
            words[theirs[:, 0].long()] |= theirs

    def _unite(self, link: Transport) -> Collectives:
        """Each replica unites a chunk of all records, so the cost does not grow with them."""
        chunks = self.records.view(link.world_size, -1)
        received = torch.empty_like(chunks)
        self._buffers = [received]
        yield link.all_to_all(received, chunks)
        union, *others = received
        for theirs in others:
            union |= theirs
        yield link.all_gather(chunks, union)
