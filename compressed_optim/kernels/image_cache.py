"""Keeps compiled kernels on disk, since compiling them takes each process several seconds."""

import hashlib
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "compressed-optim")


def cached(recipe: object, build: Callable[[], bytes]) -> bytes:
    """What ``build`` gives, which must depend on nothing but the ``repr`` of ``recipe``.

    A cache that cannot be read or written only costs time.
    """
    name = f"kernels/{hashlib.sha256(repr(recipe).encode()).hexdigest()}"
    with suppress(OSError, RuntimeError):  # the second, if this user has no home
        stored = (folder() / name).read_bytes()
        digest, image = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if digest == hashlib.sha256(image).digest():  # the driver would read past a torn one's end
            return image
    image = build()
    with suppress(OSError, RuntimeError):
        _store(folder() / name, hashlib.sha256(image).digest() + image)
    return image


def _store(path: Path, contents: bytes) -> None:
    """Other ranks may be writing the same file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{secrets.token_hex(8)}")
    try:
        draft.write_bytes(contents)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
