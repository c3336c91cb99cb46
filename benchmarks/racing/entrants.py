"""Each way to train the transformer on several ranks, brought to its steady state."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel

from benchmarks.harness import Transformer
from benchmarks.racing import deepspeed_peer
from compressed_optim import OneBitAdam, OneBitLamb, ZeroOneAdam

OPTIONS: dict[str, Any] = {"lr": 1e-5, "weight_decay": 0.01}
LOCAL_STEPS = 4  # ZeroOneAdam's default
STEPS_BEFORE = 2000  # where ours resume, so that variance syncs have their steady interval
SAMPLES = 4
NO_COMMUNICATION, DDP, WARM_UP = "No communication", "DDP", "OneBitAdam, warm-up"
OVERLAP, POST_LOCAL = "OneBitAdam, overlap", "Post-local SGD"

Step = Callable[[], object]


class Entrant(NamedTuple):
    """``settings`` are the ways to set it up for a model, of which the fastest is to count."""

    settings: dict[str, Callable[[Transformer], Step]]
    period: int = 1  # steps per exchange
    ours: bool = False
    background: bool = False  # a step leaves an exchange running


def entrants() -> dict[str, Entrant]:
    def by_bucket(hook: Any) -> Entrant:
        return Entrant({f"buckets of {mb} MB": partial(_ddp, mb, None, hook) for mb in (4, 25)})

    def by_batching(rank: int) -> Entrant:
        ways = {"tensor by tensor": False, "batched by shape": True}
        return Entrant({way: partial(_power_sgd, rank, batched) for way, batched in ways.items()})

    def only(build: Callable[..., Step], *args: Any, **options: Any) -> dict[str, Any]:
        return {"": partial(build, *args, **options)}

    field = {
        NO_COMMUNICATION: Entrant(only(lambda model: _adamw(model).step)),
        DDP: by_bucket(None),
        "DDP, fp16 hook": by_bucket(default_hooks.fp16_compress_hook),
        "PowerSGD, rank 1": by_batching(1),
        "PowerSGD, rank 4": by_batching(4),
        POST_LOCAL: Entrant(only(_post_local), LOCAL_STEPS),
        WARM_UP: Entrant(only(_warming_up), ours=True),
        "OneBitAdam": Entrant(only(_ours, OneBitAdam), ours=True),
        OVERLAP: Entrant(only(_ours, OneBitAdam, overlap=True), ours=True, background=True),
        "OneBitLamb": Entrant(only(_ours, OneBitLamb), ours=True),
        "ZeroOneAdam": Entrant(only(_ours, ZeroOneAdam), LOCAL_STEPS, ours=True),
    }
    if deepspeed_peer.installed():
        for name in ("OneBitAdam", "OneBitLamb"):
            field[f"DeepSpeed {name}"] = Entrant(only(_deepspeed, name, freeze_step=3))
        local = {"var_freeze_step": 2, "local_step_scaler": 1, "local_step_clipper": LOCAL_STEPS}
        field["DeepSpeed ZeroOneAdam"] = Entrant(
            only(_deepspeed, "ZeroOneAdam", **local), LOCAL_STEPS
        )
    return field


def _adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), fused=True, **OPTIONS)


def _wrap(model: Transformer, bucket_mb: int) -> DistributedDataParallel:
    model.layers = wrapped = DistributedDataParallel(
        model.layers, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True, init_sync=False
    )
    return wrapped


def _ddp(bucket_mb: int, state: object, hook: Any, model: Transformer) -> Step:
    wrapped, optimizer = _wrap(model, bucket_mb), _adamw(model)
    if hook:
        wrapped.register_comm_hook(state, hook)
    model.backward()  # DDP settles its buckets after this
    return optimizer.step


def _power_sgd(rank: int, batched: bool, model: Transformer) -> Step:
    state = powerSGD_hook.PowerSGDState(None, rank, batch_tensors_with_same_shape=batched)
    state.start_powerSGD_iter = 0  # one bucket is never rebuilt, and Gloo hangs with several
    return _ddp(2**10, state, powerSGD_hook.powerSGD_hook, model)


def _post_local(model: Transformer) -> Step:
    return PostLocalSGDOptimizer(_adamw(model), PeriodicModelAverager(LOCAL_STEPS)).step


def _deepspeed(name: str, model: Transformer, **options: Any) -> Step:
    peer = deepspeed_peer.Peer(name, model, **OPTIONS, **options)
    while not peer.compressing:
        model.backward()
        peer.step()
    return peer.step


def _warming_up(model: Transformer) -> Step:
    optimizer = OneBitAdam(model.parameters(), freeze_step=10**9, **OPTIONS)
    optimizer.attach(_wrap(model, 4))
    model.backward()
    optimizer.step()
    return optimizer.step


def _ours(kind: Callable[..., Any], model: Transformer, **options: Any) -> Step:
    optimizer = kind(model.parameters(), **OPTIONS, **options)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        optimizer.load_state_dict(_late_state(model))
    model.backward()
    optimizer.step()
    if optimizer.stats()["phase"] == "warmup":
        raise RuntimeError("the optimizer has not begun to compress")
    return cast(Step, optimizer.step)


def _late_state(model: Transformer) -> dict[str, Any]:
    """AdamW's after many steps, with the variances of a few real gradients. All ranks agree."""
    adamw, own = _adamw(model), model.random.get_state()
    correction = 1 - adamw.defaults["betas"][1] ** STEPS_BEFORE
    for p in model.parameters():
        moments = {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
        adamw.state[p] = {"step": torch.tensor(STEPS_BEFORE), **moments}
    model.random.manual_seed(dist.get_world_size())
    for _ in range(SAMPLES):
        model.backward()
        for p in model.parameters():
            adamw.state[p]["exp_avg_sq"] += cast(Tensor, p.grad) ** 2 * (correction / SAMPLES)
    model.random.set_state(own)
    return adamw.state_dict()
