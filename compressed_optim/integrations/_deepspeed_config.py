"""Divides a DeepSpeed config between the engine and this library."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from deepspeed.runtime.config import _REMOVED_TOP_LEVEL_CONFIG_KEYS, DEEPSPEED_OPTIMIZERS
from deepspeed.runtime.tensor_parallel.init_utils import load_ds_config

from compressed_optim.config.loading import DEFAULT_CLIPPING, load_config
from compressed_optim.config.reading import ConfigError, normalised, read_file
from compressed_optim.integrations._frameworks import TO_SHARD, entry, require_one_limit
from compressed_optim.optimizers.base import DataParallelOptimizer
from compressed_optim.rules.options import Checked, NonNegative

Source = str | os.PathLike[str] | dict[str, Any]

# They steer the engine's own averaging and loss scaling. Each is given with its neutral value.
_UNUSED = {
    "prescale_gradients": False,
    "gradient_predivide_factor": 1,
    "fp16.hysteresis": 1,
    "fp16.consecutive_hysteresis": False,
    "fp16.min_loss_scale": 0,
}
# These make the engine wait for all of a device's streams in each step, and so for the exchange.
_TIMER = "timers.throughput.synchronized"  # the only one that is on by default
_BOUNDARY = "activation_checkpointing.synchronize_checkpoint_boundary"


class _Clipping(Checked):
    gradient_clipping: NonNegative = 0.0


class Written(NamedTuple):
    name: str  # for messages
    values: dict[str, Any]


class Plan(NamedTuple):
    for_engine: dict[str, Any]
    optimizer: DataParallelOptimizer | dict[str, Any]  # the user's, or a config that describes it
    unused: list[str]

    def synchronizing(self) -> list[str]:
        """The settings with which the user has asked for that wait."""
        timed = entry(self.for_engine, "timers.throughput.enabled") in (None, True)
        return [path for path in [_TIMER] * timed + [_BOUNDARY] if entry(self.for_engine, path)]


def read(args: Any, *sources: Source | None) -> Written:
    flags = [getattr(args, name, None) for name in ("deepspeed_config", "deepscale_config")]
    given = [source for source in (*sources, *flags) if source is not None]
    if len(given) != 1:
        raise ValueError(
            "initialize() needs one config, as config, config_params or args.deepspeed_config, "
            f"but got {len(given)}"
        )
    if isinstance(source := given[0], dict):
        return Written("config", source)
    name = os.fspath(source)
    try:
        # DeepSpeed's autotuner passes a config in base64.
        values = read_file(Path(name)) if os.access(name, os.F_OK) else load_ds_config(name)
        if not isinstance(values, dict):
            raise ConfigError("should be a JSON object")
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None
    return Written(name, values)


def names_ours(written: Written) -> bool:
    """Any type that DeepSpeed lacks counts, so that a misspelt one gets a suggestion."""
    kind = entry(written.values, "optimizer.type")
    return isinstance(kind, str) and not (
        kind.lower() in DEEPSPEED_OPTIMIZERS or hasattr(torch.optim, kind)
    )


def plan(written: Written, optimizer: DataParallelOptimizer | None, *, has_scheduler: bool) -> Plan:
    values = {key: value for key, value in written.values.items() if not _dead(key, value)}
    if has_scheduler:  # which takes the place of the config's, as in DeepSpeed
        values.pop("scheduler", None)
    timers = values.get("timers") or {}
    throughput = {"synchronized": False} | (timers.get("throughput") or {})  # see _TIMER
    values["timers"] = timers | {"throughput": throughput}
    unused = [path for path in _UNUSED if _in_force(values, path)]
    try:
        if values.get("zero_optimization") is True or entry(values, "zero_optimization.stage"):
            raise ConfigError(
                "zero_optimization.stage must be 0, because ZeRO averages full gradients itself. "
                f"{TO_SHARD}"
            )
        if values.get("gradient_allreduce_op", "mean") != "mean":
            raise ConfigError("gradient_allreduce_op must be 'mean': the optimizer only averages")
        if optimizer is None:
            return Plan(values, _own_sections(values), unused)
        _hand_over_clipping(values, optimizer)
    except ValueError as error:
        raise ConfigError(f"{written.name}: {str(error).removeprefix('config: ')}") from None
    unused += values.keys() & {"communication_data_type"}
    return Plan(values, optimizer, unused)


def _own_sections(values: dict[str, Any]) -> dict[str, Any]:
    """What ``from_config`` is to build. The engine builds torch's schedulers."""
    own = dict(values)
    if hasattr(torch.optim.lr_scheduler, str(entry(values, "scheduler.type"))):
        del own["scheduler"]
    own.pop("zero_optimization", None)
    load_config(own)  # checked whole, to catch misspelt keys
    keys = "optimizer", "scheduler", "gradient_clipping", "communication_data_type"
    sections: dict[str, Any] = normalised({key: own[key] for key in keys if key in own})
    return sections


def _hand_over_clipping(values: dict[str, Any], optimizer: DataParallelOptimizer) -> None:
    optimizer.clip_by_default(0.0 if "gradient_clipping" in values else DEFAULT_CLIPPING)
    if limit := _Clipping.of(values).gradient_clipping:
        require_one_limit(optimizer, "gradient_clipping", limit)
        optimizer.register_step_pre_hook(lambda *_: optimizer.clip_next_step(limit))


def _dead(key: str, value: object) -> bool:
    """DeepSpeed refuses the keys of features that it has dropped, even where they are off."""
    enabled = value.get("enabled", True) if isinstance(value, dict) else value
    return key in _REMOVED_TOP_LEVEL_CONFIG_KEYS and not enabled


def _in_force(values: dict[str, Any], path: str) -> bool:
    adapting = entry(values, "fp16.enabled") and not entry(values, "fp16.loss_scale")
    applies = adapting or not path.startswith("fp16.")
    return bool(applies) and entry(values, path) not in (None, _UNUSED[path])
