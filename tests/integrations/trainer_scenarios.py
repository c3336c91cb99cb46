"""What the ranks of test_transformers.py do."""

import json
import shutil
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from benchmarks.traffic import bytes_on_sockets
from compressed_optim import OneBitAdam, OneBitLamb, from_config
from compressed_optim.checkpoints.state import read_header
from compressed_optim.integrations.transformers import setup
from compressed_optim.rules.moments import PENDING_TENSORS
from tests.config.helpers import config
from tests.conftest import DATA
from tests.helpers import error_from, flat
from tests.integrations.checks import recording_warnings
from tests.integrations.hugging_face import forget_accelerators

TEXTS = [{"input_ids": t, "labels": t} for t in (torch.arange(64)[:, None] + torch.arange(8)) % 64]
ONE_BIT = config({"freeze_step": 3})
OVERLAP = config({"freeze_step": 3, "overlap": True})
# Its exchanges are in steps 7 and 11.
LOCAL = config({"freeze_step": 2, "var_freeze_step": 1, "local_step_scaler": 1}, "ZeroOneAdam")
DECAY = {
    "type": "WarmupDecayLR",
    "params": dict.fromkeys(
        ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"
    ),
}
RESUMED = {
    "OneBitAdam": (ONE_BIT | {"scheduler": DECAY}, {"gradient_accumulation_steps": 2}),
    "ZeroOneAdam": (LOCAL, {}),
    "OneBitLamb": (config({"freeze_step": 3}, "OneBitLamb"), {"bf16": True}),
    "AdamScale": (config(kind="AdamScale"), {}),
    "overlap": (OVERLAP, {}),
    "OneBitDiLoCo": (config({"overlap": True}, "OneBitDiLoCo"), {}),
    "Muon": (config(kind="Muon"), {}),
}


