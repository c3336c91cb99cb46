"""Scripts that were written for DDP and AdamW, on two Gloo processes. One launch serves all."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, get_total_norm

from compressed_optim import AdamW
from tests.helpers import assert_identical, error_from, flat, gradient, on_gloo
from tests.kinds import KINDS

COMPRESSED = ["OneBitAdam", "OneBitLamb", "ZeroOneAdam"]
BAD_STEPS = 1, 5, 12, 13  # the last two are a local step and an exchange


def start(kind, ignored=(), **options):
    """Its buffers make each forward pass a collective, so ranks that are out of step hang."""
    torch.manual_seed(dist.get_rank())
    network = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 8))
    network._ddp_params_and_buffers_to_ignore = ignored
    optimizer = kind(network.parameters(), 0.01, **options)
    model = DistributedDataParallel(network)
    if kind is not torch.optim.AdamW:
        optimizer.attach(model)
    return model, optimizer


def loss_of(model, step, bad=()):
    x = gradient((16, 8), 0, step, dist.get_rank())
    return (model(x) - x).square().mean() * (torch.nan if dist.get_rank() and step in bad else 1)


def weights_of(model, optimizer):
    getattr(optimizer, "synchronize", int)()
    return flat(p for name, p in model.named_parameters() if name != "module.0.bias")


def clipping(kind):
    """With a loss scale, accumulation, and a norm that only rank 0 logs, after the step."""
    model, optimizer = start(kind)
    scaler, figures = torch.amp.GradScaler("cpu", init_scale=256.0), []
    for step in range(7):
        with model.no_sync():
            scaler.scale(loss_of(model, 100 + step)).backward()
        scaler.scale(loss_of(model, step, [2])).backward()
        scaler.unscale_(optimizer)
        figures.append(clip_grad_norm_(model.parameters(), 0.5).item())
        scaler.step(optimizer)
        scaler.update()
        if dist.get_rank() == 0 and step != 2:
            assert 0.3 < get_total_norm([p.grad for p in model.parameters()]) < 0.7
        dist.barrier()
        optimizer.zero_grad()
        figures.append(scaler.get_scale())
    return weights_of(model, optimizer), figures


def by_norm(model, optimizer, loss):
    if clip_grad_norm_(model.parameters(), 1.0).isfinite():
        optimizer.step()
    model.zero_grad()


def by_own_gradients(model, optimizer, loss):
    if all(p.grad.isfinite().all() for p in model.parameters()):
        optimizer.step()
    model.zero_grad()


def by_clearing(model, optimizer, loss):
    if loss.isnan():
        optimizer.zero_grad()
    optimizer.step()
    optimizer.zero_grad()


def skipping(kind, skip):
    model, optimizer = start(kind)
    for step in range(20):
        (loss := loss_of(model, step, BAD_STEPS)).backward()
        skip(model, optimizer, loss)
    return weights_of(model, optimizer), optimizer.stats()["step"]


def adversarial():
    """Like a discriminator, the model gets gradients in every step that no step is to use."""
    model, optimizer = start(KINDS["ZeroOneAdam"])
    for step in range(16):
        for part in range(2):
            optimizer.zero_grad()
            loss_of(model, 100 * part + step).backward()
        optimizer.step()
    return weights_of(model, optimizer), optimizer.stats()


def sharpness_aware():
    """Each rank takes its gradient at weights that it has moved in its own way, and moves back."""
    model, optimizer = start(KINDS["OneBitAdam"])
    for step in range(8):
        loss_of(model, step).backward()
        moves = {p.detach(): 0.05 * p.grad.sign() for p in model.parameters()}
        torch._foreach_add_([*moves], [*moves.values()])
        optimizer.zero_grad()
        loss_of(model, step).backward()
        torch._foreach_sub_([*moves], [*moves.values()])
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model, optimizer), optimizer.stats()["step"]


def overflowing_at_first():
    model, optimizer = start(KINDS["OneBitAdam"])
    for step in range(14):
        everywhere = torch.nan if step in (0, 2, 4, 6, 8) else 1
        (loss := loss_of(model, step, [11]) * everywhere).backward()
        by_own_gradients(model, optimizer, loss)
    return optimizer.stats()["step"]


def with_own_layer(kind):
    model, optimizer = start(kind, ignored=["3.weight", "3.bias"])
    for step in range(8):
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model, optimizer)


def loaded_alone():
    model, optimizer = start(AdamW)
    for step in range(6):
        if step == 2:
            saved = copy.deepcopy(optimizer.state_dict())
        if step == 4 and dist.get_rank() == 0:
            optimizer.load_state_dict(saved)
        loss_of(model, step).backward()
        optimizer.step()


def uneven(**options):
    model, optimizer = start(KINDS["OneBitAdam"])
    with model.join(**options):
        for step in range(5 + dist.get_rank()):
            loss_of(model, step).backward()
            optimizer.step()


def everything():
    for known in (
        "Unlike in DeepSpeed",
        ".* skipped step",
        "A rank has skipped",
        "Before step 1,",
        "After step",
    ):
        warnings.filterwarnings("ignore", known)
    results = {
        "clipping": [clipping(kind) for kind in (torch.optim.AdamW, AdamW)],
        "own": [with_own_layer(kind) for kind in (torch.optim.AdamW, AdamW)],
        "adversarial": adversarial(),
        "sharpness": sharpness_aware(),
        "overflowing": overflowing_at_first(),
        "loaded alone": error_from(loaded_alone),
    }
    for name in COMPRESSED:
        results[name, "clipping"] = clipping(KINDS[name])
        for skip in (by_norm, by_own_gradients, by_clearing):
            results[name, skip.__name__] = skipping(KINDS[name], skip)
    results["join"] = (
        error_from(uneven),
        error_from(lambda: uneven(throw_on_early_termination=True)),
    )
    return results


@pytest.fixture(scope="module")
def ranks():
    return on_gloo(2, everything)


def test_clipping_and_loss_scaling_give_ddps_figures_in_exact_steps(ranks):
    for (expected, theirs), (weights, figures) in (rank["clipping"] for rank in ranks):
        assert figures == pytest.approx(theirs, rel=1e-4, nan_ok=True)
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", COMPRESSED)
def test_all_ranks_see_the_same_norms_and_scales_in_compressed_steps(ranks, name):
    weights, figures = zip(*(rank[name, "clipping"] for rank in ranks), strict=True)
    assert_identical(weights)
    assert repr(figures[0]) == repr(figures[1])
    assert figures[0][1::2] == [256, 256, 128, 128, 128, 128, 128]


@pytest.mark.parametrize("name", COMPRESSED)
@pytest.mark.parametrize("skip", ["by_norm", "by_own_gradients", "by_clearing"])
def test_a_batch_that_is_bad_on_one_rank_is_skipped_and_the_run_goes_on(ranks, name, skip):
    weights, steps = zip(*(rank[name, skip] for rank in ranks), strict=True)
    assert_identical(weights)
    assert steps == ((17, 17) if name == "ZeroOneAdam" else (16, 16))


def test_gradients_that_all_ranks_throw_away_in_every_step_skip_nothing(ranks):
    weights, stats = zip(*(rank["adversarial"] for rank in ranks), strict=True)
    assert_identical(weights)
    assert [(s["step"], s["skipped_steps"]) for s in stats] == [(16, 0)] * 2


def test_overflows_on_all_ranks_are_not_taken_for_such_a_routine(ranks):
    assert [rank["overflowing"] for rank in ranks] == [8, 8]


def test_weights_that_are_moved_and_moved_back_within_a_step_are_no_conflict(ranks):
    weights, steps = zip(*(rank["sharpness"] for rank in ranks), strict=True)
    torch.testing.assert_close(*weights)
    assert steps == (8, 8)


def test_a_layer_on_the_ignore_list_trains_as_under_ddp(ranks):
    for expected, weights in (rank["own"] for rank in ranks):
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)
    assert not torch.equal(ranks[0]["own"][1], ranks[1]["own"][1])


def test_state_that_only_one_rank_loads_raises_on_all(ranks):
    assert all("did every rank load its state?" in rank["loaded alone"] for rank in ranks)


def test_join_is_refused_at_once_unless_it_ends_the_loop_on_all_ranks(ranks):
    for refused, ended in (rank["join"] for rank in ranks):
        assert "Give all ranks as many batches" in refused
        assert "exhausted" in ended
