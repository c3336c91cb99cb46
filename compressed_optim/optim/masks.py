"""The group key ``exp_avg_mask``, which keeps compression's noise off chosen coordinates."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from compressed_optim.kernels.tables import Column
from compressed_optim.optim.parameters import Floats
from compressed_optim.optim.run import Run


class Masks:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._places: dict[int, tuple[Tensor, Tensor]] = {}  # by tensor: a mask, and its zeros

    def __bool__(self) -> bool:
        return any(group.get("exp_avg_mask") is not None for group in self._run.groups)

    @contextmanager
    def holding(self, values: Column, decay: Floats) -> Iterator[None]:
        """Whatever the block does to ``values``, masked coordinates end up only decayed."""
        held = []
        for group in self._run.groups:
            if (mask := group.get("exp_avg_mask")) is None:
                continue
            for number in map(self._run.parameters.numbers.__getitem__, group["params"]):
                if (tensor := values.tensors[number]) is not None:
                    flat, places = tensor.view(-1), self._zeros_of(number, mask)
                    held.append((flat, places, flat[places] * decay[number]))
        yield
        for flat, places, decayed in held:
            flat.index_copy_(0, places, decayed)

    def _zeros_of(self, number: int, mask: Tensor) -> Tensor:
        if number not in self._places or self._places[number][0] is not mask:
            run = self._run
            whole = (mask == 0).to(run.device).expand(run.parameters.tensors[number].shape)
            self._places[number] = mask, run.share.own_part(number, whole).nonzero().view(-1)
        return self._places[number][1]
