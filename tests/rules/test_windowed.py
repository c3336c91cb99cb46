"""OneBitDiLoCo's mathematics and schedule."""

import copy
from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from compressed_optim import Muon, OneBitDiLoCo
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.kernels import select, wire
from compressed_optim.rules.window_mean import mean_direction
from compressed_optim.warnings import CompressedOptimWarning
from tests.helpers import SHAPES, assert_identical, flat, parameters, set_gradients, take_steps

ADAMW = partial(torch.optim.AdamW, lr=0.01)
INNER = {
    "fused AdamW": partial(ADAMW, fused=True),
    "SGD": partial(torch.optim.SGD, lr=0.01),
    "SGD with momentum": partial(torch.optim.SGD, lr=0.01, momentum=0.9, weight_decay=0.1),
    "Adafactor": torch.optim.Adafactor,
    "NAdam": torch.optim.NAdam,
    "Muon": partial(Muon, lr=0.01),
}
either_way = pytest.mark.parametrize("overlap", [False, True], ids=["waiting", "overlap"])


def run(transport, steps=20, inner=ADAMW, shapes=SHAPES, **options):
    params = parameters(shapes)
    optimizer = OneBitDiLoCo(inner(params), process_group=transport, **options)
    history = take_steps(optimizer, params, steps, transport.rank)
    optimizer.synchronize()
    return torch.cat([history, flat(params)[None]])


def test_two_windows_follow_the_formulas():
    """Vectors are not flattened. One block has one owner, whose own part is not compressed."""

    def one_bit(x):
        return x.square().mean().sqrt().copysign(x)

    (anchor,) = (p.detach().clone() for p in parameters([(640,)]))
    replicas = [parameters([(640,)]) for _ in range(3)]
    inners = [ADAMW(params, weight_decay=0.5) for params in replicas]
    residuals, momentum, decay = torch.zeros(3, 640).half(), 0, (1 - 0.01 * 0.5) ** 4
    found = simulate(3, partial(run, steps=8, inner=partial(ADAMW, weight_decay=0.5), shapes=[640]))
    for window in range(2):
        for rank, (inner, params) in enumerate(zip(inners, replicas, strict=True)):
            take_steps(inner, params, range(4 * window, 4 * window + 4), rank)
        x = torch.stack([(decay * anchor - flat(params)) / 0.04 for params in replicas])
        for rank in (0, 1):
            exact = x[rank] + 0.7 * residuals[rank]
            x[rank] = one_bit(exact)
            residuals[rank] = exact - x[rank]
        mean = x.mean(0) * x.square().sum(1).mean().sqrt() / x.mean(0).norm() + 0.7 * residuals[2]
        residuals[2] = mean - one_bit(mean)
        momentum = 0.7 * momentum + 0.04 * one_bit(mean)
        anchor = decay * anchor - 0.6 * (0.04 * one_bit(mean) + 0.7 * momentum)
        for (p,) in replicas:
            p.data.copy_(anchor)
        torch.testing.assert_close(found[0][4 * window + 3], anchor)


@either_way
@pytest.mark.parametrize("inner", INNER.values(), ids=INNER)
def test_replicas_of_any_optimizer_agree_after_synchronize(inner, overlap):
    shapes = [shape for shape in SHAPES if 0 not in shape]
    found = simulate(3, partial(run, steps=10, inner=inner, shapes=shapes, overlap=overlap))
    assert not torch.equal(found[0][-2], found[1][-2])
    assert_identical([history[-1] for history in found])


@given(
    ranks=st.integers(2, 5),
    every=st.integers(1, 5),
    sizes=st.lists(st.integers(1, 70), min_size=2, max_size=6),
)
def test_replicas_are_identical_after_each_exchange_and_only_then(ranks, every, sizes):
    shapes = [(1500,), *pairwise(sizes)]
    found = simulate(ranks, partial(run, steps=8, shapes=shapes, sync_every=every))
    for step in range(1, 9):
        same = all(torch.equal(history[step - 1], found[0][step - 1]) for history in found)
        assert same == (step % min(every, 4) == 0)


