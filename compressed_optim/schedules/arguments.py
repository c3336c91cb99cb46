"""Checks a schedule's arguments by their annotations, which also declare its keys in a config.

The arguments become plain numbers and lists, which ``weights_only`` can load.
"""

import functools
import inspect
from collections.abc import Callable
from numbers import Real
from typing import Annotated, Any, Literal, TypeVar, cast

from pydantic import Field, ValidationInfo, WrapValidator, create_model
from torch.optim import Optimizer

from compressed_optim.rules import options
from compressed_optim.rules.options import NUMBER, Beta, Checked, Count, NonNegative, Positive

Constructor = TypeVar("Constructor", bound=Callable[..., None])


def _or_fraction(value: Any, parse: Callable[[object], float], info: ValidationInfo) -> float:
    """A script may work out a length as a fraction of the run, so there it need not be whole."""
    if info.context == options.FROM_PYTHON and isinstance(value, Real) and float(value) % 1 > 0:
        return parse(value // 1) + float(value) % 1
    return parse(value)


PerGroup = NonNegative | list[NonNegative]
Momenta = Beta | list[Beta]
Fraction = Annotated[float, Field(ge=0, le=1), NUMBER]
Length = Annotated[Positive, WrapValidator(_or_fraction)]
LengthOrZero = Annotated[Count, WrapValidator(_or_fraction)]
Iteration = Annotated[int, Field(ge=-1), NUMBER]
WarmupType = Annotated[Literal["log", "linear"], options.any_case("log", "linear")]


@functools.cache
def declared(constructor: Callable[..., None]) -> type[Checked]:
    """The arguments that follow the optimizer."""
    parameters = list(inspect.signature(constructor).parameters.values())[2:]
    fields: dict[str, Any] = {
        p.name: (p.annotation, ... if p.default is p.empty else p.default) for p in parameters
    }
    return create_model("Arguments", __base__=Checked, **fields)


def checked(constructor: Constructor) -> Constructor:
    @functools.wraps(constructor)
    def checking(self: object, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(constructor).bind(self, optimizer, *args, **kwargs).arguments
        values = dict(declared(constructor).of(given))
        for name, value in values.items():
            if name not in ("boundaries", "values"):  # these lists run over time
                require_one_per_group(name, value, optimizer)
        constructor(self, optimizer, **values)

    return cast(Constructor, checking)


def require_one_per_group(name: str, value: object, optimizer: Optimizer) -> None:
    if isinstance(value, list) and len(value) != (groups := len(optimizer.param_groups)):
        raise ValueError(f"{name} has {len(value)} values, but there are {groups} parameter groups")


def require_warmup_within(warmup_name: str, warmup: float, total_name: str, total: float) -> None:
    if warmup > total:
        raise ValueError(
            f"{warmup_name} ({warmup:.15g}) is more than {total_name} ({total:.15g}), so the "
            "warm-up would never end"
        )
