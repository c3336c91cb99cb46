"""What each of two ranks does for test_deepspeed.py. Only they import DeepSpeed, which is slow."""

import argparse
import contextlib
import copy
import csv
import io
import json
import os
import runpy
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from torch import nn

from benchmarks.traffic import bytes_on_sockets
from compressed_optim import OneBitAdam
from compressed_optim.integrations.deepspeed import initialize
from compressed_optim.warnings import CompressedOptimWarning
from tests.helpers import error_from, flat
from tests.integrations.checks import recording_warnings

ROOT = Path(__file__).parents[2]
EXPECTED = ".*Unlike in DeepSpeed, var_freeze_step"
LOCAL = {"var_freeze_step": 5, "local_step_scaler": 1, "local_step_clipper": 4}
FP16 = {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 7}
TORCH_ADAMW = {"type": "AdamW", "params": {"lr": 3e-3, "torch_adam": True, "weight_decay": 0.0}}


def config(kind="OneBitAdam", params=(), **sections):
    options = {"lr": 3e-3, "freeze_step": 4, "refresh_interval": 8} | dict(params)
    return {
        "train_batch_size": 32,
        "train_micro_batch_size_per_gpu": 8,
        "optimizer": {"type": kind, "params": options},
        "scheduler": {
            "type": "WarmupCosineLR",
            "params": {"warmup_num_steps": 4, "total_num_steps": 60},
        },
    } | sections


def network(width=64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Linear(width, 32))


def engine_of(described, width=64, **arguments):
    return initialize(model=network(width), config=described, **arguments)[0]


def loss_of(model, step, part, rank):
    inputs = torch.randn(8, 32, generator=torch.Generator().manual_seed(step * 4 + part * 2 + rank))
    outputs = model(inputs.to(next(model.parameters()).dtype))
    return 100 * nn.functional.mse_loss(outputs.float(), inputs.flip(1))  # so that it is clipped


def train(engine, until, overflows=()):
    """Rank 1 overflows in the steps that ``overflows`` lists."""
    losses, rank = [], dist.get_rank()
    for step in range(engine.global_steps, until):
        for part in range(2):
            loss = loss_of(engine, step, part, rank)
            engine.backward(loss * (torch.inf if step in overflows and rank == 1 else 1))
            engine.step()
        losses.append(loss.item())
    return losses


def weights(model):
    return flat(model.parameters()).float()


def resumed(folder, described, overflows=()):
    straight = engine_of(described)
    losses = train(straight, 15, overflows)
    straight.save_checkpoint(folder, client_state={"epoch": 3})
    saved = weights(straight)
    losses += train(straight, 30)
    again = engine_of(described)
    _, client = again.load_checkpoint(folder)
    train(again, 30)
    for engine in (straight, again):
        engine.save_16bit_model(folder)
    return {
        "saved": saved,
        "straight": weights(straight),
        "resumed": weights(again),
        "losses": losses,
        "epoch": client["epoch"],
        "dtype": next(again.parameters()).dtype,
        "scales": [straight.optimizer.cur_scale, again.optimizer.cur_scale],
        "scheduled": again.lr_scheduler.last_epoch,
        "skipped": again.skipped_steps,
    }


def start():
    """Only a small frozen tensor differs between the ranks."""
    model = network(width=4096)
    model[2].requires_grad_(False).bias += dist.get_rank()
    before = bytes_on_sockets()
    initialize(model=model, config=config())
    dist.barrier()
    return {"weights": weights(model), "sent": bytes_on_sockets() - before}


def traffic(described):
    engine = engine_of(described, width=4096)
    train(engine, 8)
    dist.barrier()
    before = bytes_on_sockets()
    train(engine, 24)
    dist.barrier()
    return {"sent": bytes_on_sockets() - before, "parameters": weights(engine).numel()}


