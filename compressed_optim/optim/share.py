"""The part of the parameters for which this rank keeps state: here, all of them."""

from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from compressed_optim.comm.transport import Metered, Transport
from compressed_optim.kernels.interface import Kernels
from compressed_optim.kernels.tables import Column, Flags, Scalars
from compressed_optim.kernels.wire import Ints
from compressed_optim.optim.parameters import Floats, Parameters, State, indices
from compressed_optim.optim.survey import Claims, Extras, Survey, report_on


class Share:
    """What an update rule works on: numbered tensors, and ``peers`` that hold the same ones."""

    local_rank, ranks_per_host = 0, 1

    def __init__(self, parameters: Parameters, kernels: Kernels, peers: Transport) -> None:
        self.parameters, self.kernels, self.peers = parameters, kernels, Metered(peers)
        self.device = parameters.device
        self.states: list[State] = []

    @property
    def sizes(self) -> Ints:
        return self.parameters.sizes

    def bind(self, state: MutableMapping[Tensor, State], stepping: Flags) -> None:
        """Look up each tensor's state for this step. A tensor gets one with its first gradient."""
        self.states = [
            state[tensor] if steps else state.get(tensor, {})
            for tensor, steps in zip(self.parameters.tensors, stepping.tolist(), strict=True)
        ]

    def read(self, key: str, dtype: type = np.float64) -> NDArray[Any]:
        """A number from each tensor's state; zero where there is none."""
        return np.array([state.get(key, 0) for state in self.states], dtype)

    def write(self, key: str, values: NDArray[Any], chosen: Flags) -> None:
        for number, value in zip(indices(chosen), values[chosen].tolist(), strict=True):
            self.states[number][key] = value

    def holding(self, key: str) -> Flags:
        return np.array([key in state for state in self.states], np.bool_)

    def zeros(self, number: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """New state for a tensor."""
        return self.parameters.zeros(number, dtype)

    def arranged(self, tensors: list[Tensor | None]) -> list[Tensor | None]:
        """Contiguous views of state that ``zeros`` made."""
        parameters = self.parameters
        if not any(parameters.orders):
            return tensors
        return [t if t is None else parameters.arranged(n, t) for n, t in enumerate(tensors)]

    def own_part(self, number: int, whole: Tensor) -> Tensor:
        """This share's elements of a tensor of a parameter's shape, flat."""
        return self.parameters.arranged(number, whole).reshape(-1)

    def survey(
        self, own: Column, step: int, claims: Claims, extras: Extras | None, *, alone: bool
    ) -> tuple[Column, Survey]:
        """Given this rank's gradients: this peer's, and what all peers, or it alone, know."""
        return own, self._survey_all(own, own.held, step, claims, extras, alone=alone)

    def averager(self, numbers: list[int]) -> Callable[[Column], Column]:
        """What turns this rank's gradients of these tensors into this peer's."""
        return lambda own: own

    def of_every_share(self, values: Tensor) -> Tensor:
        """The ``values`` of each rank of this peer, stacked."""
        return values.unsqueeze(0)

    def reading(self, chosen: Flags) -> Column:
        """The chosen parameters, for kernels to read."""
        return self.parameters.reading(chosen)

    def writing(self, survey: Survey, *, fused: bool = False) -> AbstractContextManager[Column]:
        """The parameters that take this step, to be changed. See ``Parameters.writing``."""
        return self.parameters.writing(survey.stepping, fused=fused)

    def applying(
        self, survey: Survey, bits: Column, masks: Column | None, scalars: Scalars[Floats]
    ) -> AbstractContextManager[Column]:
        """The same, where the only change is ``apply_update`` with these arguments."""
        return self.writing(survey, fused=True)

    def masks_changing(self, chosen: Flags) -> None:
        """Hear that on some rank of this peer, these masks will differ at the next ``applying``."""

    def _survey_all(
        self,
        grads: Column,
        held: Flags,
        step: int,
        claims: Claims,
        extras: Extras | None,
        *,
        alone: bool,
    ) -> Survey:
        seed = step * self.ranks_per_host + self.local_rank  # shares need signs of their own
        report = report_on(grads, held, seed, claims, extras, self.kernels)
        if not alone:
            self.peers.all_reduce(report).wait()
        peers = None if alone else self.peers.world_size
        return Survey.read(self.of_every_share(report), self.local_rank, peers, claims, self.sizes)
