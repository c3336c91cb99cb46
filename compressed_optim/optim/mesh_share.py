"""Two levels that FSDP has laid out: a replica acts as one peer, and each rank has a shard."""

from torch import Tensor

from compressed_optim.kernels.tables import Column
from compressed_optim.optim.host_share import TwoLevelShare
from compressed_optim.optim.survey import Claims, Extras, Survey


class MeshShare(TwoLevelShare):
    """The parameters are shards already, so only what concerns whole tensors is left to do."""

    def own_part(self, number: int, whole: Tensor) -> Tensor:
        return self.parameters.box(self.parameters.tensors[number]).cut(whole).reshape(-1)

    def survey(
        self, own: Column, step: int, claims: Claims, extras: Extras | None, *, alone: bool
    ) -> tuple[Column, Survey]:
        return own, self._survey_all(own, own.held, step, claims, extras, alone=alone)