def against_adamw(limit, params=(), **sections):
    """Exact steps, and torch's on the mean gradient of both ranks' micro-batches."""
    described = config(params={"freeze_step": 9, **dict(params)}, **sections)
    del described["scheduler"]
    engine, model = engine_of(described), network()
    train(engine, 5)
    adamw = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0)
    for step in range(5):
        adamw.zero_grad()
        (sum(loss_of(model, step, p, r) for p in range(2) for r in range(2)) / 4).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), limit)
        adamw.step()
    moments = [flat(s["exp_avg"] for s in o.state.values()) for o in (engine.optimizer, adamw)]
    return {
        "ours": [weights(engine), moments[0], engine.get_global_grad_norm()],
        "torch": [weights(model), moments[1], float(norm)],
    }


def left_out(**sections):
    """A second optimizer trains the last layer. Returns its gradients, and at last the weights."""
    model, seen = network(), []
    described = config(gradient_clipping=0, **sections)
    del described["scheduler"]
    engine = initialize(model=model, model_parameters=model[0].parameters(), config=described)[0]
    second = torch.optim.SGD(model[2].parameters(), lr=1e-3)
    for step in range(3):
        for part in range(2):
            engine.backward(loss_of(engine, step, part, dist.get_rank()))
            seen.append(flat(p.grad for p in model[2].parameters()))
            if engine.is_gradient_accumulation_boundary():
                second.step()
            engine.step()
    return [*seen, weights(model)]


def overflow(described):
    engine = engine_of(described)
    train(engine, 6)
    before, scale = weights(engine), engine.optimizer.cur_scale
    with recording_warnings(EXPECTED):
        train(engine, 7, overflows=[6])
    return {
        "moved": not torch.equal(before, weights(engine)),
        "applied": engine.was_step_applied(),
        "skipped": engine.skipped_steps,
        "scheduled": engine.lr_scheduler.last_epoch,
        "scale": engine.optimizer.cur_scale / scale,
    }


def arguments(folder):
    file = folder / f"config{dist.get_rank()}.json"
    old = {"sparse_gradients": False, "amp": {"enabled": False}, "zero_optimization": {"stage": 0}}
    file.write_text(json.dumps(config(params={"comm_backend_name": "compressed"}, **old)))
    model = network()
    model[2].requires_grad_(False)
    groups = [{"params": model[0].parameters(), "lr": 0.5}, {"params": []}]
    engine, optimizer, loader, scheduler = initialize(
        argparse.Namespace(deepspeed_config=str(file)),
        model,
        model_parameters=groups,
        training_data=torch.utils.data.TensorDataset(torch.zeros(64, 32)),
        lr_scheduler=partial(torch.optim.lr_scheduler.StepLR, step_size=1, gamma=0.5),
        mpu=None,
    )
    train(engine, 2)
    step_lr = {"type": "StepLR", "params": {"step_size": 1}}
    return {
        "engine": isinstance(engine, deepspeed.DeepSpeedEngine),
        "kinds": [type(each).__name__ for each in (optimizer, loader, scheduler)],
        "rates": engine.get_lr(),
        "name": engine.optimizer_name(),
        "torch's scheduler": type(
            initialize(model=network(), config_params=config(scheduler=step_lr))[3]
        ).__name__,
    }


def own_optimizer():
    described = config(bf16={"enabled": True}, gradient_clipping=0.5)
    del described["scheduler"]
    model = network().bfloat16()
    optimizer = OneBitAdam(model.parameters(), lr=3e-3, freeze_step=4, refresh_interval=8)
    given = initialize(model=model, optimizer=optimizer, config=described)[0]
    built = engine_of(described)
    for engine in (given, built):
        train(engine, 8)
    return weights(given), weights(built)


def switch(folder):
    """From a checkpoint of DeepSpeed's own engine."""
    theirs = engine_of(config(optimizer=TORCH_ADAMW))
    train(theirs, 6)
    theirs.save_checkpoint(folder)
    described = config()
    ours, fresh = engine_of(described), engine_of(described)
    ours.load_checkpoint(folder)
    fresh.load_checkpoint(folder, load_optimizer_states=False)
    same = torch.equal(weights(fresh), weights(theirs))
    for engine in (ours, fresh):
        train(engine, 7)
    return {
        "stats": [ours.optimizer.stats(), fresh.optimizer.stats()],
        "same": same,
        "scheduled": ours.lr_scheduler.last_epoch,
        "none": ours.load_checkpoint(folder / "absent"),
    }


