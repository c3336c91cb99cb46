"""One entrant trains one model, on real Gloo ranks."""

import copy
import itertools
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypedDict

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.losses import models
from benchmarks.losses.field import COMMON, field
from benchmarks.losses.models import TASKS, Batch
from benchmarks.traffic import bytes_on_sockets

FLOOR = 0.1  # of the peak rate
EXTRA = 0.25  # of the scheduled steps: the most that a run adds, at the floor, to reach its target
HOPELESS = 1.1  # a run whose loss is this many times the target adds none
EVALUATIONS = 10  # in the scheduled steps; extra ones have them twice as often


@dataclass(frozen=True)
class Trial:
    model: str
    entrant: str
    lr: float
    seed: int = 0
    target: float = math.inf

    def settings(self) -> dict[str, Any]:
        task = TASKS[self.model]
        sizes = {"steps": task.steps, "batch": task.batch, "held out": task.held_out}
        return asdict(self) | sizes | COMMON | field(task.steps)[self.entrant].options


class Curve(TypedDict):
    parameters: int
    losses: list[tuple[int, float]]  # held-out, after so many steps; infinite if it diverged
    sent: list[int]  # by step: bytes at the busier rank's sockets
    like: list[str]  # by step: the race's entrant that takes such steps


def rate(step: int, steps: int) -> float:
    """Of the peak, in a step that counts from 1: a rise, a cosine, and then the floor."""
    cosine = (1 + math.cos(math.pi * min(step / steps, 1))) / 2
    return min(10 * step / steps, FLOOR + (1 - FLOOR) * cosine)


def train(trial: Trial, images: Path) -> Curve:
    """Every rank calls it, and gets the same result."""
    task, rank, ranks = TASKS[trial.model], dist.get_rank(), dist.get_world_size()
    data = (
        models.fashion_mnist(images, task.held_out) if task.images else models.text(task.held_out)
    )
    network = task.network(trial.seed)
    judge = copy.deepcopy(network).eval()
    entrant = field(task.steps)[trial.entrant]
    trainer = entrant.build(trial.entrant, network, **entrant.options)
    random = torch.Generator().manual_seed(trial.seed)
    losses, sent, like = [], [], []
    before = bytes_on_sockets()
    for step in itertools.count(1):
        for group in trainer.optimizer.param_groups:
            group["lr"] = trial.lr * rate(step, task.steps)
        chosen = torch.randint(len(data.train[0]), (ranks, task.batch), generator=random)[rank]
        network.zero_grad()
        models.loss(trainer.network, *(part[chosen] for part in data.train)).backward()
        like.append(trainer.step(step))
        due = step % (task.steps // EVALUATIONS // (1 if step < task.steps else 2)) == 0
        if due:
            trainer.settle()
            dist.barrier()  # so that all has been delivered
        sent.append(bytes_on_sockets() - before)
        before += sent[-1]
        if due:
            losses.append((step, _evaluate(judge, network, data.held_out)))
            if finished(losses, task.steps, trial.target):
                break
            before = bytes_on_sockets()
    most = torch.tensor(sent)
    totals = [torch.empty_like(most) for _ in range(ranks)]
    dist.all_gather(totals, most)
    size = sum(p.numel() for p in network.parameters())
    return Curve(parameters=size, losses=losses, sent=max(totals, key=sum).tolist(), like=like)


def finished(losses: list[tuple[int, float]], steps: int, target: float) -> bool:
    step, latest = losses[-1]
    if step < steps:
        return math.isinf(latest)
    reached = any(loss <= target for _, loss in losses)
    return reached or latest > HOPELESS * target or step >= steps * (1 + EXTRA)


@torch.no_grad()
def _evaluate(judge: nn.Module, network: nn.Module, held_out: Batch) -> float:
    """The loss of the mean of the replicas, which differ after local steps and in batch norms."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    judge.load_state_dict(network.state_dict())
    for tensor in judge.state_dict().values():
        if tensor.is_floating_point():
            dist.all_reduce(tensor.div_(ranks))
    batches = zip(*(part[rank::ranks].split(128) for part in held_out), strict=True)
    total = torch.stack([models.loss(judge, *batch) * len(batch[0]) for batch in batches]).sum()
    dist.all_reduce(total)
    return float(total) / len(held_out[0]) if total.isfinite() else math.inf
