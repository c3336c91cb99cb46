"""Adam, AdamW and AdamScale against Paddle, torch and the formula, in float32 and float64."""

import copy
import io
import json

import pytest
import torch
from torch import nn

from compressed_optim import Adam, AdamScale, AdamW, OneBitAdam, OneBitLamb, ZeroOneAdam
from compressed_optim.comm import fusing
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.rules import sparse_gradients
from compressed_optim.warnings import CompressedOptimWarning
from tests.conftest import DATA
from tests.helpers import assert_identical, flat, gradient, parameters

F32, F64 = torch.float32, torch.float64
TOLERANCE = {F32: 2e-6, F64: 1e-13}
SHAPES = [(), (0,), (37,), (5, 3), (2, 3, 2, 2), (1100,)]


def model(*dtypes, seed=0):
    """The types take turns. One tensor is channels-last, and one has gaps."""
    values = [
        p.detach().to(dtypes[n % len(dtypes)]) for n, p in enumerate(parameters(SHAPES, seed))
    ]
    values[2] = values[2].repeat_interleave(2)[::2]
    values[4] = values[4].to(memory_format=torch.channels_last)
    return [nn.Parameter(v) for v in values]


def own_gradient(p, number, step, rank):
    """They shrink, so that amsgrad matters. Some are missing on some ranks, or on all."""
    if (number == 2 and rank) or (number == 3 and step % 2):
        return None
    return gradient(p.shape, number, step, rank).to(p.dtype) * 0.6**step


def train(optimizer, params, steps, ranks, clip=0):
    """On the mean gradient of ``ranks``."""
    for step in steps:
        for number, p in enumerate(params):
            grads = [g for r in ranks if (g := own_gradient(p, number, step, r)) is not None]
            p.grad = sum(grads) / len(ranks) if grads else None
        if clip:
            nn.utils.clip_grad_norm_(params, clip)
        optimizer.step()
    return flat(params).double()


def paddle_gradient(given, like, rank, ranks):
    """Each entry goes to one rank, times the number of ranks."""
    if isinstance(given, dict):
        rows = torch.tensor(given["rows"][rank::ranks], dtype=torch.int64)
        values = torch.tensor(given["values"], dtype=F64).view(-1, 2)[rank::ranks] * ranks
        return torch.sparse_coo_tensor(rows[None], values, like.shape, check_invariants=True)
    mine = torch.arange(len(given)) % ranks == rank
    return torch.tensor(given, dtype=F64) * mine * ranks


@pytest.mark.parametrize("ranks", [1, 3])
def test_every_case_of_paddle(ranks):
    path = DATA / "paddle.json"

    def run(transport, name, case):
        p, hyper = nn.Parameter(torch.tensor(case["initial"], dtype=F64)), dict(case["hyper"])
        hyper["betas"] = hyper.pop("beta1"), hyper.pop("beta2")
        optimizer = (AdamW if name == "adamw" else Adam)([p], **hyper, process_group=transport)
        for given, expected in zip(case["gradients"], case["expected"], strict=True):
            p.grad = paddle_gradient(given, p, transport.rank, ranks)
            optimizer.step()
            error = (p - torch.tensor(expected, dtype=F64)).abs().max()
            assert error < 1e-11, name  # the file has 12 digits
        return p.detach()

    cases = json.loads(path.read_text())["optimizers"]
    assert_identical(simulate(ranks, lambda t: flat([run(t, *case) for case in cases.items()])))


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("clip", [0, 3.0])
@pytest.mark.parametrize("dtypes", [(F32,), (F64,), (F32, F64)], ids=str)
@pytest.mark.parametrize("kind", [Adam, AdamW])
def test_steps_equal_those_of_torch(monkeypatch, kind, dtypes, clip, ranks):
    monkeypatch.setattr(fusing, "FUSED_BYTES", 100)  # several buckets

    def build(kind, params, **options):
        groups = [{"params": params[:3]}, {"params": params[3:], "amsgrad": True, "eps": 1e-2}]
        return kind(groups, 0.01, betas=(0.9, 0.7), weight_decay=0.3, **options)

    def ours(transport):
        params = model(*dtypes, seed=transport.rank)
        optimizer = build(kind, params, max_grad_norm=clip, process_group=transport)
        final = train(optimizer, params, range(8), [transport.rank])
        assert torch.equal(params[5].grad, own_gradient(params[5], 5, 7, transport.rank))
        assert optimizer.state[params[5]]["max_exp_avg_sq"].dtype is params[5].dtype
        return final

    assert_identical(finals := simulate(ranks, ours))
    params = model(*dtypes)
    theirs = build(getattr(torch.optim, kind.__name__), params)
    expected = train(theirs, params, range(8), range(ranks), clip)
    torch.testing.assert_close(finals[0], expected, atol=TOLERANCE[dtypes[0]], rtol=0)


