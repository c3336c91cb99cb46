"""Everything that a training run needs, read and checked before training starts."""

import importlib.util
import os
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from compressed_optim import kernels
from compressed_optim.cli.train.corpus import Corpus
from compressed_optim.cli.train.data import load_corpus
from compressed_optim.cli.train.raw_text import parsed_or_raw
from compressed_optim.comm.transports.base import Solo
from compressed_optim.config.baseline import baseline
from compressed_optim.config.constructors import build, options
from compressed_optim.config.loading import Config, load_config
from compressed_optim.config.optimizer_params import DILOCO

if TYPE_CHECKING:
    from compressed_optim.cli.train.pretrained import Pretrained

CONTEXT, WIDTH, LAYERS = 64, 128, 2
DEFAULT_STEPS, DEFAULT_MICRO_BATCH = 800, 8
DEFAULT_CONFIG: dict[str, Any] = {
    "train_micro_batch_size_per_gpu": DEFAULT_MICRO_BATCH,
    "gradient_clipping": 1.0,
    "optimizer": {
        "type": "OneBitAdam",
        "params": {"lr": 0.002, "betas": [0.9, 0.99], "weight_decay": 0.01},
    },
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 50, "warmup_type": "linear"}},
}
FINE_TUNING_CONFIG: dict[str, Any] = DEFAULT_CONFIG | {
    "train_micro_batch_size_per_gpu": 4,
    "optimizer": {
        "type": "OneBitAdam",
        "params": {"lr": 5e-5, "betas": [0.9, 0.99], "weight_decay": 0.01},
    },
}
LORA_LR = 2e-4
DEFAULT_SAVE_EVERY = 100
STARTING_HOSTS = 2  # at a lighthouse. Their batch is the run's, however many come later.
BATCH_KEYS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
DEFAULT_PARENT = Path("runs")
MODEL_FILE = "model.pt"
TEXT = "the text's checksum"


@dataclass(frozen=True)
class Job:
    config: Config
    baseline: tuple[str, Config] | None  # with the name to show
    corpus: Corpus
    out: Path  # on each disk
    steps: int
    world_size: int
    batch_size: int  # over all ranks
    micro_batch_size: int
    seed: int
    plot: bool
    resume: bool
    save_every: int
    pretrained: "Pretrained | None" = None  # or else the small GPT
    tensorboard: bool = False
    lighthouse: str | None = None
    data: Path | None = None
    column: str | None = None
    wandb: bool = False

    def runs(self) -> dict[Path, tuple[str, Config]]:
        """Each optimizer's name and config, by the file or folder that its model goes to."""
        first = Path(MODEL_FILE).with_suffix("") if self.pretrained else Path(MODEL_FILE)
        runs = {self.out / first: (self.config.optimizer, self.config)}
        if self.baseline:
            runs[self.out / first.with_stem(f"model-{self.baseline[0].lower()}")] = self.baseline
        return runs

    @property
    def precision(self) -> str:
        """Of a config that enables both, bf16."""
        return ["fp32", *self.config.precisions()][-1]

    @property
    def timeout(self) -> float | None:
        return self.config.params.arguments().get("timeout")

    def settings(self) -> dict[str, Any]:
        """What decides the course of the run, under the names that messages use."""
        document, scheduler = self.config.document, self.config.document.scheduler
        values = options(self.config).values
        values["max_grad_norm"] = values["max_grad_norm"] or self.config.default_max_norm
        return {
            "--steps": self.steps,
            "--seed": self.seed,
            "--model": self.pretrained and self.pretrained.name,
            "the model's checksum": self.pretrained and self.pretrained.checksum,
            "the tokenizer's checksum": self.pretrained and self.pretrained.tokenizer_checksum,
            "--lora": self.pretrained and self.pretrained.lora,
            "--window": self.corpus.context,
            TEXT: self.corpus.checksum,
            "the optimizer": self.config.optimizer,
            **values,
            "the scheduler": scheduler and {"type": scheduler.type, **scheduler.params.arguments()},
            "the precision": self.precision,
            "the loss scaling": document.fp16.in_use(),
            "communication_data_type": document.communication_data_type,
            **{key: getattr(document, key) for key in BATCH_KEYS},
        }

    def shared_settings(self) -> dict[str, Any]:
        """Those that all hosts must have. The small GPT's vocabulary comes from its text."""
        own = [TEXT] if self.pretrained else []
        return {name: value for name, value in self.settings().items() if name not in own}


