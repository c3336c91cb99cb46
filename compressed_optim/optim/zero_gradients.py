"""Holds still the elements whose gradient has always been zero, on every peer.

One bit cannot say zero, so each tensor masks them, and ``apply_update`` only decays them. A mask
starts full and only shrinks. Each peer finds the masked elements that have a gradient or a
variance, the survey says how many blocks hold any, and those blocks travel beside the update.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from compressed_optim.comm.exchange import Pipeline, Stages
from compressed_optim.comm.transport import Transport
from compressed_optim.kernels import wire
from compressed_optim.kernels.tables import Column, Flags, Slices, upload
from compressed_optim.kernels.wire import BLOCK, ONE_BIT, Ints
from compressed_optim.optim.live_state import MASK
from compressed_optim.optim.parameters import indices
from compressed_optim.optim.run import Run
from compressed_optim.optim.state_columns import StateColumns
from compressed_optim.optim.survey import Survey

# The survey only adds. The root of a sum of such powers bounds the largest count, and closely.
_POWER = 4
_EMPTY = -1.0  # in place of that power: the mask has no bit left
_RECORD = ONE_BIT.size(BLOCK)


class ZeroGradients:
    def __init__(self, run: Run, columns: StateColumns) -> None:
        self._run, self._share, self._columns = run, run.share, columns
        self._found: _Found | None = None
        self._dense: Flags | None = None  # the tensors with state, if none has or is due a mask

    def masks(self) -> Column | None:
        return self._columns.packed(MASK) if self._dense is None else None

    def extras(self, grads: Column) -> Tensor:
        """The survey's last column: in how many blocks this peer would unmask any element.

        Ranks whose states differ must still meet in the survey, so it is there in every phase.
        """
        share, progress = self._share, self._run.progress
        if self._nothing_to_find(grads.held):
            return torch.zeros(len(share.sizes), 1, dtype=torch.float32, device=share.device)
        share.bind(self._run.state, np.zeros_like(grads.held))
        known = share.holding("denominator") & progress.has_masks
        due_a_mask = (grads.held | share.holding("exp_avg_sq")) & ~known
        at_most = (wire.blocks(share.sizes) * due_a_mask).astype(np.float32) ** _POWER
        column = upload(at_most, share.device)
        if found := self._find(grads, by_variance=progress.local_steps > 0):
            masked, nonzero = found.counts()
            column[found.numbers] += nonzero.pow(_POWER).where(masked > 0, _EMPTY)
        return column[:, None]

    def start(self, grads: Column, survey: Survey, link: Transport) -> Pipeline:
        """Begin to unmask what any peer has found. All that step must have the rule's state."""
        share, progress, powers = self._share, self._run.progress, survey.extras[:, :, -1]
        if self._dense is not None and not (progress.local_steps or powers.any()):
            return Pipeline([])
        share.masks_changing(np.asarray((powers > 0).any(axis=0)))
        own, members = powers[share.local_rank], share.holding("denominator")
        for number in indices(own < 0):
            self._columns.discard(MASK, number)
        if not progress.has_masks:
            self._mask_everything(members)
        masks = self._columns.packed(MASK)
        settled = not masks.held.any() and np.array_equal(members, share.holding("exp_avg_sq"))
        self._dense = members if settled else None
        # The margin is for the rounding of float32.
        bounds = (own.clip(min=0) * link.world_size) ** (1 / _POWER) * (1 + 1e-4)
        counts = np.minimum(bounds.astype(np.int64), wire.blocks(share.sizes)) * masks.held
        found = self._found
        if found is None or not np.array_equal(found.chosen, masks.held):
            found = self._find(grads, by_variance=True)
        return found.unmask(masks, counts, link) if found and counts.any() else Pipeline([])

    def _nothing_to_find(self, held: Flags) -> bool:
        progress, dense = self._run.progress, self._dense
        if dense is None or len(dense) != len(held) or progress.local_steps:
            return False
        return progress.compressing and not (held & ~dense).any()

    def _mask_everything(self, members: Flags) -> None:
        """For compressed state that was saved without masks. The variances then clear them."""
        share = self._share
        for number in indices(members):
            state = share.states[number]
            if MASK not in state:
                state[MASK] = wire.full_mask(int(share.sizes[number]), share.device)
            if "anchor" in state and "update" in state:  # local steps would follow it
                state["update"].masked_fill_(state["exp_avg_sq"] == 0, 0)
        self._run.progress.has_masks, self._found = True, None

    def _find(self, grads: Column, *, by_variance: bool) -> "_Found | None":
        share, masks = self._share, self._columns.packed(MASK)
        if not masks.held.any():
            self._found = None
            return None
        if self._found is None or not np.array_equal(self._found.chosen, masks.held):
            self._found = _Found(share.sizes, masks.held, share.peers.world_size, share.device)
        found = self._found
        variance = self._columns.shaped("exp_avg_sq") if by_variance else found.nothing
        share.kernels.find_nonzero(found.slices, grads, variance, masks, found.records.view(-1))
        return found


