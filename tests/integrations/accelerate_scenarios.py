"""What the ranks of test_accelerate.py do."""

from unittest import mock

import torch
import torch.distributed as dist
from accelerate import (
    Accelerator,
    DDPCommunicationHookType,
    DistributedDataParallelKwargs,
    DistributedType,
)
from accelerate.tracking import GeneralTracker
from accelerate.utils import ProjectConfiguration
from torch import nn

from benchmarks.traffic import bytes_on_sockets
from compressed_optim import AdamW, Muon, OneBitAdam, OneBitDiLoCo, OneBitLamb, ZeroOneAdam
from compressed_optim.integrations.accelerate import setup
from compressed_optim.schedules import WarmupDecayLR
from tests.helpers import error_from, flat, gradient
from tests.integrations.checks import recording_warnings
from tests.integrations.hugging_face import forget_accelerators


def one_bit(params):
    return OneBitAdam(params, lr=1e-2, freeze_step=3, refresh_interval=4)


def local(params):
    """Its exchanges are in steps 7 and 11."""
    return ZeroOneAdam(params, lr=1e-2, freeze_step=2, var_freeze_step=1, local_step_scaler=1)


def overlapped(params):
    return OneBitAdam(params, lr=1e-2, freeze_step=3, overlap=True)


def lamb(params):
    return OneBitLamb(params, lr=1e-2, freeze_step=3)


def new_model(width=32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, width), nn.Tanh(), nn.Linear(width, 16))


def new_accelerator(*, with_setup=True, **options):
    forget_accelerators()
    accelerator = Accelerator(cpu=True, **options)
    if options.get("mixed_precision") == "fp16":  # as Accelerate does, but only for a GPU
        accelerator.native_amp = True
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=100)
    if with_setup:
        setup(accelerator)
    return accelerator


class Loop:
    def __init__(self, build, *, width=32, max_norm=1.0, **options):
        self.accelerator, self.max_norm = new_accelerator(**options), max_norm
        optimizer = build((model := new_model(width)).parameters())
        scheduler = WarmupDecayLR(optimizer, 100, warmup_min_lr=1e-3, warmup_num_steps=2)
        if not options.get("with_setup", True):  # Accelerate would step it once per rank
            self.accelerator.step_scheduler_with_optimizer = False
        self.model, self.optimizer, self.scheduler = self.accelerator.prepare(
            model, optimizer, scheduler
        )
        self.losses, self.norms, self.skips = [], [], []

    def run(self, steps, overflow_at=None):
        accelerator = self.accelerator
        for step in steps:
            random = torch.Generator().manual_seed(2 * step + accelerator.process_index)
            for _ in range(accelerator.gradient_accumulation_steps):
                with accelerator.accumulate(self.model):
                    inputs = torch.randn(16, 16, generator=random)
                    loss = nn.functional.mse_loss(self.model(inputs), inputs.flip(1))
                    spoilt = step == overflow_at and accelerator.process_index == 1
                    accelerator.backward(loss * torch.inf if spoilt else loss)
                    if accelerator.sync_gradients:
                        norm = accelerator.clip_grad_norm_(self.model.parameters(), self.max_norm)
                        self.norms.append(norm.item())
                    self.optimizer.step()
                    if accelerator.sync_gradients or accelerator.step_scheduler_with_optimizer:
                        self.scheduler.step()
                    self.optimizer.zero_grad()
            self.losses.append(loss.item())
            self.skips.append(accelerator.optimizer_step_was_skipped)
        return self

    def outcome(self):
        return {
            "weights": flat(self.model.parameters()),
            "stats": getattr(self.optimizer, "stats", dict)(),
            "schedule": self.scheduler.scheduler.last_epoch,
            "scale": self.accelerator.scaler and self.accelerator.scaler.get_scale(),
        } | {key: getattr(self, key) for key in ("losses", "norms", "skips")}


class Listener(GeneralTracker):
    name, requires_logging_directory, tracker = "listener", False, None

    def __init__(self):
        super().__init__()
        self.entries = []

    def log(self, values, step=None):
        self.entries.append(values)


def traffic():
    listener = Listener()
    loop = Loop(one_bit, width=4096, gradient_accumulation_steps=2, log_with=listener)
    loop.accelerator.init_trackers("traffic")
    loop.run(range(8)).accelerator.log({"loss": 1})
    dist.barrier()
    before = bytes_on_sockets()
    loop.run(range(8, 24))
    dist.barrier()
    sent = bytes_on_sockets() - before
    loop.accelerator.log({"loss": 2})
    loop.accelerator.log({"accuracy": 3})
    return loop.outcome() | {"sent": sent, "logs": listener.entries}


