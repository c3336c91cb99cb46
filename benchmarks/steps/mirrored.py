"""A step on any device, against a mirror that answers each collective with a copy on the device.

The optimizer has its default options. All of ``step()`` counts: Python, the wait for the gradient
statistics, the variance syncs, and the mirror's copies.
"""

import gc
import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.harness import STEADY_STEP
from benchmarks.steps import host
from benchmarks.steps.bandwidth import Work, bandwidths, time_in_turn
from benchmarks.steps.figures import FUSED, OURS, Figures, step_figures
from compressed_optim import AdamW, OneBitAdam
from compressed_optim.comm.transports.base import Done, Pending, Solo
from compressed_optim.rules.one_bit import BRIEF_WARM_UP

BYTES_PER_PARAMETER = 38  # at the peak, with two optimizers
WARM_STEPS = BRIEF_WARM_UP + 3  # by then it compresses, and has found that no gradient is zero
HOST_STEPS = 1024  # up to which the host's time is averaged


class Gpt(NamedTuple):
    layers: int
    width: int
    rows: int  # of the token and position embeddings

    def shapes(self) -> list[tuple[int, ...]]:
        """Those of GPT-2, arranged in two equal halves for the mirror."""
        width = self.width
        linears = (3 * width, width), (width, width), (4 * width, width), (width, 4 * width)
        layer = [*linears, *((rows,) for rows, _ in linears), *[(width,)] * 4]
        return 2 * [(self.rows // 2, width), *layer * (self.layers // 2), (width,)]

    def size(self) -> int:
        return sum(map(math.prod, self.shapes()))


MODELS = {"124M": Gpt(12, 768, 51328), "1B": Gpt(30, 1600, 51328), "toy": Gpt(2, 32, 100)}


class Mirror(Solo):
    """Rank 0 of two, whose replica has the same gradients with the model's halves swapped.

    The halves must have the same shapes. Each rank then owns one, and sends what it receives.
    """

    rank, world_size = 0, 2

    def __init__(self, name: str) -> None:
        """Buckets are as large as for the transport of that name."""
        self.name = name

    def all_reduce(self, values: Tensor) -> Pending:
        values.add_(values)
        return Done()

    def all_to_all(self, received: Tensor, sent: Tensor) -> Pending:
        received.copy_(sent[1])
        return Done()


def with_gradients(model: Gpt, device: torch.device) -> list[nn.Parameter]:
    """The gradients are of one size, so that the variances are settled from the first step."""
    params = [nn.Parameter(torch.randn(shape, device=device)) for shape in model.shapes()]
    for p in params:
        p.grad = torch.full_like(p, 1e-3).copysign_(torch.randn_like(p))
    return params


def warm_optimizer(params: list[nn.Parameter], mirror: Mirror) -> OneBitAdam:
    optimizer = OneBitAdam(params, lr=1e-5, weight_decay=0.01, process_group=mirror)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All ranks have the same gradients")
        for _ in range(WARM_STEPS):
            optimizer.step()
    return optimizer


def host_without_a_gpu(model: Gpt) -> dict[str, float]:
    """It leaves out the check of the replicas, once in 128 steps, which the CPU would compute."""
    with host.without_a_gpu() as kernels:
        optimizer = warm_optimizer(with_gradients(model, host.CPU), mirror := Mirror("nccl"))
        kernels.dry = True
        vars(mirror).update(all_to_all=lambda *_: Done(), all_gather=lambda *_: Done())
        vars(optimizer.guards.divergence).update(due=lambda _: False)
        return host.measure(optimizer, HOST_STEPS - WARM_STEPS)


def measure(model: Gpt, device: torch.device, rounds: int) -> Figures:
    params, on_gpu = with_gradients(model, device), device.type == "cuda"
    onebit = warm_optimizer(params, Mirror("nccl" if on_gpu else "gloo"))
    on_host = {"host": host.measure(onebit, HOST_STEPS - WARM_STEPS)} if on_gpu else {}
    while onebit.stats()["step"] < STEADY_STEP:
        onebit.step()
    others = [nn.Parameter(p.detach().clone()) for p in params]  # or ours would see them written
    for p, other in zip(params, others, strict=True):
        other.grad = p.grad
    steps: dict[str, Work] = {
        FUSED: torch.optim.AdamW(others, lr=1e-5, fused=True).step,
        OURS: onebit.step,
    }
    figures = step_figures(onebit, time_in_turn(steps, device, rounds))
    del steps, others
    gc.collect()  # an optimizer's state goes only with its cycles
    compressed = bandwidths(onebit.step, model.size(), device, rounds)
    del onebit
    gc.collect()
    exact = bandwidths(AdamW(params, lr=1e-5).step, model.size(), device, rounds)
    return figures | on_host | {"bandwidth_over_copy": exact | compressed}
