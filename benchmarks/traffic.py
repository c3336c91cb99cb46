"""Counts the bytes that ranks really send, at their sockets or between their hosts. Linux only."""

import hashlib
import socket
import struct
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks import network
from benchmarks.harness import STEADY_INTERVAL, Transformer
from compressed_optim import OneBitAdam

RANKS_PER_HOST = 2
SETTLING_STEPS = 8
_BYTES_ACKED = struct.Struct("120xQ")  # within Linux's struct tcp_info


def bytes_on_sockets() -> int:
    """What this process has delivered over its open TCP sockets, by the kernel's count."""
    total = 0
    for link in Path("/proc/self/fd").iterdir():
        if not link.is_socket():
            continue
        try:
            with socket.fromfd(int(link.name), socket.AF_INET, socket.SOCK_STREAM) as copy:
                info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size)
        except OSError:  # not a TCP socket
            continue
        total += _BYTES_ACKED.unpack(info)[0]
    return total


def formula(replicas: int, interval: int = STEADY_INTERVAL) -> float:
    return 2 * (replicas - 1) / replicas * (1.03 + 16 / interval)


def traffic(hierarchical: bool | str, sizes: list[int] | None = None) -> dict[str, Any]:
    """Over one round of variance syncs. Without ``sizes``, on the transformer's gradients."""
    params: list[Tensor]
    if sizes is None:
        model = Transformer(seed=dist.get_rank())
        model.backward()
        params = list(model.parameters())
    else:
        params = [torch.zeros(size, requires_grad=True) for size in sizes]
        random = torch.Generator().manual_seed(dist.get_rank())
        for p in params:
            p.grad = torch.randn(p.shape, generator=random)
    optimizer = OneBitAdam(
        params, lr=1e-5, freeze_step=2, refresh_interval=STEADY_INTERVAL, hierarchical=hierarchical
    )
    counts = []
    for steps in (SETTLING_STEPS, STEADY_INTERVAL):
        for _ in range(steps):
            optimizer.step()
        dist.barrier()
        counts.append((*network.link_bytes(), optimizer.stats()["bytes_sent"]))
        dist.barrier()
    size = sum(p.numel() for p in params)
    to_bits = 8 / STEADY_INTERVAL / size
    sent, received, counted = ((b - a) * to_bits for a, b in zip(*counts, strict=True))
    state = [v for s in optimizer.state.values() for v in s.values() if torch.is_tensor(v)]
    return {
        "sent": sent,
        "received": received,
        "counted": counted,
        "state": sum(tensor.nbytes for tensor in state) / size,
        "digest": hashlib.sha256(
            b"".join(p.detach().numpy().tobytes() for p in params)
        ).hexdigest(),
    }


def on_hosts(work: partial[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """With the test bed counting every frame's headers, and the acknowledgements."""
    ranks = network.on_hosts(work, count, RANKS_PER_HOST, ["--frames"])
    if len({rank["digest"] for rank in ranks}) > 1:
        raise RuntimeError("the replicas differ")
    return ranks


def between_hosts() -> dict[str, dict[str, float]]:
    """Prints and returns the traffic with and without a hierarchy."""
    results = {}
    print("Bits per parameter per step, of the busiest host; bytes of state per parameter per rank")
    print("hosts  hierarchical    sent  received  by stats()  formula  state")
    for count, hierarchical in (2, True), (4, True), (2, False):
        ranks = on_hosts(partial(traffic, hierarchical), count)
        row = {key: max(rank[key] for rank in ranks) for key in ("sent", "received", "state")}
        row["counted"] = sum(rank["counted"] for rank in ranks) / count
        results[f"{count} hosts, {hierarchical=}"] = row
        payload = f"{row['counted']:12.3f}{formula(count):9.3f}" if hierarchical else ""
        print(
            f"{count:5}{hierarchical!s:>14}{row['sent']:8.3f}{row['received']:10.3f}{payload:21}"
            f"{row['state']:7.2f}",
            flush=True,
        )
    return results
