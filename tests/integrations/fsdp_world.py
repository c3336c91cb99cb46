"""The 2x2 mesh on which the scenarios run, and what they share."""

import os
import warnings
from types import SimpleNamespace
from unittest import mock

import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

from compressed_optim import (
    Adam,
    AdamScale,
    AdamW,
    OneBitAdam,
    OneBitLamb,
    ZeroOneAdam,
)
from compressed_optim.comm.hosts import OVERRIDE
from tests.integrations.fsdp_runs import Job

KINDS = Adam, AdamW, AdamScale, OneBitAdam, OneBitLamb, ZeroOneAdam
FAST_KINDS = OneBitAdam, OneBitLamb
END, CLIP = 10, 0.3
NAMES = "replicate", "shard"


def chosen(world, kinds):
    return [kind for kind in kinds if world.slow or kind in FAST_KINDS]


def unsharded(kind, **options):
    with mock.patch.dict(os.environ, {OVERRIDE: "one host"}):
        return Job(None, kind, **options)


def other_layouts(world, kind):
    with mock.patch.dict(os.environ, {OVERRIDE: "one host"}):
        line = Job(world.line, kind, max_grad_norm=CLIP, seed=1)
    by_columns = {"shard_placement_fn": lambda p: Shard(1) if p.shape == (7, 6) else None}
    columns = Job(world.mesh, kind, max_grad_norm=CLIP, seed=1, sharding=by_columns)
    return {"four shards": line, "columns": columns}


def state_of(job, **options):
    both = get_state_dict(job.model, job.optimizer, options=StateDictOptions(**options))
    return dict(zip(("model_state_dict", "optim_state_dict"), both, strict=True))


def run_all(scenarios, folder, slow):
    rank = dist.get_rank()
    warnings.filterwarnings("ignore", "Unlike in DeepSpeed")
    os.environ[OVERRIDE] = f"host {rank // 2}"
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=NAMES)
    world = SimpleNamespace(
        rank=rank, folder=folder, slow=slow, mesh=mesh, line=init_device_mesh("cpu", (4,))
    )
    return {work.__name__: work(world) for work in scenarios}
