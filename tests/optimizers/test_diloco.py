"""OneBitDiLoCo and a script's habits."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

from compressed_optim import AdamW, Muon, OneBitDiLoCo, load_checkpoint, save_checkpoint
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.warnings import CompressedOptimWarning
from tests.helpers import assert_identical, flat, parameters, set_gradients, take_steps

SHAPES = [(40, 520), (3000,)]
ADAMW = partial(torch.optim.AdamW, lr=0.01)
either_way = pytest.mark.parametrize("overlap", [False, True], ids=["waiting", "overlap"])


def start(transport, inner=ADAMW, **options):
    params = parameters(SHAPES)
    return OneBitDiLoCo(inner(params), process_group=transport, **options), params


def test_it_shares_the_groups_and_the_state_also_after_a_load():
    inner = ADAMW(params := parameters(SHAPES))
    take_steps(inner, params, 1, 0)
    optimizer = OneBitDiLoCo(inner)
    optimizer.add_param_group({"params": parameters([(2,)]), "lr": 0.5})
    optimizer.load_state_dict(optimizer.state_dict())
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert optimizer.param_groups is inner.param_groups
    assert optimizer.state is inner.state
    assert [group["lr"] for group in inner.param_groups] == [0.01, 0.5]
    assert optimizer.state[params[0]]["step"] == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [ADAMW, partial(Muon, lr=0.01)], ids=["AdamW", "Muon"])
def test_a_scheduler_works_alike_on_the_wrapper_and_on_what_it_wraps(kind):
    def work(transport, outside):
        inner = kind(params := parameters(SHAPES))
        optimizer = OneBitDiLoCo(inner, process_group=transport)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer if outside else inner, 0.1, 12)
        for step in range(11):
            take_steps(optimizer, params, [step], transport.rank)
            schedule.step()
            optimizer.load_state_dict(optimizer.state_dict())
        return optimizer.param_groups[0]["lr"], flat(params)

    (lr, first), (_, second) = (simulate(2, partial(work, outside=o))[1] for o in (True, False))
    assert lr < 0.001
    assert torch.equal(first, second)


@pytest.mark.parametrize("hosts", [None, "aabb"])
def test_clipping_and_loss_scaling_change_only_what_they_are_meant_to(hosts):
    def work(transport, how):
        limit = 2.0 * (how == "option")
        optimizer, params = start(transport, partial(torch.optim.SGD, lr=1), max_grad_norm=limit)
        scaler = torch.amp.GradScaler("cpu", 1024.0, enabled=how != "option")
        for step in range(3):
            set_gradients(params, step, transport.rank)
            for p in params:
                p.grad = scaler.scale(p.grad)
            if how == "script":
                scaler.unscale_(optimizer)
                clip_grad_norm_(params, 2.0)
            scaler.step(optimizer, **{"max_grad_norm": 2.0} if how == "step" else {})
            scaler.update()
        return flat(params) - flat(parameters(SHAPES))

    first, *others = (
        simulate(4, partial(work, how=how), hosts=hosts)[3] for how in ("option", "script", "step")
    )
    assert 4 < first.norm() < 6
    for other in others:
        torch.testing.assert_close(other, first)


@either_way
def test_a_rank_overflows_alone_and_all_take_the_lowest_scale_at_the_exchange(overlap):
    def work(transport):
        optimizer, params = start(transport, overlap=overlap)
        scaler = torch.amp.GradScaler("cpu", 1024.0)
        for step in range(8):
            set_gradients(params, step, transport.rank)
            params[1].grad[5] = torch.inf if transport.rank and step in (1, 3) else 1
            scaler.step(optimizer)
            scaler.update()
        optimizer.synchronize()
        return flat(params), (scaler.get_scale(), optimizer.stats()["skipped_steps"])

    weights, figures = zip(*simulate(2, work), strict=True)
    assert_identical(weights)
    assert figures == ((256, 0), (256, 2))


@either_way
@pytest.mark.filterwarnings("ignore:.*skipped")
def test_replicas_agree_though_one_holds_its_scheduler_back(overlap):
    def work(transport):
        optimizer, params = start(transport, overlap=overlap)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for step in range(14):
            set_gradients(params, step, transport.rank)
            params[0].grad *= torch.nan if (bad := transport.rank and step == 5) else 1
            optimizer.step()
            if not bad:
                schedule.step()
        optimizer.synchronize()
        return flat(params)

    assert_identical(simulate(2, work))


@either_way
@pytest.mark.filterwarnings("ignore:.*All ranks now have")
@pytest.mark.parametrize("hosts", [None, "aabb"])
@pytest.mark.parametrize("when", [8, 10, 11])
@pytest.mark.parametrize("writers", [(0, 1, 2, 3), (0,)], ids=["all", "one"])
@pytest.mark.parametrize("through_data", [False, True])
def test_weights_that_a_script_loads_stand(through_data, writers, when, hosts, overlap):
    def work(transport):
        optimizer, params = start(transport, overlap=overlap)
        take_steps(optimizer, params, when, transport.rank)
        with torch.no_grad():
            for p in params if transport.rank in writers else ():
                (p.data if through_data else p).fill_(5)
        optimizer.param_groups[0]["lr"] = 1e-6  # so that only an older update could move them
        take_steps(optimizer, params, 9, transport.rank)
        optimizer.synchronize()
        return flat(params)

    weights = simulate(4, work, hosts=hosts)
    assert_identical(weights)
    assert (weights[0] - 5).abs().max() < 1e-4


@either_way
def test_a_row_that_is_reset_through_data_within_a_window_stands(overlap):
    def work(transport):
        optimizer, params = start(transport, overlap=overlap)
        take_steps(optimizer, params, 10, transport.rank)
        params[0].data[17] = 3
        take_steps(optimizer, params, 2, transport.rank)
        optimizer.synchronize()
        return params[0].detach()

    weights = simulate(2, work)
    assert_identical(weights)
    assert (weights[0][17] - 3).abs().max() < 0.1


@either_way
def test_a_clamp_in_every_step_is_compressed_with_the_training(overlap):
    def work(transport, bound):
        optimizer, params = start(transport, overlap=overlap)
        for step in range(40):
            take_steps(optimizer, params, [step], transport.rank)
            with torch.no_grad():
                for p in params if bound else ():
                    p.clamp_(-bound, bound)
            if step == 7:
                before = optimizer.stats()["bytes_sent"]
        optimizer.synchronize()
        return flat(params), optimizer.stats()["bytes_sent"] - before

    weights, sent = zip(*simulate(2, partial(work, bound=1)), strict=True)
    assert_identical(weights)
    assert weights[0].abs().max() < 1.2  # the last outer step is not clamped
    assert sent[0] == simulate(2, partial(work, bound=0))[0][1]


def write(params, value):
    with torch.no_grad():
        for p in params:
            p.fill_(value)


def freeze(params, frozen=True):
    params[1].requires_grad_(not frozen).grad = None
    return params[: 2 - frozen]


@either_way
@pytest.mark.parametrize("when", [8, 9])
@pytest.mark.parametrize("order", ["write freeze", "freeze write step thaw", "write step freeze"])
def test_a_write_stands_though_its_tensor_is_frozen_around_it(order, when, overlap):
    def work(transport):
        optimizer, params = start(transport, overlap=overlap)
        take_steps(optimizer, trained := params, when, transport.rank)
        for event in [*order.split(), *["step"] * 6]:
            if event == "write":
                write(params[1:], 5)
            elif event == "step":
                take_steps(optimizer, trained, 1, transport.rank)
            else:
                trained = freeze(params, frozen=event == "freeze")
        optimizer.synchronize()
        return params[1].detach()

    weights = simulate(2, work)
    assert_identical(weights)
    assert (weights[0] - 5).abs().max() < 0.3


@pytest.mark.parametrize("beside", ["a clamp", "a checkpoint"])
def test_a_write_on_one_rank_wins_over(beside, tmp_path):
    def work(transport):
        optimizer, params = start(transport)
        parts = {"model": nn.ParameterList(params), "optimizer": optimizer}
        for step in range(12):
            take_steps(optimizer, params, [step], transport.rank)
            if step == 9:
                write(params[: transport.rank], 5)
            if beside == "a clamp":
                params[0].detach().clamp_(-9, 9)
            elif step == 9:
                save_checkpoint(tmp_path, **parts)
                load_checkpoint(tmp_path, **parts)
        return params[0].detach()

    with pytest.warns(CompressedOptimWarning, match="All ranks now have rank 1's values"):
        weights = simulate(2, work)
    assert_identical(weights)
    assert (weights[0] - 5).abs().max() < 0.1


@pytest.mark.filterwarnings("ignore:.*(skipped|not finite)")
@pytest.mark.parametrize("event", ["a new group after a skip", "NaN after a load", "lr of 0"])
def test_replicas_agree_after(event):
    def work(transport):
        optimizer, params = start(transport, torch.optim.Rprop)
        take_steps(optimizer, params, 4, transport.rank)
        if event == "lr of 0":
            optimizer.param_groups[0]["lr"] = 0
        elif event == "NaN after a load":
            optimizer.load_state_dict(optimizer.state_dict())
            write(params[: transport.rank], torch.nan)
        else:
            params[0].grad *= torch.nan if transport.rank else 1
            optimizer.step()
            optimizer.add_param_group({"params": parameters([(3,)])})
        take_steps(optimizer, params, 6, transport.rank)
        optimizer.synchronize()
        return flat(params)

    assert_identical(simulate(2, work))


@either_way
def test_a_script_may_reset_the_state_and_add_a_group_within_a_window(overlap):
    def work(transport):
        optimizer, params = start(transport, overlap=overlap)
        take_steps(optimizer, params, 6, transport.rank)
        optimizer.state.clear()
        params += parameters([(9, 9)], seed=transport.rank)
        optimizer.add_param_group({"params": params[2:], "lr": 0.1})
        take_steps(optimizer, params, 7, transport.rank)
        optimizer.synchronize()
        assert [optimizer.state[p]["step"] for p in params] == [7] * 3
        assert (params[2] - parameters([(9, 9)])[0]).abs().mean() > 0.3
        return flat(params)

    assert_identical(simulate(2, work))


@pytest.mark.parametrize("hosts", [None, "aabb"])
@pytest.mark.parametrize("kind", ["channels last", "complex", "maximize", "sparse"])
def test_odd_tensors_move_as_plain_ones_do(kind, hosts):
    def work(transport, odd):
        (plain,) = parameters([(12, 8, 16, 2)])
        shape = {
            "channels last": partial(torch.Tensor.contiguous, memory_format=torch.channels_last),
            "complex": torch.view_as_complex,
        }.get(odd, torch.clone)
        p = nn.Parameter(shape(plain.detach()))
        inner = torch.optim.SGD([p], 0.1, maximize=odd == "maximize", fused=odd == "channels last")
        optimizer = OneBitDiLoCo(inner, process_group=transport)
        for step in range(8):
            set_gradients([plain], step, transport.rank)
            grad = shape(-plain.grad if odd == "maximize" else plain.grad)
            p.grad = grad.to_sparse(1) if odd == "sparse" else grad
            optimizer.step()
        weights = torch.view_as_real(p) if odd == "complex" else p
        return flat([weights - parameters([(12, 8, 16, 2)])[0]])

    (expected, *_), found = (simulate(4, partial(work, odd=o), hosts=hosts) for o in (None, kind))
    assert_identical(found)
    assert torch.cosine_similarity(found[0], expected, dim=0) > 0.8


def test_gradients_that_were_averaged_already_get_a_warning():
    with pytest.warns(CompressedOptimWarning, match=r"call optimizer\.attach"):
        simulate(2, lambda transport: take_steps(*start(transport), 4, 0))


def test_a_step_of_the_inner_optimizer_alone_gets_a_warning():
    def work(transport):
        optimizer, params = start(transport)
        take_steps(optimizer.inner, params, 1, transport.rank)

    with pytest.warns(CompressedOptimWarning, match="Step the OneBitDiLoCo"):
        simulate(2, work)


def test_ranks_must_agree_on_the_window():
    with pytest.raises(ValueError, match="differ in sync_every: 8 on rank 0"):
        simulate(2, lambda transport: start(transport, sync_every=8 + transport.rank))


@pytest.mark.parametrize(
    ("build", "options", "problem"),
    [
        (lambda params: params, {}, "wraps a torch optimizer.* builtins.list"),
        (AdamW, {}, "no communication of its own"),
        (torch.optim.LBFGS, {}, "evaluates the model within its step"),
        (partial(Muon, max_grad_norm=1), {}, "max_grad_norm would have no effect"),
        (lambda params: ADAMW([{"params": params, "non_freeze": True}]), {}, "non_freeze is set"),
        (lambda params: ADAMW([{"params": params, "sync_every": 2}]), {}, "whole optimizer"),
        (ADAMW, {"sync_every": 0}, "sync_every should be greater"),
        (ADAMW, {"freeze_step": 3}, "no option 'freeze_step'"),
    ],
)
def test_what_it_cannot_do_is_refused(build, options, problem):
    inner = build(parameters(SHAPES))
    before = copy.copy(getattr(inner, "param_groups", None))
    with pytest.raises((TypeError, ValueError), match=problem):
        OneBitDiLoCo(inner, **options)
    assert getattr(inner, "param_groups", None) == before
