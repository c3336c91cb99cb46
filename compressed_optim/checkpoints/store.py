"""Writes files so that a crash leaves the old one or the new one, and damage is found on reading.

A file carries its own SHA-256: JSON under the key ``sha256``, and torch's zip archive as its
comment. So ``json.load`` and ``torch.load`` still read it, and it can be copied on its own.
"""

import hashlib
import json
import os
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch

Entry = dict[str, Any]  # a whole file's "bytes" and "sha256", for a manifest

_COMMENT = 64  # bytes, of a SHA-256 in hexadecimal
_NO_COMMENT = re.compile(rb"PK\x05\x06.{16}\0\0\Z", re.DOTALL)  # how release 0.1.0's files end
_CHUNK = 2**20


class Store:
    """A folder's files. Nothing that is ``put`` replaces anything until ``commit``."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._staged: dict[Path, Path] = {}

    def put(self, name: str, contents: bytes | dict[str, Any]) -> Entry:
        """Bytes are written as they are. A dict goes through torch, unless the name says JSON."""
        if name.endswith(".json") and isinstance(contents, dict):
            contents = json.dumps(contents | {"sha256": _json_digest(contents)}, indent=1).encode()
        with self.staging(name) as stream:
            if isinstance(contents, bytes):
                stream.write(contents)
                digest = hashlib.sha256(contents)
            else:
                digest = _save(contents, stream)
            return {"bytes": stream.seek(0, os.SEEK_END), "sha256": digest.hexdigest()}

    @contextmanager
    def staging(self, name: str) -> Iterator[IO[bytes]]:
        """Put whatever is written meanwhile."""
        make_folder((file := self.folder / name).parent)
        staged = self._staged[file] = file.with_name(f".{file.name}.partial")
        with staged.open("wb+") as stream:
            yield stream
        sync(staged)

    def commit(self) -> None:
        """Each file takes its place atomically, in the order in which they were put."""
        for file, staged in self._staged.items():
            staged.replace(file)
            sync(file.parent)
        self._staged.clear()

    def discard(self) -> None:
        """Remove what was put and not committed."""
        while self._staged:
            self._staged.popitem()[1].unlink(missing_ok=True)

    def get(self, name: str, entry: Entry | None = None) -> Any:
        """The dict that was put. Raises a ValueError that names a missing or damaged file."""
        if not (file := self.folder / name).exists():
            raise ValueError(f"{file} is missing. If the checkpoint was copied, copy all of it.")
        with file.open("rb") as stream:
            try:
                return _load_json(stream) if name.endswith(".json") else _load(stream, entry)
            except ValueError as error:
                raise ValueError(f"{file} is truncated or corrupted: {error}") from None
            except (RuntimeError, pickle.UnpicklingError) as error:
                raise ValueError(f"{file} cannot be loaded: {error}") from None

    def peek(self, name: str) -> Any:
        """As ``get``, for its small parts. It neither reads the tensors nor checks them."""
        try:
            return torch.load(self.folder / name, "cpu", weights_only=True, mmap=True)
        except Exception:
            return self.get(name)


def write(file: Path, contents: bytes | dict[str, Any]) -> None:
    """Put one file, and commit it."""
    store = Store(file.parent)
    try:
        store.put(file.name, contents)
        store.commit()
    finally:
        store.discard()


def make_folder(folder: Path) -> None:
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in new:
        sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _save(contents: dict[str, Any], stream: IO[bytes]) -> "hashlib._Hash":
    """Returns the digest of the whole file."""
    try:
        torch.save(contents, stream)
    except RuntimeError as error:  # in closing its archive, torch hides why a write failed
        raise error.__context__ or error from None
    stream.seek(-2, os.SEEK_END)  # an archive ends with the length of its comment
    stream.write(_COMMENT.to_bytes(2, "little"))
    digest = _digest(stream, stream.tell())
    stream.write(comment := digest.hexdigest().encode())
    digest.update(comment)
    return digest


def _load(stream: IO[bytes], entry: Entry | None) -> Any:
    size = stream.seek(0, os.SEEK_END)
    stream.seek(max(size - _COMMENT, 0))
    tail = stream.read()
    if entry and size != entry["bytes"]:
        raise ValueError(f"it has {size} bytes, not {entry['bytes']}")
    if entry or not _NO_COMMENT.search(tail):
        covered, expected = (size, entry["sha256"].encode()) if entry else (size - _COMMENT, tail)
        if _digest(stream, covered).hexdigest().encode() != expected:
            raise ValueError("its checksum is wrong")
    stream.seek(0)
    return torch.load(stream, "cpu", weights_only=True, mmap=False)


def _load_json(stream: IO[bytes]) -> Any:
    contents = json.load(stream)
    # The trainer.json of release 0.1.0 has no checksum.
    expected = contents.pop("sha256", None) if isinstance(contents, dict) else None
    if expected is not None and expected != _json_digest(contents):
        raise ValueError("its checksum is wrong")
    return contents


def _digest(stream: IO[bytes], size: int) -> "hashlib._Hash":
    digest = hashlib.sha256()
    stream.seek(0)
    for start in range(0, size, _CHUNK):
        digest.update(stream.read(min(_CHUNK, size - start)))
    return digest


def _json_digest(contents: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()
