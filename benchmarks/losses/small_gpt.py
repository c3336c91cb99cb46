"""A GPT of 0.36M parameters learns Python's standard library, with default options.

Ranks are threads, each with its own replica and the real optimizer and kernels.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from compressed_optim import OneBitAdam, ZeroOneAdam
from compressed_optim.cli.train.data import VOCABULARY, load_corpus
from compressed_optim.cli.train.model import GPT
from compressed_optim.comm.transports.base import Transport
from compressed_optim.comm.transports.threads import simulate

CONTEXT = 32
REGIONS = 16  # of the text, when data differs by rank
LATE_ROWS = {"late rows": VOCABULARY // 4, "half the rows late": VOCABULARY // 2}

corpus = functools.cache(lambda: load_corpus(None, CONTEXT))


@dataclass(frozen=True)
class Run:
    event: str = "none"  # what changes three eighths of the way through
    ranks: int = 1  # with one, the optimizer is torch's AdamW
    error_feedback: bool = True
    seed: int = 0
    lr: float = 4e-3  # AdamW's best for the plain run, by factors of two
    steps: int = 800
    width: int = 64
    batch: int = 32
    betas: tuple[float, float] = (0.9, 0.99)
    data: str = "mixed"  # or "by rank"; or "fixed", one batch for every step and for the final loss
    local_steps: int = 1  # with more, the optimizer is ZeroOneAdam
    overlap: bool = False
    freeze_step: int | None = None  # by default, the optimizer's

    def baseline(self) -> "Run":
        plain = replace(self, error_feedback=True, local_steps=1, overlap=False, freeze_step=None)
        return replace(plain, ranks=1)


class Gradients:
    """Every rank's own gradients, step by step.

    Replicas are identical, so the first rank to reach a step computes them all, in a warm cache.
    """

    def __init__(self, run: Run, only: int | None = None) -> None:
        """A rank that is a process of its own, or takes local steps, needs ``only`` its own."""
        self.run, self.only, self.step = run, only, -1
        self.random = torch.Generator().manual_seed(run.seed)
        self.by_rank: list[list[Tensor | None]] = []

    def give(self, model: GPT, step: int, rank: int) -> None:
        if step > self.step:
            self.step, early = step, step < self.run.steps * 3 // 8
            shards = self.batch().chunk(self.run.ranks)
            self.by_rank = [
                self.compute(model, windows, early) if self.only in (None, number) else []
                for number, windows in enumerate(shards)
            ]
        for parameter, grad in zip(model.parameters(), self.by_rank[rank], strict=True):
            parameter.grad = grad

    def batch(self) -> Tensor:
        text, count = corpus(), self.run.batch
        if self.run.data == "by rank":
            regions = (replace(text, train=part) for part in text.train.chunk(REGIONS))
            return torch.cat([region.batch(count // REGIONS, self.random) for region in regions])
        if self.run.data == "fixed":
            self.random.manual_seed(self.run.seed)
        return text.batch(count, self.random)

    def compute(self, model: GPT, windows: Tensor, early: bool) -> list[Tensor | None]:
        event = self.run.event
        if event in LATE_ROWS and early:
            seen = windows < VOCABULARY - LATE_ROWS[event]
            windows = windows.where(seen, windows - VOCABULARY // 2)
        model.zero_grad()
        for part in windows.split(8):
            scale = len(part) / len(windows) * (1000 if event == "jump" and not early else 1)
            (model.loss(part) * scale).backward()
        if early and event in ("unfrozen layer", "zero-gradient layer"):
            # LoRA's first factor starts with zeros, where a frozen layer has no gradient at all.
            model.blocks[1].zero_grad(set_to_none=event == "unfrozen layer")
        return [parameter.grad for parameter in model.parameters()]


def train(run: Run, gradients: Gradients, transport: Transport) -> GPT:
    model = GPT(VOCABULARY, CONTEXT, run.width, layers=2, seed=run.seed)
    settings: dict[str, Any] = {"lr": run.lr, "betas": run.betas, "weight_decay": 0.01}
    optimizer: torch.optim.Optimizer
    if run.ranks == 1:
        optimizer = torch.optim.AdamW(model.parameters(), **settings)
    else:
        optimizer = _compressed(run, model, settings | {"process_group": transport})
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda t: min(10 * (t + 1) / run.steps, 0.55 + 0.45 * math.cos(math.pi * t / run.steps)),
    )
    for step in range(run.steps):
        gradients.give(model, step, transport.rank)
        optimizer.step()
        schedule.step()
        if not run.error_feedback:
            for state in optimizer.state.values():
                state.get("residual", torch.empty(0)).zero_()
    if isinstance(optimizer, OneBitAdam | ZeroOneAdam):
        optimizer.synchronize()
    return model


def _compressed(run: Run, model: GPT, settings: dict[str, Any]) -> torch.optim.Optimizer:
    if run.freeze_step is not None:
        settings["freeze_step"] = run.freeze_step
    if run.overlap:
        settings["overlap"] = True
    if run.local_steps == 1:
        return OneBitAdam(model.parameters(), **settings)
    # These scenarios are about one period, so it must hold for most of the run.
    settings |= {"var_freeze_step": run.steps // 8, "local_step_scaler": 1}
    return ZeroOneAdam(model.parameters(), local_step_clipper=run.local_steps, **settings)


def final_loss(run: Run) -> float:
    shared = Gradients(run)

    def work(transport: Transport) -> GPT:
        alone = run.local_steps > 1  # replicas differ
        return train(run, Gradients(run, transport.rank) if alone else shared, transport)

    model, *replicas = simulate(run.ranks, work, timeout=600)
    for replica in replicas:
        if not all(map(torch.equal, model.parameters(), replica.parameters())):
            raise RuntimeError(f"replicas diverged in {run}")
    return model.evaluate(shared.batch() if run.data == "fixed" else corpus().validation(2048))
