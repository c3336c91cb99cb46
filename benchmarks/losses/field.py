"""The race's entrants from their first step, each set up for the shortest time on a slow link."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as post_local
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel

from benchmarks.racing.deepspeed_peer import Peer
from benchmarks.racing.entrants import (
    DDP,
    LOCAL_STEPS,
    NO_COMMUNICATION,
    OVERLAP,
    POST_LOCAL,
    WARM_UP,
)
from compressed_optim import OneBitAdam, OneBitLamb, ZeroOneAdam

COMMON: dict[str, Any] = {"betas": (0.9, 0.99), "weight_decay": 0.01}


class Trainer(NamedTuple):
    network: nn.Module
    optimizer: torch.optim.Optimizer
    step: Callable[[int], str]  # takes step n, from 1, and names the race's entrant that it is like
    settle: Callable[[], object] = lambda: None  # before an evaluation


class Entrant(NamedTuple):
    build: Callable[..., Trainer]  # from its name, the network and the options
    options: dict[str, Any]
    family: str = "Adam"  # whose learning rate it takes
    ours: bool = False
    close: bool = False  # a peer so near ours in time that one seed cannot rank them


def field(steps: int) -> dict[str, Entrant]:
    short, long = steps * 2 // 100, steps * 15 // 100
    local = {"local_step_scaler": 1, "local_step_clipper": LOCAL_STEPS}
    early = {"freeze_step": short}
    # Unclipped, delayed updates blew the GPT up while its learning rate was rising.
    delayed = early | {"overlap": True, "max_grad_norm": 1.0}
    zero_one = early | local | {"var_freeze_step": steps // 10, "var_update_scaler": 4}
    # DeepSpeed's freeze the variance. So they need the long warm-up of their papers, and an eps
    # that bounds the steps of whatever had little gradient until then.
    frozen = {"freeze_step": long, "eps": 1e-5}
    frozen_local = local | {"var_freeze_step": long, "eps": 1e-5}
    return {
        DDP: Entrant(partial(_ddp, None), {}),
        "OneBitAdam": Entrant(partial(_ours, OneBitAdam), early, ours=True),
        OVERLAP: Entrant(partial(_ours, OneBitAdam), delayed, ours=True),
        "ZeroOneAdam": Entrant(partial(_ours, ZeroOneAdam), zero_one, ours=True),
        "OneBitLamb": Entrant(partial(_ours, OneBitLamb), early, "LAMB", ours=True),
        "DDP, fp16 hook": Entrant(partial(_ddp, default_hooks.fp16_compress_hook), {}),
        "PowerSGD, rank 1": Entrant(_power_sgd, {"rank": 1, "exact": short}),
        "PowerSGD, rank 4": Entrant(_power_sgd, {"rank": 4, "exact": short}),
        POST_LOCAL: Entrant(_post_local, {"period": LOCAL_STEPS, "exact": short}),
        "Post-local SGD, period 32": Entrant(
            _post_local, {"period": 32, "exact": short}, close=True
        ),
        "DeepSpeed OneBitAdam": Entrant(_deepspeed, frozen),
        "DeepSpeed OneBitLamb": Entrant(_deepspeed, frozen, "LAMB"),
        "DeepSpeed ZeroOneAdam": Entrant(_deepspeed, frozen_local),
    }


def _ddp(hook: Any, name: str, network: nn.Module, state: object = None, exact: int = 0) -> Trainer:
    wrapped = DistributedDataParallel(
        network,
        forward_sync_buffers=False,
        bucket_cap_mb=2**10,  # PowerSGD hangs on Gloo with several buckets
        gradient_as_bucket_view=True,
    )
    if hook:
        wrapped.register_comm_hook(state, hook)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True, **COMMON)

    def step(number: int) -> str:
        optimizer.step()
        return DDP if number <= exact else name

    return Trainer(wrapped, optimizer, step)


def _power_sgd(name: str, network: nn.Module, rank: int, exact: int) -> Trainer:
    state = power.PowerSGDState(
        None, rank, exact, orthogonalization_epsilon=1e-8, batch_tensors_with_same_shape=True
    )
    return _ddp(power.powerSGD_hook, name, network, state, exact)


def _post_local(name: str, network: nn.Module, period: int, exact: int) -> Trainer:
    state = post_local.PostLocalSGDState(None, None, exact, post_local_gradient_allreduce=False)
    # The race has one period. A step of any other is a plain one, and then its bytes.
    like = name if period == LOCAL_STEPS else NO_COMMUNICATION
    local = _ddp(post_local.post_localSGD_hook, like, network, state, exact)
    averager = PeriodicModelAverager(period, warmup_steps=exact + period - 1)

    def step(number: int) -> str:
        like = local.step(number)
        averager.average_parameters(network.parameters())
        return like

    return local._replace(step=step)


def _deepspeed(name: str, network: nn.Module, **options: Any) -> Trainer:
    peer = Peer(name.removeprefix("DeepSpeed "), network, **COMMON, **options)

    def step(number: int) -> str:
        like = name if peer.compressing else DDP
        if peer.compressing and number <= options.get("var_freeze_step", 0):
            like = "DeepSpeed OneBitAdam"
        peer.step()
        return like

    return Trainer(network, peer.optimizer, step)


def _ours(kind: Callable[..., Any], name: str, network: nn.Module, **options: Any) -> Trainer:
    optimizer = kind(network.parameters(), **COMMON, **options)

    def step(number: int) -> str:
        optimizer.step()
        if number <= options["freeze_step"]:
            return WARM_UP
        return "OneBitAdam" if number <= options.get("var_freeze_step", 0) else name

    return Trainer(network, optimizer, step, optimizer.synchronize)
