"""A checkpoint's layout. A save fills a new *generation*, and replacing the manifest commits it.

checkpoint.json
generation-0123456789abcdef/shared.pt, rank-0.pt, rank-1.pt, ...
"""

import re
import secrets
from pathlib import Path
from typing import Any

from compressed_optim.checkpoints import store

FORMAT_VERSION = 1
SHARDED_VERSION = 2  # whose files hold shards, and say where each lies
MANIFEST = "checkpoint.json"
SHARED = "shared.pt"
NOT_SHARED = "The path must lead every rank to the same folder, on a file system that all share."

_FORMAT = "compressed-optim checkpoint"
_GENERATION = re.compile(r"generation-[0-9a-f]{16}")
_OURS = re.compile(r"\.?(shared\.pt|rank-[0-9]+\.pt)(\.partial)?|checkpoint\.json|committed")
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
    store.make_folder(generation := path / f"generation-{secrets.token_hex(8)}")
    return generation.name


def commit(generation: Path, facts: dict[str, Any]) -> None:
    manifest = {"format": _FORMAT, "format_version": FORMAT_VERSION, "generation": generation.name}
    store.write(generation.parent / MANIFEST, manifest | facts)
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
        (path / MANIFEST).stat()
    except FileNotFoundError:
        if _GENERATION.fullmatch(path.name) and path.exists():
            raise ValueError("that is a part of a checkpoint. Give the folder above it.") from None
        _require_manifest_if_committed(path)
        return None
    manifest = store.Store(path).get(MANIFEST)
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise ValueError(f"{MANIFEST} is corrupted, or was not written by save_checkpoint")
    if (version := manifest.get("format_version")) not in range(1, SHARDED_VERSION + 1):
        raise ValueError(
            f"it has format version {version}, but this release reads versions up to "
            f"{SHARDED_VERSION}. Upgrade compressed-optim."
        )
    return manifest


def read(path: Path, manifest: Manifest, name: str) -> Any:
    return store.Store(path / manifest["generation"]).get(name, manifest["files"][name])


def _require_manifest_if_committed(path: Path) -> None:
    if not (path / MANIFEST).exists() and any(path.glob(f"generation-*/{_COMMITTED}")):
        raise ValueError(
            f"a checkpoint is there, but its {MANIFEST} is missing. If it was copied, copy all of "
            "it. To start afresh, remove the folder."
        )
