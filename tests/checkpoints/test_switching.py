"""Arriving from torch's or DeepSpeed's optimizers, and leaving for torch's."""

import copy
import io

import pytest
import torch

import compressed_optim
from compressed_optim import Adam, AdamW, OneBitAdam, OneBitLamb
from compressed_optim.warnings import CompressedOptimWarning
from tests.checkpoints import record_deepspeed as recorded
from tests.checkpoints.runs import (
    IN_WINDOW,
    SHAPES,
    UNLIKE_DEEPSPEED,
    Job,
    assert_alike,
    assert_same,
    on,
)
from tests.helpers import assert_identical, flat, gradient, parameters, take_steps

pytestmark = pytest.mark.filterwarnings(f"ignore:{UNLIKE_DEEPSPEED}")
RECORDS = torch.load(recorded.FILE, weights_only=True)


def step_on_the_mean(optimizer, params, steps, ranks):
    for step in steps:
        for number, p in enumerate(params):
            p.grad = sum(gradient(p.shape, number, step, r) for r in range(ranks)) / ranks
        optimizer.step()
    return flat(params)


def from_torch(ranks, steps=30, kind=torch.optim.AdamW, **options):
    """What torch saved after so many steps, and how far ten more took it."""
    params = parameters(SHAPES)
    optimizer = kind(params, 0.02, betas=(0.9, 0.99), **{"weight_decay": 0.1} | options)
    start = step_on_the_mean(optimizer, params, range(steps), ranks)
    saved = copy.deepcopy({"params": params, "optimizer": optimizer.state_dict()})
    return saved, step_on_the_mean(optimizer, params, range(steps, steps + 10), ranks) - start


