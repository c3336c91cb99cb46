"""The ranks that save or load a checkpoint, and fail together."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from compressed_optim.checkpoints.state import Saved
from compressed_optim.comm.group import Group
from compressed_optim.params.parameters import Groups
from compressed_optim.rules.base import Rule

_KINDS: tuple[type[Exception], ...] = OSError, TypeError, ValueError, RuntimeError


class Optimizer(Protocol):
    """What checkpoints need of one of our optimizers."""

    rule: Rule
    param_groups: Groups

    @property
    def group(self) -> Group: ...

    def rank_state(self) -> Saved: ...

    def check_state_dict(self, state_dict: Saved) -> None: ...

    def load_state_dict(self, state_dict: Saved) -> None: ...


class Ranks:
    """An optimizer's ranks. ``failure`` begins the message of any error."""

    def __init__(self, optimizer: Optimizer, failure: str) -> None:
        if not isinstance(getattr(optimizer, "rule", None), Rule):
            raise TypeError(
                f"{failure}: the optimizer must be one of compressed-optim's, and not wrapped, "
                f"but is a {type(optimizer).__module__}.{type(optimizer).__name__}"
            )
        self._world, self._failure = optimizer.group, failure
        self.rank, self.world_size = self._world.rank, self._world.world_size

    def gather(self, value: object) -> list[Any]:
        return self._world.gather(value)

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