def prepare(
    config_file: Path | None,
    data: Path | None,
    out: Path | None,
    steps: int,
    world_size: int,
    seed: int,
    compare: bool,
    resume: bool = False,
    save_every: int = DEFAULT_SAVE_EVERY,
    timeout: float | None = None,
    *,
    model: str | None = None,
    window: int | None = None,
    tensorboard: bool = False,
    lighthouse: str | None = None,
    column: str | None = None,
    lora: int | None = None,
    wandb: bool = False,
) -> Job:
    """Raise ValueError, OSError or ImportError, with a message of one line, for bad input."""
    if steps < 1:
        raise ValueError(f"--steps must be at least 1, but is {steps}")
    if not 0 <= seed < 2**63:
        raise ValueError(f"--seed must be from 0 to 2**63 - 1, but is {seed}")
    if save_every < 0:
        raise ValueError(f"--save-every must be 0 or more, but is {save_every}")
    if timeout is not None and not 0 < timeout < 10**9:
        raise ValueError(f"--timeout must be above 0 and below 10**9 seconds, but is {timeout}")
    if window is not None and window < 1:
        raise ValueError(f"--window must be at least 1, but is {window}")
    if model == "":
        raise ValueError("--model is empty; give a name on the Hugging Face Hub, or a folder")
    if lora is not None and lora < 1:
        raise ValueError(f"--lora must be at least 1, but is {lora}")
    if lora and not model:
        raise ValueError("--lora needs a --model to adapt")
    for module, wanted in {"board": tensorboard, "wandb_run": wandb, "lora": lora}.items():
        if wanted:
            importlib.import_module(f"compressed_optim.cli.train.{module}")  # for its error
    default = FINE_TUNING_CONFIG if model else DEFAULT_CONFIG
    if lora:
        params = default["optimizer"]["params"] | {"lr": LORA_LR}
        default = default | {"optimizer": default["optimizer"] | {"params": params}}
    if lighthouse is not None:
        default = default | {"optimizer": default["optimizer"] | {"type": DILOCO}}
    config = load_config(config_file or default, {"timeout": timeout} if timeout else None)
    if lighthouse is not None:
        _require_fit_for_lighthouse(lighthouse, config, world_size, compare=compare)
        world_size = STARTING_HOSTS
    # A run that is resumed brings its own batch size, which need not divide among the ranks.
    batch_size, micro_batch_size = batch_sizes(config, None if resume else world_size)
    exact = baseline(config, steps) if compare else None
    _try_out(config)
    read = partial(load_corpus, data, column=column)
    if resume and column is None and _has_checkpoints(out):
        read = partial(parsed_or_raw, data)
    if model:
        from compressed_optim.cli.train.pretrained import examine  # transformers is an extra

        pretrained, corpus = examine(model, read, window, lora)
    else:
        pretrained, corpus = None, read(window or CONTEXT, None)
    return Job(
        config=config,
        baseline=exact,
        corpus=corpus,
        out=out or DEFAULT_PARENT / time.strftime("%Y%m%d-%H%M%S"),
        steps=steps,
        world_size=world_size,
        batch_size=batch_size,
        micro_batch_size=micro_batch_size,
        seed=seed,
        plot=importlib.util.find_spec("matplotlib") is not None,
        resume=resume,
        save_every=save_every,
        pretrained=pretrained,
        tensorboard=tensorboard,
        lighthouse=lighthouse,
        data=data,
        column=column,
        wandb=wandb,
    )


def batch_sizes(config: Config, world_size: int | None) -> tuple[int, int]:
    """The windows of a step over all ranks, and of one backward pass."""
    micro, accumulation = config.batches(world_size)
    micro = micro or DEFAULT_MICRO_BATCH
    return micro * accumulation * (world_size or 1), micro


def _has_checkpoints(out: Path | None) -> bool:
    return any(out.glob("checkpoints/*") if out else DEFAULT_PARENT.glob("*/checkpoints/*"))


def _require_fit_for_lighthouse(address: str, config: Config, ranks: int, *, compare: bool) -> None:
    from compressed_optim.integrations._lighthouse import parsed  # torchft is an extra

    parsed(address)
    given = config.params.arguments()
    for problem, holds in {
        "runs one process for each replica, so drop the launcher or --nproc": ranks > 1,
        f"needs {DILOCO}, but the config has {config.optimizer}": config.optimizer != DILOCO,
        "cannot go with --compare": compare,
        "cannot go with overlap": given.get("overlap"),
        "exchanges over Gloo": given.get("comm_backend_name") in ("nccl", "mpi"),
    }.items():
        if holds:
            raise ValueError(f"--lighthouse {problem}")


def _try_out(config: Config) -> None:
    """Build the optimizer for its errors and its warnings. Those of the transport come later."""
    kept = config.params.model_dump(exclude={"comm_backend_name", "cuda_aware", "hierarchical"})
    # A CPU tensor would be refused where the environment insists on the CUDA kernels.
    on_gpu = os.environ.get(kernels.OVERRIDE) == "cuda" and torch.cuda.is_available()
    parameter = torch.zeros(1, device="cuda" if on_gpu else "cpu")
    build([parameter], replace(config, params=type(config.params)(**kept)), Solo())