def arrive(saved, make, transport=None, **options):
    params = [torch.nn.Parameter(p.detach().clone()) for p in saved["params"]]
    optimizer = make(params, process_group=transport, **options)
    untouched = copy.deepcopy(saved["optimizer"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_same(saved["optimizer"], untouched)
    return params, optimizer


@pytest.mark.parametrize(
    ("theirs", "ours", "options"),
    [(torch.optim.AdamW, AdamW, {"amsgrad": True}), (torch.optim.Adam, Adam, {})],
)
def test_an_exact_optimizer_takes_the_steps_that_torch_would_have(theirs, ours, options):
    saved, expected = from_torch(1, kind=theirs, **options)
    params, optimizer = arrive(saved, ours, **options)
    move = take_steps(optimizer, params, range(30, 40), 0)[-1] - flat(saved["params"])
    torch.testing.assert_close(move, expected)


@pytest.mark.parametrize("hosts", ["aaaa", "aabb"])
def test_a_run_from_torch_compresses_at_once_with_the_right_noise_ratio(hosts):
    saved, expected = from_torch(4)
    replicas = 4 if hosts == "aaaa" else 2

    def work(transport):
        params, optimizer = arrive(saved, OneBitAdam, transport, freeze_step=30)
        take_steps(optimizer, params, [30], transport.rank)
        assert optimizer.stats()["phase"] == "compressed"
        # A replica's gradient is a common part, and noise of the same power from each of its ranks.
        ratio = (1 + replicas / 4) / (1 + 1 / 4)
        assert optimizer.rule.own_to_mean() == pytest.approx(ratio, rel=0.1)
        state = optimizer.state[params[1]]
        assert state["variance_sum"] == pytest.approx(state["exp_avg_sq"].sum().item(), rel=0.01)
        return take_steps(optimizer, params, range(31, 40), transport.rank)[-1]

    finals = on(hosts, work)
    assert_identical(finals)
    assert_alike(finals[0] - flat(saved["params"]), expected)


def test_lamb_starts_from_the_norm_of_the_update_that_it_is_given():
    saved, _ = from_torch(2, weight_decay=0)

    def ratios(transport, freeze_step):
        params, optimizer = arrive(saved, OneBitLamb, transport, freeze_step=freeze_step)
        take_steps(optimizer, params, [30], transport.rank)
        return optimizer.get_lamb_coeffs()[1]

    exact, compressed = (on("aa", lambda t, n=n: ratios(t, n))[0] for n in (99, 30))
    assert compressed == pytest.approx(exact, rel=0.03)


def test_another_kind_of_decay_gets_a_warning():
    with pytest.warns(
        CompressedOptimWarning, match="was added to the gradient, and is now decoupled"
    ):
        arrive(from_torch(1, 1, torch.optim.Adam)[0], OneBitAdam)


@pytest.mark.parametrize(
    ("source", "options", "problem"),
    [
        (lambda: from_torch(1, 1, torch.optim.NAdam)[0], {}, "not the state_dict"),
        (lambda: from_torch(1, 1)[0], {"rule": "deepspeed"}, "rule='live'"),
        (lambda: RECORDS[0]["OneBitLamb", 27], {"rule": "deepspeed"}, "DeepSpeed's OneBitLamb"),
        (lambda: RECORDS[0]["OneBitAdam", 27] | {"params": parameters([7, 7])}, {}, "has shape"),
    ],
)
def test_state_that_cannot_be_continued_is_refused(source, options, problem):
    with pytest.raises(ValueError, match=problem):
        arrive(source(), OneBitAdam, **options)


def from_deepspeed(name, stop, **options):
    """Each rank loads its own state, and rank 0's weights. Returns each rank's moves."""

    def work(transport):
        saved = RECORDS[transport.rank][name, stop]
        params, optimizer = arrive(saved, getattr(compressed_optim, name), transport, **options)
        assert optimizer.stats()["step"] == stop
        start = flat(params)
        moves = take_steps(optimizer, params, range(stop, stop + recorded.FURTHER), transport.rank)
        optimizer.synchronize()
        assert optimizer.stats()["repairs"] == 0
        return moves - start, flat(params), optimizer.stats()["phase"]

    moves, finals, phases = zip(*on("aa", work), strict=True)
    assert_identical(finals)
    return moves[0], phases[0]


@pytest.mark.parametrize(("name", "stop"), [case for case in recorded.CASES if case[1] != 29])
def test_the_published_rule_takes_the_steps_that_deepspeed_went_on_to_take(name, stop):
    moves, _ = from_deepspeed(name, stop, rule="deepspeed", **recorded.OPTIONS[name])
    torch.testing.assert_close(moves, RECORDS[0][name, stop]["moves"], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("name", "stop"), [case for case in recorded.CASES if case[1] != 29])
def test_the_live_rule_goes_on_in_deepspeeds_direction_with_no_warm_up(name, stop):
    moves, phase = from_deepspeed(name, stop, freeze_step=12)
    assert phase == "compressed"
    expected = RECORDS[0][name, stop]["moves"]
    assert torch.cosine_similarity(moves[-1], expected[-1], dim=0) > 0.78
    # So early in a run, DeepSpeed's uncorrected steps can be several times as long as Adam's.
    assert (moves.norm(dim=1) < 1.1 * expected.norm(dim=1)).all()


@pytest.mark.parametrize(("name", "stop"), [case for case in recorded.CASES if case[1] != 29])
def test_a_live_variance_is_adams_and_a_frozen_one_keeps_the_length_of_the_step(name, stop):
    saved = RECORDS[0][name, stop]
    params, optimizer = arrive(saved, getattr(compressed_optim, name))
    ours, theirs = optimizer.state[params[0]], saved["optimizer"]["state"][0]
    assert ours["step"] == stop
    frozen = stop > 20 or name == "ZeroOneAdam"
    if frozen:
        limit = 8 * theirs["exp_avg_sq"].sqrt()
        theirs = theirs | {"exp_avg": theirs["exp_avg"].clamp(-limit, limit)}
    for key, beta in (("exp_avg", 0.9), ("exp_avg_sq", 0.999)):
        corrected = ours[key] / (1 - beta**stop) if frozen else ours[key]
        torch.testing.assert_close(corrected, theirs[key])


@pytest.mark.parametrize(
    "options", [{"freeze_step": 12}, {"rule": "deepspeed", **recorded.OPTIONS["ZeroOneAdam"]}]
)
def test_deepspeeds_state_from_between_exchanges_cannot_part_replicas(options):
    with pytest.warns(CompressedOptimWarning, match="between two exchanges"):
        from_deepspeed("ZeroOneAdam", 29, **options)


@pytest.mark.parametrize("rule", ["live", "deepspeed"])
@pytest.mark.parametrize("name", ["OneBitAdam", "OneBitLamb"])
def test_the_state_of_deepspeeds_fp16_wrappers_loads_with_its_masters(name, rule):
    saved = RECORDS[0][name, "fp16"]
    theirs, make = saved["optimizer"], getattr(compressed_optim, name)
    _, optimizer = arrive(saved, make, rule=rule)
    ours = optimizer.state_dict()["state"].values()
    assert optimizer.stats()["step"] == 5
    for key in ("exp_avg", "exp_avg_sq"):
        expected = flat([state[key] for state in theirs["optimizer_state_dict"]["state"].values()])
        assert_same(flat([state[key] for state in ours]), expected)
    masters = theirs.get("fp32_groups_flat") or theirs["fp32_groups"][0]
    assert_same(flat([state["master"] for state in ours]), flat(masters))
    with pytest.raises(ValueError, match="64 trainable elements, which do not fit the 14"):
        arrive(saved | {"params": parameters([7, 7])}, make, rule=rule)


def test_noise_in_a_momentum_with_no_variance_moves_nothing():
    saved = copy.deepcopy(RECORDS[0]["OneBitAdam", 27])
    saved["optimizer"]["state"][1]["exp_avg_sq"][:4] = 0
    params, optimizer = arrive(saved, OneBitAdam)
    params[1].grad = torch.zeros(16)
    optimizer.step()
    torch.testing.assert_close(params[1][:4], saved["params"][1][:4] * (1 - 0.01 * 0.1))


@pytest.mark.parametrize(
    ("kind", "hosts", "stop", "cosine", "length"),
    [
        ("exact", "aa", 8, 0.9999, 1e-4),
        ("adam", "aabb", 2, 0.9999, 1e-4),
        ("adam", "aa", 20, 0.85, 0.1),
        ("adam", "aabb", 20, 0.85, 0.1),
        ("local", "aa", IN_WINDOW, 0.85, 0.25),
    ],
)
def test_torch_goes_on_from_an_export_that_leaves_the_run_alone(kind, hosts, stop, cosine, length):
    end = stop + (1 if stop < 3 else 6)

    def work(transport):
        job, twin = (Job(transport, kind).train(stop) for _ in range(2))
        for each in (job, twin):
            each.optimizer.synchronize()
        file, weights = io.BytesIO(), copy.deepcopy(job.params)
        torch.save(exported := job.optimizer.to_adamw_state_dict(), file)
        assert_same(job.train(end).snapshot(), twin.train(end).snapshot())
        file.seek(0)
        assert_same(exported, torch.load(file, weights_only=True))
        job.optimizer.synchronize()
        return exported, weights, job.weights()

    first, *others = on(hosts, work)
    assert_same(others[-1], first)
    exported, params, expected = first
    start = flat(params)
    optimizer = torch.optim.AdamW([{"params": params[:2]}, {"params": params[2:]}], lr=9.0)
    optimizer.load_state_dict(exported)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    for step in range(stop, end):
        step_on_the_mean(optimizer, params, [step], len(hosts))
        scheduler.step()
    assert_alike(flat(params) - start, expected - start, cosine, length)


@pytest.mark.parametrize("stop", [12, 27])
def test_the_published_rule_exports_what_the_live_one_would_import(stop):
    saved = RECORDS[0]["OneBitAdam", stop]
    published, live = (
        arrive(saved, OneBitAdam, rule=rule)[1].to_adamw_state_dict()
        for rule in ("deepspeed", "live")
    )
    torch.testing.assert_close(published["state"], live["state"])


def test_an_export_says_what_adamw_lacks():
    with pytest.warns(CompressedOptimWarning, match="AdamW has no trust ratio"):
        Job(kind="lamb").train(1).optimizer.to_adamw_state_dict()


def test_adamws_state_loads_from_inside_deepspeeds_fp16_wrapper():
    master = torch.nn.Parameter(torch.linspace(1, 2, 6))
    adamw = torch.optim.AdamW([master])
    master.grad = torch.arange(6.0)
    adamw.step()
    weight = torch.nn.Parameter(master.detach().bfloat16().view(2, 3))
    ours = compressed_optim.AdamW([weight])
    ours.load_state_dict({"optimizer_state_dict": adamw.state_dict(), "fp32_groups_flat": [master]})
    assert torch.equal(ours.state[weight]["exp_avg"].view(-1), adamw.state[master]["exp_avg"])
    assert torch.equal(ours.state_dict()["state"][0]["master"].view(-1), master)