def test_l2_decay_survives_extreme_clipping():
    p = nn.Parameter(torch.tensor([50.0, -50.0]))
    p.grad = torch.tensor([-1e18, 1e18])
    Adam([p], 0.5, weight_decay=1.0, max_grad_norm=1e-3).step()
    assert p.tolist() == pytest.approx([49.5, -49.5])


@pytest.mark.parametrize("dtype", [F32, F64])
def test_adam_scale_follows_its_formula_in_each_group(dtype):
    params = [nn.Parameter(p.detach().to(dtype)) for p in parameters([(9,), (9,)])]
    p, m, v = flat(params).double(), 0, 0
    groups = [{"params": params[:1]}, {"params": params[1:], "new_param_scale": 1}]
    optimizer = AdamScale(groups, 0.01, betas=(0.8, 0.9), eps=0.05, weight_decay=0.2)
    for t in range(1, 13):  # the boost falls below 5 at the fifth step
        g = gradient(18, 0, t, 0).to(dtype)
        params[0].grad, params[1].grad = g.chunk(2)
        optimizer.step()
        g = g + 0.2 * p
        m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g * g
        boost = torch.tensor([min(1 / (1 - 0.9 ** (t / 2)), 5)] * 9 + [1] * 9, dtype=F64)
        p = p - boost * 0.01 * (1 - 0.9**t) ** 0.5 / (1 - 0.8**t) * m / (v.sqrt() + 0.05)
        torch.testing.assert_close(flat(params).double(), p, atol=TOLERANCE[dtype], rtol=0)


def test_adam_scale_goes_downhill_from_the_first_step():
    p = nn.Parameter(torch.tensor([1.0]))
    optimizer, history = AdamScale([p]), [1.0]
    for _ in range(40):
        p.grad = 2 * p.detach()
        optimizer.step()
        history.append(p.item())
    assert history[1] == pytest.approx(1 - 5e-3)
    assert (torch.tensor(history).diff() < 0).all()


@pytest.mark.parametrize(("number", "bad"), [(5, torch.nan), (5, 1e200), (4, torch.inf)])
def test_a_gradient_of_either_type_that_is_not_finite_stops_both(number, bad):
    def run(transport):
        params = model(F32, F64)
        optimizer, before = Adam(params, process_group=transport), flat(params)
        for p in params:
            p.grad = torch.full_like(p, transport.rank + 1)
        params[number].grad[transport.rank :][:1] = bad if transport.rank else 1
        optimizer.step()
        assert torch.equal(flat(params), before)
        assert not any(optimizer.state.values())
        return optimizer.stats()["skipped_steps"], optimizer.stats()["step"]

    with pytest.warns(CompressedOptimWarning, match=f"skipped step 1.*parameter {number} of"):
        assert simulate(2, run) == [(1, 0)] * 2


@pytest.mark.parametrize("size", [1e-60, 1e60])
def test_float64_gradients_may_lie_outside_the_range_of_float32(size):
    def run(transport):
        p = nn.Parameter(torch.zeros(3, dtype=F64))
        p.grad = torch.full_like(p, size * (transport.rank + 1))
        Adam([p], 0.5, eps=1e-100, process_group=transport).step()
        return p.tolist()

    assert simulate(2, run)[1] == pytest.approx([-0.5] * 3)


