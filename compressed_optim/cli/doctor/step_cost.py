"""Measures an optimizer step's own computation on this rank's device."""

import statistics
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from compressed_optim.cli.doctor.forecast import StepCosts
from compressed_optim.cli.doctor.link import seconds_taken
from compressed_optim.comm.transports.base import Done, Pending, Solo
from compressed_optim.optimizers.compressed import OneBitAdam
from compressed_optim.rules.one_bit import OneBitOptions
from compressed_optim.warnings import CompressedOptimWarning

TENSORS = 16
SMALL = 2**16
LARGE = {"cpu": 2**23, "cuda": 2**26}  # beyond the caches, and under 2 GB with all the state
UNTIMED, TIMED = 4, 7
LATE_STEP = 10**6  # by which the interval between variance syncs has stopped growing

Build = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


class _Echo(Solo):
    """Replicas that hold what this rank does, and answer at once."""

    def __init__(self, replicas: int) -> None:
        self.name, self.world_size = "echo", replicas

    def all_reduce(self, values: Tensor) -> Pending:
        values *= self.world_size
        return Done()


def measure_step_costs(parameters: int, replicas: int, device: torch.device) -> StepCosts:
    def exact(params: list[nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(params, fused=True)

    def compressed(params: list[nn.Parameter]) -> torch.optim.Optimizer:
        return OneBitAdam(
            params,
            freeze_step=1,
            refresh_interval=OneBitOptions().sync_interval(LATE_STEP),
            process_group=_Echo(replicas),
            hierarchical=False,
        )

    # It would warn that the replicas' gradients are identical.
    with warnings.catch_warnings(action="ignore", category=CompressedOptimWarning):
        return StepCosts(*(_scaled(build, parameters, device) for build in (exact, compressed)))


def _scaled(build: Build, parameters: int, device: torch.device) -> float:
    """Past the largest size tried, only the part that grows with the size is scaled up."""
    size = min(parameters, LARGE[device.type])
    seconds = _step_seconds(build, size, device)
    if size == parameters:
        return seconds
    each = max(seconds - _step_seconds(build, SMALL, device), 0.0) / (size - SMALL)
    return seconds + each * (parameters - size)


def _step_seconds(build: Build, size: int, device: torch.device) -> float:
    params = [nn.Parameter(part.clone()) for part in torch.ones(size, device=device).chunk(TENSORS)]
    for p in params:
        p.grad = torch.randn_like(p)
    optimizer = build(params)
    times = [seconds_taken(optimizer.step, device) for _ in range(UNTIMED + TIMED)]
    return statistics.median(times[UNTIMED:])
