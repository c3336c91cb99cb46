"""1-bit Adam (Tang et al., arXiv 2102.02888)."""

from compressed_optim.optim.published.all_reduce import one_bit_means
from compressed_optim.optim.published.base import Gradients, PublishedRule
from compressed_optim.optim.published.member import Member
from compressed_optim.optim.published.restoring import Layout


class PublishedAdam(PublishedRule):
    """The momentum is compressed, and divided by the frozen variance's root."""

    LAYOUT = Layout()

    def _compressed_step(self, members: list[Member], own: Gradients) -> None:
        momenta = [member.momentum_with(grad) for member, grad in own]
        means = one_bit_means(self.run.share.peers, momenta, [member.state for member, _ in own])
        for (member, _), mean in zip(own, means, strict=True):
            member.state["exp_avg"] = member.masked(mean)
            member.param.sub_(member.frozen_direction() * member.lr)
