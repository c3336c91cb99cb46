"""What an optimizer asks of its update rule."""

from abc import ABC, abstractmethod
from typing import Any

from compressed_optim.kernels.tables import Column, Flags
from compressed_optim.optim import saved_state
from compressed_optim.optim.early_sum import EarlySum
from compressed_optim.optim.host_copy import HostCopy
from compressed_optim.optim.parameters import Floats, Hyperparameters
from compressed_optim.optim.run import Run
from compressed_optim.optim.survey import Survey


class Rule(ABC):
    """It keeps only buffers and plans, because a new one takes over after a load or a copy.

    Whatever must last goes into ``run.state`` and ``run.progress``.
    """

    def __init__(self, run: Run) -> None:
        self.run, self.early = run, EarlySum(run)
        self.host_copy = HostCopy(run)

    def step(self) -> Flags:
        """Take a step, or skip it, and count that. Returns the tensors that had gradients."""
        hyper = self.run.hyperparameters()
        grads, survey = self.survey(hyper)
        while survey.measuring.any:  # some ranks have asked for a norm, and will step later
            grads, survey = self.survey(hyper)
        if survey.usable and not survey.alone and self.run.hand_clipping.mend(self.run, survey):
            grads, survey = self.survey(hyper)
        self.host_copy.update()  # what has arrived since the last step
        stepping = self.update(grads, survey, hyper)
        self.host_copy.hear(stepping & survey.usable)
        if not self.run.progress.late_tensors:
            self.host_copy.update()
        self.early.end_step()
        return stepping

    def survey(self, hyper: Hyperparameters) -> tuple[Column, Survey]:
        """The collectives with which the next step begins. They can be repeated."""
        self.early.check()
        return self.run.survey(hyper)

    @abstractmethod
    def update(self, grads: Column, survey: Survey, hyper: Hyperparameters) -> Flags:
        """The rest of ``step``."""

    def squared_norms(self, survey: Survey) -> Floats | None:
        """Of each tensor's mean gradient, as the next step would clip by them; None if unknown."""
        peers = self.run.share.peers.world_size
        if survey.alone or not survey.usable or survey.peers_look_identical(peers):
            return survey.mean_squared_norms
        if survey.measuring.all and self.next_is_exact():
            return self.early.measure(survey)
        return survey.squared_norms

    def next_is_exact(self) -> bool:
        return True

    def next_is_alone(self, hyper: Hyperparameters) -> bool:
        """Whether the next step asks no other peer."""
        return False

    def offer(self, numbers: list[int]) -> None:
        """Hear that a backward pass has finished these tensors' gradients."""
        self.early.offer(numbers)

    def check_ranks(self) -> None:
        """Raise unless all ranks agree on their settings. It meets the survey of a step too."""
        self.run.survey(self.run.hyperparameters(), gradients=False)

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
