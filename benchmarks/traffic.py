"""Bits per parameter at the sockets, and bytes of state, for 12.6M parameters on two Gloo ranks.

The optimizer keeps its defaults and runs into steady state, past step 1,024. Linux only.
"""

import gc
import socket
import struct
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.harness import STEADY_INTERVAL, Transformer, on_gloo_ranks, save
from compressed_optim import OneBitAdam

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


def bytes_in_tensors() -> int:
    gc.collect()
    storages = [item.untyped_storage() for item in gc.get_objects() if type(item) is torch.Tensor]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure() -> None:
    model = Transformer(seed=dist.get_rank())
    before = bytes_in_tensors()
    optimizer = OneBitAdam(model.parameters(), lr=1e-5)
    for step in range(8 * STEADY_INTERVAL):
        if step % 32 == 0:  # a backward pass takes far longer than a step
            model.backward()
        optimizer.step()

    dist.barrier()
    sockets, counted = bytes_on_sockets(), optimizer.stats()["bytes_sent"]
    for _ in range(STEADY_INTERVAL):
        model.backward()
        optimizer.step()
    dist.barrier()
    to_bits = 8 / STEADY_INTERVAL / model.size
    optimizer.zero_grad()
    state = [v for s in optimizer.state.values() for v in s.values() if torch.is_tensor(v)]
    results = {
        "bits per parameter per step, at the sockets": (bytes_on_sockets() - sockets) * to_bits,
        "the same, by stats()": (optimizer.stats()["bytes_sent"] - counted) * to_bits,
        "bytes of state per parameter": sum(tensor.nbytes for tensor in state) / model.size,
        "the same, with buffers": (bytes_in_tensors() - before) / model.size,
    }
    if dist.get_rank() == 0:
        for name, value in results.items():
            print(f"{name:46}{value:6.3f}")
        save("traffic", results)


if __name__ == "__main__":
    on_gloo_ranks(measure)
