"""``compressed-optim train``, as a task for ranks."""

from dataclasses import dataclass
from pathlib import Path

from compressed_optim.comm.hosts import two_levels
from compressed_optim.config.constructors import options
from compressed_optim.launch.task import Wishes, World
from compressed_optim.train import loop
from compressed_optim.train.job import Job, begin


@dataclass(frozen=True)
class Training:
    job: Job
    device: str
    given_out: Path | None  # the default holds the time, which differs between ranks

    @property
    def wishes(self) -> Wishes:
        params = self.job.config.params.arguments()
        backend = params.get("comm_backend_name", "auto")
        return Wishes(self.device, backend, params.get("cuda_aware", False))

    def facts(self) -> dict[str, object]:
        config = self.job.config
        scheduler = config.document.scheduler
        return {
            "--steps": self.job.steps,
            "--seed": self.job.seed,
            "--compare": self.job.baseline is not None,
            "--out": str(self.given_out or "the default"),
            "their text (copy it to every host, and name it with --data)": self.job.corpus.digest(),
            "the optimizer": config.optimizer,
            **config.params.arguments(),
            "the scheduler": scheduler and {"type": scheduler.type, **scheduler.params.arguments()},
            "communication_data_type": config.document.communication_data_type,
            "the micro-batch size": self.job.micro_batch_size,
            "gradient_accumulation_steps": self.job.accumulation_steps,
        }

    def check(self, world: World) -> None:
        if wanted := options(self.job.config).values.get("hierarchical"):
            two_levels(world.transport, wanted, world.device)  # for its errors and its notices

    def begin(self) -> None:
        begin(self.job)

    def run(self, world: World) -> int:
        loop.run(self.job, world)
        return 0
