"""What an optimizer knows about its run as a whole."""

from dataclasses import dataclass


@dataclass
class Progress:
    """The same on all ranks, and saved with the state."""

    step: int = 0  # steps taken; a skipped one does not count
    skipped_steps: int = 0
    compressing: bool = False
    refresh_cursor: float = 0.0
    bytes_sent: int = 0
