"""What a model says of its parameters, for an optimizer that may not have been shown the model."""

import gc
from collections.abc import Iterable

from torch import Tensor, nn

_IGNORE_LIST = "_ddp_params_and_buffers_to_ignore"


def ignored(models: Iterable[nn.Module] | None = None) -> set[Tensor]:
    """The parameters and buffers on DDP's ignore list, of these models or of any."""
    return {
        tensor
        for model in (_alive() if models is None else models)
        if (names := vars(model).get(_IGNORE_LIST, getattr(type(model), _IGNORE_LIST, None)))
        for named in (model.named_parameters, model.named_buffers)
        for name, tensor in named(remove_duplicate=False)
        if name in names or f".{name}" in names  # DDP writes the root's own in both ways
    }


def renormalized() -> set[Tensor]:
    """Embeddings with a ``max_norm``. Each rank's forward pass rewrites the rows that it reads."""
    kinds = nn.Embedding, nn.EmbeddingBag
    return {module.weight for module in _alive() if isinstance(module, kinds) and module.max_norm}


def _alive() -> list[nn.Module]:
    """It takes a tenth of a second, so it is only for when ranks have been found to differ."""
    return [found for found in gc.get_objects() if issubclass(type(found), nn.Module)]
