"""Saves a Hugging Face model into a folder that may also hold the user's files."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from compressed_optim.checkpoints.store import sync, write
from compressed_optim.cli.train.folder import CHECKPOINTS
from compressed_optim.warnings import warn

# transformers reads weights through one of these.
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


@contextmanager
def saving_into(path: Path) -> Iterator[Path]:
    """Gives an empty folder, whose files then take the place of those that we saved before.

    A kill leaves the old weights, the new ones, or shards with no index: never a mixture that
    loads. The user's files are not moved at all.
    """
    aside, partial = (path.with_name(f".{path.name}.{state}") for state in ("old", "partial"))
    if aside.is_dir() and not os.path.lexists(path):
        aside.rename(path)
    shutil.rmtree(partial, ignore_errors=True)
    if existed := path.is_dir():
        partial = path / ".compressed-optim.partial"  # a link may lead to another file system
        shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    yield partial
    new = _files(partial)
    for name in new:
        sync(partial / name)
    record = path.parent / CHECKPOINTS / f"{path.name}.files.json"
    old = _recorded(record) or _weights(path, new)
    _record(record, old | new)  # so that the save after a kill still knows the stale ones
    if existed:
        _swap(partial, path, old, new)
    else:
        partial.rename(path)
    _record(record, new)
    if aside.is_dir() and not aside.is_symlink():
        _bring_back(aside, path, new)


def _swap(partial: Path, path: Path, old: set[str], new: set[str]) -> None:
    if _INDEX in old | new:
        (path / _INDEX).unlink(missing_ok=True)
        sync(path)
    for name in sorted(new, key=_INDEX.__eq__):
        if name == _INDEX:
            sync(path)
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (partial / name).replace(path / name)
    for name in (old - new) & _files(path):
        (path / name).unlink()
    sync(path)
    shutil.rmtree(partial)


def _bring_back(aside: Path, path: Path, new: set[str]) -> None:
    """The user's files, from a folder that a save had renamed when it was killed."""
    for name in sorted((new | _weights(aside, new)) & _files(aside), key=_INDEX.__eq__):
        (aside / name).unlink()
    for entry in list(aside.iterdir()):
        if not os.path.lexists(path / entry.name):
            shutil.move(entry, path / entry.name)
        elif entry.is_dir():
            with suppress(OSError):
                entry.rmdir()
    if any(aside.iterdir()):
        warn(f"{aside} holds files of yours whose names are taken in {path}, so they stay there.")
    else:
        aside.rmdir()


def _weights(folder: Path, new: set[str]) -> set[str]:
    """Ours, where there is no record. We never write both forms, so one may be the user's."""
    if (folder / _WHOLE).exists() and (_WHOLE in new or not (folder / _INDEX).exists()):
        return {_WHOLE}
    with suppress(OSError, ValueError, KeyError):
        return {_INDEX, *json.loads((folder / _INDEX).read_bytes())["weight_map"].values()}
    return set()


def _files(folder: Path) -> set[str]:
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if not file.is_dir()}


def _recorded(record: Path) -> set[str]:
    with suppress(OSError, ValueError):
        return set(json.loads(record.read_bytes()))
    return set()


def _record(record: Path, names: set[str]) -> None:
    write(record, json.dumps(sorted(names), indent=1).encode())
