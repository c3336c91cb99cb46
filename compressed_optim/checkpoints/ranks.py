"""The ranks that save or load a checkpoint, and fail together."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from compressed_optim.comm.transport import gather_json
from compressed_optim.optim.base import DataParallelOptimizer

_KINDS: tuple[type[Exception], ...] = OSError, TypeError, ValueError, RuntimeError


class Ranks:
    """An optimizer's ranks. ``failure`` begins the message of any error."""

    def __init__(self, optimizer: DataParallelOptimizer, failure: str) -> None:
        if not isinstance(optimizer, DataParallelOptimizer):
            raise TypeError(
                f"{failure}: the optimizer must be one of compressed-optim's, and not wrapped, "
                f"but is a {type(optimizer).__module__}.{type(optimizer).__name__}"
            )
        self._run, self._failure = optimizer._run, failure
        self.rank, self.world_size = self._run.transport.rank, self._run.transport.world_size

    def gather(self, value: object) -> list[Any]:
        return gather_json(self._run.transport, value, self._run.device)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block, which must call no collective, raises on any rank, then all raise.

        The error is never a FileNotFoundError, which tells a script to start afresh.
        """
        own, report = None, None
        try:
            yield
        except Exception as error:
            own = error
            kind = next((n for n, base in enumerate(_KINDS) if isinstance(error, base)), None)
            report = (-1, repr(error)) if kind is None else (kind, str(error))
        for rank, failed in enumerate(self.gather(report)):
            if failed:
                where = f" (rank {rank})" if self.world_size > 1 else ""
                raise _KINDS[failed[0]](f"{self._failure}{where}: {failed[1]}") from own
