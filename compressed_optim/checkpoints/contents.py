"""What a rank saves, and how tensors that ranks have in common are stored only once."""

import hashlib
import io
import pickle
import re
from collections.abc import Collection, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from compressed_optim.checkpoints import models
from compressed_optim.checkpoints.ranks import Optimizer
from compressed_optim.checkpoints.state import BOXES

Contents = dict[str, Any]  # model, optimizer, names, scheduler, scaler, extra; under FSDP, boxes


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any], /) -> object: ...


def companions(scheduler: Stateful | None, scaler: Stateful | None) -> dict[str, Stateful | None]:
    """A disabled scaler has no state, and counts as none."""
    enabled = scaler is not None and scaler.state_dict()
    return {"scheduler": scheduler, "scaler": scaler if enabled else None}


def taken(
    model: nn.Module,
    optimizer: Optimizer,
    scheduler: Stateful | None,
    scaler: Stateful | None,
    extra: Any,
) -> Contents:
    """This rank's. It raises if they would not load."""
    own: Contents = {"optimizer": optimizer.rank_state(), "extra": extra}
    # In this order: FSDP may leave whole weights in modules until it is asked for their state.
    own["model"] = models.state_of(model)
    own["names"] = models.names_of(optimizer.rule.placement.parameters, model)
    if boxes := models.boxes_of(model):
        own[BOXES] = boxes
    for name, part in companions(scheduler, scaler).items():
        own[name] = None if part is None else (type(part).__name__, part.state_dict())
    _require_loadable(own)
    return own


def as_bytes(value: Any) -> bytes:
    torch.save(value, stream := io.BytesIO())
    return stream.getvalue()


def from_bytes(data: bytes) -> Any:
    """It runs no code of the sender's."""
    return torch.load(io.BytesIO(data), "cpu", weights_only=True, mmap=False)


def _require_loadable(contents: Contents) -> None:
    parts = {
        "extra": contents["extra"],
        "the scheduler's state": contents["scheduler"],
        "the scaler's state": contents["scaler"],
        "a parameter group": contents["optimizer"]["param_groups"],
        "the model's state": [v for v in contents["model"].values() if type(v) is not Tensor],
    }
    for name, part in parts.items():
        try:
            from_bytes(as_bytes(part))
        except (pickle.PickleError, AttributeError, TypeError) as error:
            culprit = re.search(r"GLOBAL (\S+)", str(error))
            raise TypeError(
                f"{name} would not load with weights_only=True "
                f"({f'it needs {culprit[1]}' if culprit else error}). Use tensors, Python's own "
                "numbers and strings, and lists, tuples and dicts of them."
            ) from error


def fingerprints(contents: Contents) -> dict[str, str]:
    return {
        place: _fingerprint(value)
        for place, holder, key in _places(contents)
        if type(value := holder[key]) is Tensor and value.layout is torch.strided
    }


def take_out(contents: Contents, places: Collection[str]) -> dict[str, Tensor]:
    taken = {}
    for place, holder, key in _places(contents):
        if place in places:
            taken[place], holder[key] = holder[key], None
    contents["shared"] = list(taken)
    return taken


def put_back(contents: Contents, shared: dict[str, Tensor]) -> Contents:
    places = set(contents.pop("shared"))
    for place, holder, key in _places(contents):
        if place in places:
            holder[key] = shared[place]
    return contents


def _places(contents: Contents) -> Iterator[tuple[str, dict[str, Any], str]]:
    holders = {"model": contents["model"]}
    holders |= {f"state/{n}": state for n, state in contents["optimizer"]["state"].items()}
    for name, holder in holders.items():
        for key in holder:
            yield f"{name}/{key}", holder, key


def _fingerprint(tensor: Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    if tensor.numel():
        dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        digest.update(dense.view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]
