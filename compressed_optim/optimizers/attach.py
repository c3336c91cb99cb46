"""``attach``: keeps all of a model in step, whether or not DDP wraps it."""

from collections.abc import Iterator
from functools import partial
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from compressed_optim.guards import averaging
from compressed_optim.optimizers import clipping, ddp
from compressed_optim.optimizers.stepping import SteppingOptimizer
from compressed_optim.params import modules, shards
from compressed_optim.params.checksums import digests
from compressed_optim.params.fsdp import FsdpPlacement
from compressed_optim.params.placement import Placement
from compressed_optim.rules.base import Rule
from compressed_optim.warnings import warn


def attach(model: nn.Module, optimizer: SteppingOptimizer) -> None:
    placement, writes = optimizer.placement, optimizer.guards.writes
    if not isinstance(model, nn.Module):
        raise TypeError(f"attach() takes an nn.Module, not {type(model).__name__}")
    held = placement.parameters.numbers
    wrappers = [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
    if not isinstance(placement, FsdpPlacement) and held.keys().isdisjoint(model.parameters()):
        raise ValueError("this optimizer has none of the model's parameters")
    ours = [wrapper for wrapper in wrappers if not held.keys().isdisjoint(wrapper.parameters())]
    for wrapper in ours:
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

    for wrapper in ours:
        if wrapper not in _started:
            _start(wrapper, ignored, placement)
            _started.add(wrapper)
        if wrapper.broadcast_buffers and optimizer.rule.all_steps_are_local:
            wrapper.broadcast_buffers = False  # or each forward pass would wait for rank 0
            _relieved.add(wrapper)
        if wrapper in _relieved:
            optimizer.guards.buffers.add(wrapper, set(wrapper.buffers()) - ignored)
    wrapped = {tensor for wrapper in wrappers for _, tensor in _named_tensors(wrapper)} | ignored
    bare = {name: tensor for name, tensor in _named_tensors(model) if tensor not in wrapped}
    if bare and model not in _attached:
        _equalize(bare, placement)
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
_started: WeakSet[DistributedDataParallel] = WeakSet()
_relieved: WeakSet[DistributedDataParallel] = WeakSet()  # of broadcasting their buffers


def _heard(listener: "ref[_OtherGradients]", _: Tensor) -> None:
    if alive := listener():
        alive.hear()


def _start(wrapper: DistributedDataParallel, ignored: set[Tensor], placement: Placement) -> None:
    """Do what ``init_sync`` does, since a wrapper does not say whether it has."""
    trained = sum(p.requires_grad for p in wrapper.parameters() if p not in ignored)
    placement.world.require_agreement({"the number of parameters that require grad": trained})
    named = _named_tensors(wrapper) if wrapper.broadcast_buffers else wrapper.named_parameters()
    _equalize({name: t for name, t in named if t not in ignored}, placement)
    if wrapper.broadcast_buffers:
        return
    own = [shards.local(p) for t in wrapper.buffers() if t not in ignored for p in _dense_parts(t)]
    if len(set(placement.world.gather(sum(digests(own))))) > 1:
        warn(
            "The model's buffers differ between ranks, and will stay so, because DDP was told not "
            "to broadcast them. If that is not meant, give every rank the same ones."
        )


def _equalize(tensors: dict[str, Tensor], placement: Placement) -> None:
    """But for those that our optimizers hold, which local steps may have parted."""
    world = placement.world
    others = {name: t for name, t in tensors.items() if t not in placement.parameters.numbers}
    facts: dict[str, object] = {"the number of other parameters and buffers": len(others)}
    facts |= {name: f"{tuple(t.shape)} {t.dtype}" for name, t in others.items()}
    world.require_agreement(facts)
    parts = [part for tensor in others.values() for part in _dense_parts(tensor)]
    # All ranks have a say, because they do not all free an old optimizer at the same time.
    unowned = set(clipping.unowned(parts))
    owned = world.gather([place for place, part in enumerate(parts) if part not in unowned])
    skipped = set(owned[0]).intersection(*owned)
    placement.equalize([part for place, part in enumerate(parts) if place not in skipped])


def _dense_parts(tensor: Tensor) -> list[Tensor]:
    """A quantized weight may be a subclass that wraps several tensors. A sparse one has none."""
    if hasattr(tensor, "__tensor_flatten__") and not shards.is_sharded(tensor):
        names, _ = tensor.__tensor_flatten__()
        return [part for name in names for part in _dense_parts(getattr(tensor, name))]
    return [tensor] if tensor.layout is torch.strided else []


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters()
    yield from model.named_buffers()
