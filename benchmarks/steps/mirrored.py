"""A step on any device, against a mirror that answers each collective with a copy on the device.

All of ``step()`` counts: Python, the wait for the gradient statistics, the variance syncs, and the
mirror's copies.
"""

import gc
import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.harness import STEADY_INTERVAL
from benchmarks.steps.bandwidth import Work, bandwidths, time_in_turn
from benchmarks.steps.figures import FUSED, OURS, Figures, step_figures
from compressed_optim import AdamW, OneBitAdam
from compressed_optim.comm.transports.base import Done, Pending, Solo

BYTES_PER_PARAMETER = 34  # at the peak, with two optimizers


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

    name, rank, world_size = "mirror", 0, 2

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
        p.grad = torch.randn_like(p).sign_().mul_(1e-3)
    return params


def steady_optimizer(params: list[nn.Parameter]) -> OneBitAdam:
    """It has been through a whole round of variance syncs, so it has all its plans."""
    optimizer = OneBitAdam(
        params,
        lr=1e-5,
        freeze_step=2,
        weight_decay=0.01,
        refresh_interval=STEADY_INTERVAL,
        process_group=Mirror(),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All ranks have the same gradients")
        for _ in range(STEADY_INTERVAL + 4):
            optimizer.step()
    return optimizer


def measure(model: Gpt, device: torch.device, rounds: int) -> Figures:
    params = with_gradients(model, device)
    onebit = steady_optimizer(params)
    steps: dict[str, Work] = {
        FUSED: torch.optim.AdamW(params, lr=1e-5, fused=True).step,
        OURS: onebit.step,
    }
    figures = step_figures(onebit, time_in_turn(steps, device, rounds))
    del steps
    gc.collect()  # an optimizer's state goes only with its cycles
    compressed = bandwidths(onebit.step, model.size(), device, rounds)
    del onebit
    gc.collect()
    exact = bandwidths(AdamW(params, lr=1e-5).step, model.size(), device, rounds)
    return figures | {"bandwidth_over_copy": exact | compressed}
