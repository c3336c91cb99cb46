"""The transport over torch.distributed. Gloo and NCCL take the same calls."""

from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from compressed_optim.comm.transport import Pending, Transport


class TorchTransport(Transport):
    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.group = group
        self.rank = dist.get_rank(group)
        self.world_size = dist.get_world_size(group)
        # Such as "cpu:gloo,cuda:nccl".
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        if device.type not in backends:
            raise ValueError(
                f"the tensors are on {device}, but the process group only carries tensors on "
                f"{', '.join(backends)}. Move them, or pass another process_group."
            )
        self.name = backends[device.type]

    def all_reduce(self, values: Tensor) -> Pending:
        return cast(Pending, dist.all_reduce(values, group=self.group, async_op=True))

    def all_to_all(self, received: Tensor, sent: Tensor) -> Pending:
        work = dist.all_to_all_single(received, sent, group=self.group, async_op=True)
        return cast(Pending, work)

    def all_gather(self, received: Tensor, sent: Tensor) -> Pending:
        return cast(Pending, dist.all_gather(list(received), sent, group=self.group, async_op=True))

    def broadcast(self, values: Tensor) -> Pending:
        return cast(Pending, dist.broadcast(values, group=self.group, group_src=0, async_op=True))
