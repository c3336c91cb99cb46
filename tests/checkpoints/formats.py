"""The runs that wrote the fixtures in saved/<commit>/, and that go on from them.

To record what a checkout writes, with its kernels built:

    PYTHONPATH=<checkout> python tests/checkpoints/formats.py tests/checkpoints/saved/<commit>

Each run either trains and saves, or loads. Then it trains on, and returns how that went.
"""

import logging
import os
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import compressed_optim
from compressed_optim import load_checkpoint, save_checkpoint
from compressed_optim.comm.transports.threads import simulate
from tests.helpers import flat, on_gloo

FURTHER = 12  # steps after the save, which take in a variance sync and several exchanges
EARLY = {"freeze_step": 3, "refresh_interval": 8}
LOCAL = {"var_freeze_step": 3, "local_step_scaler": 1, "local_step_clipper": 4}
PUBLISHED = {"rule": "deepspeed"}
EXPECTED = "Unlike in DeepSpeed"
# The optimizer, its options, each rank's host, and the step after which it is saved.
CASES = {
    "adam": ("Adam", {}, "ab", 3),
    "adamw": ("AdamW", {"amsgrad": True}, "ab", 3),
    "adam-scale": ("AdamScale", {}, "ab", 3),
    "warm-up": ("OneBitAdam", EARLY, "ab", 2),
    "first-compressed": ("OneBitAdam", EARLY, "ab", 4),
    "compressed": ("OneBitAdam", EARLY, "ab", 10),
    "overlap": ("OneBitAdam", EARLY | {"overlap": True}, "ab", 10),
    "local-steps": ("ZeroOneAdam", EARLY | LOCAL, "ab", 10),
    "lamb-warm-up": ("OneBitLamb", EARLY, "ab", 2),
    "lamb": ("OneBitLamb", EARLY, "ab", 10),
    "bf16": ("OneBitAdam", EARLY, "ab", 10),
    "bf16-local-steps": ("ZeroOneAdam", EARLY | LOCAL, "ab", 10),
    "hierarchical-warm-up": ("OneBitAdam", EARLY, "aabb", 2),
    "hierarchical": ("OneBitAdam", EARLY, "aabb", 10),
    "hierarchical-overlap": ("OneBitLamb", EARLY | {"overlap": True}, "aabb", 10),
    "hierarchical-local-steps": ("ZeroOneAdam", EARLY | LOCAL, "aabb", 10),
    "deepspeed-warm-up": ("OneBitAdam", PUBLISHED | {"freeze_step": 4}, "ab", 2),
    "deepspeed-adam": ("OneBitAdam", PUBLISHED | {"freeze_step": 4}, "ab", 10),
    "deepspeed-lamb": ("OneBitLamb", PUBLISHED | {"freeze_step": 4}, "ab", 10),
    "deepspeed-local-steps": ("ZeroOneAdam", PUBLISHED | LOCAL, "ab", 10),
}
MASKED = {
    "masks": ("OneBitAdam", EARLY, "ab", 10),
    "hierarchical-masks": ("OneBitAdam", EARLY, "aabb", 10),
}
IN_FOLDERS = "local-steps", "hierarchical-overlap"
SHARDED = "compressed", "local-steps"


def numbers(shape, seed):
    """Unlike ``randn``, the same to the bit on every processor."""
    return torch.randint(-999, 1000, shape, generator=torch.Generator().manual_seed(seed)) / 512


def new_model(seed):
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 1))
    for number, p in enumerate(model.parameters()):
        p.data = numbers(p.shape, 10 * seed + number)
    return model


def new_optimizer(model, case, **more):
    kind, options, *_ = (CASES | MASKED)[case]
    params = list(model.parameters())
    groups = [{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.1}]
    return getattr(compressed_optim, kind)(groups, lr=0.01, **options, **more)


def loss_of(model, step, rank):
    inputs = numbers((8, 4), 100 * step + rank)
    return (model(inputs) - inputs[:, :1]).square().mean()


def outcome(model, optimizer):
    whole = [p.full_tensor() if hasattr(p, "placements") else p for p in model.parameters()]
    stats = {key: optimizer.stats()[key] for key in ("step", "phase", "skipped_steps")}
    return {"weights": flat(whole), "stats": stats}


class Run:
    def __init__(self, case, seed, transport=None, mesh=None):
        self.case, self.mesh, self.model = case, mesh, new_model(seed)
        self.rank = transport.rank if transport else dist.get_rank()
        if case == "hierarchical":  # long enough for two ranks to share it
            self.model.long = nn.Parameter(numbers((1030,), 10 * seed))
        self.model.to(torch.bfloat16 if "bf16" in case else torch.float32)
        if mesh:
            compressed_optim.integrations.fsdp.fully_shard(self.model, mesh=mesh)
        self.optimizer = new_optimizer(self.model, case, process_group=transport)

    def train(self, steps):
        first = self.optimizer.stats()["step"]
        for step in range(first, first + steps):
            self.optimizer.zero_grad()
            if self.mesh:
                loss_of(self.model, step, self.rank).backward()
            else:
                self.set_gradients(step)
            self.optimizer.step()
        return outcome(self.model, self.optimizer)

    def set_gradients(self, step):
        for number, p in enumerate(self.model.parameters()):
            own = numbers(p.shape, 1000 * step + 10 * self.rank + number)
            p.grad = (numbers(p.shape, number) + own).to(p.dtype)
        if self.case in MASKED:
            self.model[0].weight.grad[1] = 0

    def state(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state(self, saved):
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])


