"""What each of two ranks does for test_lightning.py. Only they import Lightning, which is slow."""

import contextlib
import io
import logging
import os
import runpy
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pytorch_lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    LearningRateFinder,
    ModelCheckpoint,
    OnExceptionCheckpoint,
)
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.utils.data import DataLoader

from benchmarks.traffic import bytes_on_sockets
from compressed_optim import (
    AdamW,
    Muon,
    OneBitAdam,
    OneBitDiLoCo,
    OneBitLamb,
    ZeroOneAdam,
    from_config,
    schedules,
)
from compressed_optim.integrations.lightning import CompressedOptimCallback
from compressed_optim.warnings import CompressedOptimWarning
from tests.checkpoints.crashes import crashes, flip, restored
from tests.helpers import error_from, flat
from tests.integrations.checks import recording_warnings

ROOT = Path(__file__).parents[2]
EARLY = {"lr": 3e-3, "freeze_step": 4, "refresh_interval": 8}
EXPECTED = ".*Unlike in DeepSpeed, var_freeze_step"
LOCAL = {"var_freeze_step": 5, "local_step_scaler": 1, "local_step_clipper": 4}
CONFIG = {
    "optimizer": {"type": "OneBitAdam", "params": EARLY},
    "scheduler": {
        "type": "WarmupCosineLR",
        "params": {"warmup_num_steps": 4, "total_num_steps": 60},
    },
}
STEPS_PER_EPOCH = 7  # so that epochs end between ZeroOneAdam's exchanges
INPUTS = torch.randn(STEPS_PER_EPOCH * 32, 32, generator=torch.Generator().manual_seed(0))


def one_bit(module):
    return OneBitAdam(module.parameters(), **EARLY)


def overlapped(module):
    return OneBitAdam(module.parameters(), **EARLY, overlap=True)


def zero_one(module):
    return ZeroOneAdam(module.parameters(), **EARLY, **LOCAL)


class Mirror:
    def __init__(self, build=one_bit, width=64, overflow_at=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Linear(width, 32))
        self.build, self.overflow_at = build, overflow_at
        self.losses, self.validated, self.sent = [], [], []

    def training_step(self, inputs):
        loss = 100 * nn.functional.mse_loss(self.layers(inputs).float(), inputs.flip(1).float())
        self.losses.append(loss.item())
        overflows = self.global_step == self.overflow_at and self.global_rank == 1
        return loss * (torch.inf if overflows else 1)

    def validation_step(self, inputs):
        self.validated.append(weights(self))
        self.log("score", float(self.global_step + self.global_rank))

    def on_train_epoch_start(self):
        self.trainer.strategy.barrier()
        self.sent.append(bytes_on_sockets())

    def configure_optimizers(self):
        return self.build(self)


class Automatic(Mirror, pl.LightningModule):
    pass


class OlderName(Mirror, pytorch_lightning.LightningModule):
    pass


class SometimesClipping(Automatic):
    def configure_gradient_clipping(self, *args, **kwargs):
        if self.global_step % 2:
            super().configure_gradient_clipping(*args, **kwargs)


class ClippingInAHook(Automatic):
    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_norm_(self.parameters(), 0.2)


class Manual(Automatic):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, inputs):
        self.manual_backward(super().training_step(inputs))
        for optimizer in self.optimizers():
            self.clip_gradients(optimizer, gradient_clip_val=0.5)
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        first, _, last = self.layers
        return [
            torch.optim.AdamW([first.bias, last.bias]),
            OneBitAdam([first.weight], **EARLY),
            ZeroOneAdam([last.weight], **EARLY, **LOCAL),
        ]


