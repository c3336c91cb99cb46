"""One small run, on any device."""

from contextlib import nullcontext
from functools import partial

import torch
from torch import nn

from compressed_optim import OneBitAdam, OneBitLamb, ZeroOneAdam
from tests.helpers import SHAPES, flat, gradient, parameters

WARMUP, STEPS = 3, 12
KINDS = {
    "adam": OneBitAdam,
    "lamb": partial(OneBitLamb, lr=0.01),
    "overlap": partial(OneBitAdam, overlap=True),
    "local steps": partial(ZeroOneAdam, var_freeze_step=4, local_step_scaler=2),
}


def train(
    transport,
    rank,
    device,
    *,
    kind=OneBitAdam,
    dtype=torch.float32,
    around_step=nullcontext,
    **options,
):
    """The parameters before the run and after each step, on the CPU; and the kernels' name."""
    shapes = [*SHAPES, (40, 1024)]
    params = [nn.Parameter(p.detach().to(device, dtype)) for p in parameters(shapes)]
    optimizer = kind(
        params, freeze_step=WARMUP, weight_decay=0.1, process_group=transport, **options
    )
    grads = [
        [
            gradient(shape, number, step, rank).to(device, dtype)
            for number, shape in enumerate(shapes)
        ]
        for step in range(STEPS)
    ]
    history = [flat(params)]
    for step in range(STEPS):
        with around_step():
            for p, grad in zip(params, grads[step], strict=True):
                p.grad = grad.clone()
            if (step + rank) % 4 == 3:
                params[-2].grad = None
            optimizer.step()
            history.append(flat(params))
    optimizer.synchronize()
    history.append(flat(params))
    return torch.stack(history).float().cpu(), optimizer.stats()["kernel"]


def assert_follows(history, on_cpu, device):
    """Torch's own operations start the compressed phase, and on a GPU they round differently."""
    exact = len(history) if device.type == "cpu" else WARMUP + 1
    assert torch.equal(history[:exact], on_cpu[:exact])
    moved = on_cpu[-1] - on_cpu[WARMUP]
    assert (history[-1] - on_cpu[-1]).norm() < 0.01 * moved.norm()
