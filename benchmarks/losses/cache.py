"""Finished runs on disk, so that a long benchmark resumes."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

FOLDER = Path("runs", "benchmarks", "cache")


@dataclass(frozen=True)
class Cache:
    """A run is known by its settings alone, so a change to the code goes unnoticed.

    In a process group every rank makes the same calls, and only rank 0 uses its disk, because
    hosts need not share one.
    """

    folder: Path

    def get(self, settings: dict[str, Any]) -> Any:
        """The result, or None."""
        path, found = self._path(settings), [None]
        if is_first() and path.exists():
            found = [json.loads(path.read_text())["result"]]
        if dist.is_initialized():
            dist.broadcast_object_list(found)
        return found[0]

    def put(self, settings: dict[str, Any], result: object) -> None:
        if is_first():
            self.folder.mkdir(parents=True, exist_ok=True)
            path = self._path(settings)
            partial = path.with_suffix(".partial")
            partial.write_text(json.dumps({"settings": settings, "result": result}))
            partial.replace(path)

    def once(self, settings: dict[str, Any], run: Callable[[], Any], fresh: bool = False) -> Any:
        """The result of ``run``, which is called only if there is none yet, or if ``fresh``."""
        if fresh or (result := self.get(settings)) is None:
            self.put(settings, result := run())
        return result

    def _path(self, settings: dict[str, Any]) -> Path:
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
        return self.folder / f"{digest[:16]}.json"


def is_first() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0
