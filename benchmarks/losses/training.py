"""One entrant trains one model, on real Gloo ranks, with the clock and the sockets counted."""

import copy
import gc
import math
import os
import statistics
import time
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.losses import models
from benchmarks.losses.field import COMMON, field, rules_digest
from benchmarks.losses.models import TASKS, Batch
from benchmarks.network import SCRATCH
from benchmarks.traffic import bytes_on_sockets

FLOOR = 0.1  # of the peak learning rate
EXTRA = 0.25  # of the scheduled steps: the most that a run adds, at the floor, to reach its target
HOPELESS = 1.1  # a run whose loss is this many times the target adds none
TIMED_PASSES = 40


@dataclass(frozen=True)
class Trial:
    model: str
    entrant: str
    lr: float
    steps: int
    ranks: int
    seed: int = 0
    link: str | None = None  # in the race; without one, only the final loss is evaluated
    target: float = math.inf

    def settings(self) -> dict[str, Any]:
        task = TASKS[self.model]
        fixed: dict[str, Any] = {"batch": task.batch, "held out": task.held_out}
        fixed |= {"rules": rules_digest(self.entrant)}
        return asdict(self) | fixed | COMMON | field(self.steps)[self.entrant].options


class Point(TypedDict):
    step: int
    loss: float  # held-out; infinite if the run diverged
    seconds: float  # so far, on the slowest rank
    sent: int  # bytes so far, at the busiest rank's sockets
    alone: NotRequired[float]  # the seconds so far of the passes, and of any inner optimizer


class Curve(TypedDict):
    parameters: int
    step_time: float | None  # in the race: the seconds of a forward and a backward pass alone
    points: list[Point]


def rate(step: int, steps: int) -> float:
    """Of the peak, in a step that counts from 1: a rise, a cosine, and then the floor."""
    cosine = (1 + math.cos(math.pi * min(step / steps, 1))) / 2
    return min(10 * step / steps, FLOOR + (1 - FLOOR) * cosine)


def evaluations(steps: int) -> list[int]:
    """The steps after which the race evaluates: each tenth, and from 70% on each fortieth."""
    fortieths = [*range(4, 28, 4), *range(28, int(40 * (1 + EXTRA)) + 1)]
    return sorted({math.ceil(steps * part / 40) for part in fortieths})


class Limit(NamedTuple):
    """What ends a run early, if it is short of its target."""

    seconds: float = math.inf
    seconds_per_byte: float = 0.0  # that the link on which it is modelled would add

    def is_past(self, point: Point) -> bool:
        return point["seconds"] + self.seconds_per_byte * point["sent"] > self.seconds


NO_LIMIT = Limit()


def finished(points: list[Point], trial: Trial, limit: Limit = NO_LIMIT) -> bool:
    last, reached = points[-1], any(point["loss"] <= trial.target for point in points)
    if math.isinf(last["loss"]) or (limit.is_past(last) and not reached):
        return True
    hopeless = last["loss"] > HOPELESS * trial.target
    spent = last["step"] >= trial.steps * (1 + EXTRA)
    return last["step"] >= trial.steps and (reached or hopeless or spent)


def at_step(points: list[Point], step: int) -> Point | None:
    return next((point for point in points if point["step"] == step), None)


def train(trial: Trial, images: Path = models.IMAGES, limit: Limit = NO_LIMIT) -> Curve:
    """Every rank calls it, and gets the same result."""
    task, entrant = TASKS[trial.model], field(trial.steps)[trial.entrant]
    data = models.data_of(task, images)
    network = task.network(trial.seed)
    judge = copy.deepcopy(network).eval()
    step_time = _step_time(network, _batches(data.train, trial), trial) if trial.link else None
    due = evaluations(trial.steps) if trial.link else [trial.steps]
    points: list[Point] = []
    gc.collect()  # an earlier run's sockets must not close while this one's are counted

    meter = Meter()
    trainer = entrant.build(network, lr=trial.lr, **entrant.options)
    alone = _Stopwatch()
    if inner := getattr(trainer.optimizer, "inner", None):
        inner.register_step_pre_hook(alone.start)
        inner.register_step_post_hook(alone.stop)
    for step, batch in enumerate(_batches(data.train, trial), start=1):
        for group in trainer.optimizer.param_groups:
            group["lr"] = trial.lr * rate(step, trial.steps)
        alone.start()
        models.loss(trainer.network, *batch).backward()
        alone.stop()
        trainer.step()
        trainer.optimizer.zero_grad()
        if step == trial.steps:
            trainer.synchronize()
        if step in due:
            trainer.wait()
            seconds, sent = meter.stop()
            loss = _evaluate(judge, network, data.held_out)
            points.append(Point(step=step, loss=loss, seconds=seconds, sent=sent))
            if inner:
                points[-1]["alone"] = max(gather(alone.seconds))
            if finished(points, trial, limit):
                break
            meter.start()
    size = sum(p.numel() for p in network.parameters())
    return Curve(parameters=size, step_time=step_time, points=points)


