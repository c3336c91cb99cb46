"""Scenarios of training, and of wrong set-ups."""

import contextlib
import copy
import io
import os
import runpy
import socket
import struct
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from compressed_optim import (
    Adam,
    AdamW,
    GradScaler,
    OneBitAdam,
    OneBitLamb,
    ZeroOneAdam,
    from_config,
)
from compressed_optim.comm.hosts import OVERRIDE
from compressed_optim.integrations.fsdp import fully_shard
from tests.helpers import error_from, flat
from tests.integrations.checks import recording_warnings
from tests.integrations.fsdp_runs import STOP, Job, whole
from tests.integrations.fsdp_world import (
    CLIP,
    END,
    KINDS,
    NAMES,
    chosen,
    other_layouts,
    state_of,
    unsharded,
)

ROOT = Path(__file__).parents[2]


def against_torch(world):
    norms = []

    def clip(job):
        norms.append(whole(nn.utils.clip_grad_norm_(job.params, CLIP)).item())

    theirs = Job(world.mesh, torch.optim.AdamW, plain=False, shard=fsdp.fully_shard).train(3, clip)
    found = {"torch": (theirs.weights(), norms[-1])}
    ours = {"replicas": Job(world.mesh, plain=False, max_grad_norm=CLIP)}
    group = world.mesh["replicate"].get_group()
    ours["a group"] = Job(
        world.mesh["shard"],
        plain=False,
        max_grad_norm=CLIP,
        shard=fsdp.fully_shard,
        process_group=group,
    )
    with mock.patch.dict(os.environ, {OVERRIDE: "one host"}):
        ours["one replica"] = Job(world.line, plain=False, max_grad_norm=CLIP, freeze_step=1)
    for name, job in ours.items():
        found[name] = job.train(3).weights(), job.optimizer.stats()["grad_norm"]
    return found, ours["one replica"].optimizer.stats()


def family(world):
    found = {}
    for kind in chosen(world, KINDS):
        job, plain = Job(world.mesh, kind, max_grad_norm=CLIP), unsharded(kind, max_grad_norm=CLIP)
        found[kind] = own = {"warm": [j.train(3).weights() for j in (job, plain)]}
        if kind is OneBitLamb:
            own["ratios"] = [j.optimizer.get_lamb_coeffs() for j in (job, plain)]
        own["phase"] = job.train(STOP).optimizer.stats()["phase"]
        if kind in (AdamW, OneBitAdam, OneBitLamb, ZeroOneAdam):
            own["saved"] = job.save(world.folder / kind.__name__).weights()
            resumed = Job(world.mesh, kind, max_grad_norm=CLIP, seed=1)
            resumed.load(world.folder / kind.__name__)
            resumed.train(END).optimizer.synchronize()
            own["resumed"] = resumed.weights()
        for each in (job, plain):
            each.train(END).optimizer.synchronize()
        own["end"] = job.weights(), plain.weights()
        own["sizes"] = [
            job.optimizer.state[p].get("exp_avg_sq", torch.zeros(0)).numel() for p in job.params
        ]
        if kind is OneBitLamb:
            own["late ratios"] = [j.optimizer.get_lamb_coeffs() for j in (job, plain)]
    return found


def connections():
    """This process's TCP connections: both ends of each, and the bytes that it has delivered."""
    found = []
    for link in filter(Path.is_socket, Path("/proc/self/fd").iterdir()):
        with (
            contextlib.suppress(OSError),  # not TCP, or only listening
            socket.fromfd(int(link.name), socket.AF_INET, socket.SOCK_STREAM) as own,
        ):
            info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 128)
            found.append((own.getsockname(), own.getpeername(), *struct.unpack("120xQ", info)))
    return found