def as_in_the_tutorial(folder):
    """DeepSpeed's names a checkpoint by the loss, and saves the client state that it loaded."""
    client = {}
    for until in (6, 8, None):
        engine = engine_of(config())
        if client:
            _, client = engine.load_checkpoint(folder)
        if until:
            client["step"] = until
            engine.save_checkpoint(folder, train(engine, until)[-1], client)
    return client["step"], engine.optimizer.stats()["step"]


def monitored(folder):
    monitor = {"enabled": True, "output_path": str(folder), "job_name": "job"}
    train(engine_of(config(csv_monitor=monitor)), 6)
    dist.barrier()
    with (folder / "job" / "Train_Samples_bits_per_parameter.csv").open() as file:
        return [float(row[1]) for row in list(csv.reader(file))[1:]]


def waits(described):
    """How often three steps wait for the whole device, once the timer runs; and the warnings."""
    with recording_warnings() as said:
        engine = engine_of(described)
    train(engine, 5)
    with mock.patch.object(deepspeed.get_accelerator(), "synchronize") as synchronize:
        train(engine, 8)
    engine.optimizer.synchronize()
    return synchronize.call_count, said


def synchronizing():
    overlap, asked = {"overlap": True}, {"throughput": {"synchronized": True}}
    diloco = {"type": "OneBitDiLoCo", "params": overlap}
    off = {"throughput": {"enabled": False, "synchronized": True}}
    return {
        "overlap": waits(config(params=overlap, fp16=FP16, wall_clock_breakdown=True)),
        "OneBitDiLoCo": waits(config(optimizer=diloco, timers={"throughput": {"enabled": True}})),
        "timer off": waits(config(params=overlap, timers=off)),
        "asked": waits(config(params=overlap, timers=asked)),
        "asked, no overlap": waits(config(timers=asked)),
    }


def doubtful(folder):
    def of(call):
        with recording_warnings(EXPECTED) as given:
            call()
        return given

    def evaluate_in_a_window():
        engine = engine_of(config("ZeroOneAdam", LOCAL))
        train(engine, 15)
        engine.eval()

    def load_a_save_that_was_cut_short():
        engine = engine_of(config())
        for until in (6, 8):
            train(engine, until)
            engine.save_checkpoint(folder, tag=until)
        name = f"compressed_optim_rank{dist.get_rank()}.pt"
        (folder / "8" / name).replace(folder / "6" / name)
        engine.load_checkpoint(folder, tag="6")
        train(engine, 7)

    def forget_to_change_the_call():
        model = network()
        optimizer = OneBitAdam(model.parameters())
        plain = {"train_batch_size": 32, "train_micro_batch_size_per_gpu": 8}
        train(deepspeed.initialize(model=model, optimizer=optimizer, config=plain)[0], 2)

    waiting = {"activation_checkpointing": {"synchronize_checkpoint_boundary": True}}
    return {
        "nccl": of(lambda: train(engine_of(config(params={"comm_backend_name": "nccl"})), 1)),
        "unused": of(lambda: engine_of(config(fp16=FP16 | {"hysteresis": 2}))),
        "waiting": of(lambda: engine_of(config(params={"overlap": True}, **waiting))),
        "replaced": of(lambda: engine_of(config(), optimizer=torch.optim.AdamW)),
        "window": of(evaluate_in_a_window),
        "cut short": of(load_a_save_that_was_cut_short),
        "plain": of(forget_to_change_the_call),
    }


