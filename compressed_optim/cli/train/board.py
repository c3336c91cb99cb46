"""One optimizer's metrics, as TensorBoard's events."""

import time
from pathlib import Path
from typing import Any

from compressed_optim.integrations._frameworks import needing

with needing("tensorboard"):
    from torch.utils.tensorboard import SummaryWriter

_OURS = ".compressed-optim"  # ends a file's name: other programs may write events beside ours


class Board:
    """It starts afresh from the ``earlier`` records, so that the folder has each step once."""

    def __init__(self, folder: Path, earlier: list[dict[str, Any]]) -> None:
        for stale in folder.glob(f"events.out.tfevents.*{_OURS}"):
            stale.unlink()
        # With purge_step, a TensorBoard that is running forgets what it read from those files.
        self._writer = SummaryWriter(
            str(folder), purge_step=0, flush_secs=10, filename_suffix=_OURS
        )
        self._start = time.time() - (earlier[-1]["seconds"] if earlier else 0)
        for record in earlier:
            self.add(record)

    def add(self, record: dict[str, Any]) -> None:
        when = self._start + record["seconds"]
        for name, value in record.items():
            if type(value) in (int, float) and name not in ("step", "seconds"):
                self._writer.add_scalar(name, value, record["step"], when)

    def close(self) -> None:
        self._writer.close()
