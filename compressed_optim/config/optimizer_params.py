"""The keys of ``optimizer.params``: the options that each optimizer's rules describe."""

import itertools
from typing import Any, ClassVar, Literal

from pydantic import field_validator
from pydantic.fields import FieldInfo

from compressed_optim.config.sections import Section
from compressed_optim.optimizers.adam import Adam, AdamScale, AdamW
from compressed_optim.optimizers.compressed import OneBitAdam, OneBitLamb, ZeroOneAdam
from compressed_optim.rules.options import Checked, option

COMPRESSED: dict[str, Any] = {c.__name__: c for c in (OneBitAdam, ZeroOneAdam, OneBitLamb)}
CLASSES: dict[str, Any] = COMPRESSED | {c.__name__: c for c in (Adam, AdamW, AdamScale)}
_UNUSED = "For DeepSpeed's engine; it changes nothing here"


class EngineKeys(Checked):
    """What DeepSpeed's engine takes for ``Adam`` and ``AdamW``, and our constructors do not."""

    adam_w_mode: bool = option(
        True,
        "False makes the decay of type `Adam` an L2 penalty. Type `AdamW` always decouples it.",
    )
    torch_adam: bool = option(
        False, "As in DeepSpeed, true makes decoupled `weight_decay` default to torch's 0.01"
    )
    bias_correction: Literal[True] = option(True, "It is always on")
    set_grad_none: bool = option(None, _UNUSED, "unused")
    fp32_optimizer_states: bool = option(None, _UNUSED, "unused")
    foreach: bool = option(None, _UNUSED, "unused")
    fused: bool = option(None, _UNUSED, "unused")


class OptimizerParams(Section):
    MISPLACED: ClassVar = {
        "communication_dtype": "give communication_data_type, at the top level",
        "learning_rate": "did you mean 'lr'?",
    }

    def arguments(self) -> dict[str, Any]:
        """Only the limit on skipped steps has a null that means something else than the default."""
        limit = self.model_dump(include={"max_skipped_steps"}, exclude_unset=True)
        return super().arguments() | limit

    def unused(self) -> list[str]:
        fields = type(self).model_fields
        return [key for key in super().arguments() if fields[key].description == _UNUSED]


class AdamParams(OptimizerParams):
    @field_validator("bias_correction", mode="before", check_fields=False)
    @classmethod
    def _always_corrected(cls, value: object) -> object:
        if value is False:
            raise ValueError("should be true or left out: Adam and AdamW always correct the bias")
        return value

    def arguments(self) -> dict[str, Any]:
        given = super().arguments()
        return {key: value for key, value in given.items() if key not in EngineKeys.model_fields}


def _params(kind: str) -> type[OptimizerParams]:
    """Where both of an optimizer's rules describe a key, the live one's words count."""
    rules = CLASSES[kind].RULES.values()
    fields: dict[str, FieldInfo] = {}
    for rule, attribute in itertools.product(rules, ("group_options", "options")):
        for key, field in rule.declared(attribute).model_fields.items():
            if field.description:
                fields.setdefault(key, field)
    if kind in ("Adam", "AdamW"):
        return AdamParams.with_keys(kind, fields | EngineKeys.model_fields)
    return OptimizerParams.with_keys(kind, fields)


OPTIMIZERS = {kind: _params(kind) for kind in CLASSES}
