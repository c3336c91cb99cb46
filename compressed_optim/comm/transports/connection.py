"""Transports that survive ``copy.deepcopy`` and pickling, which their libraries' handles do not."""

from collections.abc import Callable
from functools import cached_property, partial
from operator import methodcaller
from typing import Any, Self

from torch import Tensor

from compressed_optim.comm.transports.base import Pending, Transport

Finder = Callable[[], Transport]  # it can be pickled, and reaches the same ranks from any process


class Connection(Transport):
    """A deep copy shares it. A pickle holds only the way to find it again."""

    find: Finder

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Unpickled, (self.find, self.name, self.rank, self.world_size, self.cuda_aware)


class Unpickled(Connection):
    """Finds its ranks at its first collective: a rank may unpickle alone, or just to read state."""

    def __init__(self, find: Finder, name: str, rank: int, size: int, cuda_aware: bool) -> None:
        self.find, self.name, self.cuda_aware = find, name, cuda_aware
        self.rank, self.world_size = rank, size

    @cached_property
    def _found(self) -> Transport:
        return self.find()

    def all_reduce(self, values: Tensor) -> Pending:
        return self._found.all_reduce(values)

    def all_to_all(self, received: Tensor, sent: Tensor) -> Pending:
        return self._found.all_to_all(received, sent)

    def all_gather(self, received: Tensor, sent: Tensor) -> Pending:
        return self._found.all_gather(received, sent)

    def broadcast(self, values: Tensor, src: int = 0) -> Pending:
        return self._found.broadcast(values, src)

    def reduce_scatter(self, received: Tensor, sent: Tensor) -> Pending:
        return self._found.reduce_scatter(received, sent)

    def send(self, values: Tensor, src: int, dst: int) -> Pending:
        return self._found.send(values, src, dst)

    def expect(self, received: Tensor) -> None:
        self._found.expect(received)

    def split(self, ranks: list[int]) -> Transport:
        return self._found.split(ranks)

    def duplicate(self) -> Transport:
        return self._found.duplicate()

    def limited(self, seconds: float) -> Transport:
        find = derived(self.find, methodcaller("limited", seconds))
        return Unpickled(find, self.name, self.rank, self.world_size, self.cuda_aware)


def derived(find: Finder, method: Callable[[Transport], Transport]) -> Finder:
    """For what ``method`` makes of the transport that ``find`` finds."""
    return partial(_derive, find, method)


def require_same_place(pickled: tuple[int, int], now: tuple[int, int]) -> None:
    """Each is a rank and a world size."""
    if pickled != now:
        alone = " (was init_process_group called?)" if now[1] == 1 else ""
        raise RuntimeError(
            f"this object was pickled on rank {pickled[0]} of {pickled[1]}, and holds that rank's "
            f"state, but this is rank {now[0]} of {now[1]}{alone}. Let each rank load its own "
            "pickle, or build a new optimizer and load this one's state_dict()."
        )


def _derive(find: Finder, method: Callable[[Transport], Transport]) -> Transport:
    return method(find())
