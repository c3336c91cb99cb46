"""A model, and all that trains it: one rank's part of a step, and saving and restoring."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from compressed_optim.checkpoints.loading import load_checkpoint
from compressed_optim.checkpoints.saving import save_checkpoint
from compressed_optim.cli.launch.task import World
from compressed_optim.cli.train.job import Job
from compressed_optim.cli.train.model import GPT
from compressed_optim.cli.train.report import Record
from compressed_optim.config.constructors import build
from compressed_optim.config.loading import DATA_TYPES, Config
from compressed_optim.optimizers.scaler import GradScaler
from compressed_optim.warnings import CompressedOptimWarning

if TYPE_CHECKING:
    from compressed_optim.cli.train.pretrained import CausalLM


class ResumeError(ValueError):
    """Raised on every rank: the checkpoint cannot be used."""


class Learner:
    def __init__(self, model: "GPT | CausalLM", config: Config, job: Job, world: World) -> None:
        self.model, self._job, self._world = model, job, world
        group = world.group(job.timeout)  # which limits the waits of checkpoints, as well as steps
        # The job has given the warnings already.
        with warnings.catch_warnings(action="ignore", category=CompressedOptimWarning):
            self.optimizer, self._scheduler = build(model.parameters(), config, group)
        self._fp16 = config.document.fp16
        self._scaler = GradScaler(
            world.device.type, enabled=job.precision == "fp16", **self._fp16.scaler_arguments()
        )
        self._random = torch.Generator().manual_seed(job.seed)

    def step(self, number: int) -> Record:
        """Train on the next batch. The record's loss is this rank's: their mean is the batch's."""
        job, world, optimizer, scaler = self._job, self._world, self.optimizer, self._scaler
        record = {"lr": float(optimizer.param_groups[0]["lr"]), "loss": 0.0}
        if scaler.is_enabled():
            record["loss_scale"] = scaler.get_scale()
        # All ranks draw the whole batch, so that it does not depend on the number of ranks.
        batch = job.corpus.batch(job.batch_size, self._random)
        own = torch.arange(job.batch_size).tensor_split(job.world_size)[world.transport.rank]
        dtype = DATA_TYPES[job.precision]
        for rows in own.split(job.micro_batch_size):
            windows = batch[rows].to(world.device)
            # Dropout depends on the place in the run alone, so it has no state to save or to share.
            place = np.random.SeedSequence(job.seed, spawn_key=(number, int(rows[0])))
            torch.manual_seed(int(place.generate_state(1)[0]))
            with torch.autocast(world.device.type, dtype, enabled=job.precision != "fp32"):
                loss = self.model.loss(windows)
            loss = loss / (job.batch_size / (job.world_size * len(windows)))
            scaler.scale(loss).backward()
            record["loss"] += loss.item()
        taken = optimizer.stats()["step"]
        scaler.step(optimizer)
        scaler.update(self._fp16.loss_scale or None)
        optimizer.zero_grad()
        stats = optimizer.stats()
        # Not by skipped_steps: where one rank skips a local step, learning rates must stay alike.
        if self._scheduler and stats["step"] > taken:
            self._scheduler.step()
        return stats | record

    def save(self, path: Path, record: Record) -> None:
        extra = {"record": record, "random": self._random.get_state()}
        save_checkpoint(path, extra=extra, **self._parts())

    def restore(self, path: Path) -> Record | None:
        """The record of the step that was saved, if one was."""
        optimizer, scheduler = self.optimizer, self._scheduler
        groups = [dict(group) for group in optimizer.param_groups]
        schedule = scheduler.state_dict() if scheduler else {}
        try:
            extra = load_checkpoint(path, **self._parts())
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise ResumeError(str(error)) from None
        record: Record = extra["record"]
        if record["step"] > self._job.steps:
            raise ResumeError(
                f"{path}: is at step {record['step']} already, beyond --steps {self._job.steps}"
            )
        self._random.set_state(extra["random"])
        # Hyperparameters come from the config, which may have changed, not from the checkpoint.
        for group, configured in zip(optimizer.param_groups, groups, strict=True):
            group.update(configured)
        if scheduler:
            scheduler.load_state_dict(schedule | {"last_epoch": optimizer.stats()["step"]})
        return record

    def _parts(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer, "scaler": self._scaler}
