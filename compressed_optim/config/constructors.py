"""Calls the constructors that a config names, and asks them what they would make of it."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from compressed_optim import schedules
from compressed_optim.config.diloco import InnerKeys
from compressed_optim.config.loading import DATA_TYPES, Config
from compressed_optim.config.optimizer_params import CLASSES, COMPRESSED, DILOCO, models_of
from compressed_optim.config.reading import ConfigError
from compressed_optim.optimizers.base import DataParallelOptimizer
from compressed_optim.rules.adam import AdamGroup
from compressed_optim.schedules.arguments import declared
from compressed_optim.schedules.base import Schedule
from compressed_optim.warnings import CompressedOptimWarning


class Options(NamedTuple):
    values: dict[str, Any]  # by key, with defaults filled in; None where the rule has no use for it
    exact_steps: int | None  # None if all are
    remarks: Sequence[str]


def build(
    params: ParamsT, config: Config, process_group: object, **keywords: Any
) -> tuple[DataParallelOptimizer, Schedule | None]:
    """The constructors' remarks are left for the caller to give, among its own."""
    optimizer = build_optimizer(params, config, process_group, **keywords)
    return optimizer, build_scheduler(config, optimizer)


def build_optimizer(
    params: ParamsT, config: Config, process_group: object = None, **keywords: Any
) -> DataParallelOptimizer:
    """``keywords`` are arguments of the constructor that no config holds."""
    arguments = config.params.arguments() | keywords
    if (data_type := config.document.communication_data_type) and config.optimizer != DILOCO:
        arguments["communication_dtype"] = DATA_TYPES[data_type]
    values, _, remarks = options(config)
    on_groups = [f"The {values['rule']} rule leaves these group keys"] if "rule" in values else []
    kind: Callable[..., DataParallelOptimizer] = CLASSES[config.optimizer]
    with _withheld([*remarks, *on_groups]):
        optimizer = kind(params, process_group=process_group, **arguments)
    optimizer.clip_by_default(config.default_max_norm)
    max_norm = optimizer.options.max_grad_norm or config.default_max_norm
    optimizer.group.require_agreement({"gradient_clipping": max_norm})
    return optimizer


def options(config: Config, **changes: Any) -> Options:
    kind, given = CLASSES[config.optimizer], config.params.arguments() | changes
    try:
        if config.optimizer in COMPRESSED:
            own = {key: value for key, value in given.items() if key not in AdamGroup.model_fields}
            _, checked, remarks = kind.resolve(own)
            of_groups = AdamGroup.of(given)
        else:
            of_groups, checked = (model.of(given) for model in models_of(config.optimizer))
            remarks = of_groups.remarks() if isinstance(of_groups, InnerKeys) else []
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{config.name}: optimizer.params: {error}") from None
    values = dict(of_groups) | dict(checked) | {"hierarchical": checked.wanted_hierarchy}
    keys = type(config.params).model_fields
    return Options({key: values.get(key) for key in keys}, checked.exact_steps, remarks)


def scheduler_values(kind: str, given: dict[str, Any]) -> dict[str, Any]:
    """A scheduler's arguments, with defaults filled in."""
    return dict(declared(getattr(schedules, kind).__init__).model_construct(**given))


def trial_scheduler(config: Config) -> Schedule | None:
    """The scheduler on a stand-in, with as many groups as the config has learning rates for."""
    if (section := config.document.scheduler) is None:
        return None
    arguments = section.params.arguments()
    arguments.pop("boundaries", None)
    lrs = [*arguments.pop("values", ()), *arguments.values()]
    count = next((len(each) for each in lrs if isinstance(each, list) and each), 1)
    values = options(config).values
    stand_in = Optimizer([torch.zeros(1)], {key: values[key] for key in ("lr", "betas")})
    # Not add_param_group, whose time grows with the square of the count.
    stand_in.param_groups = [dict(stand_in.param_groups[0]) for _ in range(count)]
    return build_scheduler(config, stand_in)


def build_scheduler(config: Config, optimizer: Optimizer) -> Schedule | None:
    if (section := config.document.scheduler) is None:
        return None
    try:
        with _withheld([f"{section.type}: "]):
            built: Schedule = getattr(schedules, section.type)(
                optimizer, **section.params.arguments()
            )
    except ValueError as error:
        raise ConfigError(f"{config.name}: scheduler.params: {error}") from None
    return built


@contextmanager
def _withheld(texts: Sequence[str]) -> Iterator[None]:
    """Drop the warnings that start with one of ``texts``.

    catch_warnings would swap the whole list of filters, which fails when ranks are threads.
    """
    if not texts:
        yield
        return
    pattern = re.compile("|".join(map(re.escape, texts)))
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", pattern, CompressedOptimWarning, None, 0))
    try:
        yield
    finally:
        filters.remove(entry)