def through_state_dicts(folder, case, saving, transport=None, mesh=None):
    run = Run(case, seed=not saving, transport=transport, mesh=mesh)
    file = folder / f"{case}-{run.rank}.pt"
    if saving:
        run.train((CASES | MASKED)[case][3])
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(run.state(), file)
    else:
        run.load_state(torch.load(file, weights_only=True))
    return [run.train(0), run.train(FURTHER)]


def through_a_folder(folder, case, saving, transport=None, mesh=None):
    run = Run(case, seed=not saving, transport=transport, mesh=mesh)
    parts = {"model": run.model, "optimizer": run.optimizer}
    if saving:
        run.train(CASES[case][3])
        save_checkpoint(folder / case, **parts, extra=run.rank)
    else:
        assert load_checkpoint(folder / case, **parts) == run.rank
    return [run.train(0), run.train(FURTHER)]


def through_accelerate(folder, case, saving):
    from accelerate import Accelerator

    compressed_optim.integrations.accelerate.setup(accelerator := Accelerator(cpu=True))
    model = new_model(seed=not saving)
    model, optimizer = accelerator.prepare(model, new_optimizer(model, case))

    def train(steps):
        for step in steps:
            accelerator.backward(loss_of(model, step, dist.get_rank()))
            optimizer.step()
            optimizer.zero_grad()
        return outcome(model, optimizer.optimizer)

    if saving:
        train(range(10))
        accelerator.save_state(folder / case)
    else:
        accelerator.load_state(folder / case)
    return [train([]), train(range(10, 10 + FURTHER))]


def through_lightning(folder, case, saving):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = new_model(seed=not saving)

        def training_step(self, _):
            return loss_of(self.model, self.global_step, self.global_rank)

        def on_train_epoch_end(self):
            if saving and self.current_epoch == 0:
                self.trainer.save_checkpoint(folder / f"{case}.ckpt")

        def configure_optimizers(self):
            return new_optimizer(self.model, case)

    off = "logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"
    callbacks = [compressed_optim.integrations.lightning.CompressedOptimCallback()]
    where = {"accelerator": "cpu", "devices": 2, "strategy": "ddp"}
    trainer = pl.Trainer(max_epochs=2, callbacks=callbacks, **where, **dict.fromkeys(off, False))
    trainer.fit(
        module := Module(), range(10), ckpt_path=None if saving else folder / f"{case}.ckpt"
    )
    return [outcome(module, trainer.optimizers[0])]


def on_threads(through, folder, case, saving):
    hosts = (CASES | MASKED)[case][2]
    return simulate(len(hosts), partial(through, folder, case, saving), hosts=hosts)


def on_a_mesh(root, saving, ways):
    warnings.filterwarnings("ignore", EXPECTED)
    os.environ["COMPRESSED_OPTIM_HOST"] = "aabb"[dist.get_rank()]
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    through = {"sharded-state-dicts": through_state_dicts, "sharded-folders": through_a_folder}
    return {
        f"{way}/{case}": through[way](root / way, case, saving, mesh=mesh)
        for way in ways
        for case in SHARDED
    }


def in_frameworks(root, saving):
    warnings.filterwarnings("ignore", EXPECTED)
    logging.disable(logging.INFO)
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, GROUP_RANK="0", TORCHELASTIC_RUN_ID="test")
    os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    return {
        "accelerate/compressed": through_accelerate(root / "accelerate", "compressed", saving),
        "lightning/local-steps": through_lightning(root / "lightning", "local-steps", saving),
    }


def by_name(ranks):
    return {name: [rank[name] for rank in ranks] for name in ranks[0]}


def record(root):
    warnings.filterwarnings("ignore", EXPECTED)
    outcomes = {}
    for way, through, cases in [
        ("state-dicts", through_state_dicts, CASES | MASKED),
        ("folders", through_a_folder, IN_FOLDERS),
    ]:
        outcomes |= {f"{way}/{c}": on_threads(through, root / way, c, True) for c in cases}
    ways = "sharded-state-dicts", "sharded-folders"
    outcomes |= by_name(on_gloo(4, partial(on_a_mesh, root, True, ways)))
    outcomes |= by_name(on_gloo(2, partial(in_frameworks, root, True)))
    torch.save(outcomes, root / "outcomes.pt")


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
