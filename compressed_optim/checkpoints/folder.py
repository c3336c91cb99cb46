"""A checkpoint's files. A save fills a new *generation*, and renaming the manifest commits it.

checkpoint.json
generation-0123456789abcdef/shared.pt, rank-0.pt, rank-1.pt, ...
"""

import hashlib
import json
import os
import re
import secrets
from pathlib import Path
from typing import Any

import torch

FORMAT_VERSION = 1
SHARDED_VERSION = 2  # whose files hold shards, and say where each lies
MANIFEST = "checkpoint.json"
SHARED = "shared.pt"
NOT_SHARED = "The path must lead every rank to the same folder, on a file system that all share."

_FORMAT = "compressed-optim checkpoint"
_GENERATION = re.compile(r"generation-[0-9a-f]{16}")
_OURS = re.compile(r"shared\.pt|rank-[0-9]+\.pt|checkpoint\.json|committed")
_COMMITTED = "committed"  # an empty file, which tells a lost manifest from a first save cut short

Manifest = dict[str, Any]


def rank_file(rank: int) -> str:
    return f"rank-{rank}.pt"


def new_generation(path: Path) -> str:
    """Make its folder, unless its commit would replace something that is not ours to replace."""
    if (path / MANIFEST).exists() and _FORMAT.encode() not in (path / MANIFEST).read_bytes():
        raise ValueError(
            f"the {MANIFEST} there is another program's, or damaged. Move it, or save elsewhere."
        )
    _require_manifest_if_committed(path)
    generation = path / f"generation-{secrets.token_hex(8)}"
    new = [generation, *(parent for parent in generation.parents if not parent.exists())]
    generation.mkdir(parents=True)
    for folder in new:
        sync(folder.parent)
    return generation.name


def write(file: Path, contents: dict[str, Any]) -> dict[str, Any]:
    """Returns the file's entry in the manifest."""
    if not file.parent.is_dir():
        raise OSError(f"this rank cannot see the folder that rank 0 has made. {NOT_SHARED}")
    with file.open("xb+") as stream:
        try:
            torch.save(contents, stream)
        except RuntimeError as error:  # in closing its archive, torch hides why a write failed
            raise error.__context__ or error from None
        stream.flush()
        os.fsync(stream.fileno())
        size = stream.tell()
        stream.seek(0)
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    sync(file.parent)
    return {"bytes": size, "sha256": digest}


def commit(generation: Path, facts: dict[str, Any]) -> None:
    manifest = {"format": _FORMAT, "format_version": FORMAT_VERSION, "generation": generation.name}
    manifest |= facts
    with (generation / MANIFEST).open("x") as stream:
        json.dump(manifest | {"sha256": _digest(manifest)}, stream, indent=1)
        stream.flush()
        os.fsync(stream.fileno())
    (generation / MANIFEST).replace(generation.parent / MANIFEST)
    sync(generation.parent)
    (generation / _COMMITTED).touch()


def generations(path: Path) -> list[Path]:
    named = [entry for entry in path.iterdir() if _GENERATION.fullmatch(entry.name)]
    return [entry for entry in named if entry.is_dir() and not entry.is_symlink()]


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
        manifest: Manifest = json.loads((path / MANIFEST).read_bytes())
    except FileNotFoundError:
        if _GENERATION.fullmatch(path.name) and path.exists():
            raise ValueError("that is a part of a checkpoint. Give the folder above it.") from None
        _require_manifest_if_committed(path)
        return None
    except ValueError as error:
        raise ValueError(f"{MANIFEST} is truncated or corrupted ({error})") from None
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise ValueError(f"{MANIFEST} is corrupted, or was not written by save_checkpoint")
    if (version := manifest.get("format_version")) not in range(1, SHARDED_VERSION + 1):
        raise ValueError(
            f"it has format version {version}, but this release reads versions up to "
            f"{SHARDED_VERSION}. Upgrade compressed-optim."
        )
    if manifest.pop("sha256", None) != _digest(manifest):
        raise ValueError(f"{MANIFEST} is corrupted or was edited: its checksum is wrong")
    return manifest


def read(path: Path, manifest: Manifest, name: str) -> dict[str, Any]:
    file, expected = path / manifest["generation"] / name, manifest["files"][name]
    if not file.exists():
        raise ValueError(f"{file} is missing. If the checkpoint was copied, copy all of it.")
    if (size := file.stat().st_size) != expected["bytes"]:
        raise ValueError(
            f"{file} is truncated or corrupted: it has {size} bytes, not {expected['bytes']}"
        )
    with file.open("rb") as stream:
        if hashlib.file_digest(stream, "sha256").hexdigest() != expected["sha256"]:
            raise ValueError(f"{file} is corrupted: its checksum is wrong")
        stream.seek(0)
        contents: dict[str, Any] = torch.load(stream, "cpu", weights_only=True, mmap=False)
    return contents


def _require_manifest_if_committed(path: Path) -> None:
    if not (path / MANIFEST).exists() and any(path.glob(f"generation-*/{_COMMITTED}")):
        raise ValueError(
            f"a checkpoint is there, but its {MANIFEST} is missing. If it was copied, copy all of "
            "it. To start afresh, remove the folder."
        )


def _digest(manifest: Manifest) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
