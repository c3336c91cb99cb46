"""1-bit Adam (Tang et al., arXiv 2102.02888)."""

from compressed_optim.comm.pipeline import Collectives
from compressed_optim.rules.deepspeed.all_reduce import one_bit_means
from compressed_optim.rules.deepspeed.base import DeepSpeedRule, FreezingOptions, Gradients
from compressed_optim.rules.deepspeed.member import Member


class DeepSpeedAdam(DeepSpeedRule):
    """The momentum is compressed, and divided by the frozen variance's root."""

    options: FreezingOptions
    optimizer = "OneBitAdam"

    def compressed_step(self, members: list[Member], own: Gradients) -> Collectives:
        momenta = [member.momentum_with(grad) for member, grad in own]
        means = yield from one_bit_means(self.replicas, momenta, [m.state for m, _ in own])
        for (member, _), mean in zip(own, means, strict=True):
            member.state["exp_avg"] = member.masked(mean)
            member.param.sub_(member.frozen_direction() * member.lr)
