"""Loads into and out of a sharded model that is not on the CPU."""

import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from compressed_optim import OneBitAdam, OneBitLamb, load_checkpoint, save_checkpoint
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.params import shards
from tests import devices
from tests.checkpoints.runs import assert_same
from tests.checkpoints.test_devices import diloco
from tests.devices import CPU, checking, loading, moved, using
from tests.helpers import gradient, parameters

SHAPES = [(96, 100), (3000,)]
KINDS = {
    "OneBitAdam": lambda params, **more: OneBitAdam(params, freeze_step=2, **more),
    "OneBitLamb": lambda params, **more: OneBitLamb(params, freeze_step=2, **more),
    "OneBitDiLoCo": lambda params, **more: diloco(params, 0.01, **more),
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = parameters(SHAPES)


def build(kind, device, mesh=None, **options):
    model = Model().to(device)
    if mesh:
        fully_shard(model, mesh=mesh)
        for p in model.parameters() if device == devices.DEVICE else ():
            torch.overrides._get_current_function_mode().take(p)
    return SimpleNamespace(model=model, optimizer=KINDS[kind](model.parameters(), **options))


def train(job, steps):
    for step in range(steps):
        for number, p in enumerate(job.model.parameters()):
            box = shards.box_of(p)
            grad = box.cut(gradient(p.shape, number, step, job.optimizer.group.rank)).to(p.device)
            p.grad = shards.spread(grad, box, p) if shards.is_sharded(p) else grad
        job.optimizer.step()
    return job


def saved_unsharded(kind, hosts, folder):
    """Returns rank 0's state dict."""

    def work(transport):
        job = train(build(kind, CPU, process_group=transport), 4)
        save_checkpoint(folder, **vars(job))
        return job.optimizer.state_dict()

    return simulate(len(hosts), work, hosts=hosts)[0]


def loaded(kind, device, mesh, source, location=CPU):
    """This rank's state after loading a folder or a state dict."""
    with using(device):
        job, source = build(kind, device, mesh), moved(source, location)
        with loading(job.optimizer, device):
            if isinstance(source, dict):
                job.optimizer.load_state_dict(source)
            else:
                load_checkpoint(source, **vars(job))
        with checking():
            found = moved(job.optimizer.rank_state(), CPU)
        train(job, 1)
        return found


def problems(folder, device, mesh, cpu_mesh):
    """By case, what went wrong, or None. ``mesh`` is that of the shards, on ``device``."""

    def compare(kind, source, location=CPU, *, sharded=True):
        ours = loaded(kind, device, mesh if sharded else None, source, location)
        assert_same(ours, loaded(kind, CPU, cpu_mesh if sharded else None, source))

    def take_over(state):
        with using(device):
            optimizer = build("OneBitAdam", device, mesh).optimizer
            with loading(optimizer, device):
                optimizer.load_state_dict(state)

    with warnings.catch_warnings(action="ignore"):
        for kind in ("OneBitAdam", "OneBitDiLoCo") if dist.get_rank() == 0 else ():
            saved_unsharded(kind, "aabb", folder / kind)
        flat = saved_unsharded("OneBitLamb", "aa", folder / f"flat {dist.get_rank()}")
        with using(device):
            job = train(build("OneBitAdam", device, mesh), 4)
            with checking():
                save_checkpoint(folder / "sharded", **vars(job))
                common, exported = job.optimizer.state_dict(), job.optimizer.to_adamw_state_dict()
        cases = {
            "from a hierarchy": lambda: compare("OneBitAdam", folder / "OneBitAdam"),
            "DiLoCo from a hierarchy": lambda: compare("OneBitDiLoCo", folder / "OneBitDiLoCo"),
            "a flat state dict on the device": lambda: compare("OneBitLamb", flat, device),
            "the same mesh": lambda: compare("OneBitAdam", folder / "sharded"),
            "to no mesh": lambda: compare("OneBitAdam", folder / "sharded", sharded=False),
            "its state dict": lambda: take_over(common),
            "AdamW's": lambda: take_over(exported),
        }
        return {case: problem_in(call) for case, call in cases.items()}


def problem_in(call):
    try:
        call()
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        return repr(error)
    return None


def on_a_device(world):
    mesh = world.mesh["shard"]
    with pytest.MonkeyPatch.context() as monkeypatch:
        devices.adapt_kernels(monkeypatch)
        return problems(world.folder / "devices", devices.DEVICE, mesh, mesh)


def on_a_gpu(folder):
    """One process, since NCCL lets no two share a GPU."""
    meshes = (init_device_mesh(kind, (1,)) for kind in ("cuda", "cpu"))
    return problems(folder, devices.GPU, *meshes)
