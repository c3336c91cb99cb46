"""Our optimizers under the Hugging Face Trainer."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer

from compressed_optim.checkpoints import rank_files
from compressed_optim.checkpoints.mirroring import latest, mirror
from compressed_optim.checkpoints.ranks import Ranks
from compressed_optim.config.constructors import build_optimizer, build_scheduler
from compressed_optim.config.loading import Source
from compressed_optim.config.remarks import announce, remarks
from compressed_optim.config.schema import Fp16
from compressed_optim.integrations._frameworks import (
    Method,
    all_ranks,
    needing,
    parameters_of,
    refuse,
    require_one_limit,
    wrap,
)
from compressed_optim.integrations._releases import predates, require_names, require_release
from compressed_optim.integrations._training_arguments import complete, displaced
from compressed_optim.optimizers.base import DataParallelOptimizer
from compressed_optim.warnings import warn

with needing("transformers"):
    require_release("transformers")
    from transformers import PreTrainedModel, Trainer
    from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

    from compressed_optim.integrations.accelerate import take_over

__all__ = ["setup"]

_SAVES_HERE = "should_save_on_this_rank"


def setup(trainer: Trainer, config: Source | None = None) -> None:
    """Make a ``Trainer`` train with one of our optimizers. Call it on every rank, before ``train``.

    The optimizer takes over DDP's averaging and the Trainer's clipping. Logs gain the traffic, and
    checkpoints each rank's own state. The parameter groups are the Trainer's.

    An ``"auto"`` can also stand for a batch size, ``fp16.enabled``, ``bf16.enabled``, and a
    scheduler's peak learning rate, warm-up and total. A warning names the arguments that the config
    displaces, such as ``optim``. With a config, a subclass's ``create_optimizer`` must call the
    Trainer's, or build from ``self.optimizer_cls_and_kwargs``. An optimizer for ``optimizers=``
    must be built after the ``TrainingArguments``, and with the model on ``args.device``.

    All ranks resume from the newest checkpoint that any host is given or finds. One that was saved
    with ``save_only_model``, or by DeepSpeed, starts the optimizer afresh, with a warning.

    Example::

        setup(trainer, {"optimizer": {"type": "OneBitAdam"}})
        trainer.train()

    Args:
        trainer: A ``Trainer``, or an instance of a subclass.
        config: A path or a dict, as for ``from_config``. The ``TrainingArguments`` fill each
            ``"auto"``, and the ``lr``, ``betas``, ``eps``, ``weight_decay`` and clipping that it
            leaves out. Omit it if the Trainer has been given one of our optimizers.

    Raises:
        ValueError: The config cannot be used or contradicts the arguments, or the Trainer uses
            DeepSpeed or FSDP.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"setup() takes a Trainer, not {type(trainer).__name__}")
    if hasattr(trainer, "compressed_optim"):
        raise ValueError("setup() has been called on this Trainer already")
    if trainer.args.deepspeed:
        raise ValueError(
            "the Trainer's DeepSpeed engine would reduce full gradients. Remove deepspeed= from "
            "the TrainingArguments, and give that config to setup(trainer, config)."
        )
    if trainer.args.fsdp or getattr(
        getattr(trainer.model, "config", None), "distributed_config", 0
    ):
        raise refuse("The Trainer's fsdp" if trainer.args.fsdp else "distributed_config")
    if trainer.model_wrapped is not trainer.model or trainer.accelerator._optimizers:
        raise ValueError("call setup(trainer) before trainer.train(), not after it")
    if config is not None and (trainer.optimizer or trainer.optimizer_cls_and_kwargs):
        raise ValueError(
            "the Trainer has an optimizer already, and the config names another. Drop the config, "
            "or the Trainer's optimizers= or optimizer_cls_and_kwargs=."
        )
    trainer.compressed_optim = _Adapter(trainer, config)


