"""Everything that a training run needs, read and checked before training starts."""

import importlib.util
import os
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from compressed_optim import kernels
from compressed_optim.comm.transport import Solo
from compressed_optim.config.baseline import baseline
from compressed_optim.config.constructors import build
from compressed_optim.config.loading import Config, load_config
from compressed_optim.config.remarks import announce, remarks
from compressed_optim.notices import notify
from compressed_optim.train.data import Corpus, load_corpus

CONTEXT, WIDTH, LAYERS = 64, 128, 2
DEFAULT_STEPS, DEFAULT_MICRO_BATCH = 800, 8
DEFAULT_CONFIG = {
    "train_micro_batch_size_per_gpu": DEFAULT_MICRO_BATCH,
    "gradient_clipping": 1.0,
    "optimizer": {
        "type": "OneBitAdam",
        "params": {"lr": 0.002, "betas": [0.9, 0.99], "weight_decay": 0.01, "freeze_step": 100},
    },
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 50, "warmup_type": "linear"}},
}
MODEL_FILE = "model.pt"


@dataclass(frozen=True)
class Job:
    config: Config
    baseline: tuple[str, Config] | None  # with the name to show
    corpus: Corpus
    out: Path  # only rank 0's counts
    steps: int
    world_size: int
    micro_batch_size: int
    accumulation_steps: int
    seed: int
    plot: bool


def prepare(
    config_file: Path | None,
    data: Path | None,
    out: Path | None,
    steps: int,
    world_size: int,
    seed: int,
    compare: bool,
) -> Job:
    """Raise ValueError or OSError, with a message of one line, for input that would fail."""
    if steps < 1:
        raise ValueError(f"--steps must be at least 1, but is {steps}")
    if not 0 <= seed < 2**63:
        raise ValueError(f"--seed must be from 0 to 2**63 - 1, but is {seed}")
    config = load_config(config_file or DEFAULT_CONFIG)
    micro_batch_size, accumulation_steps = config.batches(world_size)
    exact = baseline(config, steps) if compare else None
    _try_out(config)
    return Job(
        config=config,
        baseline=exact,
        corpus=load_corpus(data, CONTEXT),
        out=out or Path("runs", time.strftime("%Y%m%d-%H%M%S")),
        steps=steps,
        world_size=world_size,
        micro_batch_size=micro_batch_size or DEFAULT_MICRO_BATCH,
        accumulation_steps=accumulation_steps,
        seed=seed,
        plot=importlib.util.find_spec("matplotlib") is not None,
    )


def begin(job: Job) -> None:
    """Make the output folder, and say what will not go as the user may expect."""
    out, config = job.out, job.config
    if (out / MODEL_FILE).exists():
        raise ValueError(f"{out}: holds a trained model already; remove it or pass another --out")
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise ValueError(f"{out}: cannot be used as the output folder ({error.strerror})") from None
    notes = [f"The trainer runs in float32, so {name} is unused." for name in config.precisions()]
    announce(config, notes + remarks(config, job.steps))
    if not job.plot:
        notify("There will be no plot: it needs matplotlib (pip install matplotlib).")


def _try_out(config: Config) -> None:
    """Build the optimizer for its errors and its notices. Those of the transport come later."""
    kept = config.params.model_dump(exclude={"comm_backend_name", "cuda_aware", "hierarchical"})
    # A CPU tensor would be refused where the environment insists on the CUDA kernels.
    on_gpu = os.environ.get(kernels.OVERRIDE) == "cuda" and torch.cuda.is_available()
    parameter = torch.zeros(1, device="cuda" if on_gpu else "cpu")
    build([parameter], replace(config, params=type(config.params)(**kept)), Solo())
