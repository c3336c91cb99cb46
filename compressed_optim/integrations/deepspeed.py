"""DeepSpeed's engine, with the 1-bit optimizers that it no longer has."""

from collections.abc import Callable
from typing import Any

from torch import nn

from compressed_optim.integrations._frameworks import needing
from compressed_optim.integrations._releases import require_release
from compressed_optim.optimizers.base import DataParallelOptimizer
from compressed_optim.warnings import warn

with needing("deepspeed"):
    require_release("deepspeed")
    import deepspeed

    from compressed_optim.integrations import _deepspeed_config as configs
    from compressed_optim.integrations._deepspeed_engine import Engine, require_data_parallel

__all__ = ["initialize"]


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = deepspeed.TORCH_DISTRIBUTED_DEFAULT_PORT,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[..., Any] | None = None,
    config: configs.Source | None = None,
    mesh_param: Any = None,
    config_params: configs.Source | None = None,
) -> tuple[Any, Any, Any, Any]:
    """``deepspeed.initialize``, for configs that name one of our compressed optimizers.

    The optimizer averages and clips in the engine's place, and each rank's own state goes into
    the engine's checkpoints. With an optimizer that DeepSpeed has, this is ``deepspeed.initialize``
    itself. Every rank must call it, and the engine's ``save_checkpoint``, ``save_16bit_model`` and
    ``load_checkpoint``.

    The optimizer comes back unwrapped in every precision, with ``cur_scale`` and ``overflow``. The
    config's scheduler is ours of that name, or else torch's. An ``lr_scheduler`` must be a function
    of the optimizer, unless you pass ``optimizer`` too. The engine averages any trainable
    parameters that ``model_parameters`` leaves out in full.

    ``timers.throughput.synchronized`` defaults to false, since a wait for the whole device would
    undo ``overlap``. The hybrid engine, DeepCompile, universal checkpoints and a
    ``gradient_allreduce_op`` of ``sum`` are refused.

    Example::

        engine, optimizer, loader, scheduler = initialize(model=model, config="ds_config.json")

    Args:
        optimizer: Takes the place of the config's. It may be one of this library's, built after
            the model was moved to its device.

    The other arguments are DeepSpeed's.

    Returns:
        The engine, the optimizer, a loader of ``training_data`` or None, and the scheduler or None.

    Raises:
        ValueError: The config cannot be used, or the ranks would not hold whole replicas.
    """
    if model is None:
        raise TypeError("initialize() needs a model")
    written = configs.read(args, config, config_params)
    common = {
        "args": args,
        "model": model,
        "model_parameters": model_parameters,
        "training_data": training_data,
        "lr_scheduler": lr_scheduler,
        "mpu": mpu,
        "dist_init_required": dist_init_required,
        "collate_fn": collate_fn,
    }
    named = configs.names_ours(written)
    if not (named if optimizer is None else isinstance(optimizer, DataParallelOptimizer)):
        if named:
            warn(
                f"Nothing will be compressed: optimizer= takes the place of the one in "
                f"{written.name}. Leave that argument out."
            )
        result: tuple[Any, Any, Any, Any] = deepspeed.initialize(
            optimizer=_refusing_ours(optimizer) if callable(optimizer) else optimizer,
            distributed_port=distributed_port,
            config=None if config is None and config_params is None else written.values,
            mesh_param=mesh_param,
            **common,
        )
        return result

    if optimizer is None and not (lr_scheduler is None or callable(lr_scheduler)):
        raise ValueError(
            "lr_scheduler belongs to another optimizer than the one that the config describes. "
            "Pass a function that builds it: lr_scheduler=lambda optimizer: ..."
        )
    plan = configs.plan(written, optimizer, has_scheduler=lr_scheduler is not None)
    deepspeed.init_distributed(
        deepspeed.get_accelerator().communication_backend_name(),
        distributed_port=distributed_port,
        dist_init_required=dist_init_required,
    )
    parsed = deepspeed.DeepSpeedConfig(plan.for_engine, mpu)
    require_data_parallel(model, parsed, mesh_param)
    engine = Engine(plan, config=plan.for_engine, config_class=parsed, **common)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def _refusing_ours(factory: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """DeepSpeed calls it only when the choice of engine has been made."""

    def checked(parameters: Any) -> Any:
        if isinstance(built := factory(parameters), DataParallelOptimizer):
            raise ValueError(
                f"optimizer= is a function that builds {type(built).__name__}, so the engine would "
                "go on sending full gradients. Pass the optimizer itself, or name it in the config."
            )
        return built

    return checked
