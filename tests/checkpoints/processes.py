"""Scenarios for real Gloo ranks. They are forked, because importing torch takes most of a start."""

import itertools
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from compressed_optim.checkpoints import folder, saving, store
from compressed_optim.warnings import CompressedOptimWarning
from tests.checkpoints.runs import UNLIKE_DEEPSPEED, Job


def forked(world_size, work, *arguments):
    """Each rank's exit code, and what it returned or raised."""

    def run(rank):
        warnings.simplefilter("error", CompressedOptimWarning)
        warnings.filterwarnings("ignore", UNLIKE_DEEPSPEED)
        address, patience = f"file://{scratch}/store", timedelta(seconds=30)
        dist.init_process_group("gloo", address, patience, world_size, rank)
        try:
            result = work(*arguments)
        except (OSError, RuntimeError) as error:
            result = repr(error)
        torch.save(result, Path(scratch, str(rank)))

    with tempfile.TemporaryDirectory() as scratch:
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=run, args=(rank,)) for rank in range(world_size)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        files = [Path(scratch, str(rank)) for rank in range(world_size)]
        return [r.exitcode for r in ranks], [torch.load(f) if f.exists() else None for f in files]


def step_and_save(path, victim=None, moment=None):
    """The victim is killed when it has reached so many different lines of the code that saves."""
    job, lines = Job(kind="local"), set()
    if path.exists():
        job.load(path)
    job.train(job.step + 1)

    def trace(frame, event, _):
        if frame.f_code.co_filename not in (folder.__file__, saving.__file__, store.__file__):
            return None
        lines.add((frame.f_code.co_filename, frame.f_lineno))
        if len(lines) == moment:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    sys.settrace(trace if job.rank == victim else None)
    job.save(path)
    sys.settrace(None)
    return job.snapshot()


def kills(path, strides):
    forked(2, step_and_save, path)
    outcomes = []
    for victim, stride in enumerate(strides):
        for moment in itertools.count(stride, stride):
            before = folder.read_manifest(path)["step"]
            codes, results = forked(2, step_and_save, path, victim, moment)
            if codes[victim] != -signal.SIGKILL:
                break
            outcomes.append((victim, folder.read_manifest(path)["step"] - before, results))
    return {"outcomes": outcomes, "final": results, "files": len(list(path.rglob("*")))}


def full_disk(path):
    job = Job().train(4)
    job.save(path)
    before, limits = sorted(path.rglob("*")), resource.getrlimit(resource.RLIMIT_FSIZE)
    if job.rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
    try:
        job.train(5).save(path)
    except OSError as error:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        job.load(path)
        return str(error), job.step, sorted(path.rglob("*")) == before
    return "no error"


def wrapped_subgroup(path):
    """Rank 0 takes no part. The others save a DDP model, and load a plain one and a DDP one."""
    group, snapshots = dist.new_group([1, 2]), []
    for wrapping in (True, False, True) if dist.get_rank() else ():
        job = Job(group, seed=len(snapshots))
        model = job.model
        if wrapping:
            model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
            job.optimizer.attach(model)
        if snapshots:
            job.load(path, model=model)
        else:
            job.train(5).save(path, model=model)
        snapshots.append(job.train(8).snapshot())
    dist.barrier()
    return snapshots


if __name__ == "__main__":
    root = Path(sys.argv[1])
    torch.set_num_threads(1)
    Job().train(1)  # whatever this imports, the forks need not
    report = {
        "kills": kills(root / "kills", (1, 1) if "--every-line" in sys.argv else (6, 14)),
        "full disk": forked(2, full_disk, root / "full")[1],
        "subgroup": forked(3, wrapped_subgroup, root / "subgroup")[1],
    }
    torch.save(report, root / "report.pt")
