"""What an optimizer knows about its run as a whole."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    """Saved with the state."""

    step: int = 0  # steps taken; a skipped one does not count
    skipped_steps: int = 0
    compressing: bool = False
    has_masks: bool = False  # of zero gradients; compressed state that lacks them gets them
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
    has_skipped_alone: bool = False  # so this rank's scheduler may be behind the others'
    clips_by_hand: float = 0.0  # the norm to which the script clips each rank's own gradients
    clamps_by_hand: bool = False
    widest_window: float = 0.0  # the largest sum of learning rates in any local steps so far
    no_discards_until: int = 0  # in local steps, where sound gradients were lately thrown away
    discards_routinely: bool = False  # the script throws gradients away as a part of its steps
    # By tensor: a checksum and the kind of a write that other ranks have yet to hear of; and the
    # first and the last of the steps in a row before which the script wrote.
    writes: dict[int, list[Any]] = field(default_factory=dict)
    write_streaks: dict[int, list[int]] = field(default_factory=dict)
    weight_sums: list[int] = field(default_factory=list)  # of the weights that it was saved with
    resets: list[int] = field(default_factory=list)  # tensors whose state the next step drops
    counters: dict[str, float] = field(default_factory=dict)  # of DeepSpeed's rules
