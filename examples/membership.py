"""On each host: python examples/membership.py ADDRESS_OF_THE_LIGHTHOUSE"""

import sys
from contextlib import suppress

import torch
from torch import nn

from compressed_optim import OneBitDiLoCo, load_checkpoint, save_checkpoint
from compressed_optim.integrations.torchft import Membership

model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64))
optimizer = OneBitDiLoCo(torch.optim.AdamW(model.parameters(), lr=1e-3))
hosts = Membership(sys.argv[1], model=model, optimizer=optimizer)
with suppress(FileNotFoundError):
    load_checkpoint("runs/membership", model=model, optimizer=optimizer)

for step in hosts.steps(1000):
    batch = torch.randn(64, 64, generator=torch.Generator().manual_seed(step))
    inputs = batch[hosts.rank :: hosts.world_size]
    loss = nn.functional.mse_loss(model(inputs), inputs.flip(1))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if (step + 1) % 200 == 0:
        save_checkpoint("runs/membership", model=model, optimizer=optimizer)
        print(f"step {step + 1}, loss {loss.item():.4f}, {hosts.world_size} host(s)")
