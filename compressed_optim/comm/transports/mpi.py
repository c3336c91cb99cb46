"""The transport over MPI, through mpi4py. It needs no torch.distributed."""

import ctypes
import os
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from compressed_optim.comm.transports.base import Done, Pending, Transport
from compressed_optim.comm.transports.connection import Connection, derived, require_same_place

try:
    from mpi4py import MPI
    from mpi4py.run import set_abort_status
except ImportError as error:
    raise ImportError(
        f'MPI needs mpi4py ({error}). Install it with: pip install ".[mpi]" in a clone of '
        "compressed-optim, or: pip install mpi4py"
    ) from error

PIECE_BYTES = 2**30  # libraries older than MPI 4 count in 32 bits
BACKGROUND_PAUSE = 2e-4  # seconds
TAG = 0x1B17  # keeps our messages apart from the user's own

# For pickles, which hold the label. MPI has no list of a process's communicators.
_communicators: dict[str, MPI.Intracomm] = {}


class MpiTransport(Connection):
    """With ``cuda_aware``, MPI gets device buffers. Otherwise they go through pinned memory."""

    name = "mpi"
    timeout = 1800.0  # seconds, as for Gloo. MPI itself would wait for ever.
    pause = 0.0  # between looks at a collective

    def __init__(
        self, communicator: MPI.Intracomm, cuda_aware: bool = False, label: str | None = None
    ) -> None:
        self.communicator, self.cuda_aware = communicator, cuda_aware
        self.rank, self.world_size = communicator.Get_rank(), communicator.Get_size()
        self._label = label or secrets.token_hex(8)
        _communicators[self._label] = communicator
        world, own = MPI.COMM_WORLD.Get_group(), communicator.Get_group()
        place = world.Get_rank(), world.Get_size()
        members = own.Translate_ranks(range(self.world_size), world)
        self.find = partial(_find, place, members, self._label, cuda_aware)
        own.Free()
        world.Free()

    def all_reduce(self, values: Tensor) -> Pending:
        def start(memory: MPI.buffer, _: MPI.buffer) -> list[MPI.Request]:
            add = self.communicator.Iallreduce
            return [add(MPI.IN_PLACE, [piece, MPI.FLOAT]) for piece in _pieces(memory)]

        # Open MPI's non-blocking sums crash on device buffers, even where it is CUDA-aware.
        return self._start(start, values, values, staged=_on_device(values))

    def all_to_all(self, received: Tensor, sent: Tensor) -> Pending:
        return self._start(partial(self._by_rows, self.communicator.Ialltoall), received, sent)

    def all_gather(self, received: Tensor, sent: Tensor) -> Pending:
        return self._start(partial(self._by_rows, self.communicator.Iallgather), received, sent)

    def broadcast(self, values: Tensor, src: int = 0) -> Pending:
        def start(memory: MPI.buffer, _: MPI.buffer) -> list[MPI.Request]:
            return [self.communicator.Ibcast(piece, src) for piece in _pieces(memory)]

        return self._start(start, values, values)

    def send(self, values: Tensor, src: int, dst: int) -> Pending:
        def start(memory: MPI.buffer, _: MPI.buffer) -> list[MPI.Request]:
            if self.rank == src:
                return [self.communicator.Isend(piece, dst, TAG) for piece in _pieces(memory)]
            return [self.communicator.Irecv(piece, src, TAG) for piece in _pieces(memory)]

        return self._start(start, values, values) if self.rank in (src, dst) else Done()

    def split(self, ranks: list[int]) -> Transport:
        part = self.communicator.Split(color=ranks[0], key=self.rank)
        return MpiTransport(MPI.Intracomm(part), self.cuda_aware)

    def duplicate(self) -> Transport:
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise ValueError(
                "overlap calls MPI from a second thread, but MPI was not started with "
                "MPI_THREAD_MULTIPLE. Leave mpi4py.rc.thread_level at its default, or drop overlap."
            )
        duplicate = MpiTransport(self.communicator.Dup(), self.cuda_aware)
        duplicate.pause = BACKGROUND_PAUSE  # or it would take a core, and the GIL, from the model
        return duplicate

    def limited(self, seconds: float) -> Transport:
        limited = MpiTransport(self.communicator, self.cuda_aware, self._label)
        limited.timeout, limited.pause = seconds, self.pause
        limited.find = derived(self.find, methodcaller("limited", seconds))
        return limited

    def _by_rows(
        self, call: Callable[..., MPI.Request], to: MPI.buffer, own: MPI.buffer
    ) -> list[MPI.Request]:
        """Long rows go a piece at a time, as one element of a type whose extent is a row."""
        if (row := len(to) // self.world_size) <= PIECE_BYTES:
            return [call(own, to)]
        requests = []
        for start in range(0, row, PIECE_BYTES):
            piece = MPI.BYTE.Create_contiguous(min(PIECE_BYTES, row - start))
            spaced = piece.Create_resized(0, row).Commit()
            requests.append(call([own[start:], 1, spaced], [to[start:], 1, spaced]))
            piece.Free()
            spaced.Free()  # MPI keeps it until the collective ends
        return requests

    def _start(
        self,
        collective: Callable[[MPI.buffer, MPI.buffer], list[MPI.Request]],
        received: Tensor,
        sent: Tensor,
        staged: bool = False,
    ) -> Pending:
        if not (received.is_contiguous() and sent.is_contiguous()):
            raise ValueError("MPI takes contiguous tensors")
        arrival, departure = received, sent
        if staged or (_on_device(sent) and not self.cuda_aware):
            departure = _on_host(sent).copy_(sent, non_blocking=True)
            arrival = departure if received is sent else _on_host(received)
        if _on_device(sent):  # MPI knows nothing of streams
            _finish_stream(sent.device)
        return _InFlight(
            collective(_bytes(arrival), _bytes(departure)),
            received,
            arrival,
            departure,
            self.timeout,
            self.pause,
        )


@dataclass
class _InFlight:
    requests: list[Any]
    received: Tensor
    arrival: Tensor
    departure: Tensor  # held while MPI reads it
    timeout: float
    pause: float

    def wait(self) -> None:
        # MPI's own wait spins, which starves ranks that share a core, and is deaf to Ctrl-C.
        deadline = time.monotonic() + self.timeout
        while not MPI.Request.Testall(self.requests):
            if time.monotonic() > deadline:
                set_abort_status(1)  # an orderly exit would wait for the missing rank too
                raise RuntimeError(f"an MPI collective timed out after {self.timeout:g} s")
            if self.pause:
                time.sleep(self.pause)
            else:
                os.sched_yield()
        if self.arrival is not self.received:
            self.received.copy_(self.arrival, non_blocking=True)


def denies_cuda() -> bool:
    """Open MPI, MPICH and MVAPICH can be asked. With any other, the user's word stands."""
    query = getattr(ctypes.CDLL(MPI.__file__), "MPIX_Query_cuda_support", None)
    return query is not None and not query()


def _find(place: tuple[int, int], members: list[int], label: str, cuda_aware: bool) -> Transport:
    """The very communicator if this process made the pickle, or else one of the same ranks."""
    world = MPI.COMM_WORLD
    require_same_place(place, (world.Get_rank(), world.Get_size()))
    if not (found := _communicators.get(label)):
        whole = members == list(range(world.Get_size()))
        found = world if whole else world.Create_group(world.Get_group().Incl(members))
    return MpiTransport(found, cuda_aware, label)


def _pieces(memory: MPI.buffer) -> list[MPI.buffer]:
    return [memory[start : start + PIECE_BYTES] for start in range(0, len(memory), PIECE_BYTES)]


def _on_device(tensor: Tensor) -> bool:
    return not tensor.is_cpu


def _finish_stream(device: torch.device) -> None:
    torch.accelerator.current_stream(device).synchronize()


def _on_host(tensor: Tensor) -> Tensor:
    """Torch keeps pinned memory for reuse, and not before the copies that use it have run."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=not tensor.is_cpu)


def _bytes(tensor: Tensor) -> MPI.buffer:
    """By address, because mpi4py cannot take bfloat16, or a tensor that requires a gradient."""
    return MPI.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes)
