"""Two levels: a host acts as one peer, and each of its ranks looks after a slice of every tensor.

A slice is a tensor of its own to the update rule, which exchanges it with the same slice on other
hosts. Only the gradients' norm, and whether to step at all, concern whole tensors.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.hosts import Levels
from compressed_optim.comm.slicing import BitSlices, FloatSlices, MaskSlices, bounds
from compressed_optim.kernels.interface import Kernels
from compressed_optim.kernels.tables import Coefficients, Column, Flags, Mirror, Scalars
from compressed_optim.kernels.wire import Ints
from compressed_optim.optim.parameters import Floats, Parameters, indices
from compressed_optim.optim.share import Share
from compressed_optim.optim.survey import Claims, Extras, Survey


class TwoLevelShare(Share):
    """One of the shares of a peer that has several ranks."""

    def __init__(self, parameters: Parameters, kernels: Kernels, levels: Levels) -> None:
        super().__init__(parameters, kernels, levels.between)
        self.host = levels.within
        self.local_rank, self.ranks_per_host = self.host.rank, self.host.world_size

    def of_every_share(self, values: Tensor) -> Tensor:
        stacked = values.new_empty(self.ranks_per_host, *values.shape)
        self.host.all_gather(stacked, values).wait()
        return stacked


class HostShare(TwoLevelShare):
    _floats: FloatSlices | None = None
    _bits: BitSlices | None = None
    _masks: MaskSlices | None = None

    def __init__(self, parameters: Parameters, kernels: Kernels, levels: Levels) -> None:
        super().__init__(parameters, kernels, levels)
        self._starts = self._counts = np.zeros(0, np.int64)
        self._known: set[int] = set()  # the tensors that all hosts know to have had a gradient

    @property
    def sizes(self) -> Ints:
        if len(self._counts) != len(self.parameters):
            tables = bounds(self.parameters.sizes, self.ranks_per_host)
            self._starts, self._counts = (table[self.local_rank] for table in tables)
        return self._counts

    def zeros(self, number: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(int(self.sizes[number]), dtype=dtype, device=self.device)

    def arranged(self, tensors: list[Tensor | None]) -> list[Tensor | None]:
        return tensors

    def own_part(self, number: int, whole: Tensor) -> Tensor:
        count = int(self.sizes[number])
        return super().own_part(number, whole).narrow(0, int(self._starts[number]), count)

    def survey(
        self, own: Column, step: int, claims: Claims, extras: Extras | None, *, alone: bool
    ) -> tuple[Column, Survey]:
        # Asking first which tensors have gradients would cost every step a wait. So this averages
        # those that have had one, and starts again in the rare step that brings another.
        floats = self._floats_for(np.zeros_like(own.held))
        while True:
            grads = floats.average(own)
            survey = self._survey_all(grads, own.held, step, claims, extras, alone=alone)
            if alone:
                done = not (survey.stepping & ~floats.members).any()
            else:  # all hosts must go round equally often
                done = self._known.issuperset(stepping := indices(survey.stepping))
                self._known.update(stepping)
            if done:
                return grads, survey
            floats = self._floats_for(survey.stepping)

    def averager(self, numbers: list[int]) -> Callable[[Column], Column]:
        sizes = self.parameters.sizes
        members = np.isin(np.arange(len(sizes)), numbers)
        return FloatSlices(sizes, members, self.host, self.kernels, self.device).average

    def reading(self, chosen: Flags) -> Column:
        return self._own_slices(self.parameters.reading(chosen))

    @contextmanager
    def writing(self, survey: Survey, *, fused: bool = False) -> Iterator[Column]:
        """Never fused, because the other slices arrive as plain floats."""
        with self.parameters.writing(survey.stepping) as params:
            yield self._own_slices(params)
            self._floats_for(survey.stepping).share(params, survey.stepping)

    @contextmanager
    def applying(
        self, survey: Survey, bits: Column, masks: Column | None, scalars: Scalars[Floats]
    ) -> Iterator[Column]:
        stepping = survey.stepping
        if self._bits is None or not np.array_equal(self._bits.members, stepping):
            sizes = self.parameters.sizes
            self._bits = BitSlices(sizes, stepping, self.host, self.kernels, self.device)
        with self.parameters.writing(stepping, fused=True) as params:
            yield self._own_slices(params)
            decay = Coefficients(scalars._replace(lr=np.ones(len(stepping))))
            whole = self._whole_masks().gather(masks, stepping)
            self._bits.share(params, bits, whole, scalars.lr.astype(np.float32), decay)

    def masks_changing(self, chosen: Flags) -> None:
        self._whole_masks().current[chosen] = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy must not use our pointers."""
        return vars(self) | {"_floats": None, "_bits": None, "_masks": None, "_known": set()}

    def _whole_masks(self) -> MaskSlices:
        if self._masks is None or len(self._masks.current) != len(self.parameters):
            self._masks = MaskSlices(self.parameters.sizes, self.host, self.kernels, self.device)
        return self._masks

    def _floats_for(self, needed: Flags) -> FloatSlices:
        members = needed.copy()
        if self._floats is not None:
            members[: len(self._floats.members)] |= self._floats.members
        if self._floats is None or not np.array_equal(members, self._floats.members):
            sizes = self.parameters.sizes
            self._floats = FloatSlices(sizes, members, self.host, self.kernels, self.device)
        return self._floats

    def _own_slices(self, whole: Column) -> Column:
        own = Column(self._views(whole), self.sizes, torch.float32, self.device)
        if whole.mirror is None:
            return own
        return own.mirrored(Mirror(self._views(whole.mirror), self.sizes, self.device))

    def _views(self, whole: Column) -> list[Tensor | None]:
        parts = zip(whole.tensors, self.sizes.tolist(), self._starts.tolist(), strict=True)
        return [t if t is None else t.view(-1).narrow(0, start, n) for t, n, start in parts]
