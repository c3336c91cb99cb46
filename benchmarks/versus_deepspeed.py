"""The whole ``step()`` on two local Gloo ranks, beside DeepSpeed 0.19.6's and fused AdamW's.

Fused AdamW communicates nothing here; it is the yardstick for our step without its waiting.
"""

from collections import defaultdict

import torch
import torch.distributed as dist

from benchmarks.entrants import Step, deepspeed_step
from benchmarks.harness import (
    Stopwatch,
    Transformer,
    milliseconds,
    on_gloo_ranks,
    ratio,
    save,
    show,
    spread,
)
from benchmarks.step_time import steady_optimizer
from compressed_optim.comm.torch_distributed import TorchTransport

ROUNDS = 40
TARGET = 10


def measure() -> None:
    models = {name: Transformer(dist.get_rank()) for name in ("OneBitAdam", "DeepSpeed", "fused")}
    link, theirs = Stopwatch(TorchTransport(None, torch.device("cpu"))), models["DeepSpeed"]
    steps: dict[str, Step] = {
        "DeepSpeed": deepspeed_step("OneBitAdam", theirs, freeze_step=5),
        "OneBitAdam": steady_optimizer(models["OneBitAdam"], link).step,
        "fused": torch.optim.AdamW(models["fused"].parameters(), lr=1e-5, fused=True).step,
    }
    times: dict[str, list[float]] = defaultdict(list)
    for _ in range(ROUNDS):
        link.waited = 0.0
        for name, step in steps.items():
            models[name].backward()
            dist.barrier()
            times[name].append(milliseconds(step))
        times["own"].append(times["OneBitAdam"][-1] - link.waited)
    if not all(p.isfinite().all() for model in models.values() for p in model.parameters()):
        raise RuntimeError("a model diverged, so its timings mean nothing")

    results = {
        "DeepSpeed OneBitAdam, ms": spread(times["DeepSpeed"]),
        "OneBitAdam, ms": spread(times["OneBitAdam"]),
        "OneBitAdam without waiting, ms": spread(times["own"]),
        "torch AdamW, fused, ms": spread(times["fused"]),
        f"DeepSpeed / ours (target {TARGET})": ratio(times["DeepSpeed"], times["OneBitAdam"]),
        "ours without waiting / fused": ratio(times["own"], times["fused"]),
    }
    if dist.get_rank() == 0:
        show(results)
        save("versus_deepspeed", results)


if __name__ == "__main__":
    on_gloo_ranks(measure)
