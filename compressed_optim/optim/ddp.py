"""Stops DistributedDataParallel from averaging the gradients that an optimizer exchanges."""

from collections.abc import Container
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from compressed_optim.comm.torch_distributed import TorchTransport
from compressed_optim.comm.transport import Transport


@dataclass
class _Claims:
    """The parameters of each optimizer that is attached to one model."""

    group: dist.ProcessGroup
    owners: list[Container[Tensor]] = field(default_factory=list)


# DDP takes a single hook, which all the optimizers of a model share.
_claims: WeakKeyDictionary[nn.Module, _Claims] = WeakKeyDictionary()


def attach(model: nn.Module, parameters: Container[Tensor], transport: Transport) -> None:
    model = getattr(model, "_orig_mod", model)  # from torch.compile
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(
            f"attach() takes the DistributedDataParallel wrapper, not {type(model).__name__}. "
            "A model that is not wrapped needs no attach()."
        )
    if not any(p in parameters for p in model.parameters()):
        raise ValueError("this optimizer has none of the model's parameters")
    theirs = sorted(dist.get_process_group_ranks(model.process_group))
    ours = isinstance(transport, TorchTransport) and dist.get_process_group_ranks(transport.group)
    if len(theirs) > 1 and sorted(ours or []) != theirs:
        raise ValueError(
            f"the model averages over ranks {theirs}, but the optimizer does not. Build it after "
            "init_process_group, with process_group=model.process_group."
        )
    if model not in _claims:
        claims = _Claims(model.process_group)
        model.register_comm_hook(claims, _average_unclaimed)
        _claims[model] = claims
    _claims[model].owners.append(parameters)


def _average_unclaimed(claims: _Claims, bucket: GradBucket) -> Future[Tensor]:
    """Leave claimed gradients local, and average the rest as DDP would."""
    buffer: Tensor = bucket.buffer()
    others = [
        grad
        for p, grad in zip(bucket.parameters(), bucket.gradients(), strict=True)
        if not any(p in owner for owner in claims.owners)
    ]
    if not others:
        untouched: Future[Tensor] = Future(devices=None if buffer.is_cpu else [buffer.device])
        untouched.set_result(buffer)
        return untouched

    whole = len(others) == len(bucket.parameters())  # as the bucket of a sparse gradient is
    fused = buffer if whole else torch.cat([grad.reshape(-1) for grad in others])

    def scatter(summed: Future[list[Tensor]]) -> Tensor:
        mean = summed.value()[0]
        if whole:
            return mean
        for grad, part in zip(others, mean.split([g.numel() for g in others]), strict=True):
            grad.copy_(part.view_as(grad))
        return buffer

    work = dist.all_reduce(fused.div_(claims.group.size()), group=claims.group, async_op=True)
    averaged: Future[Tensor] = work.get_future().then(scatter)
    return averaged
