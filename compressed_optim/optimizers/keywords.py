"""The keywords that the constructors of Adam's descendants take, besides their rules' options."""

from functools import wraps
from inspect import Parameter, signature
from typing import Any, TypeVar, get_type_hints

from compressed_optim.rules.options import Checked, Flag

Class = TypeVar("Class", bound=Any)


class TorchKeywords(Checked):
    """The first three choose among torch's implementations of one rule, so they change nothing."""

    foreach: object = None
    fused: object = None
    capturable: object = None
    maximize: Flag = False
    differentiable: Flag = False
    decoupled_weight_decay: Flag = True

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> dict[str, Any]:
        """Remove them, and return those that groups are to hold.

        A group holds none at its usual value: torch.distributed.checkpoint would miss it in a file.
        """
        given = {name: v for name in cls.model_fields if (v := options.pop(name, None)) is not None}
        hints = {"foreach", "fused", "capturable"}
        return cls.of(given).model_dump(exclude=hints, exclude_defaults=True)


def spelled_out(cls: Class) -> Class:
    """List ``**options`` in a constructor's signature, for ``help()`` and for LightningCLI.

    A default is None unless all of the class's ``RULES`` have the same.
    """
    inherited, own = cls.__init__, signature(cls.__init__)
    by_rule = [
        rule.declared("options").model_fields
        | {k: f for k, f in rule.declared("group_options").model_fields.items() if f.description}
        for rule in cls.RULES.values()
    ]
    keywords: dict[str, tuple[Any, object]] = {"process_group": (object, None)}
    keywords |= dict.fromkeys(TorchKeywords.model_fields, (bool | None, None))
    for rule, fields in zip(cls.RULES.values(), by_rule, strict=True):
        # Unlike a field's annotation, these are without pydantic's checks.
        types = get_type_hints(rule.declared("group_options"))
        types |= get_type_hints(rule.declared("options"))
        for name, field in fields.items():
            agreed = all(name in each and each[name].default == field.default for each in by_rule)
            keywords[name] = types[name] | None, field.default if agreed else None
    listed = [each for each in own.parameters.values() if each.kind is not Parameter.VAR_KEYWORD]
    listed += [
        Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=default)
        for name, (annotation, default) in keywords.items()
        if name not in own.parameters and name != "l2_decay"  # which the constructor sets
    ]

    @wraps(inherited)
    def __init__(*args: Any, **options: Any) -> None:
        inherited(*args, **options)

    __init__.__signature__ = own.replace(parameters=listed)  # type: ignore[attr-defined]
    cls.__init__ = __init__
    return cls
