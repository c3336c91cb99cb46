"""OneBitAdam with FSDP2, on two replicas: torchrun --nproc-per-node 4 examples/fsdp.py"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from compressed_optim import OneBitAdam
from compressed_optim.integrations.fsdp import fully_shard  # in place of torch's

dist.init_process_group("gloo")
hosts = 2
shape = hosts, dist.get_world_size() // hosts
mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64))
fully_shard(model, mesh=mesh)
optimizer = OneBitAdam(model.parameters(), lr=1e-3, max_grad_norm=1.0)
optimizer.attach(model)

torch.manual_seed(dist.get_rank())  # each rank has its own data
for step in range(1, 61):
    inputs = torch.randn(32, 64)
    loss = nn.functional.mse_loss(model(inputs), inputs.flip(1))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 20 == 0 and dist.get_rank() == 0:
        print(f"loss {loss.item():.4f}", optimizer.stats())
dist.destroy_process_group()
