"""Where a rank's shard of a ``DTensor`` lies in the whole tensor.

Importing torch's DTensor takes a second, so only a run that has one does it.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class Box(NamedTuple):
    """A shard: it starts at ``start`` along ``dim``, and spans the other dimensions."""

    dim: int
    start: int
    length: int
    shape: list[int]  # of the whole tensor, where a scalar counts as one row

    @classmethod
    def of(cls, shape: Sequence[int], dim: int = 0, place: int = 0, shards: int = 1) -> "Box":
        """As FSDP cuts: all shards are equally long until the tensor runs out."""
        shape = list(shape) or [1]
        longest = -(-shape[dim] // shards)
        start = min(place * longest, shape[dim])
        return cls(dim, start, min(longest, shape[dim] - start), shape)

    def cut(self, whole: Tensor) -> Tensor:
        """A view."""
        rows: Tensor = torch.atleast_1d(whole)
        return rows.narrow(self.dim, self.start, self.length)

    def fill(self, own: Tensor, other: "Box", values: Tensor) -> None:
        """Copy into ``own`` what it has in common with the ``values`` of another shard."""
        own, values = torch.atleast_1d(own, values)
        for dim in {self.dim, other.dim}:
            ours, theirs = (box.start * (box.dim == dim) for box in (self, other))
            first, end = max(ours, theirs), min(ours + own.size(dim), theirs + values.size(dim))
            if end <= first:
                return
            own = own.narrow(dim, first - ours, end - first)
            values = values.narrow(dim, first - theirs, end - first)
        own.copy_(values)


def is_sharded(value: object) -> "TypeGuard[DTensor]":
    return isinstance(value, Tensor) and hasattr(value, "placements")


def axis_of(tensor: "DTensor") -> int:
    """The dimension of its mesh over which it is sharded."""
    from torch.distributed.tensor import Replicate, Shard

    if [type(p) for p in tensor.placements] not in ([Shard], [Replicate, Shard]):
        raise TypeError(
            f"a parameter has the placements {tensor.placements}, but only those of fully_shard "
            "alone will do: one Shard. Tensor parallelism is not supported."
        )
    return len(tensor.placements) - 1


def box_of(tensor: Tensor) -> Box:
    """This rank's part, which is all of a plain tensor."""
    if not is_sharded(tensor):
        return Box.of(tensor.shape)
    mesh, axis = tensor.device_mesh, axis_of(tensor)
    dim = tensor.placements[axis].dim  # type: ignore[attr-defined]
    return Box.of(tensor.shape, dim, mesh.get_local_rank(axis), mesh.size(axis))


@torch.no_grad()
def local(tensor: Tensor) -> Tensor:
    """This rank's part, in the same memory."""
    return tensor.to_local().detach() if is_sharded(tensor) else tensor


def replicated(value: Tensor, like: Tensor) -> Tensor:
    """``value``, which is the same on all ranks, on the mesh of ``like`` if that has one."""
    if not is_sharded(like):
        return value
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(value, like.device_mesh)


def spread(own: Tensor, box: Box, like: "DTensor") -> "DTensor":
    """The tensor, on the mesh of ``like``, of which ``own`` is a shard. It sends nothing."""
    from torch.distributed.tensor import DTensor, Shard

    whole = torch.empty(box.shape, device="meta")
    placements = [*like.placements[:-1], Shard(box.dim)]
    return DTensor.from_local(
        own, like.device_mesh, placements, shape=whole.shape, stride=whole.stride()
    )
