"""Builds an optimizer and its scheduler from a config."""

from typing import Any

from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import ParamsT

from compressed_optim.config.constructors import build
from compressed_optim.config.loading import Source, load_config
from compressed_optim.config.remarks import announce, duties, remarks
from compressed_optim.optimizers.base import DataParallelOptimizer
from compressed_optim.optimizers.compressed import CompressedOptimizer
from compressed_optim.optimizers.keywords import TorchKeywords
from compressed_optim.rules.options import Checked, Positive


class _Run(Checked):
    total_steps: Positive | None


def from_config(
    params: ParamsT,
    config: Source,
    *,
    process_group: object = None,
    total_steps: int | None = None,
    **overrides: Any,
) -> tuple[DataParallelOptimizer, LRScheduler | None]:
    """Build ``(optimizer, scheduler)`` from a DeepSpeed-shaped config. Every rank must call it.

    One warning lists what the training loop has to apply itself, and the keys that are unused or
    mean something else than in DeepSpeed. A config that says nothing on clipping clips at 1.0, as
    in DeepSpeed, unless the script or its framework clips. ``train_batch_size`` must be the product
    of the other two batch sizes and the number of ranks.

    Example::

        optimizer, scheduler = from_config(model.parameters(), "configs/onebit_adam.json")

    Args:
        params: Parameters, or groups of them.
        config: The path of a JSON file, or a dict.
        process_group: The ranks that share these parameters; by default all of them.
        total_steps: The length of the run, to warn if it would end before compression starts. By
            default it is the scheduler's total, if that has one.
        overrides: Arguments of the optimizer's constructor, which replace the config's values.

    Returns:
        The scheduler is None if the config has none.

    Raises:
        ValueError: The config cannot be used. The message names the file and the key.
    """
    keywords = {key: overrides.pop(key) for key in TorchKeywords.model_fields if key in overrides}
    checked = load_config(config, overrides)
    total_steps = _Run.of({"total_steps": total_steps}).total_steps
    optimizer, scheduler = build(params, checked, process_group, **keywords)
    notes = duties(checked, optimizer.group.world_size)
    notes += remarks(checked, total_steps, scheduler)
    if isinstance(optimizer, CompressedOptimizer):
        notes += optimizer.remarks_on(optimizer.param_groups)
    announce(checked, notes)
    return optimizer, scheduler