def test_replicas_agree_though_their_kernels_and_their_flattening_differ(monkeypatch):
    def work(transport):
        monkeypatch.setenv("COMPRESSED_OPTIM_KERNELS", ["", "reference"][transport.rank])
        params = parameters([(64, 48), (48, 64)])
        optimizer = OneBitDiLoCo(ADAMW(params, fused=not transport.rank), process_group=transport)
        take_steps(optimizer, params, 12, transport.rank)
        return flat(params), optimizer.stats()["kernel"]

    types = iter([torch.float32, torch.bfloat16] * 50)
    monkeypatch.setattr("compressed_optim.rules.orthogonal._fastest_type", lambda _: next(types))
    weights, kernels = zip(*simulate(2, work), strict=True)
    assert kernels[0] != kernels[1]
    assert_identical(weights)


@pytest.mark.parametrize("inner", INNER.values(), ids=INNER)
def test_one_replica_is_the_inner_optimizer(inner):
    params = parameters([(5, 7), (3,)])
    expected = take_steps(inner(params), params, 9, 0)
    assert torch.equal(
        simulate(1, partial(run, steps=9, inner=inner, shapes=[(5, 7), 3]))[0][:9], expected
    )


@pytest.mark.parametrize(("overlap", "meetings"), [(False, 119), (True, 4 * 119)])
def test_steps_between_exchanges_call_no_collective_and_a_run_sends_a_500th(overlap, meetings):
    def work(transport):
        params = parameters([(2**14,)] * 4)
        inner = torch.optim.SGD(params, lr=1e-3)
        optimizer = OneBitDiLoCo(inner, process_group=transport, overlap=overlap)
        take_steps(optimizer, params, 1, transport.rank)
        talking = 0
        for _ in range(2399):
            before = transport.collectives
            optimizer.step()
            talked = transport.collectives > before
            assert talked == (optimizer.stats()["phase"] == "compressed")
            talking += talked
        return talking, optimizer.stats()["bytes_sent"]

    talking, sent = simulate(2, work)[0]
    assert talking == pytest.approx(meetings, rel=0.03)
    assert sent < 2400 * 4 * 2**16 / 450


def test_with_overlap_layers_take_turns_and_land_at_the_next():
    """Both replicas stand still after step 3, so only an outer step can move a weight."""

    def work(transport):
        params = parameters([(1024,)] * 4)
        inner = torch.optim.SGD(params, lr=0.1)
        optimizer = OneBitDiLoCo(inner, process_group=transport, overlap=True)
        history = take_steps(optimizer, params, 3, transport.rank)[-1:]
        for _ in range(4):
            optimizer.zero_grad(set_to_none=False)
            optimizer.step()
            history = torch.cat([history, flat(params)[None]])
        return history.diff(dim=0).view(4, 4, -1).any(dim=2).nonzero()[:, 1].tolist()

    assert simulate(2, work) == [[2, 3, 0, 1]] * 2


@either_way
def test_offloading_changes_nothing(overlap):
    plain, offloaded = (
        simulate(2, partial(run, overlap=overlap, offload=o)) for o in (False, True)
    )
    assert torch.equal(plain[1], offloaded[1])


@either_way
@pytest.mark.parametrize("hosts", [None, "aabb"])
def test_rows_that_never_had_a_gradient_only_decay(overlap, hosts):
    def work(transport):
        (table,) = parameters([(300, 24)])
        start, inner = table.detach().clone(), ADAMW([table], weight_decay=0.1)
        optimizer = OneBitDiLoCo(inner, process_group=transport, overlap=overlap)
        for step in range(18):
            set_gradients([table], step, transport.rank)
            table.grad[100:] *= torch.arange(100, 300)[:, None] == 150 + 50 * (step == 9)
            table.grad[100:] *= transport.rank == 3
            optimizer.step()
        optimizer.synchronize()
        return table.detach(), (table - start * 0.999**18).abs().amax(dim=1)

    tables, moves = zip(*simulate(4, work, hosts=hosts), strict=True)
    assert_identical(tables)
    assert (moves[0] > 1e-5).nonzero().view(-1).tolist() == [*range(100), 150, 200]


