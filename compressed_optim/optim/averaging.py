"""Replaces each rank's own gradients by their exact mean, as DDP does."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from compressed_optim.comm.fusing import fuse
from compressed_optim.comm.transport import SumInParts
from compressed_optim.optim import shards

if TYPE_CHECKING:
    from compressed_optim.optim.run import Run


def squared_norm(grads: list[Tensor]) -> float:
    """Of this rank's own."""
    values = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
    wide = (part.to(torch.promote_types(part.dtype, torch.float32)) for part in values)
    norms = [torch.linalg.vector_norm(part) for part in wide]
    return float(torch.stack(norms).square().sum()) if norms else 0.0


def for_script(
    run: "Run", numbers: list[int], cause: str | None, bound: float | None = None
) -> None:
    """For what cannot be done without the mean itself: make each ``.grad`` that."""
    tensors = [run.parameters.tensors[n] for n in numbers if n not in run.parameters.ignored]
    with run.naming_the_step():
        if average(tensors, run, bound):
            run.expect_identical_gradients = True
            if cause:
                run.notify_once(
                    "averaged",
                    f"{cause} needs the exact mean of the gradients that it concerns, so those "
                    "are sent in full. Clipping by the 2-norm sends next to nothing.",
                )


@torch.no_grad()
def average(parameters: list[Tensor], run: "Run", bound: float | None = None) -> bool:
    """Every rank must call it. A missing gradient counts as zero. Returns whether it sent any.

    With a ``bound``, only the gradients that pass it on some rank are averaged.
    """
    flags = torch.zeros(len(parameters), 2, device=run.device)  # wanted, and sparse
    for row, p in zip(flags, parameters, strict=True):
        if p.grad is not None and (grad := shards.local(p.grad)).numel():
            row[0] = True if bound is None else ~(grad.abs().max() <= bound)
            row[1] = grad.is_sparse
    run.watched.all_reduce(flags).wait()
    wanted = {
        p: sparse for p, (some, sparse) in zip(parameters, flags.tolist(), strict=True) if some
    }
    for batch in fuse({p: shards.local(p).nbytes for p in wanted}):
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in batch]
        grads = [grad.to_dense() if grad.is_sparse else grad for grad in grads]
        parts = [shards.local(grad) for grad in grads]
        parts = [torch.view_as_real(part) if part.is_complex() else part for part in parts]
        fused = torch.cat([part.reshape(-1) for part in parts]).to(run.device)
        fused = fused.to(torch.promote_types(fused.dtype, torch.float32))
        SumInParts(run.replicas, fused.div_(run.replicas.world_size), fused.dtype).wait()
        for part, mean in zip(parts, fused.split([part.numel() for part in parts]), strict=True):
            part.copy_(mean.view(part.shape))
        for p, grad in zip(batch, grads, strict=True):
            p.grad = grad.to_sparse(1) if wanted[p] else grad
    return bool(wanted)
