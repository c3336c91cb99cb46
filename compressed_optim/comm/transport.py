"""The collectives that everything else is built on."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor


class Pending(Protocol):
    """A collective in flight. Its tensors must be left alone until ``wait`` returns."""

    def wait(self) -> object: ...


class Done:
    """A collective that finished as it began."""

    def wait(self) -> None:
        return


@dataclass
class SumOnArrival:
    pending: Pending
    rows: Tensor
    total: Tensor

    def wait(self) -> None:
        self.pending.wait()
        first, *others = self.rows
        torch.add(first, others.pop(0) if others else 0, out=self.total)
        for row in others:
            self.total += row


class Transport(ABC):
    """Non-blocking collectives on contiguous tensors.

    All ranks start them, and wait for them, in the same order.
    """

    name: str
    rank: int
    world_size: int
    host: str | None = None  # of a simulated rank; a real one finds out its own
    cuda_aware = False

    @abstractmethod
    def all_reduce(self, values: Tensor) -> Pending:
        """Replace float32 ``values`` by their sum over ranks: the same bits on every rank."""

    @abstractmethod
    def all_to_all(self, received: Tensor, sent: Tensor) -> Pending:
        """Send row ``i`` of ``sent`` to rank ``i``. Row ``j`` of ``received`` is rank ``j``'s."""

    @abstractmethod
    def all_gather(self, received: Tensor, sent: Tensor) -> Pending:
        """Fill row ``j`` of ``received`` with rank ``j``'s ``sent``."""

    @abstractmethod
    def broadcast(self, values: Tensor) -> Pending:
        """Replace ``values`` by rank 0's."""

    def reduce_scatter(self, received: Tensor, sent: Tensor) -> Pending:
        """Fill ``received`` on rank ``i`` with the sum over ranks of row ``i`` of ``sent``."""
        # Gloo's own sends twice as much, and this adds in rank order on every transport.
        rows = torch.empty_like(sent)
        return SumOnArrival(self.all_to_all(rows, sent), rows, received)

    def expect(self, received: Tensor) -> None:  # noqa: B027
        """Announce an ``all_to_all`` or ``all_gather`` into ``received``, which may save a wait.

        Row ``j`` may then be filled as soon as rank ``j`` starts it, even if this rank has not.
        """

    def split(self, ranks: list[int]) -> "Transport":
        """A transport among these ascending ranks, of which this is one.

        Every rank calls it, each with the part that it is in.
        """
        raise NotImplementedError(f"the {self.name} transport cannot be split")

    def duplicate(self) -> "Transport":
        """The same ranks, for collectives that another thread starts. Every rank calls it."""
        return self.split(list(range(self.world_size)))

    def limited(self, seconds: float) -> "Transport":
        """The same ranks, with collectives that raise RuntimeError once they have taken so long."""
        return self


class SumInParts:
    """An all-reduce of flat ``values`` that travel as ``dtype``, which no transport need know.

    Each rank adds up a part, in the type of ``values`` and in rank order, and sends it to all.
    That takes two collectives, so all ranks must also call these methods in the same order.
    """

    def __init__(self, transport: Transport, values: Tensor, dtype: torch.dtype) -> None:
        self._transport, self._values, self._added = transport, values, False
        ranks, count = transport.world_size, len(values)
        self._parts = values.new_empty(ranks, -(-count // ranks), dtype=dtype)
        flat = self._parts.view(-1)
        flat[:count], flat[count:] = values, 0
        self._received = torch.empty_like(self._parts)
        self._pending = transport.all_to_all(_as_bytes(self._received), _as_bytes(self._parts))

    def add_own_part(self) -> None:
        """Start the second collective, which ``wait`` does otherwise."""
        self._added = True
        self._pending.wait()
        own = self._received[0]
        total = own.to(self._values.dtype)
        for row in self._received[1:]:
            total += row
        own.copy_(total)
        self._pending = self._transport.all_gather(_as_bytes(self._parts), _as_bytes(own))

    def wait(self) -> None:
        if not self._added:
            self.add_own_part()
        self._pending.wait()
        self._values.copy_(self._parts.view(-1)[: len(self._values)])


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8)


class Solo(Transport):
    """A world of one."""

    name = "none"
    rank = 0
    world_size = 1

    def all_reduce(self, values: Tensor) -> Pending:
        return Done()

    def all_to_all(self, received: Tensor, sent: Tensor) -> Pending:
        received.copy_(sent)
        return Done()

    def all_gather(self, received: Tensor, sent: Tensor) -> Pending:
        received.copy_(sent)
        return Done()

    def broadcast(self, values: Tensor) -> Pending:
        return Done()


class Metered(Transport):
    """Counts the payload bytes that this rank sends to others during steps."""

    def __init__(self, inner: Transport) -> None:
        self.inner = inner
        self.name, self.rank, self.world_size = inner.name, inner.rank, inner.world_size
        self.host, self.cuda_aware, self.bytes_sent = inner.host, inner.cuda_aware, 0

    def all_reduce(self, values: Tensor) -> Pending:
        # What a ring sends, which is the least that any algorithm can.
        self.bytes_sent += 2 * (self.world_size - 1) * values.nbytes // self.world_size
        return self.inner.all_reduce(values)

    def all_to_all(self, received: Tensor, sent: Tensor) -> Pending:
        self.bytes_sent += (self.world_size - 1) * sent.nbytes // self.world_size
        return self.inner.all_to_all(received, sent)

    def all_gather(self, received: Tensor, sent: Tensor) -> Pending:
        self.bytes_sent += (self.world_size - 1) * sent.nbytes
        return self.inner.all_gather(received, sent)

    def broadcast(self, values: Tensor) -> Pending:
        return self.inner.broadcast(values)

    def reduce_scatter(self, received: Tensor, sent: Tensor) -> Pending:
        self.bytes_sent += (self.world_size - 1) * received.nbytes
        return self.inner.reduce_scatter(received, sent)

    def expect(self, received: Tensor) -> None:
        self.inner.expect(received)

    def split(self, ranks: list[int]) -> Transport:
        return self.inner.split(ranks)

    def duplicate(self) -> Transport:
        return self.inner.duplicate()


def gather_json(transport: Transport, value: object, device: torch.device) -> list[Any]:
    """Every rank's ``value``, as it reads back from JSON."""
    text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8).to(device)
    lengths = torch.empty(transport.world_size, 1, dtype=torch.int64, device=device)
    transport.all_gather(lengths, torch.tensor([len(text)], device=device)).wait()
    longest = int(lengths.max())
    texts = text.new_empty(transport.world_size, longest)
    transport.all_gather(texts, F.pad(text, (0, longest - len(text)), value=ord(" "))).wait()
    return [json.loads(row.tobytes()) for row in texts.cpu().numpy()]


def gather_by_replica(
    everyone: Transport, replicas: int, value: object, device: torch.device
) -> list[list[Any]]:
    """``gather_json``, in a list for each replica. Under FSDP a replica is several ranks."""
    values, size = gather_json(everyone, value, device), everyone.world_size // replicas
    return [values[first : first + size] for first in range(0, len(values), size)]


def require_agreement(transport: Transport, facts: dict[str, object], device: torch.device) -> None:
    """Raise on every rank, naming the first difference, unless all hold the same ``facts``."""
    first, *others = gather_json(transport, facts, device)
    for rank, other in enumerate(others, start=1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise ValueError(
                    f"ranks differ in {name}: {first.get(name)} on rank 0, {other.get(name)} on "
                    f"rank {rank}. Every rank must use the same shapes and options."
                )
