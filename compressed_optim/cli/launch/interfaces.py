"""Checks that hosts reach each other where Gloo will listen. Gloo would wait in silence."""

import fcntl
import os
import socket
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any

from compressed_optim.comm import reach
from compressed_optim.comm.hosts import host_identity

VARIABLE = "GLOO_SOCKET_IFNAME"
_GET_ADDRESS = 0x8915  # Linux's SIOCGIFADDR

Gather = Callable[[object], list[Any]]


def choose_interface(gather: Gather, rank: int) -> None:
    """Unless it is named, take the one that leads to the rendezvous if Gloo's own choice fails.

    Every rank must call it. It raises on all if some host cannot be reached even so.
    """
    hosts = gather(host_identity())
    if len(set(hosts)) == 1:
        return
    peers = sorted({hosts.index(host) for host in hosts if host != hosts[rank]})
    known, named = _addresses(), os.environ.get(VARIABLE, "").partition(",")[0]
    towards = None
    with suppress(OSError, KeyError):
        address = reach.own_address(os.environ["MASTER_ADDR"])
        towards = next((name for name, own in known.items() if own == address), None)
    advice = f" Its way to the rendezvous is {towards}." if towards and named != towards else ""
    absent = named and named not in (name for _, name in socket.if_nameindex())
    complaint = f"rank {rank} has no interface {named}, which {VARIABLE} names.{advice}"
    if problem := next(filter(None, gather(absent and complaint)), ""):
        raise OSError(problem)
    if not _problem(gather, rank, peers, known.get(named) if named else _default(), ""):
        return
    if towards and not named:
        named = os.environ[VARIABLE] = towards
    where = f"on {named}" if named else "where its host's name leads"
    advice = advice if named != towards else " Gloo needs all TCP ports open between the hosts."
    chosen = known.get(named) if named else _default()
    if problem := _problem(gather, rank, peers, chosen, f"Gloo would listen {where}.{advice}"):
        raise OSError(f"{problem} {VARIABLE} chooses the interface.")


def _problem(gather: Gather, rank: int, peers: list[int], address: str | None, note: str) -> str:
    """The first, on all ranks. An interface whose address is not known goes unchecked."""
    with ExitStack() as listening, ThreadPoolExecutor(32) as pool:
        port = address and listening.enter_context(reach.listener(address)).getsockname()[1]
        places = gather([address, port, note])

        def problem(peer: int) -> str | None:
            host, port, note = places[peer]
            cause = host and reach.obstacle(host, port)
            return (
                cause and f"rank {rank} cannot reach rank {peer} at {host}:{port}: {cause}. {note}"
            )

        return next(filter(None, gather(next(filter(None, pool.map(problem, peers)), ""))), "")


def _default() -> str:
    """As Gloo chooses it: the first address of the host's name, if it can listen there."""
    with suppress(OSError), reach.listener(socket.gethostbyname(socket.gethostname())) as server:
        return str(server.getsockname()[0])
    return "127.0.0.1"


def _addresses() -> dict[str, str]:
    """Of each interface that has one in IPv4."""
    found = {}
    with socket.socket() as any_socket:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(any_socket, _GET_ADDRESS, struct.pack("40s", name.encode()))
                found[name] = socket.inet_ntoa(answer[20:24])
    return found
