"""An address for the rendezvous under srun, which names none."""

import re
from collections.abc import Mapping

# Below the ports that Linux hands to outgoing connections, and clear of torchrun's.
PORTS = range(20000, 29000)
_STEPS_PER_JOB = 101  # a prime, so that neighbouring jobs and their steps get different ports


def first_node(nodes: str) -> str:
    """The first name in a list such as ``rack[1-2]-gpu[07-09,12],login3``."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes.strip()).split(",")[0]


def port(environ: Mapping[str, str]) -> int:
    job, step = int(environ["SLURM_JOB_ID"]), int(environ["SLURM_STEP_ID"])
    return PORTS[(job * _STEPS_PER_JOB + step) % len(PORTS)]
