"""The keys of ``optimizer.params``: the options that each optimizer's rules describe."""

from typing import Any, ClassVar, Literal

from pydantic import field_validator
from pydantic.fields import FieldInfo

from compressed_optim.config.diloco import InnerKeys, build_diloco
from compressed_optim.config.sections import Section
from compressed_optim.optimizers.adam import Adam, AdamScale, AdamW
from compressed_optim.optimizers.compressed import OneBitAdam, OneBitLamb, ZeroOneAdam
from compressed_optim.optimizers.muon import Muon
from compressed_optim.rules.options import Checked, option
from compressed_optim.rules.windowed import WindowedOptions

COMPRESSED: dict[str, Any] = {c.__name__: c for c in (OneBitAdam, ZeroOneAdam, OneBitLamb)}
DILOCO = "OneBitDiLoCo"
EXACT: dict[str, Any] = {c.__name__: c for c in (Adam, AdamW, AdamScale, Muon)}
CLASSES: dict[str, Any] = COMPRESSED | {DILOCO: build_diloco} | EXACT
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


def models_of(kind: str) -> list[Any]:
    """The classes of an optimizer's group keys and of its options, for each of its rules."""
    if kind == DILOCO:
        return [InnerKeys, WindowedOptions]
    rules = CLASSES[kind].RULES.values()
    return [rule.declared(name) for rule in rules for name in ("group_options", "options")]


def _params(kind: str) -> type[OptimizerParams]:
    """Where both of an optimizer's rules describe a key, the live one's words count."""
    fields: dict[str, FieldInfo] = {}
    for model in models_of(kind):
        for key, field in model.model_fields.items():
            if field.description:
                fields.setdefault(key, field)
    if kind in ("Adam", "AdamW"):
        return AdamParams.with_keys(kind, fields | EngineKeys.model_fields)
    return OptimizerParams.with_keys(kind, fields)


OPTIMIZERS = {kind: _params(kind) for kind in CLASSES}
