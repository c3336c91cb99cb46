"""Peak memory in each phase of a run, over that of DDP with fused AdamW. Linux only.

Each entrant has two fresh Gloo ranks, and a model of 67M parameters in DDP with bucket views.
A peak is the largest resident set, less that of the process before it built the model.
glibc is told to return freed tensors' pages, so that the figures are those of live memory.
"""

import argparse
import importlib
import os
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from benchmarks import network
from benchmarks.harness import save
from compressed_optim import OneBitAdam, OneBitDiLoCo, OneBitLamb, ZeroOneAdam

WIDTH, LAYERS, BATCH = 2048, 16, 8
STEPS = 12  # after the warm-up
JUMP = 6  # from this one, gradients are so much larger that every variance is synced at once
BASELINE = "Fused AdamW"
ENTRANTS: dict[str, Any] = {
    BASELINE: partial(torch.optim.AdamW, fused=True),
    "OneBitAdam": OneBitAdam,
    "ZeroOneAdam": partial(ZeroOneAdam, local_step_scaler=4),  # which only shortens the wait
    "OneBitLamb": OneBitLamb,
    "OneBitDiLoCo": lambda params, lr: OneBitDiLoCo(torch.optim.AdamW(params, lr, fused=True)),
    "OneBitAdam, overlap": partial(OneBitAdam, overlap=True),
    "OneBitAdam, freeze_step=4": partial(OneBitAdam, freeze_step=4),
}
TARGETS = {"OneBitAdam": 1.1, "ZeroOneAdam": 1.5}


def resident(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])


def peaks(name: str, clip: bool, width: int = WIDTH) -> dict[str, float]:
    """Bytes per parameter, by phase. The start counts as part of the first."""
    torch.set_num_threads(1)
    _train(name, clip, width=8)  # loads all the code
    return _train(name, clip, width)


def _train(name: str, clip: bool, width: int) -> dict[str, float]:
    forget_peak = partial(Path("/proc/self/clear_refs").write_text, "5")
    forget_peak()
    before, found = resident("VmRSS"), defaultdict[str, float](float)
    torch.manual_seed(dist.get_rank())
    layers = (
        part for _ in range(LAYERS) for part in (nn.Linear(width, width), nn.LayerNorm(width))
    )
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(*layers), gradient_as_bucket_view=True
    )
    size = sum(p.numel() for p in model.parameters())
    optimizer = ENTRANTS[name](model.parameters(), lr=1e-5)
    if name != BASELINE:
        optimizer.attach(model)
    warm_up = 0 if name == BASELINE else optimizer.options.exact_steps
    for step in range(1 - warm_up, STEPS + 1):
        loss = nn.functional.mse_loss(model(torch.randn(BATCH, width)), torch.randn(BATCH, width))
        (loss * (1 if step >= JUMP else 0.01)).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        phase = "exact" if name == BASELINE else optimizer.stats()["phase"]
        found[phase] = max(found[phase], (resident("VmHWM") - before) / size)
        forget_peak()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entrants", nargs="+", choices=ENTRANTS, default=list(ENTRANTS))
    parser.add_argument("--no-clip", action="store_true", help="leave out clip_grad_norm_")
    parser.add_argument("--ranks-per-host", type=int, default=1, help="on each of the two hosts")
    args, results = parser.parse_args(), {}
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**16))
    print("Peak bytes per parameter on the larger rank, and over fused AdamW's")
    for name in dict.fromkeys([BASELINE, *args.entrants]):
        ranks = network.on_hosts(partial(peaks, name, not args.no_clip), 2, args.ranks_per_host)
        results[name] = row = {phase: max(rank[phase] for rank in ranks) for phase in ranks[0]}
        unit = results[BASELINE]["exact"]
        cells = ", ".join(f"{phase} {peak:.1f} ({peak / unit:.2f})" for phase, peak in row.items())
        target = f"; the target is {TARGETS[name]}" if name in TARGETS else ""
        print(f"{name:27}{cells}{target}", flush=True)
    save("memory", {"clipped": not args.no_clip, "bytes per parameter": results})


if __name__ == "__main__":
    importlib.import_module("benchmarks.memory").main()  # ranks cannot import __main__
