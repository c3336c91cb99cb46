"""``compressed-optim train``, as a task for ranks."""

import os
import signal
from dataclasses import dataclass, replace
from pathlib import Path

from compressed_optim.cli.launch.rank import TERMINATED, USAGE_ERROR, complain
from compressed_optim.cli.launch.task import LaunchOptions, World
from compressed_optim.cli.train import folder, loop
from compressed_optim.cli.train.job import Job
from compressed_optim.cli.train.learner import ResumeError
from compressed_optim.comm.hosts import hierarchy
from compressed_optim.config.constructors import options
from compressed_optim.config.remarks import announce, remarks
from compressed_optim.warnings import warn

_REMEMBERED = "folder"


@dataclass
class Training:
    job: Job
    device: str
    given_out: Path | None  # the default holds the time, which differs between ranks

    @property
    def options(self) -> LaunchOptions:
        params = self.job.config.params.arguments()
        backend = params.get("comm_backend_name", "auto")
        return LaunchOptions(self.device, backend, params.get("cuda_aware", False))

    def facts(self) -> dict[str, object]:
        settings = self.job.settings()
        return {
            "--model": settings["--model"],  # before the text, which its tokenizer changes
            "--tensorboard": self.job.tensorboard,
            "--compare": self.job.baseline is not None,
            "--resume": self.job.resume,
            "--save-every": self.job.save_every,
            "--out": str(self.given_out or "the default"),
            "their text (copy it to every host, and name it with --data)": self.job.corpus.digest(),
            **settings,
        }

    def check(self, world: World) -> None:
        if wanted := options(self.job.config).values.get("hierarchical"):
            hierarchy(world.transport, wanted, world.device)  # for its errors and its warnings
        # Only what earlier ranks of this launch began: a restart is no licence for another's run.
        if world.restart_store and world.restart_store.check([_REMEMBERED]):
            self.given_out = Path(os.fsdecode(world.restart_store.get(_REMEMBERED)))
            self.job = replace(self.job, out=self.given_out, resume=True)

    def begin(self) -> None:
        if self.job.resume and self.given_out is None:
            self.job = replace(self.job, out=folder.newest())
        self.job = job = folder.claim(self.job)
        notes = remarks(job.config, job.steps)
        if len(job.config.precisions()) > 1:
            notes.append(f"The trainer uses {job.precision}.")
        announce(job.config, notes)
        if not job.plot:
            warn("There will be no plot: it needs matplotlib (pip install matplotlib).")

    def run(self, world: World) -> int:
        signals: list[int] = []
        signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
        job = self.job  # under a launcher, only rank 0 has looked into the folder
        own = os.fspath(job.out), job.batch_size, job.micro_batch_size, job.resume
        out, total, micro, resume = world.group().gather(own)[0]
        job = replace(job, out=Path(out), batch_size=total, micro_batch_size=micro, resume=resume)
        if world.restart_store and world.transport.rank == 0:
            world.restart_store.set(_REMEMBERED, os.fsencode(out))  # type: ignore[arg-type]
        try:
            return 0 if loop.run(job, world, lambda: bool(signals)) else TERMINATED
        except ResumeError as error:
            if world.transport.rank == 0:
                complain(error)
            return USAGE_ERROR
