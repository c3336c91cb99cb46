"""Sums and steps in float64, which our kernels do not have."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.fusing import fuse
from compressed_optim.comm.transport import SumInParts
from compressed_optim.optim.exact import as_adam
from compressed_optim.optim.parameters import Hyperparameters
from compressed_optim.optim.share import Share


class Operands(NamedTuple):
    """Of one tensor's step. They are contiguous."""

    param: Tensor
    grad: Tensor
    momentum: Tensor
    variance: Tensor
    maximum: Tensor | None


def add_up(share: Share, own: dict[int, Tensor | None]) -> dict[int, Tensor]:
    """The sums over ranks, flat and in the agreed order. One rank gets its own gradients back."""
    flat = {
        number: torch.zeros(int(share.sizes[number]), dtype=torch.float64, device=share.device)
        if grad is None
        else share.own_part(number, grad).contiguous()
        for number, grad in own.items()
    }
    if share.peers.world_size == 1:
        return flat
    sent = []
    for numbers in fuse({number: grad.nbytes for number, grad in flat.items()}):
        buffer = torch.cat([flat[number] for number in numbers])
        flat.update(
            zip(numbers, buffer.split_with_sizes(share.sizes[numbers].tolist()), strict=True)
        )
        sent.append(SumInParts(share.peers, buffer, torch.float64))
    for pending in sent:
        pending.add_own_part()
    for pending in sent:
        pending.wait()
    return flat


def step(tensors: dict[int, Operands], hyper: Hyperparameters, steps: np.ndarray) -> None:
    """One pass of torch's fused kernel over each tensor, and one call for those that are alike."""
    hyper = as_adam(hyper, steps)
    fields = hyper.lr, hyper.beta1, hyper.beta2, hyper.weight_decay, hyper.eps
    table = np.stack([*fields, hyper.amsgrad, hyper.l2_decay, steps], axis=1).tolist()
    alike: dict[tuple[float, ...], list[Operands]] = defaultdict(list)
    for number, operands in tensors.items():
        alike[tuple(table[number])].append(operands)
    for (lr, beta1, beta2, decay, eps, amsgrad, l2, count), batch in alike.items():
        params, grads, momenta, variances, maxima = map(list, zip(*batch, strict=True))
        counts = [torch.full((), count, dtype=torch.float32, device=params[0].device)] * len(batch)
        (torch._fused_adam_ if l2 else torch._fused_adamw_)(
            params,
            grads,
            momenta,
            variances,
            maxima if amsgrad else [],
            counts,
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            weight_decay=decay,
            eps=eps,
            amsgrad=bool(amsgrad),
            maximize=False,
        )
