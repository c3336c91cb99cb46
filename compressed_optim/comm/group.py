"""The ranks that an optimizer talks to."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from compressed_optim.comm.background import Background
from compressed_optim.comm.fusing import FUSED_BYTES, PIECE_BYTES, fuse, pieces
from compressed_optim.comm.transports.base import PeerError, Pending, Transport, gather_json


class LostRankError(RuntimeError):
    """A collective failed or timed out.

    The arguments are this rank, the missing one or None, and the transport's words.
    """

    step: int | None = None  # set by an optimizer, if it was in the middle of one

    def __str__(self) -> str:
        rank, peer, cause = self.args
        whom, which = ("the others", "one of them") if peer is None else (f"rank {peer}", "it")
        when = f" in step {self.step}" if self.step else ""
        advice = " The step may be half done, so resume from a checkpoint." if self.step else ""
        return (
            f"rank {rank} lost touch with {whom}{when}: {which} has died or stalled."
            f"{advice} The transport said: {cause}"
        )


class Group(Transport):
    """A transport that counts what it sends, limits each wait, and reports a lost rank as such.

    Args:
        device: Where its messages are.
        world_rank: What errors call this rank, if not by its place in the group.
    """

    def __init__(
        self,
        transport: Transport,
        device: torch.device,
        timeout: float | None = None,
        world_rank: int | None = None,
    ) -> None:
        self.device, self.timeout, self._world_rank = device, timeout, world_rank
        self.bytes_sent = 0  # of payload, to other ranks
        self.rebuild(transport)

    def rebuild(self, transport: Transport) -> None:
        """Go on with other ranks, as after one has left or joined. Whoever holds it follows."""
        self.transport, self.name, self.host = transport, transport.name, transport.host
        self.rank, self.world_size = transport.rank, transport.world_size
        self._limited = transport if self.timeout is None else transport.limited(self.timeout)
        vars(self).pop("background", None)

    def like(self, transport: Transport) -> "Group":
        """Another group, with the same device and timeout."""
        same = transport.world_size == self.world_size
        name = self._world_rank if same else self._own_name
        return Group(transport, self.device, self.timeout, name)

    @cached_property
    def background(self) -> Background:
        """With a link of its own, for which all ranks must ask at the same time."""
        return Background(self.like(self.duplicate()), self.device)

    def wait_for_background(self) -> None:
        if "background" in vars(self):
            self.background.wait()

    def all_reduce(self, values: Tensor) -> Pending:
        # What a ring sends, which is the least that any algorithm can.
        self.bytes_sent += 2 * (self.world_size - 1) * values.nbytes // self.world_size
        return _Watched(self._limited.all_reduce(values), self)

    def all_to_all(self, received: Tensor, sent: Tensor) -> Pending:
        self.bytes_sent += (self.world_size - 1) * sent.nbytes // self.world_size
        return _Watched(self._limited.all_to_all(received, sent), self)

    def all_gather(self, received: Tensor, sent: Tensor) -> Pending:
        self.bytes_sent += (self.world_size - 1) * sent.nbytes
        return _Watched(self._limited.all_gather(received, sent), self)

    def reduce_scatter(self, received: Tensor, sent: Tensor) -> Pending:
        self.bytes_sent += (self.world_size - 1) * received.nbytes
        return _Watched(self._limited.reduce_scatter(received, sent), self)

    def broadcast(self, values: Tensor, src: int = 0) -> Pending:
        if (self.rank + 1) % self.world_size != src:  # in a ring, all but the last pass it on
            self.bytes_sent += values.nbytes
        return _Watched(self._limited.broadcast(values, src), self)

    def send(self, values: Tensor, src: int, dst: int) -> Pending:
        self.bytes_sent += values.nbytes * (self.rank == src)
        return _Watched(self._limited.send(values, src, dst), self)

    def expect(self, received: Tensor) -> None:
        self._limited.expect(received)

    def split(self, ranks: list[int]) -> Transport:
        return self._limited.split(ranks)

    def duplicate(self) -> Transport:
        return self._limited.duplicate()

    def queued(self) -> Pending:
        return _Watched(self._limited.queued(), self)

    def gather(self, value: object) -> list[Any]:
        """Every rank's ``value``, as it reads back from JSON."""
        return gather_json(self, value, self.device)

    def share(self, value: object, src: int) -> Any:
        """Rank ``src``'s ``value``, as it reads back from JSON."""
        return json.loads(self.share_bytes(json.dumps(value).encode(), src))

    def share_bytes(self, data: bytes, src: int) -> bytes:
        """Rank ``src``'s, which must not be empty."""
        room = bytearray(data.ljust(length := self.gather(len(data))[src])[:length])
        self.broadcast_tensors([torch.frombuffer(room, dtype=torch.uint8)], src)
        return bytes(room)

    def stack(self, values: Tensor) -> Tensor:
        """Every rank's ``values``, in a row each."""
        if self.world_size == 1:
            return values.unsqueeze(0)
        stacked = values.new_empty(self.world_size, *values.shape)
        self.all_gather(stacked, values).wait()
        return stacked

    def broadcast_tensors(self, tensors: Iterable[Tensor], src: int = 0) -> None:
        """Give tensors of any type, layout and device the values of rank ``src``."""
        if self.world_size == 1:
            return
        views = (p for t in tensors for p in pieces(t.detach(), FUSED_BYTES // t.itemsize))
        for batch in fuse({view: view.nbytes for view in views}):
            fused = torch.cat([_as_bytes(p).to(self.device) for p in batch])
            for pending in [self.broadcast(piece, src) for piece in fused.split(PIECE_BYTES)]:
                pending.wait()
            if self.rank != src:
                for p, part in zip(batch, fused.split([p.nbytes for p in batch]), strict=True):
                    p.copy_(part.clone().view(p.dtype).view(p.shape))

    def require_agreement(self, facts: dict[str, object]) -> None:
        """Raise on every rank, naming the first difference, unless all hold the same ``facts``."""
        first, *others = self.gather(facts)
        for rank, other in enumerate(others, start=1):
            for name in first | other:
                if first.get(name) != other.get(name):
                    raise ValueError(
                        f"ranks differ in {name}: {first.get(name)} on rank 0, {other.get(name)} "
                        f"on rank {rank}. Every rank must use the same shapes and options."
                    )

    def __getstate__(self) -> dict[str, Any]:
        """A copy must not use our thread."""
        return {key: value for key, value in vars(self).items() if key != "background"}

    @property
    def _own_name(self) -> int:
        return self.rank if self._world_rank is None else self._world_rank


@dataclass(slots=True)
class _Watched:
    pending: Pending
    group: Group

    def wait(self) -> None:
        try:
            self.pending.wait()
        except LostRankError:  # the transport is itself a group
            raise
        except PeerError as error:
            raise LostRankError(error.args[0], error.args[1], str(error)) from error
        except RuntimeError as error:
            group = self.group
            peer = 1 - group.rank if group.world_size == 2 and group._world_rank is None else None
            raise LostRankError(group._own_name, peer, str(error)) from error


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
