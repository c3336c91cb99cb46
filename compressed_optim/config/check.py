"""``compressed-optim check``: what a config means, without a model or other ranks."""

import json
import sys
from pathlib import Path
from typing import Any

from compressed_optim.config.constructors import options, scheduler_values, trial_scheduler
from compressed_optim.config.loading import DATA_TYPES, Config, load_config
from compressed_optim.config.remarks import duties, remarks
from compressed_optim.rules.one_bit import OneBitOptions
from compressed_optim.rules.windowed import WindowedOptions


def check(path: Path, steps: int | None, world_size: int | None) -> int:
    """Print the resolved config, and on standard error what its author should know."""
    for flag, value in (("--steps", steps), ("--world-size", world_size)):
        if value is not None and value < 1:
            raise ValueError(f"{flag} must be at least 1, but is {value}")
    config = load_config(path)
    notes = duties(config, world_size) + remarks(config, steps)
    print(json.dumps(resolved(config, world_size), indent=2), flush=True)
    if notes:
        print(f"warning: {config.name}: {' '.join(notes)}", file=sys.stderr)
    if limit := config.default_max_norm:
        print(
            f"gradient_clipping is left out, so it is {limit} unless your script clips.",
            file=sys.stderr,
        )
    print(_phases(config, steps, world_size), file=sys.stderr)
    return 0


def resolved(config: Config, world_size: int | None = None) -> dict[str, Any]:
    """A config of the same meaning, with defaults spelt out and without the engine's keys."""
    document, params = config.document, _params(config)
    limit = params.pop("max_grad_norm", 0.0)
    result = _batch_sizes(config, world_size) | {
        # Written out, the default would no longer yield to a script's own clipping.
        "gradient_clipping": None if config.default_max_norm else limit,
        "communication_data_type": document.communication_data_type,
        "fp16": {"enabled": document.fp16.enabled, **document.fp16.in_use()},
        "bf16": {"enabled": document.bf16.enabled},
        "optimizer": {"type": config.optimizer, "params": params},
    }
    if section := document.scheduler:
        values = _without_none(scheduler_values(section.type, section.params.arguments()))
        result["scheduler"] = {"type": section.type, "params": values}
    return _without_none(result)


def _params(config: Config) -> dict[str, Any]:
    """A default is left out if spelling it out would earn a remark, as when the rule ignores it."""
    given, plain = config.params.arguments(), options(config)
    params = {
        key: value
        for key, value in plain.values.items()
        if value is not None
        and (key in given or options(config, **{key: value}).remarks == plain.remarks)
    }
    params |= {key: None for key, value in given.items() if value is None}  # null has a meaning
    return params | ({"adam_w_mode": False} if config.optimizer == "Adam" else {})


def _batch_sizes(config: Config, world_size: int | None) -> dict[str, Any]:
    total = config.document.train_batch_size
    micro, accumulation = config.batches(world_size)
    known = world_size or total is None or config.document.gradient_accumulation_steps
    return {
        "train_batch_size": micro * accumulation * world_size if micro and world_size else total,
        "train_micro_batch_size_per_gpu": micro,
        "gradient_accumulation_steps": accumulation if known else None,
    }


def _without_none(section: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if value is not None}


def _phases(config: Config, steps: int | None, world_size: int | None) -> str:
    values, exact, _ = options(config)
    if exact is None:
        return f"{config.optimizer}: all steps are exact."
    if world_size == 1 and values.get("rule", "live") == "live":
        return f"{config.optimizer}: all steps are exact, because one rank has nothing to send."
    if every := values.get("sync_every"):
        first = WindowedOptions(sync_every=every).steps_per_exchange(1, 2)
        return f"{config.optimizer}: it exchanges every {first} steps at first, and up to {every}."
    scheduler = trial_scheduler(config)
    total = steps or (scheduler.length() if scheduler else None)
    brief = values["freeze_step"] is None and values["rule"] == "live"
    are = "are exact"
    if brief:
        dtype = DATA_TYPES.get(config.document.communication_data_type or "")
        bits = 8 * OneBitOptions(communication_dtype=dtype).warm_up_dtype.itemsize
        are = f"send {bits} bits per parameter"
    if total is None:
        line = f"the first {exact:,} steps {are}. Pass --steps to set that against the run."
    else:
        whose = "the" if steps else "the scheduler's"
        exact = min(exact, total)
        line = f"the first {exact:,} of {whose} {total:,} steps {are} ({exact / total:.1%})."
    if values["freeze_step"] is None and not brief:
        line += " More follow, at growing intervals."
    if values.get("local_step_clipper", 1) > 1:
        local = max(values["var_freeze_step"], exact if values["rule"] == "live" else 0)
        reached = total is None or local < total
        line += f" No step is local until after step {local:,}"
        line += "." if reached else ", so none will be."
    return f"{config.optimizer}: {line}"
