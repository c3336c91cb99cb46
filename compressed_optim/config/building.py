"""Builds an optimizer and its scheduler from a config."""

from typing import Any

from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import ParamsT

from compressed_optim.config.loading import Config, Source, load_config
from compressed_optim.config.reading import ConfigError
from compressed_optim.notices import notify
from compressed_optim.optim.adam import AdamW
from compressed_optim.optim.base import DataParallelOptimizer
from compressed_optim.optim.compressed import OneBitAdam
from compressed_optim.optim.options import count
from compressed_optim.schedules import WarmupLR

_OPTIMIZERS = {"OneBitAdam": OneBitAdam, "AdamW": AdamW}
_PRECISION_DUTIES = {
    "bf16": "apply bf16 with torch.autocast",
    "fp16": "apply fp16 with torch.autocast (but no GradScaler, which hangs several ranks)",
}


def from_config(
    params: ParamsT,
    config: Source,
    *,
    process_group: object = None,
    total_steps: int | None = None,
    **overrides: Any,
) -> tuple[DataParallelOptimizer, LRScheduler | None]:
    """Build ``(optimizer, scheduler)`` from a DeepSpeed-shaped config. Every rank must call it.

    One warning lists what the training loop has to apply itself, and the keys that are unused.

    Example::

        optimizer, scheduler = from_config(model.parameters(), "configs/onebit_adam.json")

    Args:
        params: Parameters, or groups of them.
        config: The path of a JSON file, or a dict.
        process_group: The ranks that share these parameters; by default all of them.
        total_steps: The length of the run, to warn if it would end before compression starts.
        overrides: Values that replace those in ``optimizer.params``.

    Returns:
        The scheduler is None if the config has none.

    Raises:
        ValueError: The config cannot be used. The message names the file and the key.
    """
    checked = load_config(config, overrides)
    if total_steps is not None:
        total_steps = count("total_steps", total_steps, zero=False)
    optimizer, scheduler = build(params, checked, process_group)
    micro_batch, accumulation = checked.batches(optimizer._run.transport.world_size)
    duties = [_PRECISION_DUTIES[name] for name in checked.precisions()]
    if accumulation > 1:
        size = f" of {micro_batch}" if micro_batch else ""
        duties.append(f"average gradients over {accumulation} micro-batches{size} per step")
    notes = [f"Your training loop must {' and '.join(duties)}."] if duties else []
    announce(checked, notes + remarks(checked, total_steps))
    return optimizer, scheduler


def build(
    params: ParamsT, config: Config, process_group: object
) -> tuple[DataParallelOptimizer, LRScheduler | None]:
    arguments = config.params.arguments()
    optimizer = _OPTIMIZERS[config.optimizer](params, process_group=process_group, **arguments)
    if (section := config.document.scheduler) is None:
        return optimizer, None
    try:
        return optimizer, WarmupLR(optimizer, **section.params.arguments())
    except ValueError as error:
        raise ConfigError(f"{config.name}: scheduler.params: {error}") from None


def remarks(config: Config, total_steps: int | None) -> list[str]:
    """What in a config will not have the effect that its author may expect."""
    notes = []
    if unused := config.engine_keys():
        notes.append(f"These keys are for DeepSpeed's engine, and unused: {', '.join(unused)}.")
    scheduler, lr = config.document.scheduler, config.params.lr
    peak = scheduler.params.warmup_max_lr if scheduler else None
    if lr is not None and peak is not None and peak != lr:
        notes.append(f"The scheduler's warmup_max_lr ({peak}) takes the place of lr ({lr}).")
    exact = config.params.arguments().get("freeze_step", OneBitAdam.resolve().exact_steps)
    if config.optimizer != "AdamW" and total_steps is not None and total_steps <= exact:
        notes.append(
            f"Nothing will be compressed: freeze_step is {exact}, of {total_steps} steps in all."
        )
    return notes


def announce(config: Config, notes: list[str]) -> None:
    if notes:
        notify(f"{config.name}: {' '.join(notes)}")
