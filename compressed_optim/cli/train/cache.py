"""Arrays that are written once, by one process, and then mapped from disk."""

import hashlib
import mmap
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from compressed_optim.checkpoints import store

_MANIFEST = "manifest.json"  # written last, so that only a finished entry has one
_HUGE_PAGE = 2**21  # bytes, which the kernel may map when one of them is read

Facts = dict[str, Any]


class Writer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.arrays: dict[str, tuple[str, int]] = {}  # the type and length of each

    def append(self, name: str, values: NDArray[Any]) -> None:
        with (self._folder / name).open("ab") as file:
            file.write(values.data)
        self.arrays[name] = values.dtype.name, self.length(name) + len(values)

    def length(self, name: str) -> int:
        return self.arrays.get(name, ("", 0))[1]

    def digest(self, names: list[str]) -> "hashlib._Hash":
        digest = hashlib.sha256()
        for name in filter(self.length, names):
            with (self._folder / name).open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return digest


class Entry:
    """Its ``arrays`` must not be written to. A copy in another process maps them again."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._maps = folder, dict[str, mmap.mmap]()
        self.arrays: dict[str, NDArray[Any]] = {}
        manifest = store.Store(folder).get(_MANIFEST)
        self.facts: Facts = manifest["facts"]
        for name, (dtype, length) in manifest["arrays"].items():
            if length:
                with (folder / name).open("rb") as file:
                    self._maps[name] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self._maps[name].madvise(mmap.MADV_RANDOM)
            self.arrays[name] = np.frombuffer(self._maps.get(name, b""), dtype, length)

    def release(self, name: str, start: int, end: int) -> None:
        """After a read. Its pages would stay in this process, until it held the whole array."""
        size = self.arrays[name].itemsize
        first = max(start * size // _HUGE_PAGE - 1, 0) * _HUGE_PAGE
        self._maps[name].madvise(mmap.MADV_DONTNEED, first, end * size + _HUGE_PAGE - first)

    def __reduce__(self) -> tuple[type["Entry"], tuple[Path]]:
        return Entry, (self.folder,)


def cached(key: str, build: Callable[[Writer], Facts]) -> Entry:
    """With the facts that ``build`` returned. The key must cover all that it reads."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "compressed-optim", "tokens")
    root = Path(os.path.expanduser(root)).absolute()  # noqa: PTH111 (it never raises)
    folder = root / hashlib.sha256(key.encode()).hexdigest()[:32]
    if entry := _finished(folder):
        return entry
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            return _finished(folder) or _built(folder, build)
    except OSError as error:
        raise ValueError(
            f"{root}: cannot hold the tokens ({error.strerror or error}); make room there, or set "
            "XDG_CACHE_HOME to another folder"
        ) from None


def _finished(folder: Path) -> Entry | None:
    with suppress(OSError, ValueError):  # also if an array is shorter than the manifest says
        return Entry(folder)
    return None


def _built(folder: Path, build: Callable[[Writer], Facts]) -> Entry:
    shutil.rmtree(folder, ignore_errors=True)
    try:
        folder.mkdir()
        facts = build(writer := Writer(folder))
        for name in writer.arrays:
            store.sync(folder / name)
        store.write(folder / _MANIFEST, {"arrays": writer.arrays, "facts": facts})
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return Entry(folder)
