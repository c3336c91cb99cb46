"""One rank of a training script that checkpoints, and that suffers the faults it is given."""

import json
import os
import signal
import sys
import threading
import time
import traceback
import warnings
import zlib
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

import compressed_optim
from compressed_optim import load_checkpoint, save_checkpoint
from compressed_optim.warnings import CompressedOptimWarning
from tests.helpers import flat

STEPS, SAVE_EVERY, WARMUP, LOCAL_FROM = 200, 10, 40, 80
INPUTS, HIDDEN, OUTPUTS, BATCH = 48, 64, 16, 384  # the batch divides among 1 to 4 ranks
NOISE = 1.0
_LOCAL = {"var_freeze_step": LOCAL_FROM, "local_step_scaler": 20, "local_step_clipper": 4}
OPTIONS = {
    "OneBitAdam": {"lr": 0.002, "freeze_step": WARMUP},
    "ZeroOneAdam": {"lr": 0.002, "freeze_step": WARMUP, **_LOCAL},
    "OneBitLamb": {"lr": 0.015, "freeze_step": WARMUP},
    "AdamW": {"lr": 0.002},
}


@dataclass(frozen=True)
class Kill:
    step: int  # at the first chance once the run has come this far
    during: str  # "step" or "save"
    rank: int  # modulo the number of ranks
    share: float  # of the time that the last such activity took


@dataclass(frozen=True)
class Leg:
    """The life of one set of processes."""

    kind: str
    transport: str
    folder: Path
    number: int
    overflows: dict  # by batch: the rank, the tensor and the value
    kill: Kill | None
    lose_steps: bool  # a fault of the script's own, for the campaign to find

    def log(self, rank):
        return self.folder / f"leg-{self.number}-rank-{rank}.jsonl"

    def __call__(self, rank, size):
        warnings.simplefilter("ignore", CompressedOptimWarning)
        with self.log(rank).open("w", buffering=1) as log:
            script = _Script(self, rank, size, log)
            try:
                script.run()
            except Exception:
                script.note(error=traceback.format_exc())
                os._exit(1)


def samples(seed, count):
    """A noisy linear map of inputs of very different sizes, which takes long to learn."""
    weights = torch.randn(INPUTS, OUTPUTS, generator=torch.Generator().manual_seed(0))
    random = torch.Generator().manual_seed(1 + seed)
    inputs = torch.randn(count, INPUTS, generator=random)
    noise = NOISE * torch.randn(count, OUTPUTS, generator=random)
    return inputs * torch.logspace(0, -1, INPUTS), inputs @ weights / INPUTS**0.5 + noise


class _Script:
    def __init__(self, leg, rank, size, log):
        self.leg, self.rank, self.size, self.file = leg, rank, size, log
        self.took = {"step": 0.005, "save": 0.02}
        self.kill = leg.kill if leg.kill and leg.kill.rank % size == rank else None

    def note(self, **event):
        self.file.write(json.dumps(event) + "\n")

    def run(self):
        leg = self.leg
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(INPUTS, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, OUTPUTS))
        optimizer = getattr(compressed_optim, leg.kind)(
            model.parameters(),
            max_grad_norm=1.0,
            comm_backend_name=leg.transport,
            on_drift="raise",
            **OPTIONS[leg.kind],
        )
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, STEPS)
        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
        batch = 0
        with suppress(FileNotFoundError):
            batch = load_checkpoint(leg.folder / "checkpoint", **parts)
            self.note(resumed=batch)
        # A script that loses steps counts a save's worth as done at each restart.
        end = STEPS - (SAVE_EVERY * leg.number if leg.lose_steps else 0)
        while (step := optimizer.stats()["step"]) < end:
            batch += 1
            self.backward(model, step, batch)
            with self.doing("step", step):
                optimizer.step()
            stats = optimizer.stats()
            self.note(batch=batch, **stats, **_weights(model))
            if stats["step"] > step:
                scheduler.step()
            if batch % SAVE_EVERY == SAVE_EVERY - 1:  # odd, so that it falls among local steps
                with self.doing("save", step):
                    save_checkpoint(leg.folder / "checkpoint", extra=batch, **parts)
                self.note(saved=batch)
        optimizer.synchronize()
        inputs, targets = samples(STEPS, 8192)
        self.note(loss=nn.functional.mse_loss(model(inputs), targets).item(), **_weights(model))

    def backward(self, model, step, batch):
        """The data goes by the optimizer's step, so a batch that overflows is tried again."""
        inputs, targets = (part.chunk(self.size)[self.rank] for part in samples(step, BATCH))
        model.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        if overflow := self.leg.overflows.get(batch):
            rank, tensor, value = overflow
            if rank % self.size == self.rank:
                list(model.parameters())[tensor].grad.view(-1)[-1] = value

    @contextmanager
    def doing(self, activity, step):
        self.note(doing=activity)
        if (kill := self.kill) and kill.during == activity and step >= kill.step:
            sys.setswitchinterval(1e-5)  # or the timer could fire only where the GIL is let go
            delay = kill.share * self.took[activity]
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
            self.kill = None
        start = time.perf_counter()
        yield
        self.took[activity] = time.perf_counter() - start


def _weights(model):
    weights = flat(model.parameters())
    return {"digest": zlib.crc32(weights.numpy()), "finite": bool(weights.isfinite().all())}
