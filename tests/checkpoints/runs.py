"""A small training run with everything that a checkpoint holds."""

import copy

import torch
from torch import nn

from compressed_optim import (
    AdamW,
    OneBitAdam,
    OneBitLamb,
    ZeroOneAdam,
    load_checkpoint,
    save_checkpoint,
)
from compressed_optim.comm.transports.threads import simulate
from tests.helpers import flat, gradient, parameters

LOCAL = {"var_freeze_step": 3, "local_step_scaler": 1, "local_step_clipper": 4}
KINDS = {
    "exact": (AdamW, {"amsgrad": True}),
    "adam": (OneBitAdam, {"freeze_step": 3}),
    "overlap": (OneBitAdam, {"freeze_step": 3, "overlap": True}),
    "lamb": (OneBitLamb, {"freeze_step": 3}),
    "local": (ZeroOneAdam, {"freeze_step": 3, **LOCAL}),
    "published adam": (OneBitAdam, {"freeze_step": 4, "rule": "deepspeed"}),
    "published lamb": (OneBitLamb, {"freeze_step": 4, "rule": "deepspeed"}),
    "published local": (ZeroOneAdam, {"rule": "deepspeed", **LOCAL}),
}
SHAPES = [(), (2, 3, 20, 20), (7,)]
UNLIKE_DEEPSPEED = "Unlike in DeepSpeed"  # how a warning on the options of local steps begins
IN_WINDOW = 10  # a step after which both kinds of local steps are between exchanges


class Model(nn.Module):
    def __init__(self, shapes=SHAPES, seed=0):
        super().__init__()
        self.weights = nn.ParameterList(parameters(shapes, seed))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self):
        return sum(p.sum() for p in self.weights)


class Job:
    """``kind`` is a key of ``KINDS``, or a pair like its values."""

    def __init__(
        self,
        group=None,
        kind="adam",
        *,
        seed=0,
        shapes=SHAPES,
        dtype=torch.float32,
        device="cpu",
        **options,
    ):
        self.model = Model(shapes, seed).to(device, dtype)
        self.params = list(self.model.parameters())
        if self.params[1].dim() == 4:
            self.params[1].data = self.params[1].data.to(memory_format=torch.channels_last)
        make, defaults = KINDS[kind] if isinstance(kind, str) else kind
        groups = [{"params": self.params[:2]}, {"params": self.params[2:], "weight_decay": 0.1}]
        self.optimizer = make(groups, 0.01, process_group=group, **defaults | options)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** (seed + 1))
        self.rank = self.optimizer.group.rank

    def parts(self, **changes):
        names = "model", "optimizer", "scheduler", "scaler"
        return {name: getattr(self, name) for name in names} | changes

    def save(self, path, **changes):
        save_checkpoint(path, **self.parts(**changes))

    def load(self, path, **changes):
        return load_checkpoint(path, **self.parts(**changes))

    @property
    def step(self):
        return self.optimizer.stats()["step"]

    def train(self, until):
        for step in range(self.step, until):
            for number, p in enumerate(self.params):
                p.grad = gradient(p.shape, number, step, self.rank).to(p.device, p.dtype)
            self.optimizer.step()
            self.scheduler.step()
            self.model.seen += 1 + self.rank
        return self

    def weights(self):
        return flat(self.params).float()

    def snapshot(self):
        return copy.deepcopy({name: part.state_dict() for name, part in self.parts().items()})


def on(hosts, work):
    return simulate(len(hosts), work, hosts=hosts, timeout=20)


def assert_same(one, other):
    """Nested containers, to the bit."""
    if isinstance(one, dict):
        assert one.keys() == other.keys()
        # A resumed run checks on its ranks once more, and renews the host's copy at once.
        for key in one.keys() - {"bytes_sent", "host_copy"}:
            assert_same(one[key], other[key])
    elif isinstance(one, list | tuple):
        for pair in zip(one, other, strict=True):
            assert_same(*pair)
    elif isinstance(one, torch.Tensor):
        torch.testing.assert_close(one, other, rtol=0, atol=0)
    else:
        assert one == other


def assert_alike(move, expected, cosine=0.9, length=0.1):
    found = torch.cosine_similarity(move, expected, dim=0), move.norm() / expected.norm()
    assert found[0] > cosine, found
    assert abs(found[1] - 1) < length, found
