"""What an optimizer knows about its run as a whole."""

from dataclasses import dataclass


@dataclass
class Progress:
    """Saved with the state."""

    step: int = 0  # steps taken; a skipped one does not count
    skipped_steps: int = 0
    compressing: bool = False
    refresh_cursor: float = 0.0
    bytes_sent: int = 0
    lacks_state: bool = False  # this rank loaded a slice of the state that is not its own
    rebuilt_at: int = 0  # until this step, exact ones rebuild state that was missing
