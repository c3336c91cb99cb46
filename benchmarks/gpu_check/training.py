"""Trains a small GPT on two processes with every optimizer, and resumes each from a checkpoint."""

import argparse
import faulthandler
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

import compressed_optim as co
from compressed_optim.cli.train.model import GPT
from compressed_optim.comm.group import LostRankError

RANKS, STEPS, WINDOW, BATCH, LR = 2, 60, 32, 8, 3e-3
TEXT = Path(__file__).parents[2] / "LICENSE"
LEAST_GAIN = 1.5  # in loss, from 5.5
TIMEOUT = 3  # seconds


def diloco(params: Any, lr: float, **options: Any) -> co.OneBitDiLoCo:
    return co.OneBitDiLoCo(torch.optim.AdamW(params, lr), **options)


CASES: dict[str, Callable[..., Any]] = {
    "OneBitAdam": co.OneBitAdam,
    "OneBitAdam, overlap": partial(co.OneBitAdam, overlap=True, freeze_step=20),
    "OneBitAdam, overlap, timeout": partial(
        co.OneBitAdam, overlap=True, freeze_step=20, timeout=30
    ),
    "OneBitAdam, bfloat16": co.OneBitAdam,
    "OneBitAdam, DeepSpeed's rule": partial(co.OneBitAdam, rule="deepspeed", freeze_step=55),
    "ZeroOneAdam": partial(co.ZeroOneAdam, var_freeze_step=20, local_step_scaler=10),
    "OneBitLamb": lambda params, lr: co.OneBitLamb(params, 10 * lr),
    "OneBitDiLoCo": diloco,
    "OneBitDiLoCo, overlap, offload": partial(diloco, overlap=True, offload=True),
    "AdamW": co.AdamW,
    "Adam": co.Adam,
    "AdamScale": co.AdamScale,
    "Muon": co.Muon,
}


def build(name: str, device: torch.device) -> tuple[GPT, Any]:
    dtype = torch.bfloat16 if "bfloat16" in name else torch.float32
    model = GPT(256, WINDOW, width=64, layers=2).to(device, dtype)
    optimizer = CASES[name](model.parameters(), lr=LR)
    optimizer.attach(model)
    return model, optimizer


def train(name: str, device: torch.device, folder: Path) -> tuple[bool, str]:
    windows = torch.tensor(list(TEXT.read_bytes()), device=device).unfold(0, WINDOW + 1, 1)
    random = torch.Generator().manual_seed(dist.get_rank())
    model, optimizer = build(name, device)
    first = model.evaluate(windows[::200])
    for step in range(STEPS):
        if step == 2 * STEPS // 3:
            co.save_checkpoint(folder / name, model=model, optimizer=optimizer)
            model, optimizer = build(name, device)
            co.load_checkpoint(folder / name, model=model, optimizer=optimizer)
        model.loss(windows[torch.randint(len(windows), [BATCH], generator=random)]).backward()
        optimizer.step(max_grad_norm=1)
        optimizer.zero_grad()
    optimizer.synchronize()
    last, stats = model.evaluate(windows[::200]), optimizer.stats()
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().float()
    own, other = optimizer.group.stack(weights)
    wrong = {
        "it has not learnt": not last < first - LEAST_GAIN,
        "the replicas have differed": not torch.equal(own, other) or stats["repairs"],
        "it has lost steps": stats["step"] != STEPS,
        "it ran on other kernels": (stats["kernel"] == "cuda") != (device.type == "cuda"),
    }
    problems = [problem for problem, found in wrong.items() if found]
    figures = f"loss {first:.2f} to {last:.2f}, {stats['kernel']} kernels, {stats['phase']}"
    return not problems, "; ".join([figures, *problems])


def stall(device: torch.device) -> tuple[bool, str]:
    """Rank 1 stops stepping. No collective works after that."""
    model = GPT(256, WINDOW, width=64, layers=1).to(device)
    optimizer = co.OneBitAdam(model.parameters(), timeout=TIMEOUT, overlap=True)
    if dist.get_rank():
        time.sleep(3 * TIMEOUT)
        return True, ""
    model.loss(torch.zeros(1, WINDOW, dtype=torch.long, device=device)).backward()
    start = time.monotonic()
    try:
        optimizer.step()
    except LostRankError:
        waited = time.monotonic() - start
        return waited < 2.5 * TIMEOUT, f"an error after {waited:.1f} s, with timeout={TIMEOUT}"
    return False, "no error"


def passes(name: str, work: Callable[[], tuple[bool, str]]) -> bool:
    faulthandler.dump_traceback_later(40)  # so that the log shows where it hangs
    try:
        passed, remark = work()
    except Exception:
        passed, remark = False, traceback.format_exc()
    if not (passed and dist.get_rank()):
        print(f"{'passed' if passed else 'FAILED'}  {name}: {remark}", flush=True)
    return passed


def join(rank: int, backend: str, store: Path) -> None:
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=30), RANKS, rank)


def _rank(rank: int, kind: str, backend: str, folder: Path) -> None:
    device = torch.device(kind)
    if kind == "cuda":
        torch.cuda.set_device(device := torch.device(kind, rank % torch.cuda.device_count()))
        if torch.cuda.device_count() < RANKS:  # NCCL lets only ranks of two hosts share a GPU
            os.environ.update(
                NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket"
            )
    join(rank, backend, folder / "first")
    results = [passes(name, partial(train, name, device, folder)) for name in CASES]
    dist.destroy_process_group()  # which must end our communicators too, and not hang
    join(rank, backend, folder / "second")
    results.append(passes("A stalled rank", partial(stall, device)))
    (folder / f"{rank}.passed").write_text("yes" * all(results))
    os._exit(0)  # an orderly exit would wait for the other rank


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("backend", choices=["gloo", "nccl"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        start_processes(_rank, (args.device, args.backend, Path(folder)), RANKS)
        sys.exit(not all(Path(folder, f"{rank}.passed").read_text() for rank in range(RANKS)))


if __name__ == "__main__":
    main()
