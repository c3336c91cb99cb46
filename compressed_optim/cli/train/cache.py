"""Arrays that are written once, by one process, and then mapped from disk."""

import hashlib
import mmap
import os
import shutil
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray
from torch import Tensor

from compressed_optim.checkpoints import store

_MANIFEST = "manifest.json"  # written last, so that only a finished entry has one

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


def cached(key: str, build: Callable[[Writer], Facts]) -> tuple[Path, Facts]:
    """The entry's folder, and what ``build`` returned. The key must cover all that it reads."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "compressed-optim")
    root = Path(os.path.expanduser(root)).absolute()  # noqa: PTH111 (it never raises)
    folder = root / hashlib.sha256(key.encode()).hexdigest()[:32]
    if facts := _finished(folder):
        return folder, facts
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            return folder, _finished(folder) or _built(folder, build)
    except OSError as error:
        raise ValueError(
            f"{root}: cannot hold the tokens ({error.strerror or error}); make room there, or set "
            "XDG_CACHE_HOME to another folder"
        ) from None


def mapped(folder: Path) -> dict[str, Tensor]:
    """They must not be written to."""
    tensors = {}
    for name, (dtype, length) in store.Store(folder).get(_MANIFEST)["arrays"].items():
        values = np.empty(0, dtype)
        if length:
            with (folder / name).open("rb") as file:
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            memory.madvise(mmap.MADV_RANDOM)  # or each window would bring in its neighbours
            values = np.frombuffer(memory, dtype)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            tensors[name] = torch.from_numpy(values)
    return tensors


def _finished(folder: Path) -> Facts | None:
    with suppress(OSError, ValueError, KeyError):
        manifest = store.Store(folder).get(_MANIFEST)
        sizes = {name: np.dtype(t).itemsize * n for name, (t, n) in manifest["arrays"].items()}
        if all((folder / name).stat().st_size == size for name, size in sizes.items()):
            return dict(manifest["facts"])
    return None


def _built(folder: Path, build: Callable[[Writer], Facts]) -> Facts:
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
    return facts
