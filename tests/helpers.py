"""Ranks, as threads or as processes, and small problems to give them."""

import multiprocessing
import os
import tempfile
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from compressed_optim.warnings import CompressedOptimWarning

# Importing these takes each process three seconds, so ranks are forked from one that has.
multiprocessing.set_forkserver_preload(["compressed_optim", "torch._dynamo"])

SHAPES = [(0,), (), (1,), (7,), (33, 31), (1024,), (3, 0, 2), (2, 3, 5, 7), (5000,)]


def parameters(shapes=SHAPES, seed=0):
    random = torch.Generator().manual_seed(seed)
    return [nn.Parameter(torch.randn(shape, generator=random)) for shape in shapes]


def gradient(shape, number, step, rank):
    """A part that all ranks share, and a part of this rank's own."""
    common = torch.Generator().manual_seed(number)
    own = torch.Generator().manual_seed(1 + number + 1009 * step + 1000003 * rank)
    return torch.randn(shape, generator=common) + torch.randn(shape, generator=own)


def set_gradients(params, step, rank):
    for number, p in enumerate(params):
        p.grad = gradient(p.shape, number, step, rank)


def take_steps(optimizer, params, steps, rank):
    """Returns the parameters after each step."""
    history = []
    for step in range(steps) if isinstance(steps, int) else steps:
        set_gradients(params, step, rank)
        optimizer.step()
        history.append(flat(params))
    return torch.stack(history)


def flat(tensors):
    return torch.cat([t.detach().reshape(-1) for t in tensors])


def assert_identical(results):
    for rank, result in enumerate(results):
        assert result.isfinite().all()
        assert torch.equal(result.view(torch.int32), results[0].view(torch.int32)), f"rank {rank}"


def error_from(call):
    try:
        call()
    except (TypeError, ValueError, RuntimeError) as error:
        return str(error)
    return "no error"


def on_gloo(world_size, work):
    """Run ``work()`` in real processes, and return what each returned."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = world_size, work, Path(folder), dict(os.environ)
        torch.multiprocessing.start_processes(
            _rank, arguments, world_size, start_method="forkserver"
        )
        return [torch.load(Path(folder, str(r)), weights_only=False) for r in range(world_size)]


def _rank(rank, world_size, work, folder, environment):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    warnings.simplefilter("error", CompressedOptimWarning)
    store, patience = f"file://{folder}/store", timedelta(seconds=90)
    dist.init_process_group("gloo", store, patience, world_size, rank)
    torch.save(work(), folder / str(rank))
    dist.barrier()
    dist.destroy_process_group()