def against_adamw():
    def run(kind, max_norm, **options):
        # With so large an eps, the length of a step depends on the clipping.
        build = lambda params: kind(params, lr=1e-2, eps=1e-2)  # noqa: E731
        loop = Loop(build, max_norm=max_norm, gradient_accumulation_steps=2, **options)
        return loop.run(range(6)).outcome()

    return {
        "stock": run(torch.optim.AdamW, 0.1, with_setup=False),
        "ours": run(AdamW, 0.1),
        "unclipped": run(AdamW, torch.inf),
    }


def resumes():
    cases = {
        "OneBitAdam": (one_bit, {"gradient_accumulation_steps": 2}),
        "ZeroOneAdam": (local, {}),
        "overlap": (overlapped, {}),
        "OneBitDiLoCo": (lambda p: OneBitDiLoCo(torch.optim.AdamW(p)), {"mixed_precision": "fp16"}),
        "Muon": (Muon, {}),
        "OneBitLamb": (lamb, {"mixed_precision": "bf16"}),
        "AdamW": (AdamW, {"mixed_precision": "fp16"}),
    }
    results = {}
    for name, (build, options) in cases.items():
        named = ProjectConfiguration(name, automatic_checkpoint_naming=True, total_limit=1)
        whole = Loop(build, project_config=named, **options)
        for steps in (range(3), range(3, 6)):
            whole.run(steps).accelerator.save_state()
            dist.barrier()
        first = whole.run(range(6, 10))
        first.accelerator.wait_for_everyone()
        results[name] = [first.outcome()]
        resumed = Loop(build, project_config=named, **options)
        resumed.accelerator.load_state()
        resumed.run(range(6, 10)).optimizer.synchronize()
        results[name].append(resumed.outcome())
    return results


def overflow():
    return Loop(one_bit, mixed_precision="fp16").run(range(8), overflow_at=5).outcome()


def local_overflow():
    loop = Loop(local, mixed_precision="fp16").run(range(6), overflow_at=5)
    apart = loop.outcome()
    loop.accelerator.wait_for_everyone()
    return apart, loop.outcome()


def saved_by_one():
    loop = Loop(one_bit).run(range(6))
    if loop.accelerator.is_main_process:
        loop.accelerator.save_state("main")
    dist.barrier()
    resumed = Loop(one_bit)
    with recording_warnings() as said:
        resumed.accelerator.load_state("main")
    return resumed.run(range(6, 8)).outcome() | {"said": said}


def local_saved_by_one():
    loop = Loop(local).run(range(6))
    phase = loop.optimizer.stats()["phase"]
    if loop.accelerator.is_main_process:
        loop.accelerator.save_state("local by one")
        loop.accelerator.save_model(loop.model, "local model")
    dist.barrier()
    resumed = Loop(local)
    with recording_warnings():
        resumed.accelerator.load_state("local by one")
        resumed.run(range(6, 8)).accelerator.wait_for_everyone()
    return phase, resumed.outcome()


def overlap_saved_by_one():
    loop = Loop(overlapped).run(range(6))
    if loop.accelerator.is_main_process:
        loop.accelerator.save_state("overlap by one")
        loop.accelerator.save_model(loop.model, "overlap by one")
    pending = loop.run(range(6, 8)).outcome()["weights"]
    loop.accelerator.wait_for_everyone()
    return pending, loop.outcome()["weights"], Loop(overlapped).run(range(8)).outcome()["weights"]


def overwritten():
    """By a run with torch's optimizer, which leaves the ranks' files."""
    Loop(AdamW).run(range(2)).accelerator.save_state("reused")
    dist.barrier()
    Loop(torch.optim.AdamW, with_setup=False).run(range(5)).accelerator.save_state("reused")
    dist.barrier()
    (loop := Loop(AdamW)).accelerator.load_state("reused")
    return loop.optimizer.stats()["step"]


