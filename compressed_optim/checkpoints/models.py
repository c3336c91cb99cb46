"""A model's state, under names that do not depend on whether it is wrapped or compiled."""

from typing import Any

from torch import Tensor, nn

from compressed_optim.optim.parameters import Parameters


def state_of(model: nn.Module) -> dict[str, Any]:
    return {_plain(key): value for key, value in _unwrapped(model).state_dict().items()}


def load(model: nn.Module, entries: dict[str, Any]) -> None:
    """Some or all of what ``state_of`` gives."""
    model = _unwrapped(model)
    state = model.state_dict()  # for its names, and the versions of its modules
    for key in list(state):
        if _plain(key) in entries:
            state[key] = entries[_plain(key)]
        else:
            del state[key]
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


def require_fit(model: nn.Module, saved: dict[str, Any]) -> None:
    """Buffers are left to their modules, some of which resize them as they load."""
    own = state_of(model)
    for names, problem in (
        (own.keys() - saved.keys(), "this model has {}, which the saved one lacks"),
        (saved.keys() - own.keys(), "the saved model has {}, which this one lacks"),
    ):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise ValueError(problem.format(min(names) + more))
    for name in filter(own.__contains__, weights_of(model)):
        ours, theirs = (f"{t.dtype} of shape {tuple(t.shape)}" for t in (own[name], saved[name]))
        if ours != theirs:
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
