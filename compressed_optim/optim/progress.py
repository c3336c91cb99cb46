"""What an optimizer knows about its run as a whole."""

from dataclasses import dataclass, field


@dataclass
class Progress:
    """Saved with the state."""

    step: int = 0  # steps taken; a skipped one does not count
    skipped_steps: int = 0
    compressing: bool = False
    refresh_cursor: float = 0.0
    bytes_sent: int = 0
    skip_streak: int = 0  # steps in a row that all ranks skipped
    repairs: int = 0  # of replicas that had come to differ
    lacks_state: bool = False  # this rank loaded a slice of the state that is not its own
    rebuilt_at: int = 0  # until this step, exact ones rebuild state that was missing
    local_steps: int = 0  # since the last exchange
    window_lr: list[float] = field(default_factory=list)  # by tensor, the sum of their rates
    window_decay: list[float] = field(default_factory=list)  # and the product of their decays
    late_tensors: list[int] = field(default_factory=list)  # whose late_bits are yet to be applied
    late_lr: list[float] = field(default_factory=list)  # at these rates
    late_decay: list[float] = field(default_factory=list)  # and after these decays
    ahead_lr: list[float] = field(default_factory=list)  # by tensor, of the guess to take back
    counters: dict[str, float] = field(default_factory=dict)  # of DeepSpeed's rules