@either_way
def test_a_tensor_rests_while_no_replica_has_a_gradient_for_it(overlap):
    def work(transport):
        params = parameters([(40, 40), (900,)])
        optimizer = OneBitDiLoCo(ADAMW(params), process_group=transport, overlap=overlap)
        take_steps(optimizer, params, 8, transport.rank)
        optimizer.synchronize()
        optimizer.zero_grad()
        before = params[1].detach().clone()
        take_steps(optimizer, params[:1], 9, transport.rank)
        rested = torch.equal(params[1], before)
        take_steps(optimizer, params[: 1 + transport.rank], 6, transport.rank)
        optimizer.synchronize()
        return rested and not torch.equal(params[1], before), flat(params)

    right, weights = zip(*simulate(2, work), strict=True)
    assert all(right)
    assert_identical(weights)


@either_way
def test_a_host_averages_exactly_and_is_one_replica(overlap):
    shapes = [(5000,), (7,), (2048,)]

    def as_host(transport):
        params = parameters(shapes)
        optimizer = OneBitDiLoCo(ADAMW(params), process_group=transport, overlap=overlap)
        history = take_steps(optimizer, params, 10, transport.rank)
        optimizer.synchronize()
        return history, flat(params), optimizer.stats()

    found = simulate(4, as_host, hosts="aabb")
    assert torch.equal(found[0][0], found[1][0])
    assert not torch.equal(found[0][0][-1], found[2][0][-1])
    assert_identical([weights for _, weights, _ in found])
    assert found[0][2]["hierarchical"]
    params = parameters(shapes)
    means = []
    for rank in (2, 3):
        set_gradients(params, 0, rank)
        means.append([p.grad / 2 for p in params])
    for p, *halves in zip(params, *means, strict=True):
        p.grad = sum(halves)
    ADAMW(params).step()
    torch.testing.assert_close(found[3][0][0], flat(params))


def poison_weights(optimizer, p):
    with torch.no_grad():
        p.fill_(torch.nan)


def poison_through_data(optimizer, p):
    p.data.view(-1)[:600] = torch.inf


def poison_state(optimizer, p):
    optimizer.state[p]["exp_avg"].view(-1)[3] = torch.nan


@either_way
@pytest.mark.parametrize("when", [8, 10], ids=["after an exchange", "within a window"])
@pytest.mark.parametrize("hosts", [None, "aabb"])
@pytest.mark.parametrize("poison", [poison_weights, poison_through_data, poison_state])
def test_a_window_that_is_not_finite_is_left_out_and_its_replica_rejoins(
    poison, hosts, when, overlap
):
    def work(transport, poisoned):
        params = parameters([(40, 40), (3000,)])
        optimizer = OneBitDiLoCo(ADAMW(params), process_group=transport, overlap=overlap)
        take_steps(optimizer, params, when, transport.rank)
        if transport.rank in poisoned:
            poison(optimizer, params[0])
        take_steps(optimizer, params, range(when, 24), transport.rank)
        optimizer.synchronize()
        assert optimizer.state[params[0]]["exp_avg"].isfinite().all()
        return flat(params) - flat(parameters([(40, 40), (3000,)]))

    with pytest.warns(CompressedOptimWarning, match=r"ranks \[0, 1\] were not finite"):
        moves = simulate(4, partial(work, poisoned=(0, 1)), hosts=hosts)
    assert_identical(moves)
    sound = simulate(4, partial(work, poisoned=()), hosts=hosts)[0]
    assert moves[0].norm() == pytest.approx(float(sound.norm()), rel=0.1)
    assert torch.cosine_similarity(moves[0], sound, dim=0) > 0.8


