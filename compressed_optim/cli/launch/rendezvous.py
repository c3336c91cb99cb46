"""The rendezvous: how ranks talk before they have a transport.

They need that to choose one, and so that a rank with bad input can tell the others: under mpiexec
and srun, a rank that simply exits leaves the rest waiting.
"""

import json
import os
import secrets
import socket
import sys
import time
from abc import ABC, abstractmethod
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import (  # type: ignore[attr-defined]
    DistError,
    DistStoreError,
    HashStore,
    PrefixStore,
    Store,
    TCPStore,
    rendezvous,
)

from compressed_optim.cli.launch import slurm
from compressed_optim.comm import reach
from compressed_optim.comm.connect import connect
from compressed_optim.comm.group import LostRankError
from compressed_optim.comm.launchers import Launch
from compressed_optim.comm.transports.base import Transport, gather_json

TIMEOUT = timedelta(minutes=10)
QUIET_SECONDS = 5  # before a rank says why it cannot reach the rendezvous
_CPU = torch.device("cpu")


class Rendezvous(ABC):
    def __init__(self, launch: Launch) -> None:
        self.launch = launch

    @abstractmethod
    def gather(self, value: object) -> list[Any]:
        """Every rank's ``value``, as it reads back from JSON."""

    @abstractmethod
    def store(self) -> Store:
        """For torch.distributed to set itself up through. Every rank must call it."""

    @abstractmethod
    def limit(self, seconds: float) -> None:
        """How long ranks wait for each other from now on."""

    def leave(self) -> None:
        """Wait for all ranks: a launcher may end the rest when one exits."""
        self.gather(None)


class StoreRendezvous(Rendezvous):
    def __init__(self, launch: Launch, store: Store) -> None:
        super().__init__(launch)
        self._store, self._rounds = store, 0

    def gather(self, value: object) -> list[Any]:
        self._rounds += 1
        keys = [f"round-{self._rounds}/{rank}" for rank in range(self.launch.world_size)]
        self._store.set(keys[self.launch.rank], json.dumps(value))
        try:
            return [json.loads(text) for text in self._store.multi_get(keys)]
        except DistStoreError as error:
            absent = next((r for r, key in enumerate(keys) if not self._store.check([key])), None)
            raise LostRankError(self.launch.rank, absent, str(error)) from None

    def limit(self, seconds: float) -> None:
        self._store.set_timeout(timedelta(seconds=seconds))

    def store(self) -> Store:
        return PrefixStore("group", self._store)

    def leave(self) -> None:
        super().leave()
        self._store.add(f"left/{self.launch.rank}", 1)
        if self.launch.rank == 0:  # it may be the store's server, so it goes last
            self._store.wait([f"left/{rank}" for rank in range(self.launch.world_size)])


class MpiRendezvous(Rendezvous):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._transport = over_mpi(_CPU)

    def gather(self, value: object) -> list[Any]:
        return gather_json(self._transport, value, _CPU)

    def limit(self, seconds: float) -> None:
        self._transport = self._transport.limited(seconds)

    def store(self) -> Store:
        machines = self.gather(socket.gethostname())
        address = _given("MASTER_ADDR") or (machines[0] if len(set(machines)) > 1 else "127.0.0.1")
        if self.launch.rank == 0:
            server = TCPStore(address, 0, None, True, TIMEOUT, wait_for_workers=False)
            self.gather(server.port)
            return server
        return TCPStore(address, self.gather(None)[0], timeout=TIMEOUT)


def join_rendezvous(launch: Launch) -> Rendezvous:
    """The way depends only on the launcher, so that ranks with different input still join."""
    address, port = _given("MASTER_ADDR"), _given("MASTER_PORT")
    if launch.world_size == 1 and not (launch.name == "torchrun" and address and port):
        return StoreRendezvous(launch, HashStore())
    if launch.name == "mpiexec" and not (address and port):
        return MpiRendezvous(launch)
    if nodes := _given("SLURM_STEP_NODELIST"):
        address = address or _resolvable(slurm.first_node(nodes))
        port = port or str(slurm.port(os.environ))
    if not (address and port):
        raise ValueError("the rendezvous has no address; set MASTER_ADDR and MASTER_PORT")
    if not (port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"MASTER_PORT must be a number from 1 to 65535, not {port!r}")
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=port)
    if launch.rank:
        _wait_until_reachable(launch, address, int(port))
    try:
        store, *_ = next(rendezvous("env://", launch.rank, launch.world_size, timeout=TIMEOUT))
    except DistError as error:
        raise OSError(
            f"rank {launch.rank} could not join the rendezvous at {address}:{port} "
            f"({str(error).splitlines()[0]}); check MASTER_ADDR and MASTER_PORT"
        ) from None
    store = PrefixStore("compressed-optim", store)
    if launch.name != "torchrun":
        return StoreRendezvous(launch, store)
    # torchrun's store outlives the ranks that it restarts.
    return StoreRendezvous(launch, PrefixStore(name_attempt(launch, store), store))


def _wait_until_reachable(launch: Launch, address: str, port: int) -> None:
    """Rank 0 may only be late, so it says what is in the way, and goes on waiting."""
    start, told = time.monotonic(), bool(launch.local_rank)
    while cause := reach.obstacle(address, port):
        problem = f"rank {launch.rank} cannot reach the rendezvous at {address}:{port}: {cause}"
        if time.monotonic() - start > TIMEOUT.total_seconds():
            raise OSError(problem)
        if not told and time.monotonic() - start > QUIET_SECONDS:
            print(f"warning: {problem}. It goes on trying.", file=sys.stderr, flush=True)
            told = True
        time.sleep(0.2)


def name_attempt(launch: Launch, store: Store) -> str:
    """A name that these ranks share, and that no earlier ones had.

    torchrun's count of restarts will not do: it differs by host, and leaves out changes of hosts.
    """
    own = secrets.token_hex(8)
    if launch.rank:
        store.set(f"asking/{launch.rank}", own)
        name = store.get(f"answer/{own}").decode()
        store.set(f"{name}/told/{launch.rank}", "")
        return name
    deadline = time.monotonic() + TIMEOUT.total_seconds()
    for rank in range(1, launch.world_size):
        while not store.check([f"{own}/told/{rank}"]):  # the question may be a dead rank's
            store.set(f"answer/{store.get(f'asking/{rank}').decode()}", own)
            if time.monotonic() > deadline:
                raise OSError(f"rank {rank} did not come within {TIMEOUT}")
            time.sleep(0.002)
    return own


def over_mpi(device: torch.device, cuda_aware: bool = False) -> Transport:
    try:
        return connect(None, "mpi", device, cuda_aware=cuda_aware)
    except RuntimeError as error:  # no MPI library, or not the launcher's
        raise OSError(str(error)) from None


def _given(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _resolvable(node: str) -> str:
    try:
        socket.getaddrinfo(node, None)
    except OSError:
        raise ValueError(
            f"Slurm's name for the first node, {node!r}, has no address; set MASTER_ADDR"
        ) from None
    return node
