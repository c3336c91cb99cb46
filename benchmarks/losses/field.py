"""The entrants: ours with their default options, and each peer set up for a slow link."""

import hashlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as post_local
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel

from benchmarks.losses import torchft_peer
from benchmarks.losses.deepspeed_peer import Peer
from compressed_optim import Muon, OneBitAdam, OneBitDiLoCo, OneBitLamb, ZeroOneAdam, rules

DDP, OVERLAP = "DDP", "OneBitAdam, overlap"
CONTENDERS = ["OneBitAdam", "ZeroOneAdam"]  # those of ours that have targets
MUON, DILOCO, TORCHFT = "Muon", "OneBitDiLoCo", "torchft DiLoCo"
DILOCO_OVERLAP, DILOCO_MUON = f"{DILOCO}, overlap", f"{DILOCO}, Muon"
OURS = [*CONTENDERS, "OneBitLamb", OVERLAP, MUON, DILOCO, DILOCO_OVERLAP, DILOCO_MUON]
RULES = Path(rules.__file__).parent
COMMON: dict[str, Any] = {"betas": (0.9, 0.99), "weight_decay": 0.01}


class Trainer(NamedTuple):
    network: nn.Module
    optimizer: torch.optim.Optimizer
    step: Callable[[], object]
    wait: Callable[[], object] = lambda: None  # for any exchange in the background
    synchronize: Callable[[], object] = lambda: None
    kept: object = None  # alive


class Entrant(NamedTuple):
    build: Callable[..., Trainer]  # from the network, lr and the options
    options: dict[str, Any]


def field(steps: int) -> dict[str, Entrant]:
    exact, long = max(steps * 2 // 100, 2), max(steps * 15 // 100, 2)
    small_buckets = {"bucket_mb": 2}  # so that most travel during the backward pass
    # Unclipped, delayed updates blew the GPT up while its learning rate was rising.
    delayed = {"overlap": True, "max_grad_norm": 1.0}
    # DeepSpeed's freeze the variance. So they need the long warm-up of their papers, and an eps
    # that bounds the steps of whatever had little gradient until then.
    frozen = {"freeze_step": long, "eps": 1e-5}
    local = {"var_freeze_step": long, "eps": 1e-5, "local_step_scaler": 1, "local_step_clipper": 4}
    fp16 = partial(_ddp, hook=default_hooks.fp16_compress_hook)
    return {
        DDP: Entrant(_ddp, small_buckets),
        "OneBitAdam": Entrant(partial(_ours, OneBitAdam), {}),
        "ZeroOneAdam": Entrant(partial(_ours, ZeroOneAdam), {}),
        "OneBitLamb": Entrant(partial(_ours, OneBitLamb), {}),
        OVERLAP: Entrant(partial(_ours, OneBitAdam), delayed),
        MUON: Entrant(partial(_ours, Muon), {}),
        DILOCO: Entrant(partial(_diloco, _adamw), {}),
        DILOCO_OVERLAP: Entrant(partial(_diloco, _adamw), {"overlap": True}),
        DILOCO_MUON: Entrant(partial(_diloco, partial(Muon, **COMMON)), {}),
        TORCHFT: Entrant(_torchft, {"sync_every": 32}),
        "DDP, fp16 hook": Entrant(fp16, small_buckets),
        "PowerSGD, rank 1": Entrant(_power_sgd, {"rank": 1, "exact": exact}),
        "PowerSGD, rank 4": Entrant(_power_sgd, {"rank": 4, "exact": exact}),
        "Post-local SGD": Entrant(_post_local, {"period": 4, "exact": exact}),
        "Post-local SGD, period 32": Entrant(_post_local, {"period": 32, "exact": exact}),
        "DeepSpeed OneBitAdam": Entrant(partial(_deepspeed, "OneBitAdam"), frozen),
        "DeepSpeed OneBitLamb": Entrant(partial(_deepspeed, "OneBitLamb"), frozen),
        "DeepSpeed ZeroOneAdam": Entrant(partial(_deepspeed, "ZeroOneAdam"), local),
    }


def rules_digest(entrant: str) -> str:
    """For one of ours: by this the cache tells its runs from those of other rules or defaults."""
    source = b"".join(path.read_bytes() for path in sorted(RULES.glob("*.py")))
    return hashlib.sha256(source).hexdigest() if entrant in OURS else ""


def _wrap(network: nn.Module, bucket_mb: int | None = None) -> DistributedDataParallel:
    return DistributedDataParallel(
        network, forward_sync_buffers=False, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True
    )


def _adamw(params: Iterable[nn.Parameter], lr: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(params, lr, fused=True, **COMMON)


def _ddp(
    network: nn.Module, lr: float, bucket_mb: int | None, hook: Any = None, state: object = None
) -> Trainer:
    wrapped = _wrap(network, bucket_mb)
    if hook:
        wrapped.register_comm_hook(state, hook)
    optimizer = _adamw(network.parameters(), lr)
    return Trainer(wrapped, optimizer, optimizer.step)


def _power_sgd(network: nn.Module, lr: float, rank: int, exact: int) -> Trainer:
    state = power.PowerSGDState(
        None, rank, exact, orthogonalization_epsilon=1e-8, batch_tensors_with_same_shape=True
    )
    return _ddp(network, lr, 2**10, power.powerSGD_hook, state)  # several buckets hang on Gloo


def _post_local(network: nn.Module, lr: float, period: int, exact: int) -> Trainer:
    state = post_local.PostLocalSGDState(None, None, exact, post_local_gradient_allreduce=False)
    local = _ddp(network, lr, None, post_local.post_localSGD_hook, state)
    averager = PeriodicModelAverager(period, warmup_steps=exact + period - 1)

    def step() -> None:
        local.step()
        averager.average_parameters(network.parameters())

    return local._replace(step=step)


def _deepspeed(name: str, network: nn.Module, **options: Any) -> Trainer:
    peer = Peer(name, network, **COMMON, **options)
    return Trainer(network, peer.optimizer, peer.step)


def _torchft(network: nn.Module, lr: float, sync_every: int) -> Trainer:
    inner = _adamw(network.parameters(), lr)
    kept = torchft_peer.take_over(network, inner, sync_every)
    return Trainer(network, inner, inner.step, kept=kept)


def _diloco(inner: Callable[..., Any], network: nn.Module, lr: float, **options: Any) -> Trainer:
    optimizer = OneBitDiLoCo(inner(network.parameters(), lr), **options)
    optimizer.attach(network)
    return Trainer(network, optimizer, optimizer.step, optimizer.state_dict, optimizer.synchronize)


def _ours(kind: Callable[..., Any], network: nn.Module, **options: Any) -> Trainer:
    wrapped = _wrap(network)
    optimizer = kind(wrapped.parameters(), **COMMON, **options)
    optimizer.attach(wrapped)
    trainer = Trainer(wrapped, optimizer, optimizer.step, synchronize=optimizer.synchronize)
    # state_dict() waits for the exchange, and unlike synchronize() leaves its update pending.
    return trainer._replace(wait=optimizer.state_dict) if "overlap" in options else trainer


ENTRANTS = list(field(steps=0))
