"""OneBitAdam under the Trainer: torchrun --nproc-per-node 2 examples/transformers_trainer.py"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from compressed_optim.integrations.transformers import setup

set_seed(0)
shape = GPT2Config(vocab_size=256, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
texts = (torch.randint(256, (512, 1)) + torch.arange(16)) % 256  # the model learns to count
args = TrainingArguments(
    "runs/transformers",
    max_steps=60,
    learning_rate=3e-3,
    weight_decay=0.01,
    logging_steps=10,
    use_cpu=not torch.cuda.is_available(),
)
trainer = Trainer(
    GPT2LMHeadModel(shape), args, train_dataset=[{"input_ids": t, "labels": t} for t in texts]
)
setup(trainer, {"optimizer": {"type": "OneBitAdam"}})
trainer.train()
trainer.accelerator.end_training()