def new_model(width=16):
    set_seed(0)
    tokens = {"vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(n_positions=8, n_embd=width, n_layer=1, n_head=2, **tokens))


def new_trainer(name, model=None, *, kind=Trainer, parts=None, **changes):
    forget_accelerators()
    arguments = {
        "max_steps": 10,
        "learning_rate": 1e-2,
        "per_device_train_batch_size": 4,
        "logging_steps": 1,
        "save_strategy": "no",
    }
    args = TrainingArguments(name, use_cpu=True, disable_tqdm=True, **arguments | changes)
    parts = {"model": model or new_model(), "eval_dataset": TEXTS[:8]} | (parts or {})
    trainer = kind(args=args, train_dataset=TEXTS, **parts)
    trainer.remove_callback(PrinterCallback)
    return trainer


def trained(name, source, model=None, resume=None, **changes):
    trainer = new_trainer(name, model, **changes)
    setup(trainer, source)
    trainer.train(resume)
    return trainer


def outcome(trainer):
    return {
        "weights": flat(trainer.model.parameters()),
        "logs": [entry for entry in trainer.state.log_history if "loss" in entry],
        "stats": getattr(trainer.optimizer, "stats", dict)(),
    }


def on(event, action):
    """A callback that runs ``action(step)``."""

    def method(self, args, state, control, **_):
        action(state.global_step)

    return type(event, (TrainerCallback,), {event: method})()


def with_scaler(trainer):
    """Accelerate makes one only for a GPU."""
    trainer.accelerator.native_amp = True
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    return trainer


def traffic():
    sent, model = {}, new_model(width=128)

    def count(step):
        dist.barrier()
        sent[step] = bytes_on_sockets()

    trainer = trained(
        "traffic",
        config({"freeze_step": 3, "refresh_interval": 4}),
        model,
        parts={"callbacks": [on("on_step_end", count)]},
        max_steps=16,
        logging_steps=4,
        learning_rate=3e-3,
        gradient_accumulation_steps=2,
        report_to="tensorboard",
    )
    boards = [EventAccumulator(str(file)).Reload() for file in Path("traffic").rglob("events.*")]
    return outcome(trainer) | {
        "sent": sent[16] - sent[8],
        "tags": [tag for board in boards for tag in board.Tags()["scalars"]],
    }


def start():
    """Of the frozen weights, only a small one differs between the ranks."""
    model, sent = new_model(width=256), []
    model.transformer.h.requires_grad_(False)
    model.transformer.h[0].ln_1.bias += dist.get_rank()
    callback = on("on_train_begin", lambda _: (dist.barrier(), sent.append(bytes_on_sockets())))
    before = bytes_on_sockets()
    trainer = trained("start", ONE_BIT, model, parts={"callbacks": [callback]})
    return outcome(trainer) | {"sent": sent[0] - before}


def against_adamw():
    # With so large an eps, the length of a step depends on the clipping.
    common = {"max_steps": 4, "weight_decay": 0.5, "adam_epsilon": 1e-2, "adam_beta1": 0.8}
    common |= {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 2}
    results = {}
    for limit in (0.0, 0.1):
        stock = new_trainer(f"stock-{limit}", max_grad_norm=limit, **common)
        stock.train()
        ours = trained("exact", config(kind="AdamW"), max_grad_norm=limit, **common)
        results[limit] = outcome(stock), outcome(ours)
    switched = trained(
        "exact", config(kind="AdamW"), resume="stock-0.1/checkpoint-2", max_grad_norm=0.1, **common
    )
    model = new_model()
    optimizer, _ = from_config(model.parameters(), config(kind="AdamW"))
    for p in model.parameters():
        p.register_hook(lambda grad: 100 * grad)
    given = {"optimizers": (optimizer, None)}
    trained("exact", None, model, parts=given, max_steps=1, max_grad_norm=0.0)
    first = flat(state["exp_avg"] for state in optimizer.state.values())
    results["first norm"] = float(first.norm()) / (1 - 0.9)
    return results | {"switched": outcome(switched)}


def resumes(names=("OneBitAdam", "AdamScale", "OneBitDiLoCo")):
    results = {}
    for name in names:
        source, changes = RESUMED[name]
        changes = changes | {"save_strategy": "steps", "save_steps": 6, "warmup_steps": 2}
        whole = outcome(trained(name, source, **changes))
        resumed = trained(f"{name}-2", source, resume=f"{name}/checkpoint-6", **changes)
        results[name] = whole, outcome(resumed)
    return results


def more_resumes():
    return resumes(["ZeroOneAdam", "OneBitLamb", "overlap", "Muon"])


def local_steps():
    phases, evaluated = {}, []
    trainer = new_trainer("local", max_steps=9, eval_strategy="steps", eval_steps=6)
    setup(trainer, LOCAL)

    def note(step):
        phases[step] = trainer.optimizer.stats()["phase"]

    trainer.add_callback(on("on_step_end", note))
    trainer.add_callback(on("on_evaluate", lambda _: evaluated.append(outcome(trainer)["weights"])))
    trainer.train()
    unwatched = trained("local", LOCAL, max_steps=6)
    return {"phases": phases, "evaluated": evaluated[0], "end": outcome(unwatched)["weights"]}


def overlap():
    """Whether an update is pending after each step, and at the end."""
    pending, trainer = [], new_trainer("pending", max_steps=6)
    setup(trainer, OVERLAP)

    def note(_):
        pending.append(PENDING_TENSORS in read_header(trainer.optimizer.state_dict()))

    for event in ("on_log", "on_train_end"):
        trainer.add_callback(on(event, note))
    trainer.train()
    return pending


def own_optimizer():
    model = new_model()
    optimizer = OneBitLamb(model.parameters(), lr=1e-2, freeze_step=2)
    trainer = trained("own", None, model, parts={"optimizers": (optimizer, None)}, max_steps=4)
    trainer.train()
    by_class = {"optimizer_cls_and_kwargs": (OneBitAdam, {"freeze_step": 2})}
    return outcome(trainer), outcome(trained("own", None, parts=by_class, max_steps=4))


def search():
    """As hyperparameter_search() goes about it, whose back ends are not installed."""
    parts = {"model": None, "model_init": lambda: new_model()}
    trainer = new_trainer("search", parts=parts)
    setup(trainer, ONE_BIT)
    trainer.train()
    trainer.args.learning_rate = 1e-3
    trainer.create_accelerator_and_postprocess()
    trainer.train()
    return outcome(trainer), outcome(trained("search", ONE_BIT, parts=parts, learning_rate=1e-3))


def best_model():
    class Pickiest(Trainer):
        def evaluate(self, *args, **kwargs):
            super().evaluate(*args, **kwargs)
            seen[self.state.global_step] = flat(self.model.parameters())
            return {"eval_loss": abs(self.state.global_step - 4)}

    seen, saved = {}, set()
    steps = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    trainer = new_trainer(
        "best", kind=Pickiest, load_best_model_at_end=True, save_total_limit=2, **steps
    )
    setup(trainer, ONE_BIT)
    trainer.create_optimizer().register_state_dict_pre_hook(lambda o: saved.add(o.stats()["step"]))
    trainer.train()
    dist.barrier()
    files = sorted(str(file) for file in Path("best").glob("*/compressed_optim*"))
    return outcome(trainer) | {"best": seen[4], "files": files, "saved": saved}


def overflow():
    scaling = {"enabled": "auto", "initial_scale_power": 10, "loss_scale_window": 3}

    def run(name, resume=None):
        model, scales = new_model(), []
        steps = {"save_strategy": "steps", "save_steps": 6}
        trainer = with_scaler(new_trainer(name, model, fp16=True, **steps))
        setup(trainer, ONE_BIT | {"fp16": scaling})

        def spoil(step):
            if step == 4 and dist.get_rank() == 1:
                model.lm_head.weight.grad[0] = torch.inf

        scaler = trainer.accelerator.scaler
        trainer.add_callback(on("on_pre_optimizer_step", spoil))
        trainer.add_callback(on("on_step_end", lambda _: scales.append(scaler.get_scale())))
        trainer.train(resume)
        return outcome(trainer) | {"scales": scales, "schedule": trainer.lr_scheduler.last_epoch}

    return run("fp16"), run("fp16-2", "fp16/checkpoint-6")


def without_setup():
    model = new_model()
    parts = {"optimizers": (OneBitAdam(model.parameters()), None)}
    with recording_warnings() as said:
        new_trainer("without", model, parts=parts, max_steps=2).train()
    return said


def lost_file():
    if dist.get_rank() == 0:
        Path("AdamScale/checkpoint-6/compressed_optim_rank1.pt").unlink()
    dist.barrier()
    with recording_warnings() as said:
        trainer = trained("lost", RESUMED["AdamScale"][0], resume="AdamScale/checkpoint-6")
    return outcome(trainer) | {"said": said}


def lost_state():
    """The Trainer's own file."""
    if dist.get_rank() == 0:
        shutil.copytree("AdamScale/checkpoint-6", "stateless")
        Path("stateless/optimizer.pt").unlink()
    dist.barrier()
    with recording_warnings() as said:
        trainer = trained("lost", RESUMED["AdamScale"][0], resume="stateless")
    return outcome(trainer) | {"said": said}


def out_of_memory():
    """The Trainer then wraps the model anew, and keeps the optimizer."""
    failures, grads = [RuntimeError("CUDA out of memory.")], []

    def fail_once(step):
        if step == 2 and failures:
            raise failures.pop()

    trainer = new_trainer("memory", auto_find_batch_size=True, max_steps=4)
    setup(trainer, ONE_BIT)
    weight = trainer.model.lm_head.weight
    trainer.add_callback(on("on_step_begin", fail_once))
    trainer.add_callback(on("on_pre_optimizer_step", lambda _: grads.append(weight.grad.clone())))
    trainer.train()
    return outcome(trainer) | {"grads": grads}


def adapter():
    """One matrix is trained, so the Trainer's group without weight decay is empty."""

    def run(name, resume=None):
        model = new_model().requires_grad_(False)
        model.transformer.h[0].mlp.c_fc.weight.requires_grad_(True)
        steps = {"save_strategy": "steps", "save_steps": 4, "max_steps": 6}
        return outcome(trained(name, ONE_BIT, model, resume, gradient_checkpointing=True, **steps))

    return run("adapter"), run("adapter-2", "adapter/checkpoint-4")


def _resized(name, checkpoint):
    source, common = RESUMED["OneBitAdam"]
    trainer = new_trainer(name, warmup_steps=2, **common)
    setup(trainer, source)
    trainer.add_callback(
        on("on_step_end", lambda step: setattr(trainer.control, "should_save", step == 8))
    )
    with recording_warnings() as said:
        trainer.train(checkpoint)
    return outcome(trainer) | {"said": said}


def shrunk():
    return _resized("shrunk", "OneBitAdam/checkpoint-6")


def grown():
    return _resized("grown", "shrunk/checkpoint-8")


def sample():
    file = DATA / "configs" / "auto.json"
    changes = {"weight_decay": 0.1, "adam_beta2": 0.99, "warmup_steps": 50, "max_steps": 2}
    with recording_warnings() as said:
        trainer = trained("sample", file, **changes)
    groups = [{k: v for k, v in g.items() if k != "params"} for g in trainer.optimizer.param_groups]
    return {"groups": groups, "top": trainer.lr_scheduler.state_dict(), "said": said}


def displaced():
    with recording_warnings() as said:
        source = ONE_BIT | {"scheduler": {"type": "WarmupLR"}}
        changes = {"optim": "sgd", "lr_scheduler_type": "cosine", "warmup_steps": 2}
        trained("displaced", source, max_steps=4, **changes)
    return said


def fixed_scale():
    trainer = with_scaler(new_trainer("fixed", fp16=True, max_steps=4))
    setup(trainer, ONE_BIT | {"fp16": {"enabled": True, "loss_scale": 2.0**100}})
    trainer.train()
    return trainer.accelerator.scaler.get_scale(), trainer.optimizer.stats()["skipped_steps"]


def refusals():
    def refused(source, **changes):
        return error_from(lambda: trained("refused", source, **changes))

    def launched_with(**setting):
        """TrainingArguments would start the back end."""
        trainer = new_trainer("refused")
        with mock.patch.multiple(trainer.args, **setting):
            return error_from(lambda: setup(trainer, ONE_BIT))

    def without(name):
        trainer, method = new_trainer("refused"), getattr(Trainer, name)
        delattr(Trainer, name)
        try:
            return error_from(lambda: setup(trainer, ONE_BIT))
        finally:
            setattr(Trainer, name, method)

    class Stubborn(Trainer):
        def create_optimizer(self):
            self.optimizer = OneBitLamb(self.model.parameters())

    model, late = new_model(), new_trainer("refused", max_steps=1)
    ours = {"optimizers": (OneBitAdam(model.parameters(), max_grad_norm=0.5), None)}
    late.train()
    sharded = new_trainer("refused")
    sharded.model.config.distributed_config = {"fsdp_size": 2}
    Path("clash.json").write_text(json.dumps(config({"lr": "1e-3"}, gradient_clipping=0.5)))
    length = {"type": "WarmupDecayLR", "params": {"total_num_steps": 99}}
    return {
        "late": error_from(lambda: setup(late, ONE_BIT)),
        "twice": error_from(lambda: setup(trained("refused", ONE_BIT, max_steps=4), ONE_BIT)),
        "not a trainer": error_from(lambda: setup(model, ONE_BIT)),
        "clash": refused("clash.json"),
        "length": refused(ONE_BIT | {"scheduler": length}),
        "precision": refused(ONE_BIT | {"bf16": {"enabled": True}}),
        "auto": refused(config({"freeze_step": "auto"})),
        "nothing": refused(None),
        "passed over": refused(ONE_BIT, kind=Stubborn),
        "both": refused(ONE_BIT, model=model, parts=ours),
        "two limits": refused(None, model=model, parts=ours),
        "deepspeed": launched_with(deepspeed="ds.json"),
        "fsdp": launched_with(fsdp=True),
        "sharded": error_from(lambda: setup(sharded, ONE_BIT)),
        "renamed": without("_finalize_training"),
    }


def of_example(names, _):
    return outcome(names["trainer"])


TOGETHER = [
    *(traffic, against_adamw, resumes, local_steps, own_optimizer, best_model, overflow),
    *(without_setup, lost_file, lost_state, overlap, start),
]
SLOW = [more_resumes, search, out_of_memory, adapter]
ALONE = [shrunk, sample, displaced, fixed_scale], [refusals]
TOGETHER_AGAIN = [grown]