class _Adapter:
    """A method that takes ``theirs`` wraps the Trainer's method of the same name.

    A callback would not do: it hears of a save after the older checkpoints have been deleted.
    """

    def __init__(self, trainer: Any, config: Source | None) -> None:
        require_names(trainer, "_created_lr_scheduler", "optimizer_cls_and_kwargs")
        if isinstance(trainer.model, PreTrainedModel) and not predates("transformers", "5.15"):
            require_names(trainer.model, _SAVES_HERE)
        self._trainer, self._config = trainer, config
        self._built: WeakSet[Optimizer] = WeakSet()  # from the config
        self._take_over_accelerator()
        if config is not None:  # so the Trainer still forms the groups, and again for a new model
            trainer.optimizer_cls_and_kwargs = _Configured, {"build": partial(self._build, config)}
        wrap(trainer, self.train, self.create_accelerator_and_postprocess)
        wrap(trainer, self.create_optimizer, self.create_scheduler)
        wrap(trainer, self._clip_grad_norm, self._get_grad_norm, self.log)
        wrap(trainer, self._save_optimizer_and_scheduler, self._load_optimizer_and_scheduler)
        wrap(trainer, self._save_checkpoint, self.evaluation_loop, self._finalize_training)

    def train(
        self, theirs: Method, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """All hosts resume from the newest checkpoint that any of them has."""
        arguments, resume = self._trainer.args, resume_from_checkpoint
        ranks, root = all_ranks(arguments.device, "cannot resume"), Path(arguments.output_dir)
        numbered = (p for p in root.glob("checkpoint-*") if p.name.partition("-")[2].isdecimal())
        own = [*numbered] if resume is True else []
        if resume and resume is not True:
            root, own = Path(resume).parent, [Path(resume)]
        names = [path.name for path in own if (path / TRAINER_STATE_NAME).is_file()]
        if found := mirror(ranks, root, latest(names), last=TRAINER_STATE_NAME):
            resume = str(root / found.name)
        return theirs(resume, *args, **kwargs)

    def create_accelerator_and_postprocess(self, theirs: Method) -> None:
        theirs()  # for each trial of a search
        self._take_over_accelerator()

    def create_optimizer(self, theirs: Method, *args: Any, **kwargs: Any) -> Any:
        theirs(*args, **kwargs)
        optimizer = self._optimizer
        if self._config is not None and optimizer not in self._built:
            raise ValueError(
                f"the Trainer has made its own {type(optimizer).__name__}, not the config's "
                "optimizer. In your create_optimizer(), take the class and its arguments from "
                "self.optimizer_cls_and_kwargs; or build one of compressed-optim's, and call "
                "setup(trainer) with no config."
            )
        if not isinstance(optimizer, DataParallelOptimizer):
            raise ValueError(
                f"the Trainer's optimizer is {type(optimizer).__module__}."
                f"{type(optimizer).__name__}, so nothing would be compressed. Call "
                "setup(trainer, config), or give the Trainer one of compressed-optim's through "
                "optimizers= or your own create_optimizer()."
            )
        optimizer.clip_by_default(0.0)  # the arguments decide, even against clipping
        require_one_limit(
            optimizer, "that of the TrainingArguments", self._trainer.args.max_grad_norm
        )
        return self._trainer.optimizer

    def create_scheduler(
        self, theirs: Method, num_training_steps: int, optimizer: Any = None
    ) -> Any:
        trainer = self._trainer
        if self._config is not None and trainer.lr_scheduler is None:
            config = complete(self._config, trainer.args, num_training_steps)
            trainer.lr_scheduler = build_scheduler(config, optimizer or trainer.optimizer)
            trainer._created_lr_scheduler = True  # so that the next train() gets a new one
            notes = remarks(config, num_training_steps, trainer.lr_scheduler)
            announce(config, notes + displaced(config, trainer.args))
        return theirs(num_training_steps, optimizer)

    def _clip_grad_norm(self, theirs: Method, model: nn.Module) -> Any:
        """Within the step, which saves a round trip. ``log`` then adds the norm."""
        if not self._trains_all_of(model):
            return theirs(model)
        self._optimizer.clip_next_step(self._trainer.args.max_grad_norm)
        return None

    def _get_grad_norm(self, theirs: Method, model: nn.Module, grad_norm: Any = None) -> Any:
        return grad_norm if self._trains_all_of(model) else theirs(model, grad_norm)

    def log(self, theirs: Method, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and isinstance(optimizer := self._optimizer, DataParallelOptimizer):
            logs.setdefault("grad_norm", optimizer.stats()["grad_norm"] or 0.0)
            logs.update(self._accelerator.take_traffic())
        theirs(logs, *args, **kwargs)

    def _save_checkpoint(self, theirs: Method, *args: Any, **kwargs: Any) -> None:
        """On each disk. Since 5.15 only rank 0's model writes, despite ``save_on_each_node``."""
        self._accelerator.synchronize()
        arguments, ranks = self._trainer.args, Ranks(self._optimizer.group)
        with ExitStack() as patches:
            if ranks.leaders(Path(arguments.output_dir))[ranks.rank] == ranks.rank != 0:
                patches.enter_context(patch.object(arguments, "save_on_each_node", True))
                if not predates("transformers", "5.15"):
                    saves = patch.object(PreTrainedModel, _SAVES_HERE, lambda _, on: on)
                    patches.enter_context(saves)
            theirs(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, theirs: Method, output_dir: str) -> None:
        theirs(output_dir)
        rank_files.save(self._optimizer, Path(output_dir))

    def _load_optimizer_and_scheduler(self, theirs: Method, checkpoint: str) -> None:
        """Through the CPU: the Trainer would first put all of rank 0's state on every device."""
        _check_files(checkpoint)
        on_cpu = patch.object(type(self._trainer.args), "device", torch.device("cpu"))
        with self._accelerator.loading, on_cpu:
            self._accelerator.use_rank_files(self._optimizer, Path(checkpoint))
            theirs(checkpoint)

    def evaluation_loop(self, theirs: Method, *args: Any, **kwargs: Any) -> Any:
        self._accelerator.synchronize()
        return theirs(*args, **kwargs)

    def _finalize_training(self, theirs: Method, *args: Any, **kwargs: Any) -> Any:
        self._accelerator.synchronize()
        return theirs(*args, **kwargs)

    @property
    def _optimizer(self) -> Any:
        """Without Accelerate's wrapper."""
        return getattr(self._trainer.optimizer, "optimizer", self._trainer.optimizer)

    def _trains_all_of(self, model: nn.Module) -> bool:
        others = parameters_of(self._optimizer).symmetric_difference(model.parameters())
        return not any(p.requires_grad for p in others)

    def _build(self, config: Source, groups: list[dict[str, Any]]) -> Optimizer:
        self._built.add(optimizer := build_optimizer(groups, complete(config, self._trainer.args)))
        return optimizer

    def _take_over_accelerator(self) -> None:
        trainer, config = self._trainer, self._config
        fp16 = Fp16() if config is None else complete(config, trainer.args).document.fp16
        self._accelerator = take_over(trainer.accelerator)
        if (scaler := trainer.accelerator.scaler) is None or not fp16.enabled:
            return
        if fp16.loss_scale:
            settings = {"scale": fp16.loss_scale, "growth_factor": 1.0, "backoff_factor": 1.0}
        else:
            scale = 2.0**fp16.initial_scale_power
            settings = {"scale": scale, "growth_interval": fp16.loss_scale_window}
        scaler.load_state_dict(scaler.state_dict() | settings)


class _Configured(Optimizer):
    """Stands for the config's class: the Trainer hands its groups only to an Optimizer's."""

    def __new__(cls, groups: list[dict[str, Any]], build: Method) -> Any:
        return build(groups)


def _check_files(checkpoint: str) -> None:
    """Without them the Trainer loads nothing, in silence."""
    names = OPTIMIZER_NAME, SCHEDULER_NAME
    if not all(Path(checkpoint, name).is_file() for name in names):
        warn(
            f"{checkpoint} lacks {' or '.join(names)}, as after save_only_model or DeepSpeed. So "
            "the optimizer starts afresh, with its exact steps, and so does the learning rate's "
            "schedule."
        )