class Unfreezing(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.layers[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.layers[0], optimizer)
        elif epoch > 1:  # Lightning leaves it frozen after a resume
            self.make_trainable(module.layers[0])


def scaling():
    """Lightning's loss scaling, without the 16 bits that would blur a comparison."""
    plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    plugin.autocast_context_manager = contextlib.nullcontext
    return plugin


def weights(module):
    return flat(module.parameters()).float()


def fit(module, epochs, *callbacks, ckpt_path=None, validate=False, ours=True, **options):
    library = pytorch_lightning if isinstance(module, OlderName) else pl
    quiet = ("logger", "enable_progress_bar", "enable_model_summary")
    defaults = {"accelerator": "cpu", "devices": 2, "strategy": "ddp"} | dict.fromkeys(quiet, False)
    if module.automatic_optimization:
        defaults |= {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    trainer = library.Trainer(
        max_epochs=epochs,
        callbacks=[*callbacks, CompressedOptimCallback()] if ours else [],
        enable_checkpointing=any(isinstance(c, library.callbacks.Checkpoint) for c in callbacks),
        limit_val_batches=int(validate),
        **defaults | options,
    )
    loader = DataLoader(INPUTS, batch_size=8)
    # Each rank has its own half, in the same order in every epoch.
    own = DataLoader(INPUTS, 8, sampler=torch.utils.data.DistributedSampler(INPUTS, shuffle=False))
    trainer.fit(module, own, loader, ckpt_path=ckpt_path)
    return trainer


def resumed(folder, new, options=dict):
    straight, again = new(), new()
    library = pytorch_lightning if isinstance(straight, OlderName) else pl
    trainers = [
        fit(module, 4, library.callbacks.ModelCheckpoint(path, "{epoch}", save_top_k=-1), **more)
        for module, path, more in [
            (straight, folder, options()),
            (again, folder / "again", options() | {"ckpt_path": folder / "epoch=1.ckpt"}),
        ]
    ]
    scalers = [getattr(trainer.precision_plugin, "scaler", None) for trainer in trainers]
    return {
        "straight": weights(straight),
        "resumed": weights(again),
        "losses": straight.losses,
        "batches after resuming": len(again.losses),
        "scales": [scaler and scaler.get_scale() for scaler in scalers],
        "scheduled": [config.scheduler.last_epoch for config in trainers[1].lr_scheduler_configs],
        "logged": {key: float(value) for key, value in trainers[0].callback_metrics.items()},
    }


def fp16():
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
    return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]}


def traffic(**options):
    module = Automatic(width=4096)
    with recording_warnings(EXPECTED) as warned:
        fit(module, 4, **options)
    sent = module.sent[3] - module.sent[1]
    return {"sent": sent, "parameters": weights(module).numel()}, warned


def against_adamw(kind, **options):
    builds = (partial(OneBitAdam, freeze_step=100), torch.optim.AdamW)
    modules = (kind(lambda m, b=b: b(m.parameters(), 3e-3, weight_decay=0)) for b in builds)
    return [exact(module, **options) for module in modules]


def exact(module, **options):
    with recording_warnings(EXPECTED):
        (optimizer,) = fit(module, 1, **options).optimizers
    return weights(module), flat(optimizer.state[p]["exp_avg"] for p in module.parameters())


def listing(folder):
    dist.barrier()
    saves = list(folder.glob("*.ranks/*"))
    return sorted(path.name for path in folder.iterdir()), len(saves)


def on_rank_0(call):
    dist.barrier()
    if dist.get_rank() == 0:
        call()
    dist.barrier()


def files(folder):
    """ModelCheckpoint removes, overwrites and links; then the user renames and moves."""
    best = {"filename": "{score:.0f}", "monitor": "score", "mode": "max"}
    module = Automatic(zero_one)
    fit(module, 3, ModelCheckpoint(folder / "copy", save_last=True, **best), validate=True)
    linking = ModelCheckpoint(folder / "link", save_last="link", **best)
    trainer = fit(Automatic(zero_one), 3, linking, validate=True)
    trainer.save_checkpoint(folder / "after" / "whole.ckpt")
    trainer.save_checkpoint(folder / "after" / "hpc_ckpt_1.ckpt")  # as on Slurm's signal
    for weights_only in (False, True):
        trainer.save_checkpoint(folder / "after" / "weights.ckpt", weights_only)
    with mock.patch.object(dist, "is_initialized", return_value=False):  # as once it is destroyed
        if trainer.is_global_zero:
            trainer.save_checkpoint(folder / "after" / "alone.ckpt")
    result = {name: listing(folder / name) for name in ("copy", "link", "after")}

    trainer.save_checkpoint(shared := folder / "shared" / "last.ckpt")
    on_rank_0(lambda: (folder / "shared/last.ckpt.ranks/notes").mkdir())
    on_rank_0(lambda: (folder / "shared/last.ckpt.ranks/.DS_Store").touch())
    for weights_only in (False, True):
        trainer.save_checkpoint(shared, weights_only)
    result["not ours"] = listing(folder / "shared/last.ckpt.ranks")[0]

    def go_on(path):
        with recording_warnings(EXPECTED) as warned:
            fit(module := Automatic(zero_one), 4, ckpt_path=path)
        return weights(module), warned

    result["resumed"] = [go_on(folder / name / "last.ckpt") for name in ("copy", "link")]
    with contextlib.chdir(folder), mock.patch.dict(os.environ, HOME=str(folder / "home")):
        trainer.save_checkpoint("~/last.ckpt")
        result["resumed"].append(go_on("~/last.ckpt"))
    result["home"] = listing(folder / "home")
    on_rank_0(lambda: (folder / "copy/last.ckpt").rename(folder / "copy/final.ckpt"))
    result["resumed"].append(go_on(folder / "copy/final.ckpt"))
    on_rank_0(lambda: (folder / "copy/final.ckpt").rename(folder / "final.ckpt"))
    return result | {"moved": go_on(folder / "final.ckpt"), "validated": module.validated}


