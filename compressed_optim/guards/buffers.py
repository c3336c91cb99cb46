"""Keeps the buffers of a model that has no DDP wrapper at rank 0's values, as DDP would."""

import zlib
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from compressed_optim.comm.group import Group
from compressed_optim.params.checksums import digests

LONGEST_INTERVAL = 128  # of steps, between two looks at every buffer


@dataclass
class _Module:
    module: nn.Module
    names: list[str]
    seen: list[tuple[int, int]] = field(default_factory=list)
    differences: int = 0  # how often ranks have differed in it

    @property
    def tensors(self) -> list[Tensor]:
        found = map(self.module._buffers.get, self.names)
        return [t for t in found if t is not None and t.layout is torch.strided]

    @property
    def changing(self) -> bool:
        """One difference may be a load. With two, training changes these buffers."""
        return self.differences > 1

    def versions(self) -> list[tuple[int, int]]:
        return [(id(t), 0 if t.is_inference() else t._version) for t in self.tensors]


class Buffers:
    """It sends only those that come to differ, since many are large and constant.

    They go by module, because batch norm raises the version of its counter alone.
    """

    def __init__(self) -> None:
        self._modules: list[_Module] = []
        self._looks = 0

    def add(self, model: nn.Module, chosen: set[Tensor]) -> None:
        known = {each.module for each in self._modules}
        for module in model.modules():
            names = [name for name, t in module._buffers.items() if t is None or t in chosen]
            if names and module not in known:
                self._modules.append(_Module(module, names))

    def start_again(self) -> None:
        self._modules, self._looks = [_Module(m.module, m.names) for m in self._modules], 0

    def checksum(self) -> int:
        """Of the buffers that may have changed, and of the shapes of those that do."""
        if not self._modules:
            return 0
        count = self._looks + 1
        # A write through .data raises no version. So look at all in steps 1, 2, 4, 8 and so on.
        every = not count & (count - 1) or not count % LONGEST_INTERVAL
        steady = [each for each in self._modules if not each.changing]
        unsure = [
            t for each in steady if every or each.versions() != each.seen for t in each.tensors
        ]
        shapes = [t.shape for each in self._modules if each.changing for t in each.tensors]
        return zlib.crc32(repr((digests(unsure), shapes)).encode())

    def broadcast(self, world: Group, source: int, *, agreed: bool) -> None:
        """After the ranks' checksums have or have not ``agreed``."""
        self._looks += 1
        sent = [] if agreed else self._differing(world)
        sent += [t for each in self._modules if each.changing for t in each.tensors]
        world.broadcast_tensors([t.data for t in sent], source)
        for each in self._modules:
            each.seen = [] if each.changing else each.versions()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the optimizer is attached to no model."""
        return Buffers, ()

    def _differing(self, world: Group) -> list[Tensor]:
        """Count each module's difference. Returns the buffers that differ for the first time."""
        own = [[[t.shape for t in m.tensors], digests(m.tensors)] for m in self._modules]
        found = []
        for each, *ranks in zip(self._modules, *world.gather(own) if own else (), strict=True):
            if any(shapes != ranks[0][0] for shapes, _ in ranks):  # a cache of this rank's
                each.names = []
            elif any(rank != ranks[0] for rank in ranks):
                each.differences += 1
                if not each.changing:
                    self._looks = 0  # look again next
                    by_tensor = zip(each.tensors, *(sums for _, sums in ranks), strict=True)
                    found += [t for t, *sums in by_tensor if len(set(sums)) > 1]
        return found
