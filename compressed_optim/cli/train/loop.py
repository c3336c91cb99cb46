"""What each rank does."""

import json
import shlex
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compressed_optim.checkpoints import store
from compressed_optim.checkpoints.ranks import Ranks
from compressed_optim.cli.launch.task import World
from compressed_optim.cli.train.corpus import targets
from compressed_optim.cli.train.folder import CHECKPOINTS
from compressed_optim.cli.train.job import LAYERS, WIDTH, Job
from compressed_optim.cli.train.learner import Learner
from compressed_optim.cli.train.model import GPT, checksum
from compressed_optim.cli.train.model_folder import saving_into
from compressed_optim.cli.train.report import Record, Report
from compressed_optim.comm.group import LostRankError
from compressed_optim.warnings import warn

VALIDATE_EVERY = 100
VALIDATION_TOKENS = 2**15


def run(job: Job, world: World, told_to_stop: Callable[[], bool] = lambda: False) -> bool:
    """Returns whether it finished. If any rank is told to stop, all do when they next meet."""
    loop = _Loop(job, world, told_to_stop)
    try:
        return loop.run()
    except LostRankError as error:
        error.step = loop.step
        error.add_note("--resume goes on from the last checkpoint.")
        raise


class _Loop:
    def __init__(self, job: Job, world: World, told_to_stop: Callable[[], bool]) -> None:
        self._job, self._world, self._told_to_stop = job, world, told_to_stop
        self._group = world.group(job.timeout)
        rank, ranks = self._group.rank, self._group.world_size
        leads = Ranks(self._group).leaders(job.out / CHECKPOINTS)[rank] == rank
        self._report = Report(job, shown=rank == 0) if leads else None
        count = min(VALIDATION_TOKENS // job.corpus.context, job.corpus.held_out_windows)
        self._validation = job.corpus.validation(max(count, ranks))[rank::ranks].to(world.device)
        self.step, self._is_saved = 0, False

    def run(self) -> bool:
        job, world = self._job, self._world
        shape = {"vocabulary": len(job.corpus.vocabulary) or job.corpus.highest + 1}
        shape |= {"context": job.corpus.context, "width": WIDTH, "layers": LAYERS}
        for path, (name, config) in job.runs().items():
            model = job.pretrained.load(job.seed) if job.pretrained else GPT(**shape, seed=job.seed)
            model.to(world.device)
            self._train(name, Learner(model, config, job, world), job.out / CHECKPOINTS / name)
            if self.step < job.steps:
                way = f"to go on, add --resume --out {shlex.quote(str(job.out))}"
                saved = f"It is saved; {way}" if self._is_saved else f"The save failed; {way}"
                self._say(f"Stopped {name} after step {self.step}. {saved}")
                return False
            self._require_identical_replicas(model.cpu())  # and the file loads without a GPU
            if self._report and isinstance(model, GPT):
                tokens = job.corpus.vocabulary
                store.write(path, {"model": model.state_dict(), "shape": shape, "tokens": tokens})
            elif self._report and not isinstance(model, GPT):
                with saving_into(path) as folder:
                    model.save(folder)
        if self._report:
            self._report.finish(list(model.parameters()), world)
        return True

    def _train(self, name: str, learner: Learner, checkpoint: Path) -> None:
        job, report = self._job, self._report
        restored = learner.restore(checkpoint) if job.resume else None
        self.step = restored["step"] if restored else 0
        start = time.perf_counter() - (restored["seconds"] if restored else 0)
        if restored:
            self._say(f"Resuming {name} after step {self.step}, from {checkpoint}")
        earlier = self._longest(report.before(name, self.step) if report else None)
        if report:
            report.begin(name, earlier)
        if restored and job.lighthouse and report:  # it has yet to meet the other hosts
            report.add(restored)
        elif restored:
            self._conclude(learner, restored, start)
        unreported: list[Record] = []
        told = False
        for self.step in learner.steps():
            record = {"optimizer": name, **learner.step(self.step), "step": self.step}
            record["seconds"] = time.perf_counter() - start
            unreported.append(record)
            told |= self._told_to_stop()
            due = job.save_every and self.step % job.save_every == 0
            if record["phase"] == "local" and not (due or self._validates() or job.lighthouse):
                continue  # so that it waits for no other rank
            *losses, stops = self._sums(*(r["loss"] for r in unreported), told)
            for each, loss in zip(unreported, losses, strict=True):
                each["loss"] = loss / self._group.world_size
                if report and each is not record:
                    report.add(each)
            unreported, stopping = [], bool(stops)
            # Before validating: the last step's extra exchange is no part of a longer run.
            if due or stopping or self.step == job.steps:
                self._save(learner, checkpoint, record)
            self._conclude(learner, record, start)
            if stopping:
                break
        else:
            self.step = job.steps
        if report:
            report.end()

    def _save(self, learner: Learner, checkpoint: Path, record: Record) -> None:
        """A disk that is full now may have room at the next one, and other hosts' have."""
        if self._report:
            self._report.sync()
        try:
            learner.save(checkpoint, record)
        except OSError as error:
            self._is_saved = False
            warn(f"After step {self.step}: {error}")
        else:
            self._is_saved = True

    def _longest(self, own: list[Record] | None) -> list[Record]:
        """The most metrics that any disk has, since some may have been empty or away."""
        counts = self._group.gather(-1 if own is None else len(own))
        if {*counts} <= {-1, max(counts)}:
            return own or []
        packed = zlib.compress(json.dumps(own).encode())
        shared = self._group.share_bytes(packed, counts.index(max(counts)))
        return list(json.loads(zlib.decompress(shared)))

    def _validates(self) -> bool:
        return self.step % VALIDATE_EVERY == 0 or self.step == self._job.steps

    def _conclude(self, learner: Learner, record: Record, start: float) -> None:
        if self._validates():
            learner.optimizer.synchronize()  # at the last step, also to compare and save replicas
            count = targets(self._validation)
            total, count = self._sums(learner.model.evaluate(self._validation) * count, count)
            record["bytes_sent"] = learner.optimizer.stats()["bytes_sent"]
            record |= {"validation_loss": total / count, "seconds": time.perf_counter() - start}
        if self._report:
            self._report.add(record)

    def _sums(self, *values: float) -> list[Any]:
        own = torch.tensor(values, dtype=torch.float64, device=self._world.device)
        return self._group.stack(own).cpu().sum(dim=0).tolist()

    def _require_identical_replicas(self, model: nn.Module) -> None:
        digests = self._group.gather(checksum(model))
        if differing := [rank for rank, other in enumerate(digests) if other != digests[0]]:
            raise RuntimeError(f"the weights on ranks {differing} differ from rank 0's")

    def _say(self, line: str) -> None:
        if self._group.rank == 0:
            print(line, file=sys.stderr, flush=True)
