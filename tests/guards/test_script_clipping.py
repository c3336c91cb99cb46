"""torch's own clipping functions and loss scaler, called by a script that was written for DDP."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm

from compressed_optim import AdamW, OneBitAdam, OneBitLamb, ZeroOneAdam
from compressed_optim.comm.transports.threads import simulate
from tests.helpers import assert_identical, flat, gradient, parameters, set_gradients
from tests.kinds import KINDS, every_kind

SHAPES = [(300,)] * 12
pytestmark = pytest.mark.filterwarnings("ignore:Unlike in DeepSpeed", "ignore:.* are sent in full")


def mean_gradients(step, ranks, shapes=SHAPES):
    grads = ([gradient(s, n, step, r) for r in range(ranks)] for n, s in enumerate(shapes))
    return [torch.stack(each).mean(dim=0) for each in grads]


def by_hand(params, limit):
    norm = sum(p.grad.data.norm() ** 2 for p in params) ** 0.5
    for p in params if norm > limit else ():
        p.grad.data.mul_(limit / norm)


def in_two_calls(params, limit):
    norm = get_total_norm([p.grad.detach() for p in params]).clone()
    clip_grads_with_norm_(params, limit, norm)
    return norm


@pytest.mark.parametrize("clip", [clip_grad_norm_, clip_grad_value_, in_two_calls, by_hand])
@pytest.mark.parametrize("kind", [OneBitAdam, OneBitLamb, AdamW])
def test_one_weight_finds_the_mean_of_the_ranks_targets(kind, clip):
    def work(transport):
        weight = nn.Parameter(torch.ones(1))
        warm = {} if kind is AdamW else {"freeze_step": 10}
        optimizer = kind([weight], 0.05, weight_decay=0, process_group=transport, **warm)
        for step in range(120):
            optimizer.param_groups[0]["lr"] = 0.3 * (1 - step / 120)
            (weight - [10, -2][transport.rank]).square().backward()
            clip([weight], 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return weight.item()

    assert simulate(2, work) == pytest.approx([4, 4], abs=0.1)


@every_kind
@pytest.mark.parametrize("hosts", ["abc", "aabb"])
def test_the_norm_is_the_mean_gradients_and_the_same_on_all_ranks(kind, hosts):
    def work(transport):
        params, seen = parameters(SHAPES), []
        optimizer = kind(params, process_group=transport)
        for step in range(13):
            set_gradients(params, step, transport.rank)
            norm = clip_grad_norm_(params, 1.0).item()
            optimizer.step()
            assert optimizer.stats()["grad_norm"] == pytest.approx(norm)
            seen.append((optimizer.stats()["phase"], norm))
        return seen

    for step, ranks in enumerate(zip(*simulate(len(hosts), work, hosts=hosts), strict=True)):
        (phase, norm), true = ranks[0], flat(mean_gradients(step, len(hosts))).norm().item()
        assert norm == pytest.approx(true, rel=1e-5 if phase in ("exact", "warmup") else 0.3)
        assert len(set(ranks)) == 1 or phase == "local"


@every_kind
def test_it_trains_as_max_grad_norm_does_and_sends_no_gradient_twice(kind):
    def work(transport, in_script):
        params = parameters([(2**14,)] * 3)
        optimizer = kind(params, max_grad_norm=0 if in_script else 1, process_group=transport)
        for step in range(3 if "freeze_step" in getattr(kind, "keywords", {}) else 2):
            set_gradients(params, step, transport.rank)
            if in_script:
                clip_grad_norm_(params, 1)
            optimizer.step()
        return flat(params), optimizer.stats()["bytes_sent"]

    (ours, sent), (expected, least) = (simulate(2, lambda t, s=s: work(t, s))[0] for s in (1, 0))
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-5)
    assert sent < 1.02 * least


@given(
    chosen=st.sets(st.integers(0, 3), min_size=1),
    order=st.sampled_from([2, 2, 1, math.inf, None]),
    limit=st.floats(0.1, 30),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    edited=st.booleans(),
)
def test_exact_steps_equal_torchs_on_the_mean_gradient(chosen, order, limit, dtype, edited):
    shapes = [(40,), (3, 5), (), (2000,)]

    def train(build, gradients):
        params = [nn.Parameter(p.detach().to(dtype)) for p in parameters(shapes)]
        optimizer, norms = build(params), []
        for step in range(3):
            for p, grad in zip(params, gradients(step), strict=True):
                p.grad = grad.to(dtype)
            some = (params[number] for number in sorted(chosen))
            if order is None:
                clip_grad_value_(some, limit / 10)
            else:
                norms.append(clip_grad_norm_(some, limit, order).item())
            if edited:
                params[0].grad.data.add_(0.5)
            optimizer.step()
        return flat(params), norms

    def work(transport):
        def own(step):
            return [gradient(s, n, step, transport.rank) for n, s in enumerate(shapes)]

        return train(lambda params: AdamW(params, eps=0.1, process_group=transport), own)

    expected = train(
        lambda p: torch.optim.AdamW(p, eps=0.1), lambda s: mean_gradients(s, 3, shapes)
    )
    for weights, norms in simulate(3, work):
        torch.testing.assert_close(weights, expected[0], rtol=0, atol=1e-6)
        assert norms == pytest.approx(expected[1], rel=1e-4)


@every_kind
@pytest.mark.parametrize("clear", ["optimizer", "model", "in place"])
@pytest.mark.filterwarnings("ignore:Rank 1 skipped", "ignore:A rank has skipped a step alone")
def test_a_script_that_skips_by_the_norm_keeps_its_ranks_in_step(kind, clear):
    def work(transport):
        params = nn.ParameterList(parameters(SHAPES[:3]))
        optimizer = kind(params, process_group=transport)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for step in range(22):
            loss = sum(p @ gradient(300, n, step, transport.rank) for n, p in enumerate(params))
            broken = transport.rank == 1 and step in (1, 4, 11, 13, 14, 16, 21)
            (loss * (torch.nan if broken else 1)).backward()
            if clip_grad_norm_(params, 1.0).isfinite():
                optimizer.step()
                scheduler.step()
            (optimizer if clear == "optimizer" else params).zero_grad(clear != "in place")
        optimizer.synchronize()
        return flat(params), optimizer.stats()["step"]

    finals, steps = zip(*simulate(3, work, timeout=10), strict=True)
    assert_identical(finals)
    assert 15 <= steps[0] == steps[1] == steps[2] <= 20


@every_kind
@pytest.mark.parametrize("loggers", [{0}, {0, 1}])
def test_logging_the_norm_changes_nothing_and_waits_for_no_rank_that_does_not(kind, loggers):
    def work(transport, loggers):
        params, norms = parameters(SHAPES), []
        optimizer = kind(params, process_group=transport)
        for step in range(12):
            set_gradients(params, step, transport.rank)
            for call in (lambda: transport.all_reduce(torch.ones(1)).wait(), optimizer.step, int):
                if transport.rank in loggers:
                    norms.append(get_total_norm([p.grad for p in params]).item())
                    true = flat(mean_gradients(step, 2)).norm().item()
                    assert norms[-1] == pytest.approx(true, rel=0.3)
                call()
            optimizer.zero_grad()
        optimizer.synchronize()
        return flat(params), norms[3:18]

    finals, norms = zip(*simulate(2, lambda t: work(t, loggers), 10), strict=True)
    assert_identical([*finals, simulate(2, lambda t: work(t, ()))[0][0]])
    assert norms[1] in ([], norms[0])


@pytest.mark.parametrize(("freeze_step", "error"), [(5, 1e-5), (None, 0.1)])
def test_clipping_in_two_calls_has_the_mean_gradients_norm_from_the_first_step(freeze_step, error):
    def work(transport):
        params = parameters(SHAPES)
        optimizer = OneBitAdam(params, freeze_step=freeze_step, process_group=transport)
        set_gradients(params, 0, transport.rank)
        norm = in_two_calls(params, 1.0).item()
        optimizer.step()
        return norm

    assert simulate(2, work) == pytest.approx([flat(mean_gradients(0, 2)).norm().item()] * 2, error)


def test_clipping_tensor_by_tensor_asks_the_other_ranks_once():
    def work(transport, parts):
        params = parameters(SHAPES)
        optimizer = OneBitAdam(params, freeze_step=0, process_group=transport)
        set_gradients(params, 0, transport.rank)
        norms = torch.stack([clip_grad_norm_(part, 1.0) for part in parts(params)])
        optimizer.step()
        return norms.norm().item(), transport.collectives

    apart, whole = (simulate(2, lambda t, f=f: work(t, f))[0] for f in (list, lambda p: [p]))
    assert apart == pytest.approx(whole)


def test_a_gradient_that_is_replaced_between_two_norms_is_not_taken_for_a_skip():
    def work(transport):
        params = parameters(SHAPES)
        optimizer = KINDS["ZeroOneAdam"](params, process_group=transport)
        for step in range(12):
            set_gradients(params, step, transport.rank)
            first = clip_grad_norm_(params, math.inf)
            for p in params:
                p.grad = p.grad / 2
            assert clip_grad_norm_(params, 1.0).item() == pytest.approx(first.item() / 2)
            optimizer.step()
        return optimizer.stats()["step"], optimizer.stats()["skipped_steps"]

    assert simulate(2, work) == [(12, 0)] * 2


def test_another_optimizers_parameters_stay_identical_through_local_steps():
    def work(transport):
        ours, theirs = params = parameters([(300,), (300,)])
        optimizers = (
            KINDS["ZeroOneAdam"]([ours], process_group=transport),
            torch.optim.SGD([theirs]),
        )
        for step in range(12):
            ours.grad, theirs.grad = gradient(300, 0, step, transport.rank), torch.ones(300)
            clip_grad_norm_(params, 1.0)
            for optimizer in optimizers:
                optimizer.step()
        return theirs.detach()

    assert_identical(simulate(2, work))


def test_a_clamp_by_hand_clamps_the_mean_from_its_second_step():
    def work(transport):
        params = parameters([(300,), (7,)])
        optimizer = AdamW(params, process_group=transport)
        for step in range(3):
            optimizer.zero_grad()
            sum(
                p @ gradient(len(p), n, step, transport.rank) for n, p in enumerate(params)
            ).backward()
            params[0].grad.data.clamp_(-1, 1)
            optimizer.step()
        return params[0].grad

    for grad in simulate(3, work):
        torch.testing.assert_close(grad, mean_gradients(2, 3)[0].clamp(-1, 1))


@pytest.mark.parametrize("kind", ["OneBitAdam", "OneBitLamb", "ZeroOneAdam"])
@pytest.mark.parametrize("style", ["plain", "clipping", "skipping"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.filterwarnings("ignore:Rank 1 skipped", "ignore:A rank has skipped a step alone")
def test_torchs_scaler_sees_any_ranks_overflow(kind, style, dtype):
    def work(transport):
        params = [nn.Parameter(p.detach().to(dtype)) for p in parameters([(300,)] * 4)]
        optimizer = KINDS[kind](params, process_group=transport)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        scaler, scales = torch.amp.GradScaler("cpu", init_scale=64.0), []
        for step in range(18):
            broken = transport.rank == 1 and step in (1, 4, 11)
            loss = sum(p.float() @ gradient(300, 0, step, transport.rank) for p in params)
            scaler.scale(loss * (torch.inf if broken else 1)).backward()
            norm, before = torch.ones(()), scaler.get_scale()
            if style != "plain":
                scaler.unscale_(optimizer)
                norm = clip_grad_norm_(params, 1.0)
                assert 20 < norm < 70 or step in (1, 4, 11)
            if norm.isfinite() or style != "skipping":
                scaler.step(optimizer)
            scaler.update()
            if scaler.get_scale() >= before:
                scheduler.step()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())
        optimizer.synchronize()
        return flat(params).float(), scales

    finals, scales = zip(*simulate(2, work, timeout=10), strict=True)
    assert_identical(finals)
    assert scales[0][:6] == scales[1][:6] == [64, 32, 32, 32, 16, 16]
    assert scales[0][-1] == scales[1][-1] == 8


@pytest.mark.parametrize("limit", [1, 45, 1000])
def test_clipping_by_hand_clips_the_mean_whichever_ranks_it_touches(limit):
    """The ranks' own norms are about 25, 50 and 75."""

    def train(optimizer, params, ranks):
        for step in range(20):
            for rank in ranks:
                (params[0] @ gradient(300, 0, step, rank) * (rank + 1) / len(ranks)).backward()
            by_hand(params, limit)
            optimizer.step()
            optimizer.zero_grad()
        return params[0].detach()

    def work(transport):
        params = parameters([(300,)])
        return train(AdamW(params, eps=1, process_group=transport), params, [transport.rank])

    params = parameters([(300,)])
    expected = train(torch.optim.AdamW(params, eps=1), params, range(3))
    torch.testing.assert_close(simulate(3, work)[0], expected, rtol=0, atol=2e-6)


def test_other_tensors_and_other_optimizers_get_torchs_own_result():
    def work(transport):
        ours, theirs = parameters([(4,), (9,)])
        optimizer = ZeroOneAdam([ours], process_group=transport)
        ours.grad, theirs.grad = torch.full((4,), 4.0 * transport.rank), torch.ones(9)
        assert get_total_norm([ours]) == pytest.approx(ours.detach().norm())
        assert clip_grad_norm_(theirs, 10) == 3
        assert clip_grad_norm_([ours, theirs], 1) == pytest.approx(5)
        assert theirs.grad.tolist() == pytest.approx([0.2] * 9)
        ours.grad[0] = torch.inf if transport.rank else 0
        with pytest.raises(RuntimeError, match="non-finite"):
            clip_grad_norm_([ours], 1, error_if_nonfinite=True)
        return optimizer.stats()["step"]

    assert simulate(2, work) == [0, 0]
