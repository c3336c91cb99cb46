"""Gloo's sends and receives, in pieces, so that a limit on each wait is a limit on silence."""

from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from torch import Tensor

from compressed_optim.comm.fusing import PIECE_BYTES
from compressed_optim.comm.transports.base import PeerError


class Messages:
    """Those of one collective, which ``unfinished`` keeps alive until they have been waited for.

    Args:
        rows: Flat, and one for each rank.
        names: What errors call each rank.
    """

    def __init__(
        self,
        rows: Sequence[Tensor],
        tag: int,
        unfinished: set["Messages"],
        timeout: timedelta | None,
        names: Sequence[object],
        rank: int,
    ) -> None:
        self.rows, self._tag, self._names, self._rank = rows, tag, names, rank
        self._works: deque[tuple[int, Any]] = deque()
        self._error: PeerError | None = None
        self._unfinished, self._limit = unfinished, [timeout] if timeout else []
        unfinished.add(self)

    def post(self, call: Callable[..., Any], rows: Sequence[Tensor], peers: list[int]) -> None:
        length, step = len(rows[0]), PIECE_BYTES // rows[0].itemsize
        for start in range(0, length, step):
            for peer in peers:
                piece = rows[peer] if length <= step else rows[peer][start : start + step]
                try:
                    self._works.append((peer, call([piece], peer, self._tag)))
                except RuntimeError as error:  # it is gone, which collectives report in wait
                    self._fail(peer, error)
                    return

    def wait(self) -> None:
        while self._works and not self._error:
            peer, work = self._works.popleft()  # a second wait for one would never return
            try:
                work.wait(*self._limit)
            except RuntimeError as error:
                self._fail(peer, error)
        self._unfinished.discard(self)
        if self._error:
            raise self._error

    def _fail(self, peer: int, error: RuntimeError) -> None:
        self._error = self._error or PeerError(self._names[self._rank], self._names[peer], error)
