"""The exact optimizer that a compressed one is to be compared with."""

from dataclasses import replace

from compressed_optim.config.constructors import options
from compressed_optim.config.loading import Config
from compressed_optim.config.optimizer_params import EXACT, OPTIMIZERS, EngineKeys
from compressed_optim.config.reading import ConfigError


def baseline(config: Config, steps: int) -> tuple[str, Config]:
    """Its name, and the same config with that for its optimizer."""
    if config.optimizer in EXACT:
        raise ConfigError(
            f"{config.name}: the optimizer is {config.optimizer} already, which is exact, so drop "
            "--compare"
        )
    if config.optimizer == "OneBitLamb":
        # The published rule takes one exact step fewer than freeze_step.
        changes = {"freeze_step": steps + 1, "hierarchical": False}
        return "LAMB", replace(config, params=config.params.model_copy(update=changes))
    values = options(config).values
    exact = OPTIMIZERS[name := values.get("inner", "AdamW")]
    common = (values.keys() & exact.model_fields.keys()) - EngineKeys.model_fields.keys()
    params = exact(**{key: values[key] for key in common})
    return name, replace(config, optimizer=name, params=params)
