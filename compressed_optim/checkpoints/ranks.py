"""The ranks that save or load a checkpoint, and fail together."""

import hashlib
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol, Self

from compressed_optim.checkpoints.state import Saved
from compressed_optim.comm.group import Group
from compressed_optim.params.parameters import Groups
from compressed_optim.rules.base import Rule

_KINDS: tuple[type[Exception], ...] = OSError, TypeError, ValueError, RuntimeError


class Optimizer(Protocol):
    """What checkpoints need of one of our optimizers."""

    run_id: str
    param_groups: Groups

    @property
    def rule(self) -> Rule: ...

    @property
    def group(self) -> Group: ...

    def rank_state(self) -> Saved: ...

    def check_state_dict(self, state_dict: Saved) -> None: ...

    def load_state_dict(self, state_dict: Saved) -> None: ...


class Ranks:
    """``failure`` begins the message of any error, if it is given."""

    def __init__(self, group: Group, failure: str = "") -> None:
        self.group, self._failure = group, failure
        self.rank, self.world_size = group.rank, group.world_size

    @classmethod
    def of(cls, optimizer: Optimizer, failure: str) -> Self:
        if not isinstance(getattr(optimizer, "rule", None), Rule):
            raise TypeError(
                f"{failure}: the optimizer must be one of compressed-optim's, and not wrapped, "
                f"but is a {type(optimizer).__module__}.{type(optimizer).__name__}"
            )
        return cls(optimizer.group, failure)

    def gather(self, value: object) -> list[Any]:
        return self.group.gather(value)

    def leaders(self, folder: Path) -> list[int]:
        """For each rank, the first whose ``folder`` is the same one. It need not exist yet.

        Only one rank can create a file, so the others learn from it whose disk they share. That
        rank's number is the file's length, which a full disk still has room for.
        """
        if self.world_size == 1:
            return [0]
        folder, token = Path(os.path.realpath(folder)), self.gather(secrets.token_hex(8))[0]
        existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        name = hashlib.sha256(token.encode() + os.fsencode(folder.relative_to(existing)))
        probe, creator = existing / f".probe-{name.hexdigest()[:16]}", self.rank
        with suppress(OSError), probe.open("xb") as file:
            file.truncate(self.rank)
        self.gather(None)
        with suppress(OSError), probe.open("rb") as file:
            creator = file.seek(0, os.SEEK_END)
        try:
            creators = self.gather(creator)
        finally:
            with suppress(OSError):
                probe.unlink()
        return [creators.index(each) for each in creators]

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
                where = f"{self._failure} (rank {rank})" if self.world_size > 1 else self._failure
                if not self._failure:
                    where = f"on rank {rank}" if rank else ""
                raise _KINDS[failed[0]](f"{where}: {failed[1]}".removeprefix(": ")) from own


def require_one_run(found: Sequence[Sequence[Any] | None]) -> None:
    """Given the run and the step of each rank's checkpoint, where it has one and they are known."""
    known = [(rank, *each) for rank, each in enumerate(found) if each and each[0]]
    for rank, run, step in known:
        if run != known[0][1]:
            raise ValueError(
                "the hosts have checkpoints of two different runs: rank {} has run {} at step {}, "
                "and rank {} has run {} at step {}. Move away the one that you do not mean.".format(
                    *known[0], rank, run, step
                )
            )
