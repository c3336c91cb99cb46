"""Muon on its own: its steps, which are an inner optimizer's, on the exact mean gradient."""

from compressed_optim.comm.pipeline import Collectives
from compressed_optim.kernels.tables import TensorList, indices
from compressed_optim.rules.adam import AdamGroup, AdamRule, Hyperparameters
from compressed_optim.rules.grad_stats import GradStats
from compressed_optim.rules.inner import Inner
from compressed_optim.rules.options import AdamOptions, Beta, Flag, option


class MuonGroup(AdamGroup):
    momentum: Beta = option(0.95, "Muon's; `betas` and `eps` are for the parameters that it leaves")
    use_muon: Flag | None = None


class MuonOptions(AdamOptions):
    @property
    def exact_steps(self) -> None:
        return None


class MuonRule(AdamRule):
    options: MuonOptions
    group_options: MuonGroup
    inner: Inner
    family = "muon"

    def step(
        self, grads: TensorList, stats: GradStats, hyper: Hyperparameters, max_norm: float
    ) -> Collectives:
        if self.replicas.world_size == 1:
            self.inner.step_on_replica(self.placement, grads, stats, max_norm)
            return
        mean = yield from self.mean_gradient(grads, stats, max_norm)
        yield from mean.arrive()
        given = self.placement.unscatter(mean.total, indices(stats.stepping))
        self.inner.step(given, mean.scale, float(mean.clip))

    def next_is_exact(self) -> bool:
        return True

    def phase(self) -> str:
        return "exact"
