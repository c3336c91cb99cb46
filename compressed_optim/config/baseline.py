"""The exact optimizer that a compressed one is to be compared with."""

from dataclasses import replace

from compressed_optim.config.constructors import options
from compressed_optim.config.loading import Config
from compressed_optim.config.optimizer_params import COMPRESSED, OPTIMIZERS, EngineKeys
from compressed_optim.config.reading import ConfigError


def baseline(config: Config, steps: int) -> tuple[str, Config]:
    """Its name, and the same config with that for its optimizer."""
    if config.optimizer not in COMPRESSED:
        raise ConfigError(
            f"{config.name}: the optimizer is {config.optimizer} already, which is exact, so drop "
            "--compare"
        )
    if config.optimizer == "OneBitLamb":
        # The published rule takes one exact step fewer than freeze_step.
        changes = {"freeze_step": steps + 1, "hierarchical": False}
        return "LAMB", replace(config, params=config.params.model_copy(update=changes))
    values, exact = options(config).values, OPTIMIZERS["AdamW"]
    common = (values.keys() & exact.model_fields.keys()) - EngineKeys.model_fields.keys()
    params = exact(**{key: values[key] for key in common})
    return "AdamW", replace(config, optimizer="AdamW", params=params)
