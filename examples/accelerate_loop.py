"""OneBitAdam in an Accelerate loop: torchrun --nproc-per-node 2 examples/accelerate_loop.py"""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from compressed_optim import OneBitAdam, integrations

accelerator = Accelerator(gradient_accumulation_steps=2, cpu=not torch.cuda.is_available())
integrations.accelerate.setup(accelerator)
torch.manual_seed(0)
loader = DataLoader(TensorDataset(torch.randn(2048, 64)), batch_size=16, shuffle=True)
model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64))
optimizer = OneBitAdam(model.to(accelerator.device).parameters(), lr=1e-3)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for _ in range(4):
    for (inputs,) in loader:
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(inputs), inputs.flip(1))
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.print(f"loss {loss.item():.4f}", optimizer.stats())
accelerator.save_state("runs/accelerate")
accelerator.end_training()
