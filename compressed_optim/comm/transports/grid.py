"""All the ranks of a hierarchy as one transport, for when no single group holds them."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from compressed_optim.comm.hosts import Levels
from compressed_optim.comm.transports.base import Done, Pending, Transport


@dataclass
class _InTurn:
    first: Pending
    second: Callable[[], Pending]

    def wait(self) -> None:
        self.first.wait()
        self.second().wait()


class Grid(Transport):
    """Ranks are numbered host by host. A collective's second half starts only in its ``wait``."""

    def __init__(self, levels: Levels) -> None:
        self._within, self._between = within, between = levels
        self.name = within.name
        self.rank = between.rank * within.world_size + within.rank
        self.world_size = between.world_size * within.world_size

    def all_reduce(self, values: Tensor) -> Pending:
        return _InTurn(self._within.all_reduce(values), lambda: self._between.all_reduce(values))

    def all_to_all(self, received: Tensor, sent: Tensor) -> Pending:
        raise NotImplementedError("an all-to-all stays within one level")

    def all_gather(self, received: Tensor, sent: Tensor) -> Pending:
        host = sent.new_empty(self._within.world_size, *sent.shape)
        hosts = received.view(self._between.world_size, *host.shape)
        return _InTurn(
            self._within.all_gather(host, sent), lambda: self._between.all_gather(hosts, host)
        )

    def broadcast(self, values: Tensor, src: int = 0) -> Pending:
        host, place = divmod(src, self._within.world_size)
        first = self._within.broadcast(values, place)
        return _InTurn(first, lambda: self._between.broadcast(values, host))

    def send(self, values: Tensor, src: int, dst: int) -> Pending:
        within, between = self._within, self._between
        (host, place), (to_host, to_place) = (divmod(r, within.world_size) for r in (src, dst))
        moves = between.rank == host and place != to_place
        crosses = within.rank == to_place and host != to_host
        return _InTurn(
            within.send(values, place, to_place) if moves else Done(),
            lambda: between.send(values, host, to_host) if crosses else Done(),
        )

    def limited(self, seconds: float) -> Transport:
        return Grid(Levels(self._within.limited(seconds), self._between.limited(seconds)))
