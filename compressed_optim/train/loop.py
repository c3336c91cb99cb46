"""What each rank does."""

import hashlib
import time
import warnings
from collections.abc import Iterator

import torch
import torch.distributed as dist

from compressed_optim.comm.torch_distributed import TorchTransport
from compressed_optim.comm.transport import gather_json
from compressed_optim.config.building import build
from compressed_optim.config.loading import Config
from compressed_optim.notices import Notice
from compressed_optim.train.job import CONTEXT, LAYERS, MODEL_FILE, WIDTH, Job
from compressed_optim.train.model import GPT
from compressed_optim.train.report import Record, Report

VALIDATE_EVERY = 100
VALIDATION_WINDOWS = 512


def run(job: Job) -> None:
    report = Report(job) if dist.get_rank() == 0 else None
    shape = {"vocabulary": len(job.corpus.vocabulary), "context": CONTEXT}
    shape |= {"width": WIDTH, "layers": LAYERS}
    for number, config in enumerate(job.configs):
        model = GPT(**shape, seed=job.seed)
        if report:
            report.begin(config.optimizer)
        for record in _train(model, config, job):
            if report:
                report.add(record)
        _require_identical_replicas(model)
        if report:
            saved = {"model": model.state_dict(), "shape": shape, "tokens": job.corpus.vocabulary}
            torch.save(saved, job.out / (MODEL_FILE if number == 0 else "model-adamw.pt"))
    if report:
        report.finish(parameters=sum(p.numel() for p in model.parameters()))


def _train(model: GPT, config: Config, job: Job) -> Iterator[Record]:
    with warnings.catch_warnings(action="ignore", category=Notice):  # preparing the job gave them
        optimizer, scheduler = build(model.parameters(), config, None)
    rank, ranks = dist.get_rank(), job.world_size
    random = torch.Generator().manual_seed(job.seed)
    count = min(VALIDATION_WINDOWS, len(job.corpus.held_out) // CONTEXT)
    validation = job.corpus.validation(max(count, ranks))[rank::ranks]
    start = time.perf_counter()
    for step in range(1, job.steps + 1):
        lr, loss = float(optimizer.param_groups[0]["lr"]), 0.0
        # All ranks draw the whole batch, so that it does not depend on how it is shared out.
        batch = job.corpus.batch(job.micro_batch_size * job.accumulation_steps * ranks, random)
        for windows in batch.chunk(ranks)[rank].chunk(job.accumulation_steps):
            part = model.loss(windows) / job.accumulation_steps
            part.backward()
            loss += part.item()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
        record = {"optimizer": config.optimizer, **optimizer.stats(), "step": step, "lr": lr}
        record["loss"] = _mean(loss, 1)
        if step % VALIDATE_EVERY == 0 or step == job.steps:
            record["validation_loss"] = _mean(model.evaluate(validation), len(validation))
        yield record | {"seconds": time.perf_counter() - start}


def _mean(value: float, weight: int) -> float:
    total = torch.tensor([value * weight, weight], dtype=torch.float64)
    dist.all_reduce(total)
    return float(total[0] / total[1])


def _require_identical_replicas(model: GPT) -> None:
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    digest = hashlib.sha256(weights.numpy().tobytes()).hexdigest()
    digests = gather_json(TorchTransport(None, weights.device), digest, weights.device)
    if differing := [rank for rank, other in enumerate(digests) if other != digests[0]]:
        raise RuntimeError(f"the weights on ranks {differing} differ from rank 0's")
