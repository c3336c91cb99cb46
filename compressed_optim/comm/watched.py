"""Tells a lost rank from other errors, whichever library reports it."""

from dataclasses import dataclass

from torch import Tensor

from compressed_optim.comm.transport import Pending, Transport


class LostRankError(RuntimeError):
    """A collective failed or timed out."""


class Watched(Transport):
    """Holds every wait to the timeout. What ``split`` and ``duplicate`` give is not watched."""

    def __init__(self, inner: Transport, timeout: float | None) -> None:
        self.inner = inner if timeout is None else inner.limited(timeout)
        self.name, self.rank, self.world_size = inner.name, inner.rank, inner.world_size
        self.host, self.cuda_aware, self._whole = inner.host, inner.cuda_aware, inner

    def all_reduce(self, values: Tensor) -> Pending:
        return _Watch(self.inner.all_reduce(values))

    def all_to_all(self, received: Tensor, sent: Tensor) -> Pending:
        return _Watch(self.inner.all_to_all(received, sent))

    def all_gather(self, received: Tensor, sent: Tensor) -> Pending:
        return _Watch(self.inner.all_gather(received, sent))

    def reduce_scatter(self, received: Tensor, sent: Tensor) -> Pending:
        return _Watch(self.inner.reduce_scatter(received, sent))

    def broadcast(self, values: Tensor) -> Pending:
        return _Watch(self.inner.broadcast(values))

    def expect(self, received: Tensor) -> None:
        self.inner.expect(received)

    def split(self, ranks: list[int]) -> Transport:
        return self._whole.split(ranks)

    def duplicate(self) -> Transport:
        return self._whole.duplicate()


@dataclass(slots=True)
class _Watch:
    pending: Pending

    def wait(self) -> None:
        try:
            self.pending.wait()
        except RuntimeError as error:
            raise LostRankError(str(error)) from error
