"""Run by test_lost_ranks.py. In the given step, rank 1 stalls or dies."""

import os
import signal
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import torch.distributed as dist
from torch import nn

from compressed_optim import OneBitAdam, load_checkpoint, save_checkpoint
from tests.helpers import error_from, parameters, take_steps
from tests.kinds import KINDS

CASES = [("AdamW", 2), ("OneBitAdam", 2), ("OneBitLamb", 6), ("ZeroOneAdam", 10)]
CASES += [("published Adam", 6), ("overlap", 6)]


def main(folder, groups, rank):
    """Each case has its own group, because one that has timed out is of no further use."""
    warnings.filterwarnings("ignore", "Unlike in DeepSpeed")
    runs, (*groups, building, saving, loading) = [], groups
    model = nn.Linear(2, 2)

    def build(group):
        optimizer = OneBitAdam(model.parameters(), timeout=1.5, process_group=group)
        return {"model": model, "optimizer": optimizer}

    others = [
        partial(build, building),
        partial(save_checkpoint, folder / "checkpoint", **build(saving)),
        partial(load_checkpoint, folder / "checkpoint", **build(loading)),
    ]
    for (name, step), group in zip([*CASES, CASES[2]], groups, strict=True):
        params = parameters()
        optimizer = KINDS[name](params, timeout=1.5, process_group=group)
        take_steps(optimizer, params, step - 1, rank)
        runs.append((optimizer, params))
    if rank:
        while not (folder / "die").exists():
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)
    (folder / "others").write_text("\n".join(repr(error_from(call)) for call in others))
    with (folder / "errors").open("w") as file:
        for number, run in enumerate(runs):
            if number == len(CASES):
                if not dist.is_initialized():
                    return  # mpiexec itself ends a job in which a rank dies
                (folder / "die").touch()
                time.sleep(0.5)
            print(
                repr(error_from(lambda run=run: take_steps(*run, 4, rank))), file=file, flush=True
            )


if __name__ == "__main__":
    folder, count = Path(sys.argv[1]), len(CASES) + 4
    if sys.argv[2] == "mpi":
        from mpi4py import MPI

        main(folder, [MPI.COMM_WORLD.Dup() for _ in range(count)], MPI.COMM_WORLD.rank)
    else:
        dist.init_process_group(
            "gloo", f"file://{folder}/store", rank=int(sys.argv[2]), world_size=2
        )
        main(folder, [dist.new_group() for _ in range(count)], dist.get_rank())
