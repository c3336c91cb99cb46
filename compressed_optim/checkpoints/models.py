"""A model's state, under names that do not depend on whether it is wrapped or compiled.

torch's ``get_model_state_dict`` would rename the weights of a DDP model within another module,
so that saved ones no longer fit, and raises on keys that a module adds to its own state dict.
"""

from typing import Any

from torch import Tensor, nn

from compressed_optim.params import shards
from compressed_optim.params.parameters import Parameters


def state_of(model: nn.Module) -> dict[str, Any]:
    """With this rank's shards in place of sharded tensors."""
    return {_plain(key): shards.local(v) for key, v in _unwrapped(model).state_dict().items()}


def boxes_of(model: nn.Module) -> dict[str, list[Any]]:
    """Where those shards lie."""
    state = _unwrapped(model).state_dict().items()
    return {_plain(key): list(shards.box_of(v)) for key, v in state if shards.is_sharded(v)}


def load(model: nn.Module, entries: dict[str, Any]) -> None:
    """Some or all of what ``state_of`` gives."""
    model = _unwrapped(model)
    state = model.state_dict()  # for its names, and the versions of its modules
    for key, own in list(state.items()):
        if _plain(key) not in entries:
            del state[key]
        elif shards.is_sharded(own):
            state[key] = shards.spread(entries[_plain(key)], shards.box_of(own), own)
        else:
            state[key] = entries[_plain(key)]
    model.load_state_dict(state, strict=False)


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    named = _unwrapped(model).named_parameters(remove_duplicate=False)
    return {_plain(name): weight for name, weight in named}


def names_of(parameters: Parameters, model: nn.Module) -> list[str]:
    """The model's name for each of an optimizer's parameters."""
    names = {weight: name for name, weight in weights_of(model).items()}
    for tensor, label in zip(parameters.tensors, parameters.labels, strict=True):
        if tensor not in names:
            raise ValueError(
                f"the optimizer's {label} is not in the model, so a checkpoint would lack it. "
                "Pass a module that holds all that is trained, such as an nn.ModuleDict."
            )
    return [names[tensor] for tensor in parameters.tensors]


def require_fit(model: nn.Module, saved: dict[str, Any], boxes: dict[str, list[Any]]) -> None:
    """Buffers are left to their modules, some of which resize them as they load."""
    own = state_of(model)
    for names, problem in (
        (own.keys() - saved.keys(), "this model has {}, which the saved one lacks"),
        (saved.keys() - own.keys(), "the saved model has {}, which this one lacks"),
    ):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise ValueError(problem.format(min(names) + more))
    for name, weight in weights_of(model).items():
        if name not in own:
            continue
        shape = shards.Box(*boxes[name]).shape if name in boxes else saved[name].shape
        ours = f"{weight.dtype} of shape {tuple(weight.shape)}"
        if ours != (theirs := f"{saved[name].dtype} of shape {tuple(shape)}"):
            raise ValueError(f"the saved {name} is {theirs}, but this model's is {ours}")


def _unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an nn.Module, but is a {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrapped(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else _unwrapped(compiled)


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")
