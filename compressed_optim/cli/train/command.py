"""``compressed-optim train``, as a task for ranks."""

import os
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from compressed_optim.checkpoints.ranks import Ranks
from compressed_optim.cli.launch.rank import TERMINATED, USAGE_ERROR, complain
from compressed_optim.cli.launch.task import LaunchOptions, World
from compressed_optim.cli.train import folder, loop
from compressed_optim.cli.train.job import TEXT, Job
from compressed_optim.cli.train.learner import ResumeError
from compressed_optim.comm.hosts import hierarchy
from compressed_optim.config.constructors import options
from compressed_optim.config.remarks import announce, remarks
from compressed_optim.warnings import warn


@dataclass
class Training:
    job: Job
    device: str
    given_out: Path | None  # the default holds the time, which differs between ranks

    @property
    def options(self) -> LaunchOptions:
        params = self.job.config.params.arguments()
        backend = params.get("comm_backend_name", "auto")
        return LaunchOptions(
            self.device, backend, params.get("cuda_aware", False), self.job.timeout
        )

    def facts(self) -> dict[str, object]:
        settings = self.job.shared_settings()
        return {
            "--model": settings["--model"],
            "--tensorboard": self.job.tensorboard,
            "--wandb": self.job.wandb,
            "--compare": self.job.baseline is not None,
            "--resume": self.job.resume,
            "--save-every": self.job.save_every,
            "--out": str(self.given_out or "the default"),
            "their text (copy it to every host, and name it with --data)": settings.get(TEXT),
            **settings,
        }

    def check(self, world: World) -> None:
        if wanted := options(self.job.config).values.get("hierarchical"):
            hierarchy(world.transport, wanted, world.device)  # for its errors and its warnings

    def begin(self, world: World) -> None:
        job, ranks, memo = self.job, Ranks(world.group(self.job.timeout)), _memo()
        # Only what earlier ranks of this launch began: a restart is no licence for another's run.
        begun = os.fsdecode(memo.read_bytes()) if memo and memo.exists() else None
        if begun := next(filter(None, ranks.gather(begun)), None):
            job = replace(job, out=Path(begun), resume=True)
        elif job.resume and self.given_out is None:
            job = replace(job, out=folder.newest(ranks))
        out = Path(ranks.gather(os.fspath(job.out))[0])
        self.job = job = folder.claim(replace(job, out=out), ranks)
        with suppress(OSError):
            if memo and not memo.exists():
                memo.write_bytes(os.fsencode(out))
        _describe_data(job, ranks)
        notes = remarks(job.config, job.steps)
        if len(job.config.precisions()) > 1:
            notes.append(f"The trainer uses {job.precision}.")
        announce(job.config, notes)
        if not job.plot:
            warn("There will be no plot: it needs matplotlib (pip install matplotlib).")

    def run(self, world: World) -> int:
        signals: list[int] = []
        signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
        try:
            return 0 if loop.run(self.job, world, lambda: bool(signals)) else TERMINATED
        except ResumeError as error:
            if world.transport.rank == 0:
                complain(error)
            return USAGE_ERROR


def _describe_data(job: Job, ranks: Ranks) -> None:
    sites: dict[str, tuple[int, str]] = {}
    for rank, (checksum, summary) in enumerate(
        ranks.gather([job.corpus.checksum, job.corpus.summary])
    ):
        sites.setdefault(checksum, (rank, summary))
    for rank, summary in sites.values() if ranks.rank == 0 else []:
        heading = f"The host of rank {rank} has its own data.\n" if len(sites) > 1 else ""
        print(heading + summary, file=sys.stderr, flush=True)


def _memo() -> Path | None:
    """A file that outlives the ranks that torchrun restarts, in this host's folder of its logs."""
    errors = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    return errors.parents[2] / f"compressed-optim-{errors.parent.name}" if errors.name else None
