"""A script that resumes where it stopped: torchrun --nproc-per-node 2 examples/tutorial.py"""

import torch
import torch.distributed as dist
from torch import nn

from compressed_optim import OneBitAdam, load_checkpoint, save_checkpoint

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model: nn.Module = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64))
model = nn.parallel.DistributedDataParallel(model, init_sync=False)
optimizer = OneBitAdam(model.parameters(), lr=1e-3, weight_decay=0.01)
optimizer.attach(model)

try:
    done = load_checkpoint("runs/tutorial", model=model, optimizer=optimizer)["step"]
except FileNotFoundError:  # no host has a checkpoint
    done = 0

for step in range(done + 1, 1001):
    batch = torch.randn(64, 64, generator=torch.Generator().manual_seed(step))
    inputs = batch[rank::world_size]
    loss = nn.functional.mse_loss(model(inputs), inputs.flip(1))
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if step % 200 == 0:
        save_checkpoint("runs/tutorial", model=model, optimizer=optimizer, extra={"step": step})
        bits = optimizer.stats()["bits_per_parameter"]
        print(f"rank {rank}, step {step}: loss {loss.item():.4f}, {bits:.1f} bits per parameter")

optimizer.synchronize()
dist.destroy_process_group()
