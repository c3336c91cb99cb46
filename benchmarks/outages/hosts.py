"""The hosts of the test bed, as seen from its switch: each has a disk, a link and one command."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.network import ROOT

OUT = "run"  # on each host's disk
DISK = "96m"
PACE = Path("/run/pace")  # while it exists, it holds the least seconds that a step takes


class Host:
    def __init__(self, number: int, command: list[str], logs: Path) -> None:
        self.number, self._command = number, command
        self.disk, self.log = Path(f"/run/disk{number}"), logs / f"host{number}.log"
        self.process: subprocess.Popen[bytes] | None = None
        self.disk.mkdir()
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", f"size={DISK}", "disk", self.disk], check=True
        )

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                ["ip", "netns", "exec", f"host{self.number}", *self._command],
                cwd=self.disk,
                env=os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"},
                stdout=log,
                stderr=log,
            )

    def send(self, number: signal.Signals) -> None:
        """To its command, and all that it has started."""
        assert self.process
        for pid in _with_descendants(self.process.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill(self) -> None:
        assert self.process
        self.send(signal.SIGKILL)
        self.process.wait()
        self.process = None

    def plug(self, connected: bool) -> None:
        """Unplugged, it is not told: its packets vanish."""
        place = ["master", "switch"] if connected else ["nomaster"]
        subprocess.run(["ip", "link", "set", f"port{self.number}", *place], check=True)

    def wipe(self) -> None:
        shutil.rmtree(self.disk / OUT, ignore_errors=True)

    def fill(self, full: bool) -> None:
        if not full:
            (self.disk / "filler").unlink()
            return
        with suppress(OSError), (self.disk / "filler").open("wb", buffering=0) as filler:
            while filler.write(bytes(2**20)):
                pass

    def last_record(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, IndexError), self._metrics.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 2000, 0))
            return dict(json.loads(file.read().split(b"\n")[-2]))
        return {"step": 0}

    def records(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._metrics.read_text().splitlines()]

    @property
    def _metrics(self) -> Path:
        return self.disk / OUT / "metrics.jsonl"


def address(number: int) -> str:
    return f"10.77.0.{number + 1}"


def _with_descendants(pid: int) -> list[int]:
    children: list[str] = []
    for file in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            children += file.read_text().split()
    return [pid, *(each for child in children for each in _with_descendants(int(child)))]
