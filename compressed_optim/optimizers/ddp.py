"""Stops DistributedDataParallel from averaging the gradients that an optimizer exchanges."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from compressed_optim.comm.transports.torch_distributed import TorchTransport
from compressed_optim.guards.samples import spaced
from compressed_optim.optimizers.stepping import SteppingOptimizer
from compressed_optim.params.fsdp import FsdpPlacement

Owner = tuple[ref[SteppingOptimizer], Mapping[Tensor, int]]


@dataclass
class _Claims:
    """For one model, each attached optimizer and its parameters, which can grow in number."""

    group: dist.ProcessGroup
    owners: list[Owner] = field(default_factory=list)

    def include(self, parameter: Tensor) -> bool:
        owners = [owner() for owner, parameters in self.owners if parameter in parameters]
        # Averaging again instead could hang: ranks do not all free an optimizer at the same time.
        if owners and not any(owners):
            raise RuntimeError(
                "nothing averages this model's gradients: the optimizer that was attached to it is "
                "gone. Attach the new one, or wrap the model in DistributedDataParallel again."
            )
        return bool(owners)

    def latest(self, tensors: list[Tensor]) -> Iterator[tuple[SteppingOptimizer, list[int]]]:
        """Only a tensor's latest optimizer: ranks may differ in whether an old one is gone."""
        for owner, parameters in reversed(self.owners):
            own = [parameters[p] for p in tensors if p in parameters]
            if own and (optimizer := owner()):
                yield optimizer, own
            tensors = [p for p in tensors if p not in parameters]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, model: DistributedDataParallel, _: object) -> None:
        """Before each forward pass."""
        joining = model._join_config
        if joining.enable and not joining.throw_on_early_termination and self.group.size() > 1:
            raise RuntimeError(
                "join() cannot work with this optimizer, whose step() every rank must call equally "
                "often. Give all ranks as many batches, as DistributedSampler does; or pass "
                "throw_on_early_termination=True, which ends the loop on all when one runs out."
            )
        for owner, _ in self.owners if torch.is_grad_enabled() else ():
            if (optimizer := owner()) is None:
                continue
            if optimizer.guards.discards.passes.cleared(optimizer.placement.parameters.tensors):
                optimizer.after_clearing()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is not attached. As a hook, ``{}.get`` returns the inputs."""
        return getattr, ({}, "get")


# DDP takes a single hook, which all the optimizers of a model share.
_claims: WeakKeyDictionary[nn.Module, _Claims] = WeakKeyDictionary()


def attach(model: DistributedDataParallel, optimizer: SteppingOptimizer) -> None:
    placement = optimizer.placement
    if isinstance(placement, FsdpPlacement):
        raise TypeError("a sharded model cannot also be wrapped in DistributedDataParallel")
    world, transport = placement.world, placement.world.transport
    theirs = sorted(dist.get_process_group_ranks(model.process_group))
    if isinstance(transport, TorchTransport):
        same = sorted(dist.get_process_group_ranks(transport.group)) == theirs
    else:  # MPI numbers its ranks in its own way
        same = world.world_size > 1 and sorted(world.gather(dist.get_rank())) == theirs
    if len(theirs) > 1 and not same:
        raise ValueError(
            f"the model averages over ranks {theirs}, but the optimizer does not. Build it after "
            "init_process_group, with process_group=model.process_group."
        )
    if model not in _claims:
        claims = _Claims(model.process_group)
        model.register_comm_hook(claims, _hook)
        model.register_forward_pre_hook(claims)
        _claims[model] = claims
    _claims[model].owners.append((ref(optimizer), placement.parameters.numbers))
    optimizer.rule.attached = True


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _hook(claims: _Claims, bucket: GradBucket) -> Future[Tensor]:
    if isinstance(bucket, tuple):  # compiled autograd passes one gradient, and awaits nothing
        grad, parameter = bucket
        if not claims.include(parameter):
            dist.all_reduce(grad.div_(claims.group.size()), group=claims.group)
        return _finished(grad)
    for optimizer, numbers in claims.latest(bucket.parameters()):
        passes, values = optimizer.guards.discards.passes, bucket.buffer()
        passes.finished = True
        if (passes.sample is None or bucket.is_last()) and not values.is_sparse:
            passes.sample = spaced(values).clone()
        optimizer.rule.offer(numbers)
    return _average_unclaimed(claims, bucket)


def _finished(values: Tensor) -> Future[Tensor]:
    future: Future[Tensor] = Future(devices=None if values.is_cpu else [values.device])
    future.set_result(values)
    return future


def _average_unclaimed(claims: _Claims, bucket: GradBucket) -> Future[Tensor]:
    """Leave claimed gradients local, and average the rest as DDP would."""
    buffer: Tensor = bucket.buffer()
    grads = bucket.gradients() or [buffer]  # a sparse gradient has a bucket to itself
    pairs = zip(bucket.parameters(), grads, strict=True)
    others = [grad for parameter, grad in pairs if not claims.include(parameter)]
    if not others:
        return _finished(buffer)
    if len(others) == len(grads):
        return allreduce_hook(claims.group, bucket)
    fused = torch.cat([grad.reshape(-1) for grad in others]).div_(claims.group.size())

    def scatter(summed: Future[list[Tensor]]) -> Tensor:
        mean = summed.value()[0]
        for grad, part in zip(others, mean.split([g.numel() for g in others]), strict=True):
            grad.copy_(part.view_as(grad))
        return buffer

    work = dist.all_reduce(fused, group=claims.group, async_op=True)
    averaged: Future[Tensor] = work.get_future().then(scatter)
    return averaged
