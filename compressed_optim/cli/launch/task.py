"""What a command gives to its ranks, and what they give it."""

from dataclasses import dataclass
from typing import Protocol

import torch

from compressed_optim.comm.group import Group
from compressed_optim.comm.transports.base import Transport

DEVICES = ("auto", "cpu", "cuda")


@dataclass(frozen=True)
class LaunchOptions:
    device: str
    backend: str
    cuda_aware: bool
    timeout: float | None = None


@dataclass(frozen=True)
class World:
    launcher: str
    transport: Transport
    device: torch.device

    def group(self, timeout: float | None = None) -> Group:
        return Group(self.transport, self.device, timeout)


class Task(Protocol):
    """It must pickle. ``check`` and ``begin`` raise ValueError or OSError for bad input."""

    @property
    def options(self) -> LaunchOptions: ...

    def facts(self) -> dict[str, object]:
        """What must be the same on all ranks."""

    def check(self, world: World) -> None:
        """On every rank: refuse what these ranks cannot do."""

    def begin(self, world: World) -> None:
        """Once the input is known to be good, on every rank or else alone before any starts.

        Nothing is written before.
        """

    def run(self, world: World) -> int:
        """On every rank: do the work, and return the exit status."""
