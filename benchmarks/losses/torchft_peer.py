"""torchft's DiLoCo, with each rank as a replica, and its paper's outer optimizer."""

import os
import secrets
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import TCPStore

from compressed_optim.comm.reach import own_address

PATIENCE = timedelta(seconds=10)  # as ours has with a host that falls silent in an exchange


def take_over(network: nn.Module, inner: torch.optim.Optimizer, sync_every: int) -> list[Any]:
    """From now on ``inner`` also takes the outer steps. Returns what must stay alive for that."""
    os.environ.setdefault("RUST_LOG", "warn")
    from torchft.coordination import LighthouseServer

    host, ranks = own_address(os.environ.get("MASTER_ADDR", "127.0.0.1")), dist.get_world_size()
    lighthouse = None if dist.get_rank() else LighthouseServer(f"{host}:0", min_replicas=ranks)
    address = [f"http://{host}:{lighthouse.address().rpartition(':')[2]}" if lighthouse else ""]
    dist.broadcast_object_list(address)
    return [lighthouse, *join(network, inner, sync_every, address[0], ranks, 6 * PATIENCE)]


def join(
    network: nn.Module,
    inner: torch.optim.Optimizer,
    sync_every: int,
    lighthouse: str,
    replicas: int,
    patience: timedelta = PATIENCE,
) -> list[Any]:
    """The same at a lighthouse that is running, with at least so many replicas."""
    from torchft import Manager, ProcessGroupGloo
    from torchft.local_sgd import DiLoCo

    host = own_address(str(urlsplit(lighthouse).hostname))
    store = TCPStore(host, 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        ProcessGroupGloo(patience),
        load_state_dict=network.load_state_dict,
        state_dict=network.state_dict,
        min_replica_size=replicas,
        use_async_quorum=False,
        timeout=patience,
        rank=0,
        world_size=1,
        store_addr=host,
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=f"{host}-{secrets.token_hex(3)}",
        hostname=host,
        init_sync=False,  # the replicas have the same seed
    )
    outer = torch.optim.SGD(network.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    diloco = DiLoCo(
        manager, [network], inner, outer, sync_every, pin_memory=False, use_bucketization=True
    )
    return [manager, store, diloco.__enter__()]
