"""The parameters of a model that FSDP has sharded."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from compressed_optim.comm.fusing import broadcast, fuse
from compressed_optim.comm.hosts import Levels
from compressed_optim.comm.transport import Transport
from compressed_optim.kernels.tables import Column, Flags
from compressed_optim.optim import mesh, pairs, shards
from compressed_optim.optim.parameters import Hyperparameters, Order, Parameters
from compressed_optim.optim.shards import Box, is_sharded

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class ShardedParameters(Parameters):
    """``local`` and ``sizes`` are of this rank's shards, whose gradients FSDP has averaged.

    A plain parameter among them is cut by rows, as FSDP would cut it. This class then does FSDP's
    part: it averages the gradient within the replica, and passes the new rows round.
    """

    def __init__(
        self, device: torch.device, options: dict[str, Any], like: "DTensor", levels: Levels
    ) -> None:
        """``like`` is one of the sharded parameters."""
        super().__init__(device, options)
        self._like, (self._within, self._between) = like, levels
        self._plain: list[int] = []

    def add(self, groups: dict[int, dict[str, Any]], transport: Transport) -> None:
        fellows = mesh.fellows_of(self._like)
        for number, group in groups.items():
            _require_dense(number, group)
            for tensor in group["params"]:
                if tensor.dtype in (torch.float64, torch.complex128) and tensor.requires_grad:
                    raise TypeError(
                        f"group {number} has a float64 parameter or a complex128 one, but those of "
                        "a sharded model must be float32, bfloat16, float16 or complex64"
                    )
                if is_sharded(tensor) and (others := mesh.fellows_of(tensor)) != fellows:
                    raise ValueError(
                        f"some parameters are sharded over ranks {fellows}, and one of group "
                        f"{number} over {others}. Give each mesh an optimizer of its own."
                    )
        super().add(groups, transport)
        self.doubles[:] = False
        self._plain = [n for n, tensor in enumerate(self.tensors) if not is_sharded(tensor)]

    def require_unchanged(self, groups: list[dict[str, Any]]) -> None:
        super().require_unchanged(groups)
        # FSDP moves a shard to new memory when the model is cast, or first used.
        self.local = [self._local_of(tensor) for tensor in self.tensors]

    def hyperparameters(self, groups: list[dict[str, Any]]) -> Hyperparameters:
        for number, group in enumerate(groups):
            _require_dense(number, group)
        return super().hyperparameters(groups)

    def box(self, tensor: Tensor) -> Box:
        if is_sharded(tensor):
            return shards.box_of(tensor)._replace(shape=list(pairs.shape(tensor)))
        return Box.of(pairs.shape(tensor), 0, self._within.rank, self._within.world_size)

    def spread(self, tensor: Tensor, own: Tensor) -> "DTensor":
        """State of this rank's shard of a parameter, as a part of that of all shards."""
        whole = shards.spread(own, self.box(tensor), tensor if is_sharded(tensor) else self._like)
        # torch has moved it to the mesh's device, which under CPU offload has no room for all.
        return cast("DTensor", whole.to(own.device))

    def summed_over_shards(self, values: Tensor) -> Tensor:
        stacked = values.new_empty(self._within.world_size, *values.shape)
        self._within.all_gather(stacked, values).wait()
        return stacked.sum(dim=0)

    @contextmanager
    def writing(self, chosen: Flags, *, fused: bool = False) -> Iterator[Column]:
        with super().writing(chosen, fused=fused) as column:
            yield column
        for batch in fuse({n: self.tensors[n].nbytes for n in self._plain if chosen[n]}):
            self._pass_round(batch)

    def _local_of(self, tensor: Tensor) -> Tensor:
        if is_sharded(tensor):
            return pairs.as_real(shards.local(tensor))
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise RuntimeError(
                "the optimizer holds a whole copy of a parameter, which FSDP had gathered for a "
                "forward pass and has freed since. Build the optimizer before the first forward "
                "pass, or call model.reshard() first."
            )
        return self.box(tensor).cut(pairs.as_real(tensor.detach()))

    def _hand_out(self, added: list[Tensor], transport: Transport) -> list[Order]:
        broadcast([shards.local(tensor) for tensor in added], self._between)
        broadcast([tensor for tensor in added if not is_sharded(tensor)], self._within)
        return [None] * len(added)

    def _gradients(self) -> list[Tensor | None]:
        grads = [shards.local(p.grad) if is_sharded(p.grad) else None for p in self.tensors]
        trained = [n for n in self._plain if self.tensors[n].requires_grad]
        for batch in fuse({n: 4 * self.tensors[n].numel() for n in trained}):
            for number, grad in zip(batch, self._averaged(batch), strict=True):
                grads[number] = grad
        return grads

    def _averaged(self, numbers: list[int]) -> list[Tensor | None]:
        """This rank's rows of the mean gradients of plain parameters, where any rank has one."""
        tensors = [self.tensors[number] for number in numbers]
        sizes = [*(math.prod(pairs.shape(tensor)) for tensor in tensors), len(tensors)]
        fused = torch.zeros(sum(sizes), dtype=torch.float32, device=self.device)
        *parts, held = fused.split(sizes)
        means = [part.view(pairs.shape(p)) for part, p in zip(parts, tensors, strict=True)]
        for place, tensor in enumerate(tensors):
            if tensor.grad is not None:
                means[place].copy_(pairs.as_real(tensor.grad.to_dense()))
                held[place] = 1
        self._within.all_reduce(fused.div_(self._within.world_size)).wait()
        found = zip(tensors, means, held.tolist(), strict=True)
        return [self.box(tensor).cut(mean) if some else None for tensor, mean, some in found]

    def _pass_round(self, numbers: list[int]) -> None:
        """Give plain parameters the rows that the other shards' ranks have just changed."""
        ranks = self._within.world_size
        wholes = [torch.atleast_1d(pairs.as_real(self.tensors[n].detach())) for n in numbers]
        widths = [-(-len(t) // ranks) * math.prod(t.shape[1:]) for t in wholes]
        own = [self.local[number].reshape(-1).float() for number in numbers]
        sent = torch.cat([F.pad(t, (0, w - len(t))) for t, w in zip(own, widths, strict=True)])
        received = sent.new_empty(ranks, len(sent))
        self._within.all_gather(received, sent).wait()
        for whole, rows in zip(wholes, received.split(widths, dim=1), strict=True):
            whole.copy_(rows.reshape(-1)[: whole.numel()].view(whole.shape))


def _require_dense(number: int, group: dict[str, Any]) -> None:
    if group.get("lazy_mode"):
        raise ValueError(
            f"group {number} has lazy_mode, but a sharded model's gradients are dense. Drop it, or "
            "keep those tables out of FSDP and give them an optimizer of their own."
        )
