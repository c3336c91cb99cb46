"""A checkpoint's layout. A save fills a new *generation*, and replacing the manifest commits it.

checkpoint.json
generation-0123456789abcdef/shared.pt, rank-0.pt, rank-1.pt, ...

Each disk has the same manifest, but only the files of the ranks that write to it.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import BaseFileLock, FileLock

from compressed_optim.checkpoints import store
from compressed_optim.checkpoints.ranks import require_one_run
from compressed_optim.warnings import warn

FORMAT_VERSION = 1
SHARDED_VERSION = 2  # whose files hold shards, and say where each lies
SPREAD_VERSION = 3  # whose files are on several disks
MANIFEST = "checkpoint.json"

_FORMAT = "compressed-optim checkpoint"
_GENERATION = re.compile(r"generation-[0-9a-f]{16}")
_OURS = re.compile(
    r"\.?(shared(-[0-9]+)?\.pt|rank-[0-9]+\.pt)(\.partial)?|checkpoint\.json|committed"
)
_COMMITTED = "committed"  # an empty file, which tells a lost manifest from a first save cut short
_LONGEST_TURN = 1800  # seconds

Manifest = dict[str, Any]


class Summary(NamedTuple):
    """What ranks compare of their manifests."""

    step: int
    generation: str
    run: str
    peak: int  # the highest step that the run has saved at this path, before any rollback
    replaces: list[str]  # generations, of which a host that was killed may still have one

    @classmethod
    def of(cls, manifest: Manifest) -> "Summary":
        step, generation = manifest["step"], manifest["generation"]
        run = manifest.get("run", generation.removeprefix("generation-"))
        return cls(
            step, generation, run, manifest.get("peak") or step, manifest.get("replaces", [])
        )


def rank_file(rank: int) -> str:
    return f"rank-{rank}.pt"


def shared_file(leader: int) -> str:
    """With the tensors that the ranks of one disk have in common with the first of them."""
    return f"shared-{leader}.pt" if leader else "shared.pt"


def files_by_rank(manifest: Manifest) -> dict[int, list[str]]:
    leaders = manifest.get("leaders", [0] * len(manifest["places"]))
    return {rank: [shared_file(first), rank_file(rank)] for rank, first in enumerate(leaders)}


def newest_first(found: list[Any]) -> list[Summary]:
    """Given each rank's summary or None, the different ones. It raises where that is in doubt."""
    summaries = [each and Summary(*each) for each in found]
    known = [each for each in summaries if each]
    gone = [a for a in known if any(a.generation in b.replaces and a.run != b.run for b in known)]
    summaries = [None if each in gone else each for each in summaries]
    require_one_run([each and (each.run, each.step) for each in summaries])
    replaced = {generation for each in known for generation in each.replaces}
    distinct = {each.generation: each for each in summaries if each}.values()
    newest, *older = sorted(distinct, key=lambda e: (e.generation not in replaced, e), reverse=True)
    for other in older:
        rolled_back = other.step < newest.step <= other.peak and newest.peak == newest.step
        if rolled_back and other.generation not in replaced:
            raise ValueError(
                f"rank {summaries.index(newest)} has the checkpoint of step {newest.step}, but "
                f"rank {summaries.index(other)} was rolled back from step {other.peak}, and is at "
                f"step {other.step}. Move away the one that you do not mean."
            )
    return [newest, *older]


def replaceable(path: Path) -> Summary | None:
    """That of the checkpoint there. It raises if a commit would replace what is not ours."""
    if (path / MANIFEST).exists() and _FORMAT.encode() not in (path / MANIFEST).read_bytes():
        raise ValueError(
            f"the {MANIFEST} there is another program's, or damaged. Move it, or save elsewhere."
        )
    _require_manifest_if_committed(path)
    with suppress(OSError, ValueError):
        return Summary.of(old) if (old := read_manifest(path)) else None
    return None


def lineage(run: str, step: int, olds: Iterable[Any]) -> dict[str, Any]:
    """For a new manifest, given the summaries of those that it will replace."""
    known = [Summary(*old) for old in olds if old]
    peak = max([step, *(old.peak for old in known if old.run == run)])
    replaces = sorted({old.generation for old in known})
    return {"step": step, "run": run, "peak": peak, "replaces": replaces}


def manifest(generation: str, facts: dict[str, Any], leaders: list[int], sharded: bool) -> Manifest:
    version = SHARDED_VERSION if sharded else FORMAT_VERSION
    spread = {"format_version": SPREAD_VERSION, "leaders": leaders} if any(leaders) else {}
    return {"format": _FORMAT, "format_version": version, "generation": generation} | facts | spread


def commit(path: Path, manifest: Manifest) -> None:
    """Then remove all other generations."""
    store.write(path / MANIFEST, manifest)
    (path / manifest["generation"] / _COMMITTED).touch()
    for old in [entry for entry in path.iterdir() if _GENERATION.fullmatch(entry.name)]:
        try:
            if old.name != manifest["generation"] and old.is_dir() and not old.is_symlink():
                remove(old)
        except OSError as error:
            warn(f"The checkpoint is saved, but an old one's files are still there: {error}")


def taking_turns(path: Path) -> BaseFileLock:
    """For processes that each save and load alone, and may have been given the same path."""
    store.make_folder(path.parent)
    return FileLock(path.with_name(f".{path.name}.lock"), timeout=_LONGEST_TURN)


def remove(generation: Path) -> None:
    """Whatever someone else has put into it stays."""
    for file in list(generation.iterdir()):
        if _OURS.fullmatch(file.name):
            file.unlink()
    if not any(generation.iterdir()):
        generation.rmdir()


def read_manifest(path: Path) -> Manifest | None:
    if path.is_file():
        raise ValueError("that is a file. Give the folder that save_checkpoint was given.")
    try:
        (path / MANIFEST).stat()
    except FileNotFoundError:
        if _GENERATION.fullmatch(path.name) and path.exists():
            raise ValueError("that is a part of a checkpoint. Give the folder above it.") from None
        _require_manifest_if_committed(path)
        return None
    manifest = store.Store(path).get(MANIFEST)
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise ValueError(f"{MANIFEST} is corrupted, or was not written by save_checkpoint")
    if (version := manifest.get("format_version")) not in range(1, SPREAD_VERSION + 1):
        raise ValueError(
            f"it has format version {version}, but this release reads versions up to "
            f"{SPREAD_VERSION}. Upgrade compressed-optim."
        )
    if not _GENERATION.fullmatch(str(manifest.get("generation"))):
        raise ValueError(f"{MANIFEST} is corrupted: it names no generation")
    return manifest


def _require_manifest_if_committed(path: Path) -> None:
    if not (path / MANIFEST).exists() and any(path.glob(f"generation-*/{_COMMITTED}")):
        raise ValueError(
            f"a checkpoint is there, but its {MANIFEST} is missing. If it was copied, copy all of "
            "it. To start afresh, remove the folder."
        )