def bytes_to_the_other_host(rank):
    everyone = [None] * 4
    dist.barrier()
    dist.all_gather_object(everyone, connections())
    far = {(here, there) for r in range(4) if r // 2 != rank // 2 for there, here, _ in everyone[r]}
    return sum(sent for here, there, sent in everyone[rank] if (here, there) in far)


def traffic(world):
    def measure(shard):
        torch.manual_seed(0)
        model = shard(nn.Linear(1024, 1024), mesh=world.mesh)
        with recording_warnings() as warned:
            optimizer = OneBitAdam(model.parameters(), freeze_step=1, refresh_interval=8)
            torch.manual_seed(world.rank)
            for step in range(2 + 8):
                if step == 2:
                    before = bytes_to_the_other_host(world.rank), optimizer.stats()["bytes_sent"]
                model(torch.randn(8, 1024)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        sent = bytes_to_the_other_host(world.rank) - before[0]
        return sent, optimizer.stats()["bytes_sent"] - before[1], optimizer.stats(), warned

    return {"ours": measure(fully_shard), "torch's": measure(fsdp.fully_shard)}


def overflow(world):
    def spoil(job):
        if world.rank == 3:
            job.params[3].grad.to_local()[0, 0] = torch.inf

    job = Job(world.mesh, max_skipped_steps=1).train(4)
    before = job.weights()
    with recording_warnings() as warned:
        job.train(5, spoil)
    found = {"weights": (before, job.weights()), "warned": warned, **job.optimizer.stats()}
    found["error"] = error_from(lambda: job.train(6, spoil))

    scaled, scaler = Job(world.mesh), GradScaler("cpu", init_scale=1024.0)
    for attempt in range(5):
        scaler.scale(scaled.loss()).backward()
        if attempt == 1:
            spoil(scaled)
        scaler.step(scaled.optimizer)
        scaler.update()
        scaled.optimizer.zero_grad()
        scaled.step += attempt != 1
    return found | {"scale": scaler.get_scale(), "scaled": scaled.weights()}


def divergence(world):
    job = Job(world.mesh, drift_check_interval=1).train(4)
    if world.rank == 3:
        job.params[3].detach().to_local()[0, 0] += 1
    with recording_warnings() as warned:
        job.train(6)
    return job.weights(), job.optimizer.stats()["repairs"], warned


def variants(world):
    found = {"expected": Job(world.mesh).train(3).weights()}
    for after in (False, True):
        job = Job(world.mesh, sharding={"reshard_after_forward": after})
        found[f"reshard {after}"] = job.train(3).weights()

    job = Job(world.mesh)
    for job.step in range(3):
        for last, part in enumerate((slice(8), slice(8, 16))):
            job.model.set_requires_gradient_sync(bool(last))
            (job.loss(part) / 2).backward()
        job.optimizer.step()
        job.optimizer.zero_grad()
    found["accumulation"] = job.weights()

    def configured(params, **options):
        section = {"type": "OneBitAdam", "params": options | {"freeze_step": 3}}
        return from_config(params, {"optimizer": section, "gradient_clipping": 0})[0]

    found["config"] = Job(world.mesh, configured).train(3).weights()

    job, source = Job(world.mesh, plain=False), Job(None, torch.optim.SGD, plain=False)
    found["expected meta"] = job.train(3).weights()
    job.model = fully_shard(copy.deepcopy(source.model).to("meta"), mesh=world.mesh)
    found["too early"] = error_from(lambda: OneBitAdam(job.model.parameters()))
    job.params, job.step = list(job.model.to_empty(device="cpu").parameters()), 0
    for p, values in zip(job.params, source.params, strict=True):
        p.detach().copy_(distribute_tensor(values.detach(), p.device_mesh, p.placements))
    job.optimizer = OneBitAdam(job.params, lr=0.02, weight_decay=0.1, freeze_step=3)
    found["meta"] = job.train(3).weights()
    return found


def narrow(world):
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    found = {"start": Job(world.mesh).weights()}
    found["policy"] = (
        Job(world.mesh, max_grad_norm=CLIP, sharding={"mp_policy": policy}).train(END).weights()
    )
    job, resumed = (
        Job(world.mesh, max_grad_norm=CLIP, dtype=torch.bfloat16, seed=s) for s in (0, 1)
    )
    job.train(STOP).loss()  # an evaluation, after which FSDP leaves the root's weights whole
    job.save(world.folder / "narrow")
    resumed.load(world.folder / "narrow")
    return found | {"weights": job.train(END).weights(), "resumed": resumed.train(END).weights()}


def groups(world):
    def build(params, **options):
        mask = torch.ones(7, 1)
        mask[[1, 5]] = 0
        first = [{"params": params[3:4], "exp_avg_mask": mask}, {"params": params[:1]}]
        optimizer = OneBitAdam(first, lr=0.02, freeze_step=0)
        optimizer.add_param_group({"params": params[1:3] + params[4:], "non_freeze": True})
        return optimizer

    job = Job(world.mesh, build, seed=world.rank // 2)
    start, before = job.weights(), whole(job.params[3]).detach().clone()
    moved = (whole(job.train(3).params[3]) != before).any(dim=1)
    return start, job.weights(), moved.tolist()


def zero_gradients(world):
    """The first input is always zero, and so is the gradient of the weights that it meets."""

    def build(mesh, kind):
        job = Job(mesh, kind, weight_decay=0)
        job.model.first.register_forward_pre_hook(lambda _, x: x[0] * (torch.arange(6) > 0))
        return job

    found = {}
    for kind in OneBitAdam, OneBitLamb, ZeroOneAdam:
        job, resumed = build(world.mesh, kind), build(world.mesh, kind)
        start = whole(job.params[3]).detach().clone()
        with recording_warnings():
            state = copy.deepcopy(job.train(STOP).optimizer.state_dict())
            job.optimizer.synchronize()
            # So that it goes on from the moments that replicas have in common.
            state["param_groups"][0]["compressed_optim"]["own"][0]["rank"] = None
            resumed.optimizer.load_state_dict(state)
        resumed.train(STOP).optimizer.synchronize()
        found[kind] = [whole(each.params[3]) != start for each in (job, resumed)]
    return found


def refusals(world):
    mesh, job = world.mesh, Job(world.mesh).train(1)
    columns = other_layouts(world, OneBitAdam)["columns"]
    split = nn.Parameter(distribute_tensor(torch.ones(4, 4), mesh, [Shard(0), Shard(1)]))
    copied = nn.Parameter(distribute_tensor(torch.ones(4), world.line, [Replicate()]))
    other = Job(world.line, torch.optim.SGD).params[3]
    unnamed = SimpleNamespace(ndim=2, mesh_dim_names=None)
    calls = {
        "cannot train sharded": lambda: Job(mesh, rule="deepspeed"),
        "the mesh decides that": lambda: Job(mesh, hierarchical=True),
        "has lazy_mode": lambda: Job(mesh, Adam, lazy_mode=True),
        "is torch.float64, but only": lambda: Job(mesh, Adam, dtype=torch.float64),
        "shards of one replica": lambda: Job(mesh, process_group=mesh["shard"].get_group()),
        "Tensor parallelism": lambda: Adam([split]),
        "one Shard": lambda: Adam([copied]),
        "an optimizer of its own": lambda: Adam([job.params[3], other]),
        "must be whole": lambda: OneBitAdam([{"params": [other], "exp_avg_mask": other}]),
        "another shard": lambda: columns.optimizer.load_state_dict(job.optimizer.state_dict()),
        "two named dimensions": lambda: fully_shard(nn.Linear(2, 2), mesh=unnamed),
    }
    with recording_warnings() as warned:
        Job(world.line)
        OneBitAdam([*job.params, *fsdp.fully_shard(nn.Linear(2, 2), mesh=mesh).parameters()])
    return {problem: error_from(call) for problem, call in calls.items()}, warned


class Container(torch.optim.Optimizer):
    """As torchtitan wraps its optimizers."""

    def __init__(self, params, **options):
        super().__init__(params, {"lr": 1.0})
        self.inner = OneBitAdam(params, **options)

    def step(self):
        self.inner.step()


def other_optimizers(world):
    def after_ours(params, **options):
        OneBitAdam(params, **options).step()
        return torch.optim.AdamW(params, foreach=False)

    def from_meta():
        with torch.device("meta"):
            layers = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        fully_shard(list(layers), mesh=world.mesh)
        torch.optim.SGD(layers.to_empty(device="cpu").parameters()).step()

    def train(mesh, kind, **options):
        return lambda: Job(mesh, kind, plain=False, **options).train(1)

    single = init_device_mesh("cpu", (1, 4), mesh_dim_names=NAMES)
    loading = Job(world.mesh, torch.optim.AdamW, plain=False)
    calls = {
        "torch's": train(world.mesh, torch.optim.AdamW),
        "after ours": train(world.mesh, after_ours),
        "from meta": from_meta,
        "only for its state": lambda: state_of(loading),
        "and then to train": lambda: loading.train(1),
        "a wrapper of ours": train(world.mesh, Container),
        "one replica": train(single, torch.optim.AdamW),
        "torch's fully_shard": train(world.mesh["shard"], torch.optim.SGD, shard=fsdp.fully_shard),
    }
    return {name: error_from(call) for name, call in calls.items()}


def habits(world):
    """A script that clips, and in which the first replica alone loads weights between exchanges."""
    norms = []

    def clip(job):
        norms.append(nn.utils.clip_grad_norm_(job.params, CLIP).full_tensor().item())

    clipped = Job(world.mesh, plain=False).train(3, clip).weights(), norms[-1]
    job = Job(world.mesh, ZeroOneAdam, plain=False, seed=dist.get_rank() // 2)
    job.optimizer.attach(job.model)
    job.train(7, clip)
    other = Job(world.mesh, plain=False, seed=5)
    if world.mesh["replicate"].get_local_rank() == 0:
        job.model.load_state_dict(other.model.state_dict())
    with recording_warnings():
        job.optimizer.synchronize()
    return {"clipped": clipped, "norms": norms[:7], "loaded": (job.weights(), other.weights())}


def example(world):
    with (
        mock.patch.multiple(
            dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT
        ),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        names = runpy.run_path(str(ROOT / "examples" / "fsdp.py"))
    return printed.getvalue(), flat(map(whole, names["model"].parameters()))


SCENARIOS = [
    against_torch,
    family,
    traffic,
    overflow,
    divergence,
    variants,
    groups,
    refusals,
    other_optimizers,
    habits,
    example,
]
SLOW = [narrow, zero_gradients]
