"""Decides what norm each step clips the mean gradient to."""

from compressed_optim.guards.hand_clipping import HandClipping
from compressed_optim.rules.options import Options


class Clipping:
    def __init__(self) -> None:
        self.next_step = 0.0  # in place of ``max_grad_norm``
        self.default = 0.0  # a config's, which yields to any other clipping
        self.by_hand = HandClipping()

    def max_norm(self, options: Options) -> float:
        """0 if the step does not clip."""
        default = 0.0 if self.by_hand.seen else self.default
        limits = self.next_step or options.max_grad_norm or default, self.by_hand.max_norm
        return float(min(filter(None, limits), default=0))
