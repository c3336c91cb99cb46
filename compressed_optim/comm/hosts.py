"""Finds out which ranks share a host, and connects them as a hierarchy."""

import os
import socket
from pathlib import Path
from typing import NamedTuple

import torch

from compressed_optim.comm.transports.base import Transport, gather_json
from compressed_optim.warnings import warn

OVERRIDE = "COMPRESSED_OPTIM_HOST"
_BOOT, _NETWORK = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/net")


class Levels(NamedTuple):
    within: Transport  # the ranks of this host
    between: Transport  # from each host, the rank that has this one's place in it


def host_name() -> str:
    return os.environ.get(OVERRIDE) or socket.gethostname()


def host_identity() -> str:
    """Machines can share a name, and so can the containers on one, each behind its own link."""
    if os.environ.get(OVERRIDE) or not (_BOOT.exists() and _NETWORK.exists()):
        return host_name()
    return f"{host_name()} {_BOOT.read_text().strip()} {_NETWORK.stat().st_ino}"


def ranks_by_host(transport: Transport, device: torch.device) -> list[list[int]]:
    """In the order of each host's first rank. Every rank must call it."""
    hosts: dict[str, list[int]] = {}
    for rank, host in enumerate(gather_json(transport, transport.host or host_identity(), device)):
        hosts.setdefault(host, []).append(rank)
    return list(hosts.values())


def hierarchy(transport: Transport, wanted: bool | str, device: torch.device) -> Levels | None:
    """None if ranks are to exchange as equals. ``wanted`` is True, False or ``"auto"``."""
    if not wanted or transport.world_size == 1:
        return None
    hosts = ranks_by_host(transport, device)
    counts = [len(ranks) for ranks in hosts]
    if len(hosts) == 1:
        problem = "all the ranks are on one host"
    elif max(counts) == 1:
        problem = "each host has one rank"
    elif len(set(counts)) > 1:
        problem = f"the hosts have unequal numbers of ranks, from {min(counts)} to {max(counts)}"
    else:
        (here,) = (ranks for ranks in hosts if transport.rank in ranks)
        replicas = sorted(ranks[here.index(transport.rank)] for ranks in hosts)
        try:
            return Levels(transport.split(here), transport.split(replicas))
        except NotImplementedError as error:
            problem = str(error)
    if wanted != "auto":
        raise ValueError(
            f"hierarchical is True, but {problem}. It needs several hosts with the same number of "
            "ranks, more than one. Set it to 'auto'."
        )
    if 1 < len(hosts) < transport.world_size:
        warn(
            f"Every rank sends its own bits to other hosts, because {problem}. A hierarchical "
            "exchange would send less. hierarchical=False silences this."
        )
    return None
