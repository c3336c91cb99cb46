"""OneBitAdam in a DistributedDataParallel script: torchrun --nproc-per-node 2 examples/ddp.py"""

import torch
import torch.distributed as dist
from torch import nn

from compressed_optim import OneBitAdam

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())  # each rank has its own data
model = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64)), init_sync=False
)
optimizer = OneBitAdam(model.parameters(), lr=1e-3)
optimizer.attach(model)

for step in range(1, 201):
    inputs = torch.randn(32, 64)
    loss = nn.functional.mse_loss(model(inputs), inputs.flip(1))
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if step % 50 == 0 and dist.get_rank() == 0:
        print(f"loss {loss.item():.4f}", optimizer.stats())
dist.destroy_process_group()