def unfrozen(folder):
    def head(module):
        return OneBitAdam(module.layers[2].parameters(), **EARLY)

    straight, again = Automatic(head), Automatic(head)
    fit(straight, 3, Unfreezing(), ModelCheckpoint(folder, "{epoch}", save_top_k=-1))
    fit(again, 3, Unfreezing(), ckpt_path=folder / "epoch=1.ckpt")
    return weights(straight), weights(again)


def replaced_at_the_end():
    """By a callback that comes before ours, as WeightAveraging may."""

    class Zeroing(pl.Callback):
        def on_train_end(self, trainer, module):
            nn.utils.vector_to_parameters(torch.zeros_like(weights(module)), module.parameters())

    fit(module := Automatic(overlapped), 1, Zeroing())
    return weights(module)


def on_one_rank(checkpoint):
    group, _ = dist.new_subgroups(1)
    module = Automatic(lambda m: OneBitLamb(m.parameters(), **EARLY, process_group=group))
    alone = {"devices": 1, "strategy": "auto", "plugins": [LightningEnvironment()]}
    with recording_warnings(EXPECTED) as warned:
        trainer = fit(module, 3, ckpt_path=checkpoint, **alone)
    return warned, trainer.optimizers[0].stats()["step"]


def after_an_exception(folder):
    class Failing(Automatic):
        def on_train_batch_start(self, *_):
            if self.global_step == 13:
                raise RuntimeError("bad batch")

    module, again = Failing(zero_one), Automatic(zero_one)
    error = error_from(lambda: fit(module, 3, OnExceptionCheckpoint(folder)))
    phase = module.trainer.optimizers[0].stats()["phase"]
    result = {"error": error, "phase": phase, "files": listing(folder), "stopped": weights(module)}

    class Starting(pl.Callback):
        def on_train_start(self, _, module):
            result.setdefault("loaded", weights(module))

    with recording_warnings(EXPECTED) as result["warned"]:
        fit(again, 3, Starting(), ckpt_path=folder / "on_exception.ckpt")
    on_rank_0(lambda: next(folder.glob("*.ranks/*/*/*rank1.pt")).unlink())
    with recording_warnings(EXPECTED) as result["one missing"]:
        fit(partly := Automatic(zero_one), 3, ckpt_path=folder / "on_exception.ckpt")
    return result | {"resumed": weights(again), "from rank 0": weights(partly)}


def crashed(folder):
    """While last.ckpt is replaced. Returns how each moment's files resume."""

    def resume(path):
        with recording_warnings(EXPECTED) as warned:
            trainer = fit(module := Automatic(width=2), 2, ckpt_path=path)
        return len(module.losses), trainer.optimizers[0].stats()["step"], warned

    fit(Automatic(width=2), 1).save_checkpoint(path := folder / "run" / "last.ckpt")
    trainer = fit(Automatic(width=2), 2)
    with crashes(path.parent) as moments:
        trainer.save_checkpoint(path)
    (moments,) = trainer.strategy.broadcast([moments])
    on_rank_0(lambda: [restored(files, folder / str(n)) for n, files in enumerate(moments)])
    on_rank_0(lambda: flip(next(path.parent.glob("*.ranks/*/*/*rank1.pt"))))
    steps = [resume(folder / str(n) / path.name) for n in range(len(moments))]
    return steps, error_from(lambda: resume(path))


def released():
    path = Path(__file__).parent / "saved" / "lightning" / "last.ckpt"
    with recording_warnings(EXPECTED) as warned:
        (optimizer,) = fit(module := Automatic(width=2), 1, ckpt_path=path).optimizers
    file = next(path.parent.glob(f"*.ranks/*/*/*rank{dist.get_rank()}.pt"))
    states = [dict(optimizer.state[p]) for p in module.parameters()]
    return states, list(torch.load(file)["state"].values()), warned


