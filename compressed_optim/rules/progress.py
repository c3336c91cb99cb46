"""What an optimizer knows about its run as a whole."""

from copy import deepcopy
from dataclasses import asdict, dataclass, field
from typing import ClassVar

import numpy as np

from compressed_optim.kernels.tables import Floats
from compressed_optim.rules.spec import Header

REBUILD_STEPS = 32


@dataclass
class Progress:
    """It is saved with the state. A rule that has more to keep adds fields in a subclass."""

    SAVED_AS: ClassVar[dict[str, str]] = {}  # the fields that have another name in files

    step: int = 0  # steps taken; a skipped one does not count
    skipped_steps: int = 0
    skip_streak: int = 0  # steps in a row that all ranks skipped
    repairs: int = 0  # of replicas that had come to differ
    bytes_sent: int = 0
    compressing: bool = False  # some step was not exact, so the state may differ by replica
    lacks_state: bool = False  # this rank loaded a shard of the state that is not its own
    rebuilt_at: int = 0  # until this step, exact ones rebuild state that was missing
    local_steps: int = 0  # since the last exchange; until the next, the weights differ by replica
    window_lr: list[float] = field(default_factory=list)  # by tensor, their learning rates' sum
    window_decay: list[float] = field(default_factory=list)  # and the product of their decays

    def saved(self) -> Header:
        return {self.SAVED_AS.get(name, name): value for name, value in asdict(self).items()}

    def load(self, header: Header) -> None:
        """A field that the header lacks goes back to its default."""
        for name, default in asdict(type(self)()).items():
            setattr(self, name, deepcopy(header.get(self.SAVED_AS.get(name, name), default)))

    def window(self, tensors: int) -> tuple[Floats, Floats]:
        """``window_lr`` and ``window_decay``, with any tensors that have been added since."""
        added = tensors - len(self.window_lr)
        return np.array(self.window_lr + [0.0] * added), np.array(self.window_decay + [1.0] * added)

    @property
    def lr_factor(self) -> float:
        """While state is rebuilt. Adam's first steps are so long that they would undo training."""
        return 1 - max(self.rebuilt_at - self.step - 1, 0) / REBUILD_STEPS
