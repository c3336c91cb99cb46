import copy

import pytest
import torch
from torch import nn

from compressed_optim import Muon
from compressed_optim.cli.train.model import GPT
from compressed_optim.comm.transports.threads import simulate
from tests.helpers import assert_identical, flat, parameters, set_gradients, take_steps

SHAPES = [(24, 40), (40, 24), (9,), ()]


def test_it_is_torchs_muon_on_matrices_and_torchs_adamw_on_the_rest():
    ours, theirs, settings = parameters(SHAPES), parameters(SHAPES), {"weight_decay": 0.3}
    take_steps(Muon(ours, 0.02, **settings), ours, 10, 0)
    for optimizer in (
        torch.optim.Muon(theirs[:2], 0.02, adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW(theirs[2:], 0.02, **settings),
    ):
        take_steps(optimizer, theirs, 10, 0)
    moved = flat(theirs[:2]) - flat(parameters(SHAPES)[:2])
    assert (flat(ours[:2]) - flat(theirs[:2])).norm() < 0.02 * moved.norm()  # bfloat16 rounds
    torch.testing.assert_close(flat(ours[2:]), flat(theirs[2:]))


@pytest.mark.parametrize("shape", [(64, 256), (256, 64), (32, 8, 3, 3)])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e15])
def test_a_step_is_as_long_as_adamws_usual_one(shape, scale):
    p = nn.Parameter(torch.zeros(shape))
    p.grad = scale * torch.randn(shape)
    Muon([p], lr=1).step()
    assert float(p.detach().square().mean().sqrt()) == pytest.approx(0.2, rel=0.3)  # 0.7 to 1.2


def test_several_ranks_step_as_one_does_on_their_clipped_mean():
    def work(transport):
        params = parameters(SHAPES, seed=transport.rank)
        optimizer = Muon(params, 0.02, eps=0.1, max_grad_norm=1, process_group=transport)
        return take_steps(optimizer, params, 4, transport.rank)[-1]

    found, params = simulate(2, work), parameters(SHAPES)
    assert_identical(found)
    alone, others = Muon(params, 0.02, eps=0.1), parameters(SHAPES)
    for step in range(4):
        for rank, each in enumerate((params, others)):
            set_gradients(each, step, rank)
        for p, other in zip(params, others, strict=True):
            p.grad.lerp_(other.grad, 0.5)
        nn.utils.clip_grad_norm_(params, 1)
        alone.step()
    torch.testing.assert_close(found[0], flat(params), atol=2e-3, rtol=0)
    torch.testing.assert_close(found[0][-10:], flat(params[2:]))


def left_to_adamw(model, **group):
    optimizer = Muon([{"params": model.parameters(), **group}])
    take_steps(optimizer, list(model.parameters()), 1, 0)
    named = model.named_parameters()
    return [name for name, p in named if p.dim() > 1 and "exp_avg" in optimizer.state[p]]


def test_embeddings_and_the_head_are_left_to_adamw_unless_a_group_says_otherwise():
    model = copy.deepcopy(GPT(16, 4, width=8, layers=1))
    assert left_to_adamw(model) == ["token.weight", "position.weight", "head.weight"]
    assert left_to_adamw(model, use_muon=True) == []
    assert len(left_to_adamw(model, use_muon=False)) == 7
    model.head.weight = model.token.weight
    assert left_to_adamw(model) == ["token.weight", "position.weight"]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"momentum": 1}, "momentum should be less than 1"),
        ({"lr": "fast"}, "lr should be a number"),
        ({"decoupled_weight_decay": False}, "decoupled_weight_decay is False"),
        ({"sync_every": 4}, "no option 'sync_every'"),
    ],
)
def test_bad_options_are_refused(options, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        Muon(parameters(SHAPES), **options)


def test_what_belongs_to_torchs_optimizers_is_refused():
    params = parameters(SHAPES)
    with pytest.raises(ValueError, match="only torch's Muon has it"):
        Muon([{"params": params, "nesterov": False}])
    with pytest.raises(ValueError, match="Muon cannot go on"):
        Muon(params).load_state_dict(torch.optim.AdamW(params).state_dict())
