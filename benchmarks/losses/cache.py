"""Finished runs on disk, so that a long benchmark resumes."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


class NotRun(Exception):
    """The cache lacks a run."""


@dataclass(frozen=True)
class Cache:
    """A run is known by its settings alone, so a change to the code goes unnoticed."""

    folder: Path

    def has(self, settings: dict[str, Any]) -> bool:
        return self._path(settings).exists()

    def get(self, settings: dict[str, Any]) -> Any:
        if not self.has(settings):
            raise NotRun(settings)
        return json.loads(self._path(settings).read_text())["result"]

    def put(self, settings: dict[str, Any], result: object) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self._path(settings)
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps({"settings": settings, "result": result}))
        partial.replace(path)

    def _path(self, settings: dict[str, Any]) -> Path:
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
        return self.folder / f"{digest[:16]}.json"