def test_replicas_whose_torch_rounds_differently_stay_identical(monkeypatch):
    fused, builds = torch._fused_adam_, iter(range(100))

    def rounding_differently(params, *arguments, **options):
        fused(params, *arguments, **options)
        torch._foreach_mul_(params, 1 + next(builds) * 2**-52)

    monkeypatch.setattr(torch, "_fused_adam_", rounding_differently)
    monkeypatch.setattr(sparse_gradients, "torch_build", lambda _: next(builds))

    def run(transport):
        params = model(F64)
        return train(Adam(params, process_group=transport), params, range(2), [transport.rank])

    assert_identical(simulate(2, run))


@pytest.mark.parametrize("kind", [OneBitAdam, OneBitLamb, ZeroOneAdam])
def test_compressed_optimizers_point_float64_to_the_exact_ones(kind):
    with pytest.raises(TypeError, match=r"float64.*AdamScale also take float64"):
        kind(model(F64))


@pytest.mark.parametrize(("before", "after"), [(F32, F64), (F64, F32)])
def test_a_cast_after_construction_is_named(before, after):
    layer = nn.Linear(2, 2, dtype=before)
    optimizer = Adam(layer.named_parameters())
    layer.to(after)(torch.ones(2, dtype=after)).sum().backward()
    with pytest.raises(TypeError, match=f"weight of group 0 is {after}.*before"):
        optimizer.step()


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        (Adam, {"amsgrad": "yes"}),
        (AdamW, {"lazy_mode": 2}),
        (AdamScale, {"new_param_scale": 0}),
        (Adam, {"new_param_scale": 2}),
        (Adam, {"communication_dtype": torch.float16}),
        (OneBitAdam, {"lazy_mode": True}),
    ],
)
def test_a_bad_option_of_a_group_is_named(kind, option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))}"):
        kind([{"params": parameters(), **option}])


@pytest.mark.parametrize("option", ["amsgrad", "lazy_mode", "new_param_scale"])
def test_ranks_that_come_to_differ_in_a_new_option_all_raise(option):
    def run(transport):
        params = model(F32, F64)
        optimizer = AdamScale(params, process_group=transport)
        if transport.rank:
            optimizer.param_groups[0][option] = True
        with pytest.raises(ValueError, match=f"{option} of group 0"):
            train(optimizer, params, [0], [transport.rank])

    simulate(2, run)


def resumed(optimizer, params, kind, **options):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    optimizer = kind(params := copy.deepcopy(params), **options)
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return optimizer, params


@pytest.mark.parametrize("kind", [Adam, AdamW, AdamScale])
def test_a_resumed_run_is_bit_identical(kind):
    params = model(F32, F64)
    train(first := kind(params, betas=(0.9, 0.5), amsgrad=True), params, range(4), [0])
    runs = resumed(first, params, kind, amsgrad=True), (first, params)
    assert_identical([train(*run, range(4, 8), [0]) for run in runs])


@pytest.mark.parametrize("before", [False, True])
def test_amsgrad_can_be_switched_across_a_load(before):
    params = model(F32, F64)
    train(first := Adam(params, betas=(0.9, 0.5), amsgrad=before), params, range(4), [0])
    with pytest.warns(CompressedOptimWarning, match=f"saved with amsgrad={before}"):
        second, copies = resumed(first, params, Adam, amsgrad=not before)
    variances = [first.state[p]["exp_avg_sq"].clone() for p in params[4:]]
    first.param_groups[0]["amsgrad"] = not before
    assert_identical([train(*run, [4], [0]) for run in ((first, params), (second, copies))])
    for p, variance in zip(copies[4:], variances, strict=True):
        state = second.state[p]
        if before:
            assert "max_exp_avg_sq" not in state
        else:
            assert torch.equal(state["max_exp_avg_sq"], variance.maximum(state["exp_avg_sq"]))
