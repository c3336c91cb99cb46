"""Our optimizers under the Hugging Face Trainer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from compressed_optim.checkpoints.ranks import Ranks
from compressed_optim.config.constructors import build_optimizer, build_scheduler
from compressed_optim.config.loading import Source
from compressed_optim.config.remarks import announce, remarks
from compressed_optim.config.schema import Fp16
from compressed_optim.integrations import _rank_states
from compressed_optim.integrations._extras import needing
from compressed_optim.integrations._prepared import Prepared
from compressed_optim.integrations._training_arguments import complete, displaced
from compressed_optim.notices import notify
from compressed_optim.optim.base import DataParallelOptimizer

with needing("transformers"):
    from transformers import Trainer
    from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

    from compressed_optim.integrations._accelerator import extend, refuse, take_over

__all__ = ["setup"]


def setup(trainer: Trainer, config: Source | None = None) -> None:
    """Make a ``Trainer`` train with one of our optimizers. Call it on every rank, before ``train``.

    The optimizer takes over DDP's averaging and the Trainer's clipping. Logs gain the traffic, and
    checkpoints each rank's own state.

    Example::

        setup(trainer, {"optimizer": {"type": "OneBitAdam", "params": {"freeze_step": 100}}})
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
    if isinstance(trainer, _Overrides):
        raise ValueError("setup() has been called on this Trainer already")
    if trainer.args.deepspeed:
        raise ValueError(
            "the Trainer's DeepSpeed engine would reduce full gradients. Remove deepspeed= from "
            "the TrainingArguments, and give that config to setup(trainer, config)."
        )
    if trainer.args.fsdp or trainer.is_distributed_loading_by_transformers:
        raise refuse("The Trainer's fsdp" if trainer.args.fsdp else "distributed_config")
    if trainer.model_wrapped is not trainer.model or trainer.accelerator._optimizers:
        raise ValueError("call setup(trainer) before trainer.train(), not after it")
    if config is not None and (trainer.optimizer or trainer.optimizer_cls_and_kwargs):
        raise ValueError(
            "the Trainer has an optimizer already, and the config names another. Drop the config, "
            "or the Trainer's optimizers= or optimizer_cls_and_kwargs=."
        )
    _take_over_accelerator(trainer, config)
    extend(trainer, _Overrides)
    trainer._compression = config
    if config is not None:  # so the Trainer still forms the groups, and again for a new model
        trainer.optimizer_cls_and_kwargs = _Configured, {"config": config, "trainer": trainer}


def _take_over_accelerator(trainer: Trainer, config: Source | None) -> None:
    fp16 = Fp16() if config is None else complete(config, trainer.args).document.fp16
    take_over(trainer.accelerator)
    if (scaler := trainer.accelerator.scaler) is None or not fp16.enabled:
        return
    if fp16.loss_scale:
        settings = {"scale": fp16.loss_scale, "growth_factor": 1.0, "backoff_factor": 1.0}
    else:
        scale = 2.0**fp16.initial_scale_power
        settings = {"scale": scale, "growth_interval": fp16.loss_scale_window}
    scaler.load_state_dict(scaler.state_dict() | settings)


def _check_files(optimizer: DataParallelOptimizer, checkpoint: str) -> None:
    """A rank that lacks one loads nothing, in silence, and the others would wait for it."""
    names = OPTIMIZER_NAME, SCHEDULER_NAME
    own = all(Path(checkpoint, name).is_file() for name in names)
    found = Ranks(optimizer, f"cannot look into {checkpoint}").gather(own)
    lacks = f"{checkpoint} lacks {' or '.join(names)}"
    if not any(found):
        notify(
            f"{lacks}, as after save_only_model or DeepSpeed. So the optimizer starts afresh, with "
            "its exact steps, and so does the learning rate's schedule."
        )
    elif not all(found):
        raise OSError(
            f"{lacks} on rank {found.index(False)}. Copy them to its host, and train with "
            "save_on_each_node=True."
        )


class _Configured(Optimizer):
    """Stands for the config's class: the Trainer hands its groups only to an Optimizer's."""

    def __new__(cls, groups: list[dict[str, Any]], config: Source, trainer: Trainer) -> Any:
        optimizer = build_optimizer(groups, complete(config, trainer.args))
        vars(optimizer)["_configured"] = True
        return optimizer


class _Overrides(Trainer):
    """A callback would not do: it hears of a save after the older checkpoints have been deleted."""

    _compression: Source | None
    lr_scheduler: Any

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()  # for each trial of a search
        _take_over_accelerator(self, self._compression)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        super().create_optimizer(*args, **kwargs)
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)  # in a second train()
        if self._compression is not None and not hasattr(optimizer, "_configured"):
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
        optimizer._run.default_max_norm = 0.0  # the arguments decide, even against clipping
        own, limit = optimizer._run.options["max_grad_norm"], self.args.max_grad_norm
        if own and limit > 0 and own != limit:
            raise ValueError(
                f"the optimizer's max_grad_norm is {own}, but that of the TrainingArguments is "
                f"{limit}. Make them agree, or set one to 0."
            )
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self._compression is not None and self.lr_scheduler is None:
            config = complete(self._compression, self.args, num_training_steps)
            self.lr_scheduler = scheduler = build_scheduler(config, optimizer or self.optimizer)
            self._created_lr_scheduler = True  # so that the next train() gets a new one
            notes = remarks(config, num_training_steps, scheduler)
            announce(config, notes + displaced(config, self.args))
        return super().create_scheduler(num_training_steps, optimizer)

    def _clip_grad_norm(self, model: Any) -> Any:
        return self._later(model, self.args.max_grad_norm, super()._clip_grad_norm)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        return self._later(model, 0.0, super()._get_grad_norm) if grad_norm is None else grad_norm

    def _later(self, model: Any, max_norm: float, at_once: Callable[[Any], Any]) -> Any:
        """The Trainer reads the norm only after the step, so the optimizer can clip in that."""
        prepared = Prepared.of(self.optimizer)
        if prepared.trained() != {p for p in model.parameters() if p.requires_grad}:
            return at_once(model)
        return prepared.clip(max_norm)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update(self.accelerator._traffic())
        super().log(logs, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self.accelerator._synchronize()
        return super().evaluation_loop(*args, **kwargs)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self.accelerator._synchronize()
        return super()._finalize_training(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self.accelerator._synchronize()
        super()._save_checkpoint(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        _rank_states.save(self.optimizer.optimizer, Path(output_dir))

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        prepared = Prepared.of(self.optimizer)
        _check_files(prepared.optimizer, checkpoint)
        prepared.checkpoint = Path(checkpoint)
        try:
            super()._load_optimizer_and_scheduler(checkpoint)
        finally:
            prepared.checkpoint = None
