"""What a model says of its parameters, for an optimizer that may not have been shown the model."""

import gc
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakValueDictionary, ref

from torch import Tensor, nn
from torch.nn.modules import module as hooks
from torch.utils.weak import WeakTensorKeyDictionary

_IGNORE_LIST = "_ddp_params_and_buffers_to_ignore"
_EMBEDDINGS = nn.Embedding, nn.EmbeddingBag
_built: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
_homes = WeakTensorKeyDictionary()  # of replaced parameters: their module, and their name in it


def _note(module: nn.Module, _: str, part: object) -> None:
    """A copied model registers nothing, until a wrapper such as DDP takes it as a part."""
    _built.update({id(each): each for each in (module, part) if isinstance(each, nn.Module)})


def _note_parameter(module: nn.Module, name: str, new: Tensor | None) -> None:
    """It sees assignments, and ``load_state_dict(assign=True)``."""
    _note(module, name, new)
    if (old := module._parameters.get(name)) is not None and old is not new:
        _homes[old] = ref(module), name


hooks.register_module_module_registration_hook(_note)
hooks.register_module_parameter_registration_hook(_note_parameter)


def superseded() -> Iterator[tuple[Tensor, Tensor]]:
    """Each parameter that has no gradient while its successor has one, and that successor."""
    for key, (home, name) in list(_homes.data.items()):
        if (old := key()) is None or old.grad is not None or (module := home()) is None:
            continue
        if (new := module._parameters.get(name)) is not None and new.grad is not None:
            yield old, new


def ignored(models: Iterable[nn.Module] | None = None) -> set[Tensor]:
    """The parameters and buffers on DDP's ignore list, of these models or of any."""
    return {
        tensor
        for model in (list(_built.values()) if models is None else models)
        if (names := vars(model).get(_IGNORE_LIST, getattr(type(model), _IGNORE_LIST, None)))
        for named in (model.named_parameters, model.named_buffers)
        for name, tensor in named(remove_duplicate=False)
        if name in names or f".{name}" in names  # DDP writes the root's own in both ways
    }


def renormalized() -> set[Tensor]:
    """Embeddings with a ``max_norm``. Each rank's forward pass rewrites the rows that it reads."""
    return {module.weight for module in _alive(*_EMBEDDINGS) if getattr(module, "max_norm", None)}


def embeddings_and_heads(parameters: Iterable[Tensor]) -> set[Tensor]:
    """Of the models that hold these parameters. A model's head is its last matrix."""
    ours, alive = set(parameters), [m for m in _alive(nn.Module) if "_modules" in vars(m)]
    found = {module.weight for module in alive if isinstance(module, _EMBEDDINGS)}
    parts = {id(part) for module in alive for part in module._modules.values()}
    for model in (module for module in alive if id(module) not in parts):
        held = [p for _, p in model.named_parameters(remove_duplicate=False)]
        if not ours.isdisjoint(held):
            found.update([p for p in held if p.dim() > 1][-1:])
    return found


def _alive(*kinds: type[nn.Module]) -> list[Any]:
    return [found for found in gc.get_objects() if issubclass(type(found), kinds)]