def three_optimizers():
    """Prepared before the model. One of them is torch's, whose gradients DDP must still average."""

    def run(steps, load=False):
        accelerator, model = new_accelerator(), new_model()
        parts = [model[0].weight], [model[2].weight], [model[0].bias, model[2].bias]
        optimizers = accelerator.prepare(
            one_bit(parts[0]), lamb(parts[1]), torch.optim.SGD(parts[2])
        )
        theirs = accelerator.prepare(torch.optim.lr_scheduler.StepLR(optimizers[2].optimizer, 100))
        model = accelerator.prepare(model)
        if load:
            accelerator.load_state("three")
        for step in steps:
            torch.manual_seed(2 * step + accelerator.process_index)
            accelerator.backward(model(torch.randn(4, 16)).square().mean())
            for part, optimizer in zip(parts, optimizers, strict=True):
                accelerator.clip_grad_norm_(part, 0.01)
                optimizer.step()
                optimizer.zero_grad()
            theirs.step()
            if step == 4:
                accelerator.save_state("three")
        return flat(model.parameters()), theirs.scheduler.last_epoch

    return run(range(8)), run(range(5, 8), load=True)


def changed_over():
    """To torch's optimizer, in the way that the refusal gives."""
    loop = Loop(one_bit).run(range(1))
    accelerator, theirs = loop.accelerator, torch.optim.SGD(loop.model.parameters(), lr=0.1)
    refusal = error_from(lambda: accelerator.prepare(theirs))
    accelerator.free_memory()
    model, theirs = accelerator.prepare(accelerator.unwrap_model(loop.model), theirs)
    accelerator.backward(model(torch.ones(16) * accelerator.process_index).sum())
    theirs.step()
    return {"refusal": refusal, "weights": flat(model.parameters())}


def wrong_set_ups():
    with recording_warnings() as without_setup:
        Loop(one_bit, with_setup=False).run(range(2))
    with recording_warnings() as without_ours:
        Loop(torch.optim.AdamW).run(range(2))
    return {"without setup": without_setup, "without ours": without_ours}


def spiked():
    loop, skipped = Loop(one_bit), []
    for step in range(12):
        spike = 1e4 if step in (2, 9) and dist.get_rank() else 1
        loop.accelerator.backward(
            loop.model(gradient((4, 16), 0, step, dist.get_rank())).square().mean() * spike
        )
        if loop.accelerator.clip_grad_norm_(loop.model.parameters(), 1.0) < 100:
            loop.optimizer.step()
        else:
            skipped.append(step)
        loop.optimizer.zero_grad()
    return skipped


def shrunk():
    loop = Loop(one_bit, gradient_accumulation_steps=2)
    with recording_warnings() as said:
        loop.accelerator.load_state("OneBitAdam/checkpoints/checkpoint_1")
    return loop.run(range(6, 10)).outcome() | {"said": said}


def refusals():
    def elsewhere(name, value, call, **options):
        accelerator = new_accelerator(**options)
        with mock.patch.object(Accelerator, name, value):
            return error_from(lambda: call(accelerator))

    hook = DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.FP16)
    optimizer = one_bit(new_model().parameters())
    return {
        "late": error_from(lambda: setup(Loop(one_bit, with_setup=False).accelerator)),
        "not an accelerator": error_from(lambda: setup(optimizer)),
        "hook": error_from(lambda: new_accelerator(kwargs_handlers=[hook])),
        "device": elsewhere(
            "device", torch.device("cuda", 1), lambda a: a.prepare_optimizer(optimizer)
        ),
    } | {
        kind.name: elsewhere("distributed_type", kind, setup, with_setup=False)
        for kind in (DistributedType.DEEPSPEED, DistributedType.FSDP)
    }


def start():
    """Rank 0 alone changes a trained and a frozen tensor, once the optimizer has been built."""
    accelerator, model = new_accelerator(), new_model(width=8192)
    optimizer = one_bit(model[0].parameters())
    model[2].requires_grad_(False)
    for layer in model[::2] if dist.get_rank() == 0 else ():
        layer.bias.data += 1
    before = bytes_on_sockets()
    accelerator.prepare(model, optimizer)
    dist.barrier()
    return {"weights": flat(model.parameters()), "sent": bytes_on_sockets() - before}


def of_example(names, printed):
    return {
        "weights": flat(names["model"].parameters()),
        "stats": names["optimizer"].stats(),
        "losses": [float(line.split()[1]) for line in printed.splitlines() if line[:5] == "loss "],
    }


TOGETHER = [
    *(traffic, against_adamw, resumes, overflow, local_overflow, saved_by_one, overwritten),
    *(local_saved_by_one, start),
    *(overlap_saved_by_one, three_optimizers, changed_over, wrong_set_ups, spiked),
]
ALONE = [shrunk], [refusals]
TOGETHER_AGAIN = []
