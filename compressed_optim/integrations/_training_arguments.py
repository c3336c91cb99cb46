"""Completes a config from a Trainer's arguments, and checks that the two agree."""

from dataclasses import replace
from typing import Any

from compressed_optim.config.constructors import options
from compressed_optim.config.loading import Config, Source, load_config
from compressed_optim.config.reading import ConfigError
from compressed_optim.integrations._frameworks import entry

_ANY_LENGTH = 10**9  # of a run whose data the Trainer has not measured yet


def complete(source: Source, args: Any, steps: int | None = None) -> Config:
    """Without ``steps``, only the config's optimizer may be built."""
    given = _given(args, steps or _ANY_LENGTH)
    auto = {key: value for key, (_, value) in given.items()}
    config = load_config(source, auto=auto | {"scheduler.params.warmup_min_lr": 0})
    unchecked = {key for key in given if steps is None and key.startswith("scheduler.")}
    if args.auto_find_batch_size:
        unchecked |= {"train_batch_size", "train_micro_batch_size_per_gpu"}
    document = _as_written(config)
    if clashes := [
        f"{key} is {written}, but {name} is {value}"
        for key, (name, value) in given.items()
        if key not in unchecked and (written := entry(document, key)) not in (None, value)
    ]:
        raise ConfigError(
            f"{config.name} contradicts the TrainingArguments: {'; '.join(clashes)}. Make them "
            'agree, or write "auto" in the config.'
        )
    # The Trainer asks for clipping at each step, so the optimizer needs no limit of its own.
    values = {
        key: auto[f"optimizer.params.{key}"] for key in ("lr", "betas", "eps", "weight_decay")
    }
    params = config.params.model_copy(update=values | {"max_grad_norm": 0})
    config = replace(config, params=params, default_max_norm=0.0)
    options(config)
    return config


def displaced(config: Config, args: Any) -> list[str]:
    """A remark on the arguments that were set, and that the config leaves without effect."""
    unused = {
        "optim": args.optim not in ("adamw_torch", "adamw_torch_fused"),
        "optim_args": args.optim_args,
    }
    if config.document.scheduler:
        params = entry(_as_written(config), "scheduler.params")
        warmups = (entry(params, key) for key in ("warmup_steps", "warmup_num_steps"))
        unused |= {
            "lr_scheduler_type": args.lr_scheduler_type != "linear",
            "lr_scheduler_kwargs": args.lr_scheduler_kwargs,
            "warmup_steps": args.warmup_steps and not any(warmups),
        }
    names = ", ".join(name for name, is_set in unused.items() if is_set)
    return [f"It takes the place of these TrainingArguments: {names}."] if names else []


def _given(args: Any, steps: int) -> dict[str, tuple[str, Any]]:
    """By the config's key: what the Trainer calls it, and its value."""
    micro, accumulation = args.per_device_train_batch_size, args.gradient_accumulation_steps
    lr, length = ("learning_rate", args.learning_rate), ("the number of steps", steps)
    clipping, warmup = ("max_grad_norm", max(args.max_grad_norm, 0)), args.get_warmup_steps(steps)
    return {
        "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", micro),
        "gradient_accumulation_steps": ("gradient_accumulation_steps", accumulation),
        "train_batch_size": ("the batch of all ranks", micro * accumulation * args.world_size),
        "gradient_clipping": clipping,
        "fp16.enabled": ("fp16", args.fp16 or args.fp16_full_eval),
        "bf16.enabled": ("bf16", args.bf16 or args.bf16_full_eval),
        "optimizer.params.lr": lr,
        "optimizer.params.betas": ("(adam_beta1, adam_beta2)", (args.adam_beta1, args.adam_beta2)),
        "optimizer.params.eps": ("adam_epsilon", args.adam_epsilon),
        "optimizer.params.weight_decay": ("weight_decay", args.weight_decay),
        "optimizer.params.max_grad_norm": clipping,
        "scheduler.params.warmup_max_lr": lr,
        "scheduler.params.base_lr": lr,
        "scheduler.params.warmup_num_steps": ("warmup_steps", max(warmup, 1)),  # it cannot be 0
        "scheduler.params.warmup_steps": ("warmup_steps", warmup),
        "scheduler.params.total_num_steps": length,
        "scheduler.params.total_steps": length,
    }


def _as_written(config: Config) -> dict[str, Any]:
    """Without the keys that it leaves out."""
    return config.document.model_dump(exclude_unset=True, serialize_as_any=True)
