"""What crosses the link between hosts, and what that costs in loss, on real Gloo processes.

Hosts are network namespaces with two ranks each, from comm/testbed.py. Traffic is counted at their
interfaces, with the Ethernet, IP and TCP headers and the acknowledgements.
"""

import argparse
import hashlib
import importlib
import statistics
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks import network
from benchmarks.harness import STEADY_INTERVAL, Transformer, save
from benchmarks.losses import small_gpt
from compressed_optim import OneBitAdam
from compressed_optim.comm.torch_distributed import TorchTransport

RANKS_PER_HOST = 2
SETTLING_STEPS = 8


def formula(peers: int, interval: int = STEADY_INTERVAL) -> float:
    return 2 * (peers - 1) / peers * (1.03 + 16 / interval)


def digest(params: list[Tensor]) -> str:
    return hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in params)).hexdigest()


def traffic(
    hierarchical: bool | str, interval: int = STEADY_INTERVAL, sizes: list[int] | None = None
) -> dict[str, Any]:
    """Over one sweep of refreshes. Without ``sizes``, on the transformer's own gradients."""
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
        params, lr=1e-5, freeze_step=2, refresh_interval=interval, hierarchical=hierarchical
    )
    counts = []
    for steps in (SETTLING_STEPS, interval):
        for _ in range(steps):
            optimizer.step()
        dist.barrier()
        counts.append((*network.link_bytes(), optimizer.stats()["bytes_sent"]))
        dist.barrier()
    size = sum(p.numel() for p in params)
    sent, received, counted = (8 * (b - a) / interval / size for a, b in zip(*counts, strict=True))
    state = [v for s in optimizer.state.values() for v in s.values() if torch.is_tensor(v)]
    return {
        "sent": sent,
        "received": received,
        "counted": counted,
        "state": sum(tensor.nbytes for tensor in state) / size,
        "digest": digest(params),
    }


def loss(run: small_gpt.Run) -> dict[str, Any]:
    transport = TorchTransport(None, torch.device("cpu"))
    model = small_gpt.train(run, small_gpt.Gradients(run, only=transport.rank), transport)
    final = model.evaluate(small_gpt.corpus().validation(2048)) if transport.rank == 0 else None
    return {"loss": final, "digest": digest(list(model.parameters()))}


def on_hosts(work: partial[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    ranks = network.on_hosts(work, count, RANKS_PER_HOST, ["--frames"])
    if len({rank["digest"] for rank in ranks}) > 1:
        raise RuntimeError("the replicas differ")
    return ranks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    results: dict[str, Any] = {}
    print(
        "Bits per parameter per step, for the busiest host; bytes of state per parameter per rank"
    )
    print("hosts  levels    sent  received  by stats()  formula  state")
    for count, levels in ((2, 2), (4, 2), (2, 1)):
        ranks = on_hosts(partial(traffic, "auto" if levels == 2 else False), count)
        row = {key: max(rank[key] for rank in ranks) for key in ("sent", "received", "state")}
        row["counted"] = sum(rank["counted"] for rank in ranks) / count
        results[f"{count} hosts, {levels} level(s)"] = row
        payload = f"{row['counted']:12.3f}{formula(count):9.3f}" if levels == 2 else " " * 21
        print(
            f"{count:5}{levels:8}{row['sent']:8.3f}{row['received']:10.3f}{payload}"
            f"{row['state']:7.2f}",
            flush=True,
        )
    results["losses"] = losses = []
    for seed in range(args.seeds):
        run = small_gpt.Run(ranks=2 * RANKS_PER_HOST, seed=seed)
        ours = on_hosts(partial(loss, run), 2)[0]["loss"]
        losses.append((ours, exact := small_gpt.final_loss(replace(run, ranks=1))))
        print(f"Seed {seed}: {ours:.4f}, against AdamW's {exact:.4f}: {ours / exact - 1:+.2%}")
    if losses:
        print(f"Mean cost in loss: {statistics.fmean(a / b - 1 for a, b in losses):+.2%}")
    save("two_levels", results)


if __name__ == "__main__":
    importlib.import_module("benchmarks.two_levels").main()  # ranks cannot import __main__
