"""One parameter in one step, and the arithmetic that the three rules share.

State is contiguous, so no result depends on a memory format. No product is fused with a sum,
because processors differ in whether they round between the two, and replicas must not.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from compressed_optim.kernels.tables import indices
from compressed_optim.params import complex_pairs
from compressed_optim.rules.adam import Hyperparameters
from compressed_optim.rules.base import Rule
from compressed_optim.rules.spec import TensorState


@dataclass
class Member:
    number: int
    param: Tensor  # or its master
    state: TensorState  # empty until its first exact step
    mask: Tensor | None
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    min_coeff: float
    max_coeff: float
    non_freeze: bool

    def zeros(self) -> Tensor:
        return self.param.new_zeros(self.param.shape, dtype=torch.float32)

    def momentum_with(self, grad: Tensor) -> Tensor:
        momentum: Tensor = self.state["exp_avg"] * self.beta1 + grad * (1 - self.beta1)
        return momentum

    def update_variance(self, key: str, grad: Tensor) -> None:
        self.state[key] = self.state[key] * self.beta2 + grad * (1 - self.beta2) * grad

    def denominator(self, key: str = "exp_avg_sq") -> Tensor:
        denominator: Tensor = self.state[key].sqrt() + self.eps
        return denominator

    def without_variance(self) -> Tensor:
        none: Tensor = self.state["exp_avg_sq"] == 0
        return none

    def held(self) -> Tensor:
        """Coordinates that only ``eps`` would divide. Those that a user masked go on decaying."""
        none = self.without_variance()
        return none if self.mask is None else none & (self.mask != 0)

    def masked(self, mean: Tensor) -> Tensor:
        """A compressed mean, which is nowhere zero, without its noise where none may land."""
        mean = mean.masked_fill(self.without_variance(), 0)
        return mean if self.mask is None else mean * self.mask

    def direction(self) -> Tensor:
        direction: Tensor = self.state["exp_avg"] / self.denominator()
        return direction.add_(self.param * self.weight_decay)

    def frozen_direction(self) -> Tensor:
        return self.direction().masked_fill_(self.held(), 0)


def members_of(rule: Rule, hyper: Hyperparameters) -> list[Member]:
    """Those that are not empty."""
    parameters, members = rule.placement.parameters, []
    names = ("lr", "beta1", "beta2", "eps", "weight_decay", "min_coeff", "max_coeff")
    for number in indices(parameters.sizes > 0):
        param = parameters.tensors[number]
        if (mask := rule.groups[parameters.group_numbers[number]].get("exp_avg_mask")) is not None:
            mask = complex_pairs.expanded(mask.to(param.device, torch.float32), param)
        members.append(
            Member(
                number,
                parameters.masters.get(number, parameters.local[number]),
                rule.state[number],
                mask,
                non_freeze=bool(hyper.non_freeze[number]),
                **{name: float(getattr(hyper, name)[number]) for name in names},
            )
        )
    return members
