"""A pretrained model, fine-tuned through the Hugging Face Trainer with ours and with AdamW.

All get the same batches, dropout masks and learning rate. Each run is cached, so they can be made
at different times.
"""

import sysconfig
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from benchmarks.harness import save
from benchmarks.losses import targets
from benchmarks.losses.arguments import new_parser, positive
from benchmarks.losses.cache import FOLDER, Cache, is_first
from benchmarks.losses.field import rules_digest
from benchmarks.losses.training import Meter
from compressed_optim.comm.launchers import detect
from compressed_optim.integrations.transformers import setup

WINDOW, WINDOWS_PER_RANK, HELD_OUT = 128, 1, 96
EXACT, OURS = "AdamW", list(targets.FINE_TUNING)
Examples = list[dict[str, Tensor]]


def examples(model: str) -> tuple[Examples, Examples]:
    """Windows of Python's standard library, to train on and to evaluate on."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = [path.read_text(encoding="utf-8") for path in files]
    encoded = AutoTokenizer.from_pretrained(model)(texts, verbose=False)["input_ids"]
    tokens = torch.cat([torch.tensor(ids, dtype=torch.int64) for ids in encoded])
    windows = tokens.unfold(0, WINDOW, WINDOW)
    held_out = torch.arange(len(windows)) // 32 % 12 == 0
    chosen = windows[held_out][:: int(held_out.sum()) // HELD_OUT][:HELD_OUT]
    train, evaluation = (
        [{"input_ids": window, "labels": window} for window in part]
        for part in (windows[~held_out], chosen)
    )
    return train, evaluation


def fine_tune(entrant: str, name: str, steps: int, lr: float) -> dict[str, Any]:
    data = examples(name)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=WINDOWS_PER_RANK,
            per_device_eval_batch_size=WINDOWS_PER_RANK,
            learning_rate=lr,
            warmup_steps=steps // 20,
            weight_decay=0.01,
            bf16=torch.cuda.is_available(),
            seed=0,
            use_cpu=not torch.cuda.is_available(),
            ddp_find_unused_parameters=False,
            save_strategy="no",
            logging_steps=max(steps // 10, 1),
            disable_tqdm=True,
        )
        model = AutoModelForCausalLM.from_pretrained(name)
        trainer = Trainer(model, arguments, train_dataset=data[0], eval_dataset=data[1])
        meter = Meter()
        if entrant in OURS:
            setup(trainer, {"optimizer": {"type": entrant}})
        trainer.train()
        _, sent = meter.stop()
        return {"sent": sent, "loss": trainer.evaluate()["eval_loss"]}


def report(runs: dict[str, Any], settings: dict[str, Any]) -> None:
    if EXACT not in runs:
        for name, run in runs.items():
            print(f"{name}: {run['loss']:.4f}, {run['sent'] / 1e6:.1f} MB. AdamW has yet to run.")
        return
    print(targets.HEADER)
    rows = {}
    for name, run in runs.items():
        target = targets.FINE_TUNING.get(name)
        rows[name] = {"lr": settings["lr"]} | targets.compare([run], [runs[EXACT]], target)
        print(targets.line(name, rows[name]))
    save("fine-tuning", settings | {"rows": rows})


def main() -> None:
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2")
    add("--entrants", nargs="+", choices=[EXACT, *OURS], default=[EXACT, *OURS])
    add("--steps", type=positive(int), default=400)
    add("--lr", type=positive(float), default=2e-4)
    args, launch = parser.parse_args(), detect()
    if not launch or launch.world_size < 2:
        parser.error("it needs at least two ranks from a launcher; use `make bench-fine-tuning`")
    state = PartialState(cpu=not torch.cuda.is_available())  # makes the process group
    shared = {"model": args.model, "steps": args.steps, "lr": args.lr, "ranks": launch.world_size}
    shared |= {"device": state.device.type, "tokens per rank": WINDOW * WINDOWS_PER_RANK}
    cache, runs = Cache(FOLDER / "fine-tuning"), {}
    for name in EXACT, *OURS:
        settings = shared | {"entrant": name, "rules": rules_digest(name)}
        if name in args.entrants:
            cache.once(
                settings, partial(fine_tune, name, args.model, args.steps, args.lr), args.fresh
            )
        if run := cache.get(settings):
            runs[name] = run
    if is_first():
        report(runs, shared)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
