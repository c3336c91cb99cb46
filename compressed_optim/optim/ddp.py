"""Stops DistributedDataParallel from averaging the gradients that an optimizer exchanges."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakMethod

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from compressed_optim.comm.torch_distributed import TorchTransport
from compressed_optim.comm.transport import Transport, gather_json

Offer = Callable[[list[int]], None]  # an optimizer's method, which hears of finished gradients


@dataclass
class _Claims:
    """For one model, each attached optimizer and its parameters, which can grow in number."""

    group: dist.ProcessGroup
    owners: list[tuple[WeakMethod[Offer], Mapping[Tensor, int]]] = field(default_factory=list)

    def include(self, parameter: Tensor) -> bool:
        owners = [offer() for offer, parameters in self.owners if parameter in parameters]
        # Averaging again instead could hang: ranks do not all free an optimizer at the same time.
        if owners and not any(owners):
            raise RuntimeError(
                "nothing averages this model's gradients: the optimizer that was attached to it is "
                "gone. Attach the new one, or wrap the model in DistributedDataParallel again."
            )
        return bool(owners)

    def offer(self, finished: list[Tensor]) -> None:
        """Only to a tensor's latest optimizer: ranks may differ in whether an old one is gone."""
        for method, parameters in reversed(self.owners):
            if (offer := method()) and (
                own := [parameters[p] for p in finished if p in parameters]
            ):
                offer(own)
            finished = [p for p in finished if p not in parameters]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the model lists its hooks, but calls none. A process group cannot be copied."""
        return tuple, ()


# DDP takes a single hook, which all the optimizers of a model share.
_claims: WeakKeyDictionary[nn.Module, _Claims] = WeakKeyDictionary()


def attach(
    model: nn.Module, offer: Offer, parameters: Mapping[Tensor, int], transport: Transport
) -> None:
    model = getattr(model, "_orig_mod", model)  # from torch.compile
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(
            f"attach() takes the DistributedDataParallel wrapper, not {type(model).__name__}. "
            "A model that is not wrapped needs no attach()."
        )
    if not any(p in parameters for p in model.parameters()):
        raise ValueError("this optimizer has none of the model's parameters")
    theirs = sorted(dist.get_process_group_ranks(model.process_group))
    if isinstance(transport, TorchTransport):
        same = sorted(dist.get_process_group_ranks(transport.group)) == theirs
    else:  # MPI numbers its ranks in its own way
        same = transport.world_size > 1 and (
            sorted(gather_json(transport, dist.get_rank(), next(model.parameters()).device))
            == theirs
        )
    if len(theirs) > 1 and not same:
        raise ValueError(
            f"the model averages over ranks {theirs}, but the optimizer does not. Build it after "
            "init_process_group, with process_group=model.process_group."
        )
    if model not in _claims:
        claims = _Claims(model.process_group)
        model.register_comm_hook(claims, _hook)
        _claims[model] = claims
    _claims[model].owners.append((WeakMethod(offer), parameters))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _hook(claims: _Claims, bucket: GradBucket) -> Future[Tensor]:
    if isinstance(bucket, tuple):  # compiled autograd passes one gradient, and awaits nothing
        grad, parameter = bucket
        if not claims.include(parameter):
            dist.all_reduce(grad.div_(claims.group.size()), group=claims.group)
        return _finished(grad)
    claims.offer(bucket.parameters())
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

    whole = len(others) == len(grads)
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