class _Found:
    """What ``find_nonzero`` wrote for the chosen tensors, in a whole record for each block."""

    def __init__(self, sizes: Ints, chosen: Flags, peers: int, device: torch.device) -> None:
        self.chosen = chosen
        self.nothing = Column([None] * len(sizes), sizes, torch.float32, device)
        numbers = np.flatnonzero(chosen)
        self._first = np.append(0, (wire.blocks(sizes) * chosen).cumsum())
        rows = [numbers, np.zeros_like(numbers), sizes[numbers], self._first[numbers] * _RECORD]
        self.slices = Slices(np.stack(rows, axis=1), sizes, ONE_BIT)
        self.numbers = upload(numbers, device)
        self._edges = upload(np.append(self._first[numbers], self._first[-1]), device)
        padded = -(-int(self._first[-1]) // peers) * peers
        self.records = torch.zeros(padded, _RECORD, dtype=torch.uint8, device=device)
        self._buffers: list[Tensor] = []  # another stream may use them until the next survey

    def counts(self) -> Tensor:
        """Each tensor's blocks that have masked elements, and those in which any was found."""
        self._buffers = []
        totals = F.pad(self.records[:, :2].T.cumsum(dim=1), (1, 0))
        return totals[:, self._edges].diff().float()

    def unmask(self, masks: Column, counts: Ints, link: Transport) -> Pipeline:
        """No peer has found more blocks of a tensor than ``counts`` says."""
        peers, listed = link.world_size, int(counts.sum())
        in_full = 2 * len(self.records) // peers

        def stages() -> Stages:
            yield from self._unite_listed(listed, link) if listed <= in_full else self._unite(link)
            for number in indices(counts > 0):
                found = self.records[int(self._first[number]) :].view(-1)
                masks[number].bitwise_and_(~found[: len(masks[number])])

        return Pipeline([stages()], (peers - 1) * min(listed, in_full) * _RECORD)

    def _unite_listed(self, count: int, link: Transport) -> Stages:
        """Each peer sends so many records to all, with their numbers in place of their flags."""
        words = self.records.view(torch.int32)
        numbers = words[:, 0].topk(count, sorted=False).indices
        sent = words[numbers]
        sent[:, 0] = numbers
        received = sent.new_empty(link.world_size, *sent.shape)
        self._buffers = [sent, received]
        yield link.all_gather(received.view(torch.uint8), sent.view(torch.uint8))
        for theirs in received:
            words[theirs[:, 0].long()] |= theirs

    def _unite(self, link: Transport) -> Stages:
        """Each peer unites a chunk of all records, which costs the same on any number of peers."""
        chunks = self.records.view(link.world_size, -1)
        received = torch.empty_like(chunks)
        self._buffers = [received]
        yield link.all_to_all(received, chunks)
        union, *others = received
        for theirs in others:
            union |= theirs
        yield link.all_gather(chunks, union)
