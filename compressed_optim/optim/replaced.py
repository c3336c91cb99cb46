"""Tells when a module has been given a new parameter in place of one that an optimizer holds."""

import weakref
from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakTensorKeyDictionary

_homes = WeakTensorKeyDictionary()  # of replaced parameters: their module, and their name in it


def _note(module: nn.Module, name: str, new: Tensor | None) -> None:
    if (old := module._parameters.get(name)) is not None and old is not new:
        _homes[old] = weakref.ref(module), name


# An optimizer is never shown the modules. This sees assignments, and load_state_dict(assign=True).
register_module_parameter_registration_hook(_note)


def superseded() -> Iterator[tuple[Tensor, Tensor]]:
    """Each parameter that has no gradient while its successor has one, and that successor."""
    for key, (home, name) in list(_homes.data.items()):
        if (old := key()) is None or old.grad is not None or (module := home()) is None:
            continue
        if (new := module._parameters.get(name)) is not None and new.grad is not None:
            yield old, new
