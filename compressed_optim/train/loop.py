"""What each rank does."""

import hashlib
import time
import warnings
from collections.abc import Iterator

import torch

from compressed_optim.comm.transport import gather_json
from compressed_optim.config.constructors import build
from compressed_optim.config.loading import Config
from compressed_optim.launch.task import World
from compressed_optim.notices import Notice
from compressed_optim.train.job import CONTEXT, LAYERS, MODEL_FILE, WIDTH, Job
from compressed_optim.train.model import GPT
from compressed_optim.train.report import Record, Report

VALIDATE_EVERY = 100
VALIDATION_WINDOWS = 512


def run(job: Job, world: World) -> None:
    report = Report(job) if world.transport.rank == 0 else None
    shape = {"vocabulary": len(job.corpus.vocabulary), "context": CONTEXT}
    shape |= {"width": WIDTH, "layers": LAYERS}
    runs = {MODEL_FILE: (job.config.optimizer, job.config)}
    if job.baseline:
        runs[f"model-{job.baseline[0].lower()}.pt"] = job.baseline
    for file, (name, config) in runs.items():
        model = GPT(**shape, seed=job.seed).to(world.device)
        if report:
            report.begin(name)
        for record in _train(model, config, job, world):
            if report:
                report.add({"optimizer": name, **record})
        _require_identical_replicas(model.cpu(), world)  # and the file loads without a GPU
        if report:
            saved = {"model": model.state_dict(), "shape": shape, "tokens": job.corpus.vocabulary}
            torch.save(saved, job.out / file)
    if report:
        report.finish(sum(p.numel() for p in model.parameters()), world)


def _train(model: GPT, config: Config, job: Job, world: World) -> Iterator[Record]:
    with warnings.catch_warnings(action="ignore", category=Notice):  # preparing the job gave them
        optimizer, scheduler = build(model.parameters(), config, world.transport)
    rank, ranks = world.transport.rank, job.world_size
    random = torch.Generator().manual_seed(job.seed)
    count = min(VALIDATION_WINDOWS, len(job.corpus.held_out) // CONTEXT)
    validation = job.corpus.validation(max(count, ranks))[rank::ranks].to(world.device)
    start = time.perf_counter()
    for step in range(1, job.steps + 1):
        lr, loss = float(optimizer.param_groups[0]["lr"]), 0.0
        # All ranks draw the whole batch, so that it does not depend on how it is shared out.
        batch = job.corpus.batch(job.micro_batch_size * job.accumulation_steps * ranks, random)
        for windows in batch.chunk(ranks)[rank].to(world.device).chunk(job.accumulation_steps):
            part = model.loss(windows) / job.accumulation_steps
            part.backward()
            loss += part.item()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
        record = {**optimizer.stats(), "step": step, "lr": lr, "loss": _mean(loss, 1, world)}
        if step % VALIDATE_EVERY == 0 or step == job.steps:
            optimizer.synchronize()  # at the last step, also for comparing and saving the replicas
            record["bytes_sent"] = optimizer.stats()["bytes_sent"]
            record["validation_loss"] = _mean(model.evaluate(validation), len(validation), world)
        yield record | {"seconds": time.perf_counter() - start}


def _mean(value: float, weight: int, world: World) -> float:
    own = torch.tensor([value * weight, weight], dtype=torch.float64, device=world.device)
    everyone = own.new_empty(world.transport.world_size, 2)
    world.transport.all_gather(everyone, own).wait()
    total = everyone.cpu().sum(dim=0)
    return float(total[0] / total[1])


def _require_identical_replicas(model: GPT, world: World) -> None:
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    digest = hashlib.sha256(weights.numpy().tobytes()).hexdigest()
    digests = gather_json(world.transport, digest, world.device)
    if differing := [rank for rank, other in enumerate(digests) if other != digests[0]]:
        raise RuntimeError(f"the weights on ranks {differing} differ from rank 0's")