def errors():
    def of(described, **arguments):
        return error_from(lambda: initialize(**{"model": network()} | arguments, config=described))

    def without(name):
        method = getattr(deepspeed.DeepSpeedEngine, name)
        delattr(deepspeed.DeepSpeedEngine, name)
        try:
            return of(config())
        finally:
            setattr(deepspeed.DeepSpeedEngine, name, method)

    model = network()
    clipping = OneBitAdam(model.parameters(), max_grad_norm=2.0)
    scheduler = torch.optim.lr_scheduler.StepLR(clipping, 1)
    halves = SimpleNamespace(get_data_parallel_world_size=lambda: 1)
    return {
        "zero": of(config(zero_optimization={"stage": 1})),
        "pipeline": of(config(), model=deepspeed.PipelineModule(list(network()), num_stages=2)),
        "moe": of(config(), model=MoE(32, network(), num_experts=2)),
        "mpu": of(config(), mpu=halves),
        "tensor": of(config(tensor_parallel={"autotp_size": 2})),
        "sum": of(config(gradient_allreduce_op="sum")),
        "type": of(config("OneBitAdm")),
        "key": of(config(gradient_cliping=1.0)),
        "function": of(config(optimizer=TORCH_ADAMW), optimizer=OneBitAdam),
        "scheduler": of(config(), lr_scheduler=scheduler),
        "limits": of(config(gradient_clipping=1.0), model=model, optimizer=clipping),
        "no config": of(None),
        "renamed": without("_get_gradients_for_reduction"),
    }


def shared_configs():
    files = sorted((ROOT / "tests" / "data" / "configs").glob("*.json"))
    return {file.stem: error_from(partial(engine_of, file)) for file in files}


def example(folder):
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        script = runpy.run_path(str(ROOT / "examples" / "deepspeed_engine.py"))
    return weights(script["engine"]), script["loss"].item(), script["optimizer"].stats()["phase"]


def everything(folder, with_slow):
    warnings.filterwarnings("ignore", EXPECTED, CompressedOptimWarning)
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    # It would compile an all-reduce that only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # It asks for instructions that are merely faster.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    bf16 = {"enabled": True}
    runs = {
        "OneBitAdam": config(),
        "ZeroOneAdam": config("ZeroOneAdam", LOCAL),
        "OneBitLamb": config("OneBitLamb", {"lr": 3e-2}),
        "overlap": config(params={"overlap": True}),
        "bf16": config(bf16=bf16),
        "fp16": config(fp16=FP16),
        "OneBitDiLoCo": config(
            bf16=bf16, optimizer={"type": "OneBitDiLoCo", "params": {"lr": 3e-3}}
        ),
    }
    untouched = copy.deepcopy(runs)
    autocast = {"enabled": True, "dtype": "float16"}
    names = runs if with_slow else ["ZeroOneAdam", "fp16", "OneBitDiLoCo"]
    results = {
        "runs": {name: resumed(folder / name, runs[name]) for name in names},
        "configs kept": runs == untouched,
        "start": start(),
        "traffic": {
            "fp32": traffic(config()),
            "bf16": traffic(config(bf16=bf16)),
            "DeepSpeed's": traffic(config(optimizer=TORCH_ADAMW)),
        },
        "clipping": {
            "default": against_adamw(1.0),
            "given": against_adamw(0.3, gradient_clipping=0.3),
            "off": against_adamw(torch.inf, gradient_clipping=0),
            "off in params": against_adamw(torch.inf, {"max_grad_norm": 0}),
        },
        "left out": [left_out(), left_out(optimizer=TORCH_ADAMW)],
        "overflow": {
            "fp32": overflow(config()),
            "fp16": overflow(config(fp16=FP16)),
            "fixed": overflow(config(fp16={"enabled": True, "loss_scale": 8})),
            "autocast": overflow(config(torch_autocast=autocast)),
        },
        "arguments": arguments(folder),
        "own optimizer": own_optimizer(),
        "switch": switch(folder / "switch"),
        "tutorial": as_in_the_tutorial(folder / "tutorial"),
        "monitored": monitored(folder),
        "synchronizing": synchronizing(),
        "doubtful": doubtful(folder / "cut"),
        "errors": errors(),
        "shared": shared_configs(),
    }
    if not with_slow:
        return results
    return results | {
        "local overflow": resumed(folder / "local", config("ZeroOneAdam", LOCAL, fp16=FP16), [14]),
        "example": example(folder),
    }
