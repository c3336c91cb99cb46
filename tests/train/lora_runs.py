"""What two processes do for test_lora.py. They start once, since their imports take seconds."""

import contextlib
import io
import os
import runpy
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from compressed_optim.cli.launch.task import World
from compressed_optim.cli.train import job
from compressed_optim.cli.train.command import Training
from compressed_optim.comm.connect import connect
from tests.conftest import ROOT
from tests.helpers import error_from, flat


def on_each_rank(home):
    os.chdir(home)
    # Hugging Face's libraries import these if they are installed, which takes seconds.
    sys.modules.update(dict.fromkeys(["bitsandbytes", "deepspeed", "wandb"]))
    rank, cpu = dist.get_rank(), torch.device("cpu")
    world = World("test", connect(None, "gloo", cpu), cpu)

    def train(out, steps, sites="ab", model="base", resume=False):
        """Each rank is a site, with its own data and its own disk. Returns what it said."""
        (disk := home / f"disk-{rank}").mkdir(exist_ok=True)
        paths = home / "short.json", home / f"{sites[rank]}.jsonl", Path(out)
        flags = {"model": str(home / model), "lora": 2} if model else {"column": "about"}
        with (
            contextlib.chdir(disk),
            contextlib.redirect_stderr(io.StringIO()) as said,
            contextlib.redirect_stdout(said),
            warnings.catch_warnings(record=True, action="always") as seen,
        ):
            prepared = job.prepare(*paths, steps, 2, 0, False, resume, window=40, **flags)
            task = Training(prepared, "cpu", Path(out))
            world.group().require_agreement(task.facts())
            task.begin(world)
            task.job = replace(task.job, plot=False)
            task.run(world)
        return said.getvalue() + " ".join(str(warning.message) for warning in seen)

    found = {"whole": train("whole", 8), "same data": train("same", 1, "aa")}
    train("parts", 5)
    found["resumed"] = train("parts", 8, resume=True)
    found["new site"] = train("same", 2, "ab", resume=True)
    found["all new"] = error_from(lambda: train("same", 3, "cc", resume=True))
    found["small GPT"] = error_from(lambda: train("small", 1, model=None))

    launched = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({k: str(v) for k, v in launched.items()}, OMP_NUM_THREADS="1")
    os.environ["CUDA_VISIBLE_DEVICES"], sys.argv[1:] = "", [str(home / "base")]
    trainer = runpy.run_path(str(ROOT / "examples" / "trl_lora.py"))["trainer"]
    dist.init_process_group("gloo", f"file://{home}/store", world_size=2, rank=rank)
    found["TRL"] = {
        "adapter": flat(p for p in trainer.model.parameters() if p.requires_grad),
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "stats": trainer.optimizer.optimizer.stats(),
    }
    return found
