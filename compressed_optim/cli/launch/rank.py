"""One rank's way from its input to its exit status. Whatever one rank refuses, all refuse."""

import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from datetime import timedelta
from typing import Generic, NoReturn, TypeVar

import torch
import torch.distributed as dist

from compressed_optim import kernels
from compressed_optim.cli.launch.binding import Resources, bind, threads
from compressed_optim.cli.launch.interfaces import choose_interface
from compressed_optim.cli.launch.rendezvous import TIMEOUT, Rendezvous, over_mpi
from compressed_optim.cli.launch.task import LaunchOptions, Task, World
from compressed_optim.comm.connect import connect
from compressed_optim.comm.launchers import Launch
from compressed_optim.warnings import CompressedOptimWarning, warn

USAGE_ERROR, INTERRUPTED, TERMINATED = 2, 130, 143
FORWARDING_SECONDS = 1.0
BAD_INPUT = (ValueError, OSError, ImportError)
T = TypeVar("T")


def complain(problem: object) -> None:
    # One write, so that the lines of several ranks do not run into each other.
    sys.stderr.write(f"error: {' '.join(str(problem).splitlines())}\n")
    sys.stderr.flush()


def run_rank(
    launch: Launch, prepare: Callable[[], Task], join: Callable[[], Rendezvous], *, begun: bool
) -> int:
    """``begun`` says that another process has called the task's ``begin``."""
    prepared = _Attempt(launch, prepare, Exception)  # there is no job to abort yet
    rendezvous = join()
    try:
        status = _run(prepared, rendezvous, begun)
        sys.stdout.flush()
        rendezvous.limit(TIMEOUT.total_seconds())  # some ranks have a model to write
        rendezvous.leave()
    except KeyboardInterrupt:
        _abort(INTERRUPTED)
    except Exception:
        sys.stderr.write(f"\nerror on rank {launch.rank}:\n{traceback.format_exc()}")
        sys.stderr.flush()
        _abort(1)
    if dist.is_initialized():
        dist.destroy_process_group()
    return status


def _abort(status: int) -> NoReturn:
    """End the job. An orderly exit would wait for collectives that will never finish."""
    if mpi := sys.modules.get("mpi4py.MPI"):  # importing it would start MPI
        time.sleep(FORWARDING_SECONDS)  # mpiexec drops whatever output it has yet to pass on
        mpi.COMM_WORLD.Abort(status)  # MPICH's may return
    os._exit(status)


class _RefusedError(Exception):
    """Some rank has bad input, and rank 0 has said what it is."""


class _Attempt(Generic[T]):
    """Work that may fail on some ranks only."""

    def __init__(self, launch: Launch, work: Callable[[], T], *others: type[Exception]) -> None:
        self._problem: str | None = None
        try:
            self._result = work()
        except BAD_INPUT as error:
            self._problem = str(error)
        except others as error:
            traceback.print_exc()
            self._problem = repr(error)
        if self._problem is not None and launch.rank == 0:
            complain(self._problem)  # now, since the other ranks may never come

    def on_all_ranks(self, rendezvous: Rendezvous) -> T:
        problems = rendezvous.gather(self._problem)
        failed = [rank for rank, problem in enumerate(problems) if problem is not None]
        if not failed:
            return self._result
        if rendezvous.launch.rank == 0 and failed[0] != 0:
            complain(f"on rank {failed[0]}: {problems[failed[0]]}")
        raise _RefusedError


def _run(prepared: _Attempt[Task], rendezvous: Rendezvous, begun: bool) -> int:
    def together(work: Callable[[], T]) -> T:
        return _Attempt(launch, work).on_all_ranks(rendezvous)

    launch = rendezvous.launch
    try:
        task = prepared.on_all_ranks(rendezvous)
        # Rank 0's. Any difference is found below.
        options = LaunchOptions(**rendezvous.gather(asdict(task.options))[0])
        if options.timeout:  # only now, since a rank may have had a model to download
            rendezvous.limit(options.timeout)
        own = together(lambda: Resources.here(launch.local_rank, options))
        resources = [Resources(**other) for other in rendezvous.gather(asdict(own))]
        binding = together(lambda: bind(resources, options, launch))
        if binding.warning:
            warn(binding.warning)
        if not os.environ.get("OMP_NUM_THREADS"):
            torch.set_num_threads(threads(resources, launch.rank, torch.get_num_threads()))
        device = binding.devices[launch.rank]
        together(lambda: _take(device, told=begun and device.type == "cpu"))
        world = together(lambda: _connect(rendezvous, binding.backend, device, options))
        facts = task.facts() | asdict(task.options)
        together(lambda: world.group().require_agreement(facts))
        together(lambda: task.check(world))
        together(lambda: None if begun else task.begin(world))
    except _RefusedError:
        return USAGE_ERROR
    return task.run(world)


def _take(device: torch.device, *, told: bool) -> None:
    """``told`` says that the process that started this one has given the kernels' warnings."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with (
        warnings.catch_warnings(action="ignore", category=CompressedOptimWarning)
        if told
        else nullcontext()
    ):
        kernels.select(device)  # for its errors and its warnings


def _connect(
    rendezvous: Rendezvous, backend: str, device: torch.device, options: LaunchOptions
) -> World:
    launch = rendezvous.launch
    if backend == "mpi":
        return World(launch.name, over_mpi(device, options.cuda_aware), device)
    if backend == "gloo":
        choose_interface(rendezvous.gather, launch.rank)
    dist.init_process_group(
        backend,
        store=rendezvous.store(),
        rank=launch.rank,
        world_size=launch.world_size,
        device_id=device if backend == "nccl" else None,
        timeout=timedelta(seconds=options.timeout) if options.timeout else None,
    )
    return World(launch.name, connect(None, backend, device, cuda_aware=options.cuda_aware), device)
