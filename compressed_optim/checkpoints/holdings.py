"""Which host has which files of a checkpoint, and copying them to the hosts that need them."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from compressed_optim.checkpoints.ranks import Ranks
from compressed_optim.checkpoints.store import Store
from compressed_optim.comm.transfer import transfer

_MEMORY = Path("/dev/shm")


class Holdings:
    """Every rank must build it, and call each method that fetches.

    Args:
        files: By the rank that saved them, the names of those that hold its state.
        shards: Which shard of the state each such rank kept, and of how many.
        held: The ranks whose files are in this rank's ``folder``.
    """

    def __init__(
        self,
        ranks: Ranks,
        folder: Path,
        files: Mapping[int, Sequence[str]],
        shards: Mapping[int, Sequence[int]],
        held: Iterable[int],
    ) -> None:
        self._ranks, self._folder, self._files, self._shards = ranks, folder, files, shards
        masks = [int(mask, 16) for mask in ranks.gather(hex(sum(1 << saved for saved in held)))]
        self._held = [{saved for saved in files if mask >> saved & 1} for mask in masks]
        self.anywhere: set[int] = set().union(*self._held)
        self._sources = {
            saved: next(rank for rank, own in enumerate(self._held) if saved in own)
            for saved in self.anywhere
        }
        self.elsewhere: dict[str, Path] = {}  # the files for which this host's disk had no room
        self._spare: tempfile.TemporaryDirectory[str] | None = None

    @property
    def here(self) -> list[int]:
        return sorted(self._held[self._ranks.rank])

    def store(self, name: str) -> Store:
        return Store(self.elsewhere.get(name, self._folder))

    def has_a_replica(self) -> bool:
        """Whether all hosts together have each shard."""
        return is_a_replica(self._shards[saved] for saved in self.anywhere)

    def fetch_own(self) -> None:
        """Give each rank what the rank of the same number saved."""
        self._fetch([{rank} for rank in range(self._ranks.world_size)])

    def fetch_a_replica(self) -> None:
        """Give each rank one copy of every shard that it lacks."""
        first = {self._shards[saved][0]: saved for saved in sorted(self.anywhere, reverse=True)}
        have = [{self._shards[saved][0] for saved in held} for held in self._held]
        self._fetch([{first[shard] for shard in first.keys() - own} for own in have])

    def _fetch(self, wanted: list[set[int]]) -> None:
        if all(map(set.issubset, wanted, self._held)):
            return
        leaders = self._ranks.leaders(self._folder)
        for leader in sorted(set(leaders)):
            members = [rank for rank, own in enumerate(leaders) if own == leader]
            lacking = set().union(*(wanted[rank] for rank in members)) - self._held[leader]
            there = {name for saved in self._held[leader] for name in self._files[saved]}
            sources = {
                name: self._sources[saved]
                for saved in sorted(lacking)
                for name in self._files[saved]
                if name not in there
            }
            try:
                copy(self._ranks, self._folder, sources, leader)
            except OSError:  # a full disk must not keep all hosts from resuming
                spare = self._spare_folder(leader)
                copy(self._ranks, self._folder, sources, leader, into=spare)
                self.elsewhere |= dict.fromkeys(
                    sources if self._ranks.rank in members else (), spare
                )
            for rank in members:
                self._held[rank] |= lacking

    def _spare_folder(self, leader: int) -> Path:
        """In that rank's memory, for as long as this object lives."""
        with self._ranks.together():
            if self._ranks.rank == leader and not self._spare:
                self._spare = tempfile.TemporaryDirectory(dir=_MEMORY if _MEMORY.is_dir() else None)
        return Path(self._ranks.gather(self._spare and self._spare.name)[leader])


def is_a_replica(shards: Iterable[Sequence[int]]) -> bool:
    """Given some shards, each as its number and the count of all."""
    counts = {shard: count for shard, count in shards}  # noqa: C416
    return bool(counts) and len(counts) == max(counts.values())


def copy(
    ranks: Ranks, folder: Path, sources: dict[str, int], dst: int, into: Path | None = None
) -> None:
    """Give ``dst`` these files, each from its rank. None takes its place until all have come."""
    store = Store(into or folder)
    try:
        for name, src in sources.items():
            with ExitStack() as closing:
                with ranks.together():
                    stream: IO[bytes] | None = None
                    if Path(name).is_absolute() or ".." in Path(name).parts:
                        raise ValueError(f"{name} would lie outside {folder}")
                    if ranks.rank == src:
                        stream = closing.enter_context((folder / name).open("rb"))
                    elif ranks.rank == dst:
                        stream = closing.enter_context(store.staging(name))
                problem = None
                try:
                    transfer(ranks.group, stream, src, dst, f"Fetching {Path(name).name}")
                except OSError as error:
                    problem = error
                with ranks.together(), closing:
                    if problem:
                        raise problem
        with ranks.together():
            store.commit()
    finally:
        store.discard()
