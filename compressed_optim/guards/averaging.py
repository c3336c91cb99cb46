"""Replaces each rank's own gradients by their exact mean, as DDP does."""

import torch
from torch import Tensor

from compressed_optim.comm.fusing import fuse
from compressed_optim.comm.pipeline import drive, sum_in_parts
from compressed_optim.guards.misuse import Misuse
from compressed_optim.params import shards
from compressed_optim.params.placement import Placement
from compressed_optim.rules.base import Rule


def squared_norm(grads: list[Tensor]) -> float:
    """Of this rank's own."""
    values = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
    wide = (part.to(torch.promote_types(part.dtype, torch.float32)) for part in values)
    norms = [torch.linalg.vector_norm(part) for part in wide]
    return float(torch.stack(norms).square().sum()) if norms else 0.0


def for_script(
    rule: Rule, misuse: Misuse, numbers: list[int], cause: str | None, bound: float | None = None
) -> None:
    """For what cannot be done without the mean itself: make each ``.grad`` that."""
    parameters = rule.placement.parameters
    tensors = [parameters.tensors[number] for number in numbers if number not in parameters.ignored]
    if average(tensors, rule.placement, bound):
        misuse.expects_identical_gradients = True
        if cause:
            rule.warn_once(
                "averaged",
                f"{cause} needs the exact mean of the gradients that it concerns, so those are "
                "sent in full. Clipping by the 2-norm sends next to nothing.",
            )


@torch.no_grad()
def average(parameters: list[Tensor], placement: Placement, bound: float | None = None) -> bool:
    """Every rank must call it. A missing gradient counts as zero. Returns whether it sent any.

    With a ``bound``, only the gradients that pass it on some rank are averaged.
    """
    group = placement.weight_replicas
    flags = torch.zeros(len(parameters), 2, device=group.device)  # wanted, and sparse
    for row, p in zip(flags, parameters, strict=True):
        if p.grad is not None and (grad := shards.local(p.grad)).numel():
            row[0] = True if bound is None else ~(grad.abs().max() <= bound)
            row[1] = grad.is_sparse
    placement.world.all_reduce(flags).wait()
    wanted = {
        p: sparse for p, (some, sparse) in zip(parameters, flags.tolist(), strict=True) if some
    }
    for batch in fuse({p: shards.local(p).nbytes for p in wanted}):
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in batch]
        grads = [grad.to_dense() if grad.is_sparse else grad for grad in grads]
        parts = [shards.local(grad) for grad in grads]
        parts = [torch.view_as_real(part) if part.is_complex() else part for part in parts]
        fused = torch.cat([part.reshape(-1) for part in parts]).to(group.device)
        fused = fused.to(torch.promote_types(fused.dtype, torch.float32))
        drive(sum_in_parts(group, fused.div_(group.world_size), fused.dtype))
        for part, mean in zip(parts, fused.split([part.numel() for part in parts]), strict=True):
            part.copy_(mean.view(part.shape))
        for p, grad in zip(batch, grads, strict=True):
            p.grad = grad.to_sparse(1) if wanted[p] else grad
    return bool(wanted)
