"""Ranks simulated as threads of one process, for tests and for studies of many ranks.

They take turns: one runs until it has to wait. That is faster than fighting over the GIL, and
leaves every core to the rank that is running. On a GPU each may be on a stream of its own, so
events order what passes between them.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from compressed_optim.comm.transports.base import Pending, Transport

T = TypeVar("T")
_HOST = torch.cpu.Stream()  # whose events do nothing


def simulate(
    world_size: int,
    work: Callable[[Transport], T],
    timeout: float = 120,
    hosts: Sequence[object] | None = None,
) -> list[T]:
    """Run ``work`` on every rank and return the results. The first error stops all ranks.

    ``hosts`` names each rank's host; by default they share one.
    """
    world = _World(timeout)

    def run(rank: int) -> T:
        try:
            with world.turn:
                transport = ThreadTransport(world, (), rank, world_size)
                transport.host = None if hosts is None else str(hosts[rank])
                return work(transport)
        except BaseException as error:
            world.fail(error)
            raise

    with ThreadPoolExecutor(world_size) as pool:
        results = [pool.submit(run, rank) for rank in range(world_size)]
    if world.error:
        raise world.error
    return [result.result() for result in results]


@dataclass
class _Collective:
    """Runs when the last rank joins, so a buffer that is touched too early gives wrong results."""

    signature: tuple[object, ...]
    sent: dict[int, Tensor] = field(default_factory=dict)
    written: list[Any] = field(default_factory=list)  # events: of each rank, then of the result
    done: threading.Event = field(default_factory=threading.Event)
    result: Tensor | None = None


class _World:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.turn = threading.Lock()
        self.open: dict[tuple[int, ...], _Collective] = {}
        self.error: BaseException | None = None

    def fail(self, error: BaseException) -> None:
        with self.turn:
            self.error = self.error or error
            for collective in self.open.values():
                collective.done.set()


@dataclass
class _Delivery:
    world: _World
    collective: _Collective
    received: Tensor
    column: int | None

    def wait(self) -> None:
        if not self.collective.done.is_set():
            self.world.turn.release()
            self.collective.done.wait(self.world.timeout)
            self.world.turn.acquire()
        if (result := self.collective.result) is None:
            raise RuntimeError(f"a rank did not join {self.collective.signature}")
        stream = _stream(result)
        stream.wait_event(self.collective.written[-1])
        if result.is_cuda:  # or the stream that made it could reuse its memory too soon
            result.record_stream(stream)
        self.received.copy_(result if self.column is None else result[:, self.column])


class ThreadTransport(Transport):
    name = "threads"

    def __init__(self, world: _World, group: tuple[int, ...], rank: int, world_size: int) -> None:
        self.world, self.group, self.rank, self.world_size = world, group, rank, world_size
        self.collectives = 0

    def __deepcopy__(self, _: object) -> "ThreadTransport":
        return self

    def all_reduce(self, values: Tensor) -> Pending:
        return self._join("all_reduce", values, values, lambda rows: sum(rows[1:], rows[0].clone()))

    def all_to_all(self, received: Tensor, sent: Tensor) -> Pending:
        return self._join("all_to_all", received, sent, torch.stack, column=self.rank)

    def all_gather(self, received: Tensor, sent: Tensor) -> Pending:
        return self._join("all_gather", received, sent, torch.stack)

    def broadcast(self, values: Tensor, src: int = 0) -> Pending:
        return self._join(f"broadcast from {src}", values, values, lambda rows: rows[src].clone())

    def split(self, ranks: list[int]) -> Transport:
        self.collectives += 1
        group = *self.group, self.collectives, ranks[0]
        part = ThreadTransport(self.world, group, ranks.index(self.rank), len(ranks))
        part.host = self.host
        return part

    def _join(
        self,
        kind: str,
        received: Tensor,
        sent: Tensor,
        combine: Callable[[list[Tensor]], Tensor],
        column: int | None = None,
    ) -> Pending:
        world, signature = self.world, (kind, tuple(sent.shape), sent.dtype)
        if world.error:
            raise RuntimeError("another rank failed")
        key = *self.group, self.collectives
        collective = world.open.setdefault(key, _Collective(signature))
        if collective.signature != signature:
            raise RuntimeError(f"rank {self.rank} called {signature}, not {collective.signature}")
        collective.sent[self.rank] = sent
        collective.written.append((stream := _stream(sent)).record_event())
        if len(collective.sent) == self.world_size:
            for event in collective.written:
                stream.wait_event(event)
            collective.result = combine([collective.sent[r] for r in range(self.world_size)])
            collective.written.append(stream.record_event())
            world.open.pop(key).done.set()
        self.collectives += 1
        return _Delivery(world, collective, received, column)


def _stream(tensor: Tensor) -> Any:
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else _HOST
