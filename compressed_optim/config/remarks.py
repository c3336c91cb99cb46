"""What in a config will not have the effect that its author may expect."""

from compressed_optim.config.constructors import options, scheduler_values, trial_scheduler
from compressed_optim.config.loading import Config
from compressed_optim.config.optimizer_params import DILOCO
from compressed_optim.schedules.base import Schedule, groups
from compressed_optim.schedules.cyclical import CYCLE_BETA2
from compressed_optim.warnings import warn

DEEPSPEED_FREEZE_STEP = 100_000
_IN_PLACE_OF_LR = (
    "warmup_max_lr",
    "cycle_max_lr",
    "lr_range_test_min_lr",
    "base_lr",
    "learning_rate",
    "values",
)


def announce(config: Config, notes: list[str]) -> None:
    if notes:
        warn(f"{config.name}: {' '.join(notes)}")


def duties(config: Config, world_size: int | None) -> list[str]:
    """What DeepSpeed's engine would have done, and is now up to the caller."""
    micro_batch, accumulation = config.batches(world_size)
    tasks = [_precision_duty(config, name) for name in config.precisions()]
    size = f" of {micro_batch}" if micro_batch else ""
    total = config.document.train_batch_size
    undecided = not world_size and not config.document.gradient_accumulation_steps
    if accumulation > 1:
        tasks.append(f"average gradients over {accumulation} micro-batches{size} per step")
    elif undecided and total and micro_batch and total > micro_batch:
        tasks.append(f"average gradients over {total // micro_batch} / ranks micro-batches{size}")
    return [f"Your training loop must {' and '.join(tasks)}."] if tasks else []


def _precision_duty(config: Config, name: str) -> str:
    duty, fp16 = f"apply {name} with torch.autocast", config.document.fp16
    if name == "bf16":
        return duty
    arguments = ", ".join(f"{key}={value}" for key, value in fp16.scaler_arguments().items())
    fixed = f" (held by update({fp16.loss_scale}))" if fp16.loss_scale else ""
    return f"{duty} and compressed_optim.GradScaler(device, {arguments}){fixed}"


def remarks(config: Config, total_steps: int | None, built: Schedule | None = None) -> list[str]:
    """``built`` is the config's scheduler, if the caller has it."""
    notes = []
    if unused := config.engine_keys():
        notes.append(f"These keys are for DeepSpeed's engine, and unused: {', '.join(unused)}.")
    if len(config.precisions()) > 1:
        notes.append("fp16 and bf16 are both enabled, which DeepSpeed refuses; keep one.")
    if config.optimizer == "AdamW" and getattr(config.params, "adam_w_mode", None) is False:
        notes.append("adam_w_mode is unused with type AdamW; for L2 decay, use type Adam.")
    if config.optimizer == DILOCO and config.document.communication_data_type:
        notes.append(f"communication_data_type is unused, because {DILOCO} sends only bits.")
    notes += options(config).remarks
    if scheduler := built or trial_scheduler(config):
        notes += _on_scheduler(config, scheduler, total_steps)
    return notes + _on_warmup(config, total_steps or (scheduler.length() if scheduler else None))


def _on_scheduler(config: Config, scheduler: Schedule, total_steps: int | None) -> list[str]:
    section = config.document.scheduler
    assert section
    notes, given = scheduler.remarks(), config.params.arguments()
    values = scheduler_values(section.type, section.params.arguments())
    for key in (key for key in _IN_PLACE_OF_LR if values.get(key) is not None):
        lr = values[key]
        peak = lr[0] if key == "values" else lr
        if "lr" in given and peak != given["lr"]:
            notes.append(f"The scheduler's {key} ({lr}) takes the place of lr ({given['lr']}).")
        own_lrs = {group.own for group in groups(scheduler.optimizer)}
        if len(own_lrs) > 1 and not isinstance(peak, list):
            notes.append(
                f"The scheduler's {key} gives one learning rate to groups whose own differ."
            )
    cycled = values.get("cycle_max_mom"), CYCLE_BETA2
    if values.get("cycle_momentum") and given.get("betas", cycled) != cycled:
        notes.append(
            f"OneCycle replaces betas: it cycles the first, and the second is {cycled[1]}."
        )
    if total_steps and (length := scheduler.length()) and length < total_steps:
        notes.append(f"The schedule ends after {length:,} of the {total_steps:,} steps.")
    return notes


def _on_warmup(config: Config, total_steps: int | None) -> list[str]:
    values, exact, _ = options(config)
    if "freeze_step" not in values or exact is None:
        return []
    freeze_step = values["freeze_step"] or 0
    if total_steps is not None and total_steps <= exact:
        cause = f"freeze_step is {freeze_step}" if freeze_step else f"the warm-up takes {exact}"
        return [f"Nothing will be compressed: {cause}, of {total_steps} steps in all."]
    if total_steps is None and freeze_step >= DEEPSPEED_FREEZE_STEP:
        return [
            f"freeze_step is {freeze_step:,}, which is probably a mistake: most runs end sooner, "
            f"with nothing compressed. DeepSpeed's default is {DEEPSPEED_FREEZE_STEP:,}; "
            + ("leave it out." if values["rule"] == "live" else "try 15% of the run.")
        ]
    return []
