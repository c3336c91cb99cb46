"""What an optimizer asks of its update rule."""

from abc import ABC, abstractmethod
from typing import Any

from compressed_optim.kernels.tables import Flags
from compressed_optim.optim import saved_state
from compressed_optim.optim.run import Run


class Rule(ABC):
    """It keeps only buffers and plans, because a new one takes over after a load or a copy.

    Whatever must last goes into ``run.state`` and ``run.progress``.
    """

    def __init__(self, run: Run) -> None:
        self.run = run

    @abstractmethod
    def step(self) -> Flags:
        """Take a step, or skip it, and count that. Returns the tensors that had gradients."""

    def offer(self, numbers: list[int]) -> None:  # noqa: B027
        """Hear that a backward pass has finished these tensors' gradients."""

    def synchronize(self) -> None:  # noqa: B027
        """Make replicas agree, if this rule ever lets them differ."""

    def phase(self) -> str:
        """Of the last step."""
        return "exact"

    def trust_ratios(self) -> list[float]:
        """LAMB's, by tensor."""
        return []

    def restore(self, saved: dict[str, Any]) -> saved_state.Restored:
        """Check and copy a state dict, and change nothing."""
        return saved_state.restore(saved, self.run, can_compress=False)
