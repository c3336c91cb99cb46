"""The state that a live replica of OneBitDiLoCo gives to one that joins it."""

import hashlib

import torch
from torch import nn

from compressed_optim.checkpoints import contents, loading, models
from compressed_optim.checkpoints.contents import Stateful
from compressed_optim.checkpoints.ranks import Optimizer, Ranks
from compressed_optim.guards.consistency import options_of
from compressed_optim.params.checksums import digests
from compressed_optim.rules.window_exchange import ANCHOR, MOMENTUM, RESIDUAL

Parts = dict[str, Stateful | None]


def facts(model: nn.Module, optimizer: Optimizer, parts: Parts) -> dict[str, object]:
    """What must be the same on both."""
    rule, weights = optimizer.rule, models.weights_of(model)
    shapes = [f"{name} {tuple(p.shape)} {p.dtype}" for name, p in weights.items()]
    shapes += models.names_of(rule.placement.parameters, model)
    kinds = {f"the {name}": part and type(part).__name__ for name, part in parts.items()}
    kinds |= rule.inner.header() if rule.inner else {}
    return options_of(rule) | kinds | {"the parameters (by their checksum)": _digest(shapes)}


def anchors(model: nn.Module, optimizer: Optimizer) -> str:
    """The same on two replicas of which neither needs the other's state."""
    rule, sums = optimizer.rule, []
    for weight in model.parameters():
        state = rule.state.by_parameter.get(weight, {})
        start = state.get(ANCHOR, weight) if rule.progress.local_steps else weight
        sums += [digests([t.detach()]) for t in (start, state.get(MOMENTUM)) if t is not None]
    return _digest([rule.progress.local_steps, sums])


def packed(model: nn.Module, optimizer: Optimizer, parts: Parts) -> bytes:
    """A residual is of no use to another replica, and an anchor is most often the weight itself."""
    own = contents.taken(model, optimizer, parts["scheduler"], parts["scaler"], None)
    keys = [key for group in own["optimizer"]["param_groups"] for key in group["params"]]
    for key, name in zip(keys, own["names"], strict=True):
        state, weight = own["optimizer"]["state"].get(key, {}), own["model"][name]
        if RESIDUAL in state:
            state[RESIDUAL] = state[RESIDUAL].new_zeros(()).expand_as(state[RESIDUAL])
        anchor = state.get(ANCHOR)
        if anchor is not None and anchor.dtype == weight.dtype:
            state[ANCHOR] = weight if torch.equal(anchor.to(weight.device), weight) else anchor
    return contents.as_bytes(own)


def unpack(data: bytes, model: nn.Module, optimizer: Optimizer, parts: Parts) -> None:
    ranks = Ranks.of(optimizer, "cannot take over the state of another host")
    loading.install(ranks, contents.from_bytes(data), model, optimizer, parts)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
