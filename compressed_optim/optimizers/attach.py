"""``attach``: keeps all of a model in step, whether or not DDP wraps it."""

from collections.abc import Iterator
from functools import partial
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from compressed_optim.guards import averaging
from compressed_optim.optimizers import clipping, ddp
from compressed_optim.optimizers.stepping import SteppingOptimizer
from compressed_optim.params import modules, shards
from compressed_optim.params.fsdp import FsdpPlacement
from compressed_optim.params.placement import Placement
from compressed_optim.rules.base import Rule


def attach(model: nn.Module, optimizer: SteppingOptimizer) -> None:
    placement, writes = optimizer.placement, optimizer.guards.writes
    if not isinstance(model, nn.Module):
        raise TypeError(f"attach() takes an nn.Module, not {type(model).__name__}")
    held = placement.parameters.numbers
    wrappers = [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
    if not isinstance(placement, FsdpPlacement) and held.keys().isdisjoint(model.parameters()):
        raise ValueError("this optimizer has none of the model's parameters")
    for wrapper in wrappers:
        if not held.keys().isdisjoint(wrapper.parameters()):
            ddp.attach(wrapper, optimizer)
    if placement.weight_replicas.world_size == 1:
        return
    ignored = modules.ignored(model.modules())
    placement.parameters.ignore(ignored)
    followed = {*held, *ignored, *writes.others}
    frozen = [p for p in model.parameters() if p not in followed and not p.requires_grad]
    writes.others += [
        p for p in frozen if not shards.is_sharded(p) and p.device == placement.device
    ]

    wrapped = {tensor for wrapper in wrappers for _, tensor in _named_tensors(wrapper)} | ignored
    bare = {name: tensor for name, tensor in _named_tensors(model) if tensor not in wrapped}
    if bare and model not in _attached:
        _broadcast({name: t for name, t in bare.items() if t not in held}, placement)
        _attached[model] = _OtherGradients(
            [p for p in model.parameters() if p not in wrapped], optimizer.rule
        )
    if bare:
        _attached[model].rule = ref(optimizer.rule)
        optimizer.guards.buffers.add(model, set(bare.values()))


class _OtherGradients:
    """Averages, at the end of each backward pass, the gradients that none of our optimizers has."""

    def __init__(self, parameters: list[Tensor], rule: Rule) -> None:
        self.rule, self._task = ref(rule), -1
        self._parameters = [p for p in parameters if not shards.is_sharded(p)]
        others = [p for p in self._parameters if p not in rule.placement.parameters.numbers]
        # Every rank must hear of each pass, even if it has no gradient for the others.
        for p in self._parameters if any(p.requires_grad for p in others) else others:
            if (p.is_floating_point() or p.is_complex()) and not p.is_inference():
                trained = p.requires_grad  # a frozen one may be trained later
                p.requires_grad_().register_post_accumulate_grad_hook(partial(_heard, ref(self)))
                p.requires_grad_(trained)

    def hear(self) -> None:
        if (task := torch._C._current_graph_task_id()) != self._task:
            self._task = task
            torch.autograd.Variable._execution_engine.queue_callback(self._average)

    def _average(self) -> None:
        others = clipping.unowned([p for p in self._parameters if p.requires_grad])
        if others and (rule := self.rule()):
            averaging.average(others, rule.placement)


_attached: WeakKeyDictionary[nn.Module, _OtherGradients] = WeakKeyDictionary()


def _heard(listener: "ref[_OtherGradients]", _: Tensor) -> None:
    if alive := listener():
        alive.hear()


def _broadcast(tensors: dict[str, Tensor], placement: Placement) -> None:
    facts: dict[str, object] = {"the number of other parameters and buffers": len(tensors)}
    facts |= {name: f"{tuple(t.shape)} {t.dtype}" for name, t in tensors.items()}
    placement.world.require_agreement(facts)
    dense = [t for t in tensors.values() if t.layout is torch.strided]
    placement.weight_replicas.broadcast_tensors(map(shards.local, filter(shards.is_sharded, dense)))
    placement.world.without_timeout().broadcast_tensors(
        t for t in dense if not shards.is_sharded(t)
    )


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters()
    yield from model.named_buffers()