class _Stopwatch:
    seconds = 0.0

    def start(self, *_: object) -> None:
        self.seconds -= time.perf_counter()

    def stop(self, *_: object) -> None:
        self.seconds += time.perf_counter()


class Meter:
    """Adds up seconds and bytes while it runs, as it does at first. Every rank makes each call."""

    def __init__(self) -> None:
        self.seconds, self.sent = 0.0, 0
        self.start()

    def start(self) -> None:
        dist.barrier()
        self.sent -= bytes_on_sockets()
        self.seconds -= time.perf_counter()

    def stop(self) -> tuple[float, int]:
        """Returns the totals of the slowest and of the busiest rank."""
        dist.barrier()  # so that all has been delivered
        self.seconds += time.perf_counter()
        self.sent += bytes_on_sockets()
        return max(gather(self.seconds)), max(gather(self.sent))


def gather(own: object) -> list[Any]:
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, own)
    return everyones


def _batches(examples: Batch, trial: Trial) -> Iterator[Batch]:
    """This rank's part of global batches, which are the same on any number of ranks."""
    (inputs, labels), random = examples, torch.Generator().manual_seed(trial.seed)
    task = TASKS[trial.model]
    each = len(inputs) // task.texts
    starts = torch.arange(task.batch) * task.texts // task.batch * each
    while True:
        chosen = torch.randint(each, (task.batch,), generator=random) + starts
        own = chosen.chunk(trial.ranks)[dist.get_rank()]
        yield inputs[own], labels[own]


def _step_time(network: nn.Module, batches: Iterator[Batch], trial: Trial) -> float:
    """As a user would measure it for a plan: on a copy, with no wrapper and no communication."""
    network, times = copy.deepcopy(network), []
    optimizer = torch.optim.AdamW(network.parameters())  # the first one imports for seconds
    dist.barrier()
    for _ in range(min(TIMED_PASSES, trial.steps)):
        batch, start = next(batches), time.perf_counter()
        models.loss(network, *batch).backward()
        times.append(time.perf_counter() - start)
        optimizer.zero_grad()
    return float(max(gather(statistics.median(times))))


def _average(tensors: list[torch.Tensor]) -> None:
    """Simulated hosts use their common disk, because their link can take minutes for this."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if not (folder := os.environ.get(SCRATCH)):
        for tensor in tensors:
            dist.all_reduce(tensor.div_(ranks))
        return
    torch.save(tensors, Path(folder, f"{rank}.pt"))
    dist.barrier()
    everyones = [torch.load(Path(folder, f"{each}.pt")) for each in range(ranks)]
    for tensor, *parts in zip(tensors, *everyones, strict=True):
        tensor.copy_(torch.stack(parts).mean(dim=0))


@torch.no_grad()
def _evaluate(judge: nn.Module, network: nn.Module, held_out: Batch) -> float:
    """The loss of the mean of the replicas, which differ after local steps and in batch norms."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    own, copies = ([*each.parameters(), *each.buffers()] for each in (network, judge))
    checksums = gather([zlib.crc32(tensor.detach().numpy().data) for tensor in own])
    differing = [n for n, sums in enumerate(zip(*checksums, strict=True)) if len(set(sums)) > 1]
    torch._foreach_copy_(copies, own)
    _average([copies[number] for number in differing])
    batches = zip(*(part[rank::ranks].split(128) for part in held_out), strict=True)
    total = torch.stack([models.loss(judge, *batch) * len(batch[0]) for batch in batches]).sum()
    dist.all_reduce(total)
    return float(total) / len(held_out[0]) if total.isfinite() else math.inf
