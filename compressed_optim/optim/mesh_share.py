"""Two levels that FSDP has laid out: a replica acts as one peer, and each rank has a shard."""

from torch import Tensor

from compressed_optim.optim.host_share import TwoLevelShare


class MeshShare(TwoLevelShare):
    """The parameters are shards already, so only what concerns whole tensors is left to do."""

    def own_part(self, number: int, whole: Tensor) -> Tensor:
        return self.parameters.box(self.parameters.tensors[number]).cut(whole).reshape(-1)
