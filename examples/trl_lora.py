"""LoRA under TRL's SFTTrainer: torchrun --nproc-per-node 2 examples/trl_lora.py [CHAT_MODEL]"""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from compressed_optim.integrations.transformers import setup

sums = [
    {
        "prompt": [{"role": "user", "content": f"What is {a} and {b}?"}],
        "completion": [{"role": "assistant", "content": f"The sum is {a + b}."}],
    }
    for a in range(16)
    for b in range(16)
]
gpu = torch.cuda.is_available()
args = SFTConfig(
    "runs/trl", max_steps=30, learning_rate=1e-3, logging_steps=5, bf16=gpu, use_cpu=not gpu
)
trainer = SFTTrainer(
    sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct",
    args,
    train_dataset=Dataset.from_list(sums),
    peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
)
setup(trainer, {"optimizer": {"type": "OneBitAdam"}})  # only the adapter's bits are sent
trainer.train()
trainer.save_model()
trainer.accelerator.end_training()
