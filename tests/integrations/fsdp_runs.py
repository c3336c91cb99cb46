"""A small model that FSDP shards awkwardly, and its training."""

import torch
import torch.distributed as dist
from torch import nn

from compressed_optim import OneBitAdam, OneBitLamb, ZeroOneAdam, load_checkpoint, save_checkpoint
from compressed_optim.integrations.fsdp import fully_shard
from tests.helpers import flat

STOP = 7  # in compressed steps, and for ZeroOneAdam between two exchanges
OPTIONS = {
    OneBitAdam: {"freeze_step": 3},
    OneBitLamb: {"freeze_step": 3},
    ZeroOneAdam: {
        "freeze_step": 3,
        "var_freeze_step": 3,
        "local_step_scaler": 1,
        "local_step_clipper": 4,
        "refresh_interval": 1,
    },
}


class Model(nn.Module):
    """Two shards of ``first`` are uneven, and one of ``last`` is empty."""

    def __init__(self, width, plain):
        super().__init__()
        self.first, self.last = nn.Linear(6, width), nn.Linear(width, 1)
        self.gain = nn.Parameter(torch.ones(width))
        self.shift = nn.Parameter(torch.zeros(() if plain else 1))
        self.frozen = nn.Parameter(torch.ones(6), requires_grad=False)

    def forward(self, inputs):
        hidden = self.first(inputs.to(self.frozen.dtype) * self.frozen).tanh() * self.gain
        return self.last(hidden.to(self.last.weight.dtype)).float().squeeze(1) + self.shift.float()


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "placements") else tensor


class Job:
    """Without a mesh it is not sharded. With ``plain``, FSDP leaves two parameters alone."""

    def __init__(
        self,
        mesh,
        kind=OneBitAdam,
        *,
        seed=0,
        rank=None,
        plain=True,
        dtype=torch.float32,
        shard=fully_shard,
        sharding=None,
        **options,
    ):
        self.rank, self.step = dist.get_rank() if rank is None else rank, 0
        self.model = model = Model(7, plain).to(dtype)
        random = torch.Generator().manual_seed(seed)
        for p in model.parameters():
            p.detach().copy_(torch.randn(p.shape, generator=random) / 2)
        if mesh is not None:
            ignored = {model.gain, model.shift} if plain else None
            for module in (model.first, model):
                shard(module, mesh=mesh, ignored_params=ignored, **sharding or {})
        options = {"lr": 0.02, "weight_decay": 0.1} | OPTIONS.get(kind, {}) | options
        self.params = list(model.parameters())
        self.optimizer = kind(self.params, **options)

    def loss(self, part=slice(None)):
        random = torch.Generator().manual_seed(100 * self.step + self.rank)
        inputs = torch.randn(16, 6, generator=random)[part]
        return (self.model(inputs) - inputs[:, 0] + inputs[:, 1]).square().mean()

    def train(self, until, before_step=lambda job: None):
        while self.step < until:
            self.loss().backward()
            before_step(self)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.step += 1
        return self

    def weights(self):
        return flat(map(whole, self.params)).float()

    def save(self, path):
        save_checkpoint(path, model=self.model, optimizer=self.optimizer, extra=self.weights())
        return self

    def load(self, path):
        extra = load_checkpoint(path, model=self.model, optimizer=self.optimizer)
        self.step = self.optimizer.stats()["step"]
        return extra
