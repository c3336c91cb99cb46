"""What scripts do with torch's optimizers, on a sharded model."""

import copy
import pickle

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from compressed_optim import AdamW, OneBitAdam, load_checkpoint, save_checkpoint
from compressed_optim.params.shards import is_sharded, local
from tests.helpers import flat
from tests.integrations.checks import recording_warnings


class Spectral(nn.Module):
    def __init__(self, mesh=None):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(4, 3, dtype=torch.complex64)
        self.gain = nn.Parameter(torch.tensor(1 + 2j))  # which FSDP does not hold
        if mesh:
            fully_shard(self.layer, mesh=mesh)

    def train_with(self, optimizer, steps, ranks):
        for step in steps:
            optimizer.zero_grad()
            for rank in ranks:
                random = torch.Generator().manual_seed(4 * step + rank)
                inputs = torch.randn(5, 4, dtype=torch.complex64, generator=random)
                ((self.gain * self.layer(inputs)).abs().sum() / len(ranks)).backward()
            optimizer.step()

    def weights(self):
        return flat(p.full_tensor() if is_sharded(p) else p for p in self.parameters())


def complex_parameters(world):
    def on(mesh):
        model = Spectral(mesh)
        return {"model": model, "optimizer": AdamW(model.parameters(), lr=0.1)}

    def train(job, steps):
        job["model"].train_with(job["optimizer"], steps, [world.rank])

    train(first := on(world.mesh["shard"]), range(2))
    save_checkpoint(world.folder / "complex", **first)
    with recording_warnings():
        load_checkpoint(world.folder / "complex", **(second := on(world.line)))
    train(second, [2])
    second["optimizer"].load_state_dict(second["optimizer"].to_adamw_state_dict())
    train(second, [3])
    second["optimizer"].load_state_dict(second["optimizer"].state_dict())
    train(second, [4])
    whole = Spectral()
    whole.train_with(torch.optim.AdamW(whole.parameters(), lr=0.1), range(5), range(4))
    return second["model"].weights(), whole.weights()


def copies(world):
    model = Spectral(world.mesh["shard"])
    optimizer = OneBitAdam(model.parameters(), freeze_step=1)
    model.train_with(optimizer, range(3), [world.rank])
    grads = [p.grad for p in model.parameters()]
    optimizer.zero_grad()  # torch cannot copy those that FSDP makes
    everyone = optimizer, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))
    for each in everyone:
        for p, grad in zip(each.param_groups[0]["params"], grads, strict=True):
            p.grad = grad
        each.step()
    return [flat(map(local, each.param_groups[0]["params"])) for each in everyone]


SCENARIOS = [complex_parameters, copies]
