"""A step on the CPU, after a real backward pass.

Two ranks run as threads and take turns, so that the timed one has every core to itself. All of its
``step()`` counts but the time inside the transport.
"""

from collections import defaultdict
from functools import partial
from typing import cast

import torch
from torch import Tensor

from benchmarks.harness import STEADY_STEP, Stopwatch, Transformer, milliseconds
from benchmarks.steps.bandwidth import bandwidths
from benchmarks.steps.figures import FUSED, OURS, Figures, step_figures
from compressed_optim import AdamW, OneBitAdam
from compressed_optim.comm.transports.base import Transport
from compressed_optim.comm.transports.threads import simulate

SAMPLES = 8
CPU = torch.device("cpu")


def steady_optimizer(model: Transformer, transport: Transport) -> OneBitAdam:
    """An optimizer whose variances have settled, as they have in steady state.

    Real gradients for so many steps would take minutes, so it gets noise of their sizes.
    """
    params = list(model.parameters())
    squares = [torch.zeros_like(p) for p in params]
    for _ in range(SAMPLES):
        model.backward()
        for square, p in zip(squares, params, strict=True):
            square += cast(Tensor, p.grad) ** 2 / SAMPLES
    sizes = [square.sqrt_() for square in squares]
    noise = torch.randn(2 * max(p.numel() for p in params), generator=model.random)
    optimizer = OneBitAdam(model.parameters(), lr=1e-5, weight_decay=0.01, process_group=transport)
    for start in torch.randint(len(noise) // 2, (STEADY_STEP,), generator=model.random).tolist():
        for size, p in zip(sizes, params, strict=True):
            torch.mul(size, noise[start : start + p.numel()].view_as(p), out=p.grad)
        optimizer.step()
    return optimizer


def timed_rank(model: Transformer, onebit: OneBitAdam, link: Stopwatch, rounds: int) -> Figures:
    """It takes ``rounds`` steps, and one more."""
    other = Transformer()
    fused = torch.optim.AdamW(other.parameters(), fused=True)
    other.backward()
    fused.step()  # allocates its state
    times = defaultdict(list)
    for _ in range(rounds):
        for name, trained, optimizer in (FUSED, other, fused), (OURS, model, onebit):
            trained.backward()
            link.waited = 0.0
            times[name].append(milliseconds(optimizer.step) - link.waited)
    figures = step_figures(onebit, times)
    compressed = bandwidths(onebit.step, model.size, CPU, rounds)
    exact = bandwidths(AdamW(other.parameters()).step, model.size, CPU, rounds)
    return figures | {"bandwidth_over_copy": exact | compressed}


def measure(thread_counts: list[int], rounds: int) -> dict[str, Figures]:
    def rank(transport: Transport, threads: int) -> Figures:
        torch.set_num_threads(1 if transport.rank else threads)  # for this thread alone
        model, link = Transformer(seed=transport.rank), Stopwatch(transport)
        optimizer = steady_optimizer(model, link)
        if transport.rank == 0:
            return timed_rank(model, optimizer, link, rounds)
        for _ in range(rounds + 1):
            optimizer.step()
        return {}

    torch.set_num_threads(1)  # or the other rank would keep a pool of its own
    return {f"{n} thread(s)": simulate(2, partial(rank, threads=n))[0] for n in thread_counts}
