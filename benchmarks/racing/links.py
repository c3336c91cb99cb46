"""The test bed's links, fastest first."""

import math
from typing import NamedTuple

from compressed_optim.cli.doctor.model import Link

HOSTS = 2
OWN = "this cluster"  # a launcher's


class Shape(NamedTuple):
    mbit: float = math.inf
    round_trip_ms: float = 0

    def options(self) -> list[str]:
        rate = [f"--mbit={self.mbit}"] if self.mbit < math.inf else []
        return rate + ([f"--round-trip={self.round_trip_ms}"] if self.round_trip_ms else [])

    def nominal(self) -> Link:
        return Link.nominal(HOSTS, self.round_trip_ms / 1e3, self.mbit * 1e6)


LINKS = {
    "unshaped": Shape(),
    "1 Gbit": Shape(1000),
    "100 Mbit": Shape(100),
    "100 Mbit, 20 ms": Shape(100, 20),
    "10 Mbit, 50 ms": Shape(10, 50),
}
