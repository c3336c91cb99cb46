"""Gives every host the newest of a framework's checkpoints, before the framework looks for it."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from compressed_optim.checkpoints import rank_files
from compressed_optim.checkpoints.holdings import copy
from compressed_optim.checkpoints.ranks import Ranks, require_one_run

BESIDE = ".ranks"  # ends the name of the folder that belongs to a checkpoint of one file


class Found(NamedTuple):
    step: int
    name: str
    run: str | None


def mirror(
    ranks: Ranks, root: Path, name: str | None, *, step: int | None = None, last: str = ""
) -> Found | None:
    """Every rank must call it. Each rank's optimizer state is left for ``rank_files`` to fetch.

    Args:
        name: Of the file or folder in ``root`` from which this rank alone would resume, if whole.
        step: Its step, if the framework knows it.
        last: The name of the file by which the framework tells that a checkpoint is whole.
    """
    with ranks.together():
        files = _files(root, name) if name else []
        ours = [file for file in files if rank_files.number(file) is not None]
        place = rank_files.place(root / min(ours, key=_by_rank)) if ours else None
        step = (place.step if place else -1) if step is None else step
        own = Found(step, name, place and place.run) if name and files else None
        theirs = sorted(file.as_posix() for file in files if file not in ours)
    listing = hashlib.sha256(repr(theirs).encode()).hexdigest()[:16]
    reports = ranks.gather([own, listing])
    if reports.count(reports[0]) == len(reports):
        return own
    found = [each and Found(*each) for each, _ in reports]
    with ranks.together():
        require_one_run([each and (each.run, each.step) for each in found])
    newest = max(filter(None, found), key=lambda each: each.step)
    if newest.step < 0:  # none has our files, so only the names tell
        newest = newest._replace(name=latest([each.name for each in found if each]) or "")
    current = [bool(each and each[:2] == newest[:2]) for each in found]
    listings = ranks.gather(theirs if current[ranks.rank] else [])
    holders = {file: rank for rank, held in [*enumerate(listings)][::-1] for file in held}
    for leader in sorted(set(ranks.leaders(root))):
        lacking = sorted(holders.keys() - listings[leader], key=lambda f: (f.endswith(last), f))
        copy(ranks, root, {file: holders[file] for file in lacking}, leader)
    return newest


def latest(names: list[str]) -> str | None:
    """Of names that differ only in a number."""
    return max(names, key=lambda name: (len(name), name), default=None)


def _files(root: Path, name: str) -> list[Path]:
    """From ``root``. Hidden ones are on their way."""
    paths = [root / name, *(root / name).rglob("*"), *(root / (name + BESIDE)).rglob("*")]
    return [p.relative_to(root) for p in paths if p.is_file() and not p.name.startswith(".")]


def _by_rank(file: Path) -> tuple[int, int]:
    return len(file.parts), rank_files.number(file) or 0
