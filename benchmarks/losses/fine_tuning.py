"""A pretrained model, fine-tuned through the Hugging Face Trainer with OneBitAdam and with AdamW.

Both get the same batches and dropout masks, at the learning rate that suits AdamW.
"""

import sysconfig
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from benchmarks.harness import save
from benchmarks.traffic import bytes_on_sockets
from compressed_optim.integrations.transformers import setup

WINDOW, WINDOWS_PER_RANK, HELD_OUT = 128, 2, 96
EXACT_FRACTION = 0.1
LEARNING_RATES = 2e-4, 5e-4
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


def fine_tune(
    name: str, steps: int, data: tuple[Examples, Examples], lr: float, *, compressed: bool
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=WINDOWS_PER_RANK,
            per_device_eval_batch_size=WINDOWS_PER_RANK,
            learning_rate=lr,
            warmup_steps=steps // 20,
            weight_decay=0.01,
            bf16=True,
            seed=0,
            use_cpu=not torch.cuda.is_available(),
            ddp_find_unused_parameters=False,
            save_strategy="no",
            logging_steps=max(steps // 10, 1),
            disable_tqdm=True,
        )
        model = AutoModelForCausalLM.from_pretrained(name)
        trainer = Trainer(model, arguments, train_dataset=data[0], eval_dataset=data[1])
        if compressed:
            exact = {"freeze_step": int(EXACT_FRACTION * steps)}
            setup(trainer, {"optimizer": {"type": "OneBitAdam", "params": exact}})
        before = bytes_on_sockets()
        trainer.train()
        sent = bytes_on_sockets() - before
        return {"lr": lr, "MB sent": sent / 1e6, "loss": trainer.evaluate()["eval_loss"]}


def compare(model: str, steps: int, lr: float | None) -> None:
    """Every rank of a launcher calls it. Without ``lr``, it looks for AdamW's best."""
    train = partial(fine_tune, model, steps, examples(model))
    tried = [train(each, compressed=False) for each in ([lr] if lr else LEARNING_RATES)]
    best = min(tried, key=lambda run: run["loss"])
    ours = train(best["lr"], compressed=True)
    if torch.distributed.get_rank() == 0:
        for name, run in [*(("AdamW", run) for run in tried), ("OneBitAdam", ours)]:
            print(f"{name:12}lr {run['lr']:<8g} loss {run['loss']:.4f} {run['MB sent']:8.0f} MB")
        print(f"Against AdamW: loss {ours['loss'] / best['loss'] - 1:+.2%}")
        save("fine-tuning", {"AdamW": tried, "OneBitAdam": ours})
    torch.distributed.destroy_process_group()
