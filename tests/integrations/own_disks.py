"""Two ranks, each the only one of its host, save and resume under every framework."""

import contextlib
import os
import shutil
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from compressed_optim import OneBitAdam
from tests.helpers import error_from, flat
from tests.integrations.checks import recording_warnings

# Which disk each rank has when it resumes. x is empty, and s holds an earlier checkpoint.
CASES = "ab", "ba", "xb", "ax", "sb"


def transformers(resume, early=False):
    from tests.integrations.trainer_scenarios import LOCAL, on, trained

    def stop(step):
        if step == (3 if early else 9) + 1 and not resume:
            raise StopIteration

    with contextlib.suppress(StopIteration):
        saving = {"save_strategy": "no" if resume else "steps", "save_steps": 3}
        parts = {"callbacks": [on("on_step_end", stop)]}
        trainer = trained("out", LOCAL, resume=resume, parts=parts, max_steps=12, **saving)
        return trainer.model, trainer.optimizer
    return None


def accelerate(resume, early=False):
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    from compressed_optim.integrations.accelerate import setup
    from tests.integrations.deepspeed_runs import loss_of, network
    from tests.integrations.hugging_face import forget_accelerators

    forget_accelerators()
    project = ProjectConfiguration("out", automatic_checkpoint_naming=True, total_limit=2)
    setup(accelerator := Accelerator(cpu=True, project_config=project))
    model = network()
    model, optimizer = accelerator.prepare(model, OneBitAdam(model.parameters(), freeze_step=2))
    if resume:
        accelerator.load_state()
    for step in range(optimizer.stats()["step"], 12 if resume else 3 if early else 9):
        accelerator.backward(loss_of(model, step, 0, dist.get_rank()))
        optimizer.step()
        optimizer.zero_grad()
        if step % 3 == 2 and not resume:
            accelerator.save_state()
    return model, optimizer


def deepspeed(resume, early=False):
    from tests.integrations.deepspeed_runs import config, engine_of, train

    engine = engine_of(config())
    if resume:
        engine.load_checkpoint("out")
    train(engine, 12 if resume else 3 if early else 9)
    if not resume:
        engine.save_checkpoint("out")
    return engine, engine.optimizer


def lightning(resume, early=False):
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    from tests.integrations.lightning_runs import Automatic, fit

    class OnEachDisk(ModelCheckpoint):
        def setup(self, *_, **__):  # rank 0's path would lead to rank 0's disk here
            pass

    saving, module = OnEachDisk("out", "{epoch}", save_last=True), Automatic()
    hosts = {"devices": 1, "num_nodes": 2, "plugins": [TorchElasticEnvironment()]}
    if resume:
        return module, fit(module, 3, saving, ckpt_path="last", **hosts).optimizers[0]
    return module, fit(module, 1 if early else 2, saving, **hosts).optimizers[0]


def on_rank(root):
    rank = dist.get_rank()
    places = {"RANK": rank, "GROUP_RANK": rank, "WORLD_SIZE": 2}
    places |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
    os.environ.update({key: str(value) for key, value in places.items()}, DS_ACCELERATOR="cpu")
    warnings.simplefilter("ignore")
    frameworks = transformers, accelerate, deepspeed, lightning
    return {each.__name__: _cases(each, root / each.__name__, rank) for each in frameworks}


def _cases(framework, root, rank):
    def on(disks, work):
        (root / disks[rank]).mkdir(parents=True, exist_ok=True)
        with contextlib.chdir(root / disks[rank]):
            result = work()
        dist.barrier()
        return result

    def resumed():
        with recording_warnings("(.|\n)*Unlike in DeepSpeed") as warned:
            model, optimizer = framework(resume=True)
        ours = getattr(optimizer, "optimizer", optimizer)
        return flat(model.parameters()), ours.stats()["step"], warned, ours.run_id

    on(["shared"] * 2, lambda: framework(resume=False))
    on("ab", lambda: framework(resume=False))
    on("ot", lambda: framework(resume=False, early=True))
    found = {"shared": on(["shared"] * 2, resumed)}
    found["kept"] = on("ab", lambda: sorted(path.name for path in Path("out").rglob("*")))
    found["two runs"] = on("ob", lambda: error_from(resumed))
    for file in (root / "o").rglob("compressed_optim_rank0.pt") if rank == 0 else ():
        run = torch.load(next((root / "a").rglob(file.name)))["run"]
        torch.save(torch.load(file) | {"run": run}, file)
    dist.barrier()
    for case in CASES:
        source = root / case[rank].replace("s", "o")
        if source.exists():
            shutil.copytree(source, root / case / case[rank])
        found[case] = on([f"{case}/{disk}" for disk in case], resumed)
    found["fetched alone"] = on(["xb/x"] * 2, resumed)
    return found