def tuned(folder):
    """The search saves, trains with no callbacks, loads, and builds the optimizer again."""
    module = Automatic(lambda m: ZeroOneAdam(m.parameters(), **EARLY | {"lr": m.lr}, **LOCAL))
    module.lr = 1e-9
    finder = LearningRateFinder(1e-4, 1e-2, num_training_steps=14, early_stop_threshold=None)
    with contextlib.redirect_stderr(io.StringIO()):
        trainer = fit(module, 3, finder, default_root_dir=folder)
    return weights(module), module.lr, trainer.optimizers[0].stats()["step"], listing(folder)


def doubtful():
    def of(call):
        with recording_warnings(EXPECTED) as given:
            call()
        return given

    def by_epoch(module):
        optimizer = one_bit(module)
        return [optimizer], [schedules.WarmupLR(optimizer)]

    return {
        "none of ours": of(lambda: fit(Automatic(lambda m: torch.optim.AdamW(m.parameters())), 1)),
        "by epoch": of(lambda: fit(Automatic(by_epoch), 1)),
        "url": of(lambda: fit(Automatic(), 1).save_checkpoint("memory://last.ckpt")),
    }


def errors():
    def refusal(strategy):
        trainer = pl.Trainer(accelerator="cpu", logger=False, plugins=[LightningEnvironment()])
        trainer._accelerator_connector.strategy = strategy  # which would need a GPU
        return error_from(lambda: CompressedOptimCallback().setup(trainer, None, "fit"))

    clipping = Automatic(lambda m: OneBitAdam(m.parameters(), max_grad_norm=1.0))
    return {
        "fsdp": refusal(FSDPStrategy()),
        "deepspeed": refusal(object.__new__(DeepSpeedStrategy)),
        "hook": refusal(DDPStrategy(ddp_comm_hook=fp16_compress_hook)),
        "limits": error_from(lambda: fit(clipping, 1)),
    }


def example(folder):
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        trainer = runpy.run_path(str(ROOT / "examples" / "lightning_trainer.py"))["trainer"]
    return weights(trainer.lightning_module), float(trainer.callback_metrics["loss"])


def everything(folder, with_slow):
    warnings.filterwarnings("ignore", EXPECTED, CompressedOptimWarning)
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, GROUP_RANK="0", TORCHELASTIC_RUN_ID="test")
    os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    logging.disable(logging.INFO)
    runs = {
        "from_config": (lambda: Automatic(lambda m: from_config(m.parameters(), CONFIG)),),
        "ZeroOneAdam": (lambda: Automatic(zero_one),),
        "OneBitLamb": (
            lambda: Automatic(lambda m: OneBitLamb(m.parameters(), **EARLY | {"lr": 3e-2})),
        ),
        "overlap": (lambda: Automatic(overlapped),),
        "exact": (lambda: Automatic(lambda m: AdamW(m.parameters(), lr=3e-3)),),
        "bf16-mixed": (Automatic, lambda: {"precision": "bf16-mixed"}),
        "bf16-true": (Automatic, lambda: {"precision": "bf16-true"}),
        "16-mixed": (lambda: Automatic(overflow_at=9), fp16),
        "16-mixed, local": (lambda: Automatic(zero_one, overflow_at=13), fp16),
        "OneBitDiLoCo": (lambda: Automatic(lambda m: OneBitDiLoCo(Muon(m.parameters(), 3e-3))),),
        "manual": (Manual,),
        "pytorch_lightning": (OlderName,),
    }
    names = runs if with_slow else ["from_config", "16-mixed", "OneBitDiLoCo"]
    results = {
        "runs": {name: resumed(folder / name, *runs[name]) for name in names},
        "traffic": traffic(),
        "clipping": {
            "always": against_adamw(Automatic),
            "at times": against_adamw(SometimesClipping),
            "by value": against_adamw(Automatic, gradient_clip_algorithm="value"),
            "to infinity": against_adamw(Automatic, gradient_clip_val=torch.inf),
            "in a hook": against_adamw(
                ClippingInAHook, gradient_clip_val=None, plugins=[scaling()]
            ),
        },
        "files": files(folder / "files"),
        "replaced": replaced_at_the_end(),
        "exception": after_an_exception(folder / "exception"),
        "released": released(),
        "doubtful": doubtful(),
        "errors": errors(),
    }
    if not with_slow:
        return results
    return results | {
        "no callback": traffic(ours=False),
        "unfrozen": unfrozen(folder / "unfrozen"),
        "one rank": on_one_rank(folder / "OneBitLamb" / "epoch=1.ckpt"),
        "crashed": crashed(folder / "crashed"),
        "tuned": tuned(folder / "tuned"),
        "example": example(folder),
    }
