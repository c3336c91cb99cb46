"""Run by test_transports.py under mpiexec, on four ranks. Each saves its results in a folder."""

import os
import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from mpi4py import MPI

from compressed_optim import OneBitAdam
from compressed_optim.comm import hosts
from compressed_optim.comm.connect import connect
from compressed_optim.comm.transports import mpi
from compressed_optim.warnings import CompressedOptimWarning
from tests.comm import copies
from tests.comm.contract import CPU, exercise, train, train_in_windows, train_overlapped
from tests.helpers import error_from, parameters


def as_if_on_a_gpu(cuda_aware):
    """Returns the means, how many buffers were staged, and how often the stream was finished."""
    with (
        patch.object(mpi, "_on_device", return_value=True),
        patch.object(mpi, "_finish_stream") as finish,
        patch.object(mpi, "_on_host", wraps=mpi._on_host) as stage,
    ):
        means = exercise(mpi.MpiTransport(MPI.COMM_WORLD, cuda_aware))
    return means, stage.call_count, finish.call_count


def long_rows(world):
    """Returns what arrives, and the most bytes that MPI was asked to count."""
    counts = []

    class Counting:
        def __getattr__(self, name):
            def call(*arguments):
                for each in arguments:
                    memory, *rest = each if isinstance(each, list) else [each]
                    if isinstance(memory, MPI.buffer):
                        counts.append(rest[1].size if len(rest) == 2 else len(memory))
                return getattr(world, name)(*arguments)

            return call

    transport = mpi.MpiTransport(Counting(), label="counting")
    sent = torch.arange(8000.0).view(4, -1) + 8000 * world.rank
    exchanged, gathered, total, note = (sent.clone() for _ in range(4))
    transport.all_to_all(exchanged, sent).wait()
    transport.all_gather(gathered, sent[0]).wait()
    transport.all_reduce(total).wait()
    transport.send(note, 3, 0).wait()
    return exchanged, gathered, total, note, max(counts)


def asking_for_cuda_aware(world):
    """This MPICH was built without CUDA."""
    with warnings.catch_warnings(record=True, action="always") as seen:
        transport = connect(world, "mpi", torch.device("cuda"), cuda_aware=True)
    return transport.cuda_aware, [str(warning.message) for warning in seen]


def beside_ddp(folder, rank, pair):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=4)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    refusal = error_from(lambda: OneBitAdam(model.parameters(), process_group=pair).attach(model))
    optimizer = OneBitAdam(model.parameters(), comm_backend_name="mpi")
    optimizer.attach(model)
    model(torch.full((2,), float(rank))).sum().backward()
    dist.destroy_process_group()
    return refusal, model.module.weight.grad.tolist()


def main(folder):
    torch.set_num_threads(1)
    warnings.simplefilter("error", CompressedOptimWarning)
    world, rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank
    three, pair = world.Split(0 if rank < 3 else MPI.UNDEFINED), world.Split(rank // 2)
    mpi.PIECE_BYTES = 3000  # so that messages take several
    results = {
        "name": connect(None, "auto", CPU).name,
        "means": {4: exercise(), 3: exercise(three) if three else None},
        "pair": train(pair, rank % 2, comm_backend_name="mpi"),
        "overlap": [train_overlapped(pair)],
        "windows": [train_in_windows(pair)],
        "staged": as_if_on_a_gpu(cuda_aware=False),
        "cuda_aware": as_if_on_a_gpu(cuda_aware=True),
        "long rows": long_rows(world),
        "not cuda-aware": asking_for_cuda_aware(world),
        "errors": [
            error_from(lambda: OneBitAdam(parameters([(2 + (rank == 2),)]))),
            error_from(lambda: OneBitAdam(parameters(), hierarchical=rank != 1 and "auto")),
            error_from(lambda: connect(None, "gloo", CPU)),
            error_from(lambda: connect(world, "nccl", CPU)),
            error_from(lambda: connect(MPI.COMM_NULL, "mpi", CPU)),
        ],
    }
    os.environ[hosts.OVERRIDE] = f"host {rank // 2}"
    results["hierarchy"] = train(None, rank)
    results["overlap"].append(train_overlapped(None))
    results["windows"].append(train_in_windows(None))
    results["copies"] = copies.of_every_kind(pair, rank, folder, mpi._communicators.clear)
    assert not dist.is_initialized()
    results["beside DDP"] = beside_ddp(folder, rank, pair)
    torch.save(results, folder / str(rank))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
