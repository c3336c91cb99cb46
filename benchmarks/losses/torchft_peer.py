"""torchft's DiLoCo, with each rank as a replica, and its paper's outer optimizer."""

import os
import socket
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import TCPStore

PACKAGES = "torchft==0.2.0 opentelemetry-sdk==1.39.1"


def installed() -> bool:
    return find_spec("torchft") is not None


def take_over(network: nn.Module, inner: torch.optim.Optimizer, sync_every: int) -> list[Any]:
    """From now on ``inner`` also takes the outer steps. Returns what must stay alive for that."""
    os.environ.setdefault("RUST_LOG", "warn")
    from torchft import Manager, ProcessGroupGloo
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    host, ranks = _own_address(), dist.get_world_size()
    lighthouse = None if dist.get_rank() else LighthouseServer(f"{host}:0", min_replicas=ranks)
    address = [lighthouse and f"http://{host}:{lighthouse.address().rpartition(':')[2]}"]
    dist.broadcast_object_list(address)
    store = TCPStore(host, 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        ProcessGroupGloo(),
        load_state_dict=network.load_state_dict,
        state_dict=network.state_dict,
        min_replica_size=ranks,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr=host,
        store_port=store.port,
        lighthouse_addr=address[0],
        replica_id=f"replica{dist.get_rank()}",
        hostname=host,
        init_sync=False,  # the replicas have the same seed
    )
    outer = torch.optim.SGD(network.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    diloco = DiLoCo(
        manager, [network], inner, outer, sync_every, pin_memory=False, use_bucketization=True
    )
    return [lighthouse, store, diloco.__enter__()]


def _own_address() -> str:
    """That from which this host would reach rank 0's. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((os.environ.get("MASTER_ADDR", "127.0.0.1"), 1))
        return str(probe.getsockname()[0])
