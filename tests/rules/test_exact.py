"""Exact steps against torch.optim.AdamW on the mean gradient."""

import pytest
import torch
from torch.optim import lr_scheduler

from compressed_optim import Adam, AdamW, OneBitAdam
from compressed_optim.comm import fusing
from compressed_optim.comm.transports.threads import simulate
from tests.helpers import assert_identical, flat, gradient, parameters, take_steps

STEPS = 25
SETTINGS = {"lr": 3e-3, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}


def groups(params):
    special = {"lr": 1e-3, "betas": (0.5, 0.9), "eps": 1e-3, "weight_decay": 0.0}
    return [{"params": params[:5]}, {"params": params[5:], **special}]


def own_gradient(p, number, step, rank):
    """One tensor never has a gradient, one only on rank 0, and one only now and then."""
    missing = number == 3 or (number == 4 and rank) or (number == 5 and step % 3 != 2)
    return None if missing else gradient(p.shape, number, step, rank)


def torch_history(ranks, clip, schedule):
    params = parameters()
    optimizer = torch.optim.AdamW(groups(params), **SETTINGS)
    scheduler, history = schedule(optimizer), []
    for step in range(STEPS):
        for number, p in enumerate(params):
            grads = [own_gradient(p, number, step, rank) for rank in range(ranks)]
            p.grad = None if grads[0] is None else sum(g for g in grads if g is not None) / ranks
        if clip:
            torch.nn.utils.clip_grad_norm_(params, clip)
        optimizer.step()
        scheduler.step()
        history.append(flat(params))
    return torch.stack(history)


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("clip", [0, 2.0])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.StepLR(optimizer, 10),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1e-2, STEPS + 1),  # cycles beta1 too
    ],
)
@pytest.mark.parametrize(("kind", "extra"), [(AdamW, {}), (OneBitAdam, {"freeze_step": STEPS})])
def test_exact_steps_equal_torch_on_the_mean_gradient(
    monkeypatch, ranks, clip, schedule, kind, extra
):
    monkeypatch.setattr(fusing, "FUSED_BYTES", 4000)  # several buckets

    def train(transport):
        params = parameters(seed=transport.rank)  # the constructor must broadcast rank 0's
        optimizer = kind(
            groups(params), **SETTINGS, **extra, max_grad_norm=clip, process_group=transport
        )
        scheduler, history = schedule(optimizer), []
        for step in range(STEPS):
            for number, p in enumerate(params):
                p.grad = own_gradient(p, number, step, transport.rank)
            optimizer.step()
            scheduler.step()
            history.append(flat(params))
        assert torch.equal(params[-1].grad, own_gradient(params[-1], 8, step, transport.rank))
        return torch.stack(history)

    histories = simulate(ranks, train)
    assert_identical(histories)
    expected = torch_history(ranks, clip, schedule)
    torch.testing.assert_close(histories[0], expected, atol=1e-6, rtol=0)


def test_one_rank_never_compresses():
    ours, theirs = parameters(), parameters()
    optimizer = OneBitAdam(ours, freeze_step=2)
    expected = take_steps(torch.optim.AdamW(theirs, weight_decay=0), theirs, 10, 0)
    torch.testing.assert_close(take_steps(optimizer, ours, 10, 0), expected, atol=1e-6, rtol=0)
    assert (optimizer.stats()["phase"], optimizer.stats()["bytes_sent"]) == ("exact", 0)


@pytest.mark.parametrize("kind", [Adam, AdamW])
def test_the_defaults_are_those_of_torch(kind):
    theirs = getattr(torch.optim, kind.__name__)(parameters()).defaults | {"lazy_mode": False}
    keys = "lr", "betas", "eps", "weight_decay", "amsgrad", "lazy_mode"
    assert kind(parameters()).defaults == {key: theirs[key] for key in keys}
