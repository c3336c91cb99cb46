"""``attach``: keeps all of a model in step, whether or not DDP wraps it."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from compressed_optim.comm.fusing import broadcast
from compressed_optim.comm.transport import require_agreement
from compressed_optim.optim import averaging, clipping, ddp, modules, shards
from compressed_optim.optim.run import Run

if TYPE_CHECKING:
    from compressed_optim.optim.base import DataParallelOptimizer


def attach(model: nn.Module, optimizer: "DataParallelOptimizer") -> None:
    run = optimizer._run
    if not isinstance(model, nn.Module):
        raise TypeError(f"attach() takes an nn.Module, not {type(model).__name__}")
    held = run.parameters.numbers
    wrappers = [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
    if not run.mesh and held.keys().isdisjoint(model.parameters()):
        raise ValueError("this optimizer has none of the model's parameters")
    for wrapper in wrappers:
        if not held.keys().isdisjoint(wrapper.parameters()):
            ddp.attach(wrapper, optimizer)
    if run.replicas.world_size == 1:
        return
    ignored = modules.ignored(model.modules())
    run.parameters.ignore(ignored)
    followed = {*held, *ignored, *run.writes.others}
    frozen = [p for p in model.parameters() if p not in followed and not p.requires_grad]
    run.writes.others += [p for p in frozen if not shards.is_sharded(p) and p.device == run.device]

    wrapped = {tensor for wrapper in wrappers for _, tensor in _named_tensors(wrapper)} | ignored
    bare = {name: tensor for name, tensor in _named_tensors(model) if tensor not in wrapped}
    if bare and model not in _attached:
        _hand_out({name: t for name, t in bare.items() if t not in held}, run)
        _attached[model] = _OtherGradients([p for p in model.parameters() if p not in wrapped], run)
    if bare:
        _attached[model].run = ref(run)
        run.buffers.add(model, set(bare.values()))


class _OtherGradients:
    """Averages, at the end of each backward pass, the gradients that none of our optimizers has."""

    def __init__(self, parameters: list[Tensor], run: Run) -> None:
        self.run, self._task = ref(run), -1
        self._parameters = [p for p in parameters if not shards.is_sharded(p)]
        others = [p for p in self._parameters if p not in run.parameters.numbers]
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
        if others and (run := self.run()):
            with run.naming_the_step():
                averaging.average(others, run)


_attached: WeakKeyDictionary[nn.Module, _OtherGradients] = WeakKeyDictionary()


def _heard(listener: "ref[_OtherGradients]", _: Tensor) -> None:
    if alive := listener():
        alive.hear()


def _hand_out(tensors: dict[str, Tensor], run: Run) -> None:
    facts: dict[str, object] = {"the number of other parameters and buffers": len(tensors)}
    facts |= {name: f"{tuple(t.shape)} {t.dtype}" for name, t in tensors.items()}
    require_agreement(run.transport, facts, run.device)
    dense = [t for t in tensors.values() if t.layout is torch.strided]
    broadcast([shards.local(t) for t in dense if shards.is_sharded(t)], run.replicas)
    broadcast([t for t in dense if not shards.is_sharded(t)], run.transport, device=run.device)


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters()
    yield from model.named_buffers()
