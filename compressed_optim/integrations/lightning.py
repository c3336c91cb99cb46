"""A callback that lets this library's optimizers do the communication of a Lightning Trainer."""

import importlib
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from torch.nn.parallel import DistributedDataParallel

from compressed_optim.integrations._frameworks import (
    TO_SHARD,
    Method,
    needing,
    require_one_limit,
    wrap,
)
from compressed_optim.integrations._lightning_checkpoints import Checkpoints, ours
from compressed_optim.integrations._releases import require_release
from compressed_optim.optimizers.base import DataParallelOptimizer
from compressed_optim.schedules.base import DeepSpeedSchedule, Schedule
from compressed_optim.warnings import warn

# Lightning comes under two names, whose classes differ. Either's Trainer takes either's callbacks,
# so nothing here checks for a class of Lightning's but by its name.
with needing("lightning"):
    _older_name = find_spec("pytorch_lightning") and not find_spec("lightning")
    require_release("pytorch_lightning" if _older_name else "lightning")
    _lightning = importlib.import_module(
        "pytorch_lightning" if _older_name else "lightning.pytorch"
    )

__all__ = ["CompressedOptimCallback"]

_LOGGED = "bytes_sent", "bits_per_parameter", "grad_norm", "skipped_steps"


class CompressedOptimCallback(_lightning.Callback):  # type: ignore[name-defined]
    """Hands averaging, clipping and loss scaling to the optimizers, and saves each rank's state.

    ``configure_optimizers`` returns one or more of this library's optimizers in any form that
    Lightning takes, or the pair that ``from_config`` returns. Other optimizers beside them work as
    usual. The strategy must be DDP, with no ``ddp_comm_hook``, or a single device. The traffic, the
    gradient's norm and the skipped steps are logged under ``compressed_optim/``.

    A checkpoint that is renamed within its directory finds its old ``.ranks`` folder only until
    Lightning saves under the old name again. No such folder is written for a URL such as ``s3://``.
    If some rank has missed the save after an exception, all resume from rank 0's state.

    In local steps, ``WeightAveraging`` averages each rank's own weights, and Lightning still
    broadcasts a flag before each batch.

    Example::

        trainer = Trainer(gradient_clip_val=1.0, callbacks=[CompressedOptimCallback()])
    """

    def __init__(self) -> None:
        self._checkpoints = Checkpoints()
        self._logged_step = 0

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        _require_ddp(strategy := trainer.strategy)
        # Lightning has no hooks for these, short of a strategy and a plugin for each of its own.
        wrap(strategy, setup_optimizers, checkpoints=self._checkpoints)
        wrap(trainer.precision_plugin, clip_gradients)
        self._checkpoints.take_over(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not ours(trainer):
            warn(
                "Nothing will be compressed: configure_optimizers() returned none of "
                "compressed-optim's optimizers. Return one, or remove CompressedOptimCallback."
            )
        for config in trainer.lr_scheduler_configs if pl_module.automatic_optimization else ():
            if isinstance(config.scheduler, DeepSpeedSchedule) and config.interval == "epoch":
                warn(
                    f"{type(config.scheduler).__name__} counts steps, but Lightning will advance "
                    'it once per epoch. Return it as {"scheduler": scheduler, "interval": "step"}.'
                )
        self._checkpoints.start_training(trainer)
        self._logged_step = trainer.global_step

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if trainer.global_step == self._logged_step or trainer.barebones:
            return
        self._logged_step = trainer.global_step
        for number, optimizer in ours(trainer).items():
            prefix = f"compressed_optim/{number}" if trainer.optimizers[1:] else "compressed_optim"
            stats = optimizer.stats()
            figures = {f"{prefix}/{k}": float(stats[k]) for k in _LOGGED if stats[k] is not None}
            pl_module.log_dict(figures, on_step=True, on_epoch=False, batch_size=1)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._checkpoints.synchronize(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._checkpoints.training = False

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(self._checkpoints.entries)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._checkpoints.failed = True

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._checkpoints.tidy()


def setup_optimizers(theirs: Method, trainer: Any, checkpoints: Checkpoints) -> None:
    """Not a hook: the Tuner trains without callbacks, and scripts rebuild optimizers midway."""
    module = trainer.lightning_module
    configure = partial(_in_lightnings_form, module.configure_optimizers, module)
    with patch.object(module, "configure_optimizers", configure):
        theirs(trainer)
    checkpoints.groups = {optimizer: optimizer.param_groups for optimizer in ours(trainer).values()}
    for optimizer in ours(trainer).values():
        if trainer.gradient_clip_val is not None:
            optimizer.clip_by_default(0.0)
        if isinstance(trainer.strategy.model, DistributedDataParallel):
            optimizer.attach(trainer.strategy.model)


def clip_gradients(
    theirs: Method, optimizer: Any, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm"
) -> None:
    """Clipping by the norm within the step saves a round trip."""
    inner = getattr(optimizer, "_optimizer", optimizer)  # of a LightningOptimizer
    if not isinstance(inner, DataParallelOptimizer) or gradient_clip_algorithm != "norm":
        theirs(optimizer, clip_val, gradient_clip_algorithm)
    elif clip_val > 0:
        require_one_limit(inner, "gradient_clip_val", clip_val)
        inner.clip_next_step(clip_val)


def _require_ddp(strategy: Any) -> None:
    kinds = {kind.__name__ for kind in type(strategy).__mro__}
    if "DeepSpeedStrategy" in kinds or not kinds & {"DDPStrategy", "SingleDeviceStrategy"}:
        raise ValueError(
            f"compressed-optim cannot work under {type(strategy).__name__}, which averages full "
            f'gradients itself. Use strategy="ddp". {TO_SHARD}'
        )
    if getattr(strategy, "_ddp_comm_hook", None):
        raise ValueError("remove ddp_comm_hook: DDP takes one hook, and the optimizer needs it")


def _in_lightnings_form(configure_optimizers: Method, module: Any) -> Any:
    """It may return what ``from_config`` does."""
    match result := configure_optimizers():
        case (DataParallelOptimizer() as optimizer, None):
            return optimizer
        case (DataParallelOptimizer() as optimizer, Schedule() as scheduler):
            if module.automatic_optimization:
                return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
            return [optimizer], [scheduler]
    return result
