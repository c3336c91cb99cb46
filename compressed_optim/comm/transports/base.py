"""The collectives that everything else is built on."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor


class PeerError(RuntimeError):
    """The arguments are this rank, the one that has failed it, and the library's error."""

    def __str__(self) -> str:
        return str(self.args[2])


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
    def broadcast(self, values: Tensor, src: int = 0) -> Pending:
        """Replace ``values`` by those of rank ``src``."""

    def reduce_scatter(self, received: Tensor, sent: Tensor) -> Pending:
        """Fill ``received`` on rank ``i`` with the sum over ranks of row ``i`` of ``sent``."""
        # Gloo's own sends twice as much, and this adds in rank order on every transport.
        rows = torch.empty_like(sent)
        return SumOnArrival(self.all_to_all(rows, sent), rows, received)

    def send(self, values: Tensor, src: int, dst: int) -> Pending:
        """Replace flat ``values`` on rank ``dst`` by those of ``src``, and perhaps on others."""
        return self.broadcast(values, src)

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

    def queued(self) -> Pending:
        """All that a duplicate has started, if its own waits have only ordered streams."""
        return Done()

    def limited(self, seconds: float) -> "Transport":
        """The same ranks, with collectives that raise RuntimeError once they have taken so long."""
        return self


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

    def broadcast(self, values: Tensor, src: int = 0) -> Pending:
        return Done()


def gather_json(transport: Transport, value: object, device: torch.device) -> list[Any]:
    """Every rank's ``value``, as it reads back from JSON."""
    text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8).to(device)
    lengths = torch.empty(transport.world_size, 1, dtype=torch.int64, device=device)
    transport.all_gather(lengths, torch.tensor([len(text)], device=device)).wait()
    longest = int(lengths.max())
    texts = text.new_empty(transport.world_size, longest)
    transport.all_gather(texts, F.pad(text, (0, longest - len(text)), value=ord(" "))).wait()
    return [json.loads(row.tobytes()) for row in texts.cpu().numpy()]
