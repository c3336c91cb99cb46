"""A model, and all that trains it: one rank's part of a step, and saving and restoring."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from compressed_optim.checkpoints.loading import load_checkpoint
from compressed_optim.checkpoints.saving import save_checkpoint
from compressed_optim.cli.launch.task import World
from compressed_optim.cli.train.corpus import targets
from compressed_optim.cli.train.job import Job
from compressed_optim.cli.train.model import GPT
from compressed_optim.cli.train.report import Record
from compressed_optim.comm.group import Group
from compressed_optim.config.constructors import build
from compressed_optim.config.loading import DATA_TYPES, Config
from compressed_optim.optimizers.scaler import GradScaler
from compressed_optim.warnings import CompressedOptimWarning

if TYPE_CHECKING:
    from compressed_optim.cli.train.pretrained import CausalLM
    from compressed_optim.integrations.torchft import Membership


class ResumeError(ValueError):
    """Raised on every rank: the checkpoint cannot be used, or the run cannot be joined."""


class Learner:
    def __init__(self, model: "GPT | CausalLM", config: Config, job: Job, world: World) -> None:
        self.model, self._job, self._world = model, job, world
        group = world.group(job.timeout)  # which limits the waits of checkpoints, as well as steps
        self.trained: nn.Module = model
        if job.pretrained and job.pretrained.lora:  # frozen weights are neither saved nor sent
            named = model.named_parameters()
            adapter = [(name.replace(".", "/"), p) for name, p in named if p.requires_grad]
            self.trained = nn.ParameterDict(adapter)
        # The job has given the warnings already.
        with warnings.catch_warnings(action="ignore", category=CompressedOptimWarning):
            self.optimizer, self._scheduler = build(self.trained.parameters(), config, group)
        self._fp16 = config.document.fp16
        self._scaler = GradScaler(
            world.device.type, enabled=job.precision == "fp16", **self._fp16.scaler_arguments()
        )
        self._random = torch.Generator().manual_seed(job.seed)
        self._drawn = 0  # batches
        self._hosts: Group | Membership = group
        if job.lighthouse:
            from compressed_optim.integrations import torchft  # it is an extra

            shared = job.shared_settings().items()
            settings = {k: v for k, v in shared if k not in ("--model", "timeout")}
            parts: dict[str, Any] = self._parts() | {"scheduler": self._scheduler}
            settings["the batch size"] = job.batch_size
            self._hosts = torchft.Membership(job.lighthouse, settings=settings, **parts)

    def steps(self) -> Iterator[int]:
        """The numbers of those that are left. A host that catches up with others skips some."""
        if isinstance(self._hosts, Group):
            yield from range(self._drawn + 1, self._job.steps + 1)
            return
        try:
            yield from (taken + 1 for taken in self._hosts.steps(self._job.steps))
        except (OSError, ValueError) as error:
            raise ResumeError(str(error)) from None

    def step(self, number: int) -> Record:
        """Train on the next batch. The record's loss is this rank's: their mean is the batch's."""
        job, world, optimizer, scaler = self._job, self._world, self.optimizer, self._scaler
        record = {"lr": float(optimizer.param_groups[0]["lr"]), "loss": 0.0}
        if scaler.is_enabled():
            record["loss_scale"] = scaler.get_scale()
        # All ranks draw the whole batch, so that it does not depend on the number of ranks.
        for _ in range(self._drawn, number):
            batch = job.corpus.batch(job.batch_size, self._random)
        self._drawn, shares = number, min(self._hosts.world_size, job.batch_size)
        own = torch.arange(job.batch_size).tensor_split(shares)[self._hosts.rank % shares]
        dtype = DATA_TYPES[job.precision]
        for rows in own.split(job.micro_batch_size):
            windows = batch[rows].to(world.device)
            # Dropout depends on the place in the run alone, so it has no state to save or to share.
            place = np.random.SeedSequence(job.seed, spawn_key=(number, int(rows[0])))
            torch.manual_seed(int(place.generate_state(1)[0]))
            with torch.autocast(world.device.type, dtype, enabled=job.precision != "fp32"):
                loss = self.model.loss(windows)
            loss = loss / (targets(batch) / (shares * targets(batch[rows])))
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
        self._drawn = record["step"]
        # Hyperparameters come from the config, which may have changed, not from the checkpoint.
        for group, configured in zip(optimizer.param_groups, groups, strict=True):
            group.update(configured)
        if scheduler:
            scheduler.load_state_dict(schedule | {"last_epoch": optimizer.stats()["step"]})
        return record

    def _parts(self) -> dict[str, Any]:
        return {"model": self.trained, "optimizer": self.optimizer, "scaler": self._scaler}
