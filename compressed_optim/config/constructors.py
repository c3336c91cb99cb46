"""Calls the constructors that a config names, and asks them what they would make of it."""

import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from compressed_optim import schedules
from compressed_optim.comm.transport import require_agreement
from compressed_optim.config.loading import DATA_TYPES, Config
from compressed_optim.config.reading import ConfigError
from compressed_optim.notices import Notice
from compressed_optim.optim.adam import Adam, AdamScale, AdamW
from compressed_optim.optim.base import DataParallelOptimizer
from compressed_optim.optim.compressed import OneBitAdam, OneBitLamb, ZeroOneAdam
from compressed_optim.schedules.base import Schedule

COMPRESSED: dict[str, Any] = {c.__name__: c for c in (OneBitAdam, ZeroOneAdam, OneBitLamb)}
CLASSES: dict[str, Any] = COMPRESSED | {c.__name__: c for c in (Adam, AdamW, AdamScale)}


class Options(NamedTuple):
    values: dict[str, Any]  # with defaults filled in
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
    if data_type := config.document.communication_data_type:
        arguments["communication_dtype"] = DATA_TYPES[data_type]
    values, _, remarks = options(config)
    on_groups = [f"The {values['rule']} rule leaves these group keys"] if "rule" in values else []
    kind: Callable[..., DataParallelOptimizer] = CLASSES[config.optimizer]
    with _withheld([*remarks, *on_groups]):
        optimizer = kind(params, process_group=process_group, **arguments)
    run = optimizer._run
    run.default_max_norm = config.default_max_norm
    require_agreement(run.transport, {"gradient_clipping": run.max_norm}, run.device)
    return optimizer


def options(config: Config, **changes: Any) -> Options:
    try:
        return resolve(config.optimizer, config.params.arguments() | changes)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{config.name}: optimizer.params: {error}") from None


def resolve(kind: str, arguments: dict[str, Any]) -> Options:
    values = defaults(CLASSES[kind]) | arguments
    if kind not in COMPRESSED:
        return Options(values, None, ())
    resolved = COMPRESSED[kind].resolve(**arguments)
    return Options(values | dict(resolved.values), resolved.exact_steps, resolved.remarks)


def defaults(constructor: type) -> dict[str, Any]:
    parameters = inspect.signature(constructor).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def trial_scheduler(config: Config) -> Schedule | None:
    """The scheduler on a stand-in, which has as many groups as the config has rates for."""
    if (section := config.document.scheduler) is None:
        return None
    arguments = section.params.arguments()
    arguments.pop("boundaries", None)
    rates = [*arguments.pop("values", ()), *arguments.values()]
    count = next((len(each) for each in rates if isinstance(each, list) and each), 1)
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
    """Drop the notices that start with one of ``texts``.

    catch_warnings would swap the whole list of filters, which fails when ranks are threads.
    """
    if not texts:
        yield
        return
    pattern = re.compile("|".join(map(re.escape, texts)))
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", pattern, Notice, None, 0))
    try:
        yield
    finally:
        filters.remove(entry)
