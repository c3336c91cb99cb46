"""A 1-bit config in DeepSpeed 0.20's engine: deepspeed examples/deepspeed_engine.py"""

import torch
from torch import nn

from compressed_optim.integrations.deepspeed import initialize

config = {
    "train_micro_batch_size_per_gpu": 16,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 1.0,
    "optimizer": {"type": "OneBitAdam", "params": {"lr": 1e-3}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 10}},
}
model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64))
engine, optimizer, _, _ = initialize(model=model, config=config)

torch.manual_seed(engine.global_rank)  # each rank has its own data
for batch in range(1, 201):
    inputs = torch.randn(16, 64, device=engine.device)
    loss = nn.functional.mse_loss(engine(inputs), inputs.flip(1))
    engine.backward(loss)
    engine.step()
    if batch % 50 == 0 and engine.global_rank == 0:
        print(f"loss {loss.item():.4f}", optimizer.stats())
engine.save_checkpoint("runs/deepspeed")