@pytest.mark.filterwarnings("ignore:.*were not finite")
def test_a_run_in_which_no_window_is_finite_stops_at_its_last_good_weights():
    def work(transport):
        params = parameters([(9,)])
        optimizer = OneBitDiLoCo(ADAMW(params), process_group=transport, max_skipped_steps=10)
        good = take_steps(optimizer, params, 4, transport.rank)[-1]
        optimizer.param_groups[0] |= {"lr": 1e37, "weight_decay": 0}
        with pytest.raises(RuntimeError, match="No rank has had a finite window in 12 steps"):
            take_steps(optimizer, params, 30, transport.rank)
        assert torch.equal(flat(params), good)

    simulate(2, work)


@pytest.mark.filterwarnings("ignore:.*not finite")
def test_buffers_come_from_a_rank_whose_window_was_finite():
    def work(transport):
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        optimizer = OneBitDiLoCo(ADAMW(model.parameters()), process_group=transport)
        optimizer.attach(model)
        for step in range(16):
            if step == 13 and not transport.rank:
                poison_weights(optimizer, model[0].weight)
            model(torch.randn(5, 3)).pow(3).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return flat([*model.parameters(), model[1].running_mean])

    assert_identical(simulate(2, work))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_inner_optimizer_steps_the_masters_of_16_bit_weights(dtype):
    def work(transport, dtype):
        p = nn.Parameter(torch.ones(8, 300, dtype=dtype))
        optimizer = OneBitDiLoCo(ADAMW([p], lr=1e-4), process_group=transport)
        for _ in range(100):  # each step is too short for 16 bits
            p.grad = torch.full_like(p, 1 + transport.rank)
            optimizer.step()
        assert optimizer.state[p]["exp_avg"].dtype is torch.float32
        assert optimizer.param_groups[0]["params"][0] is p
        return p.detach().float()

    narrow, wide = (simulate(2, partial(work, dtype=each))[0] for each in (dtype, torch.float32))
    assert wide.mean() < 0.99
    torch.testing.assert_close(narrow.mean(), wide.mean(), atol=3e-3, rtol=0)


@either_way
def test_a_deep_copy_goes_on_as_its_original_does(overlap):
    def work(transport):
        params = parameters()
        optimizer = OneBitDiLoCo(ADAMW(params), process_group=transport, overlap=overlap)
        take_steps(optimizer, params, 6, transport.rank)
        pairs = (optimizer, params), copy.deepcopy((optimizer, params))
        return [take_steps(*pair, range(6, 14), transport.rank) for pair in pairs]

    for original, copied in simulate(2, work):
        assert torch.equal(original, copied)


def direction(rows, row_length=0):
    kernels, messages = select(torch.device("cpu")), []
    for row in rows[1:]:
        messages.append(torch.empty(wire.ONE_BIT.size(len(row)), dtype=torch.uint8))
        kernels.encode(row, torch.zeros_like(row), messages[-1])
    return mean_direction(rows[0].clone(), messages, kernels, 0, row_length)


@given(replicas=st.integers(2, 9), count=st.integers(500, 3000), scale=st.integers(-15, 15))
def test_the_mean_of_replicas_that_agree_somewhat_is_as_long_as_one_of_them(replicas, count, scale):
    random = torch.Generator().manual_seed(count)
    rows = torch.randn(replicas, count, generator=random) + torch.randn(count, generator=random)
    length = direction(rows * 10.0**scale).double().norm() / 10.0**scale
    assert length == pytest.approx(float(rows.norm()) / replicas**0.5, rel=1e-3)


def test_replicas_that_pull_apart_cancel():
    signs = torch.randn(2000).sign()
    assert direction(torch.stack([signs, -0.99 * signs])).norm() < 0.01 * signs.norm()


def test_flattening_takes_away_the_lead_of_a_direction():
    random = torch.Generator().manual_seed(0)
    matrix = torch.randn(32, 96, generator=random) + torch.randn(96, generator=random)
    plain, flattened = (direction(matrix.view(1, -1), n).view(32, 96) for n in (0, 96))
    assert torch.linalg.cond(plain) > 10 > 2 > torch.linalg.cond(flattened)
    assert flattened.norm() == pytest.approx(float(plain.norm()), rel=1e-4)
