"""A callback that lets this library's optimizers do the communication of a Lightning Trainer."""

import importlib
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

from torch.nn.parallel import DistributedDataParallel

from compressed_optim.integrations._extras import needing
from compressed_optim.integrations._lightning_checkpoints import Checkpoints, ours
from compressed_optim.notices import notify
from compressed_optim.optim.base import DataParallelOptimizer
from compressed_optim.schedules.base import DeepSpeedSchedule, Schedule

# Lightning comes under two names, whose classes differ. Either's Trainer takes either's callbacks,
# so nothing here checks for a class of Lightning's but by its name.
with needing("lightning"):
    _older_name = find_spec("pytorch_lightning") and not find_spec("lightning")
    _lightning = importlib.import_module(
        "pytorch_lightning" if _older_name else "lightning.pytorch"
    )

__all__ = ["CompressedOptimCallback"]

_LOGGED = "bytes_sent", "bits_per_parameter", "grad_norm", "skipped_steps"
# The max_grad_norm that each optimizer had before Lightning first asked it to clip.
_own_limits: WeakKeyDictionary[DataParallelOptimizer, float] = WeakKeyDictionary()


class CompressedOptimCallback(_lightning.Callback):  # type: ignore[name-defined]
    """Hands averaging, clipping and loss scaling to the optimizers, and saves each rank's state.

    ``configure_optimizers`` returns one or more of this library's optimizers in any form that
    Lightning takes, or the pair that ``from_config`` returns. Other optimizers beside them work as
    usual. The strategy must be DDP, or a single device.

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
        precision = trainer.precision_plugin
        # Lightning has no hooks for these, short of a strategy and a plugin for each of its own.
        strategy.setup_optimizers = _set_up_optimizers
        precision.clip_gradients = partial(_clip, precision)
        trainer.fit_loop.on_run_end = partial(self._end_training, trainer)
        self._checkpoints.take_over(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not ours(trainer):
            notify(
                "Nothing will be compressed: configure_optimizers() returned none of "
                "compressed-optim's optimizers. Return one, or remove CompressedOptimCallback."
            )
        for config in trainer.lr_scheduler_configs if pl_module.automatic_optimization else ():
            if isinstance(config.scheduler, DeepSpeedSchedule) and config.interval == "epoch":
                notify(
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

    def _end_training(self, trainer: Any) -> None:
        """Before any callback's ``on_train_end``, which may read the weights or replace them."""
        self._checkpoints.synchronize(trainer)
        type(trainer.fit_loop).on_run_end(trainer.fit_loop)


def _clip(
    precision: Any,
    optimizer: Any,
    clip_val: float = 0.0,
    gradient_clip_algorithm: Any = "norm",
) -> None:
    """In place of the plugin's. Clipping by the norm within the step saves a round trip."""
    inner = getattr(optimizer, "_optimizer", optimizer)  # of a LightningOptimizer
    if not isinstance(inner, DataParallelOptimizer):
        type(precision).clip_gradients(precision, optimizer, clip_val, gradient_clip_algorithm)
        return
    if clip_val <= 0:
        return
    if gradient_clip_algorithm != "norm":
        precision.clip_grad_by_value(optimizer, clip_val)
        return
    if inner not in _own_limits:
        _own_limits[inner] = inner._run.options["max_grad_norm"]
        inner.register_step_post_hook(_stop_clipping)
    if (own := _own_limits[inner]) and own != clip_val:
        raise ValueError(
            f"gradient_clip_val is {clip_val}, but the optimizer's max_grad_norm (a config's "
            f"gradient_clipping) is {own}; keep one"
        )
    inner._run.options["max_grad_norm"] = float(clip_val)


def _stop_clipping(optimizer: Any, *_: object) -> None:
    """A call of ``clip_gradients`` counts for one step."""
    optimizer._run.options["max_grad_norm"] = _own_limits[optimizer]


def _require_ddp(strategy: Any) -> None:
    kinds = {kind.__name__ for kind in type(strategy).__mro__}
    if "DeepSpeedStrategy" in kinds or not kinds & {"DDPStrategy", "SingleDeviceStrategy"}:
        raise ValueError(
            f"compressed-optim cannot work under {type(strategy).__name__}, which averages full "
            'gradients itself. Use strategy="ddp". To shard the model, use FSDP2 within each '
            "host: see docs/integrations/fsdp.md"
        )
    if getattr(strategy, "_ddp_comm_hook", None):
        raise ValueError("remove ddp_comm_hook: DDP takes one hook, and the optimizer needs it")


def _set_up_optimizers(trainer: Any) -> None:
    """The strategy's own, but ``configure_optimizers`` may return what ``from_config`` does."""
    module, configure = trainer.lightning_module, trainer.lightning_module.configure_optimizers

    def in_lightnings_form() -> Any:
        match result := configure():
            case (DataParallelOptimizer() as optimizer, None):
                return optimizer
            case (DataParallelOptimizer() as optimizer, Schedule() as scheduler):
                if module.automatic_optimization:
                    return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
                return [optimizer], [scheduler]
        return result

    with patch.object(module, "configure_optimizers", in_lightnings_form):
        type(trainer.strategy).setup_optimizers(trainer.strategy, trainer)
    for optimizer in ours(trainer).values() if trainer.gradient_clip_val is not None else ():
        optimizer._run.default_max_norm = 0.0
    # Not in a hook: the Tuner trains without callbacks, and scripts rebuild optimizers midway.
    if isinstance(trainer.strategy.model, DistributedDataParallel):
        for optimizer in ours(trainer).values():
            optimizer.attach(trainer.strategy.model)
