"""16-bit parameters, scaled gradients, and models that change after the optimizer was built."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from compressed_optim import (
    Adam,
    AdamScale,
    AdamW,
    GradScaler,
    OneBitAdam,
    OneBitLamb,
    ZeroOneAdam,
    kernels,
)
from compressed_optim.comm.transports.threads import simulate
from tests.helpers import assert_identical, flat, gradient, parameters

pytestmark = pytest.mark.filterwarnings("ignore:Unlike in DeepSpeed")

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
SHAPES = [(2100,), (), (0,), (33, 31), (2, 3, 5, 7), (40,)]
MIXED = [BF16, F16, BF16, F16, BF16, F32]
STEPS = 9

LOCAL = {"var_freeze_step": 3, "local_step_scaler": 1, "local_step_clipper": 4}
BUILDERS = {
    "Adam": partial(Adam, amsgrad=True),
    "AdamW": AdamW,
    "AdamScale": AdamScale,
    "OneBitAdam": partial(OneBitAdam, freeze_step=2),
    "OneBitLamb": partial(OneBitLamb, freeze_step=2),
    "ZeroOneAdam": partial(ZeroOneAdam, freeze_step=2, **LOCAL),
    "published OneBitAdam": partial(OneBitAdam, freeze_step=3, rule="deepspeed"),
    "published OneBitLamb": partial(OneBitLamb, freeze_step=3, rule="deepspeed"),
    "published ZeroOneAdam": partial(ZeroOneAdam, rule="deepspeed", **LOCAL),
}
LIVE = ["OneBitAdam", "OneBitLamb", "ZeroOneAdam"]


def on_two_ranks(work):
    return simulate(2, work)


def on_two_hosts(work):
    return simulate(4, work, hosts=[0, 0, 1, 1])


def short(values):
    """Values that every type holds exactly."""
    return values.to(BF16).to(F16).float()


def model(dtypes, shapes=SHAPES):
    values = [short(p.detach()) for p in parameters(shapes)]
    values = [v.to(memory_format=torch.channels_last) if v.dim() == 4 else v for v in values]
    return [nn.Parameter(v.to(dtype)) for v, dtype in zip(values, dtypes, strict=True)]


def take_step(optimizer, params, step, rank, scale=1.0):
    for number, p in enumerate(params):
        p.grad = (short(gradient(p.shape, number, step, rank)) * scale).to(p.dtype)
    step_with_scale(optimizer, scale)


def step_with_scale(optimizer, scale):
    GradScaler("cpu", init_scale=scale, enabled=scale != 1).step(optimizer)


def masters_of(optimizer):
    states = optimizer.rank_state()["state"]
    return {number: state["master"] for number, state in states.items() if "master" in state}


def precise(optimizer, params):
    masters = masters_of(optimizer)
    return flat([masters.get(number, p).float() for number, p in enumerate(params)])


def history(transport, name, dtypes, *, shapes=SHAPES, between=None, scale=1.0, mask=None, lr=1e-4):
    """The masters after each step, which the parameters must be the roundings of."""
    params = model(dtypes, shapes)
    groups = [{"params": params[:1]}, {"params": params[1:], "weight_decay": 0.1}]
    groups[0] |= {} if mask is None else {"exp_avg_mask": mask}
    optimizer = BUILDERS[name](groups, lr, max_grad_norm=1.0, process_group=transport)
    seen = []
    for step in range(STEPS + 1):
        if step < STEPS:
            take_step(optimizer, params, step, transport.rank, scale)
        else:
            optimizer.synchronize()
        for number, master in masters_of(optimizer).items():
            assert torch.equal(params[number], master.to(params[number].dtype))
        seen.append(precise(optimizer, params))
        if between:
            between(step, optimizer, params)
    return torch.stack(seen)


def assert_same_runs(ranks, first, second):
    results = ranks(first)
    assert_identical([result[-1] for result in results])
    for pair in zip(results, ranks(second), strict=True):
        assert_identical(pair)


def assert_follows_float32(ranks, name, dtypes=MIXED, **options):
    run = partial(history, name=name, **options)
    assert_same_runs(ranks, partial(run, dtypes=dtypes), partial(run, dtypes=[F32] * len(dtypes)))


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("ranks", [partial(simulate, 1), on_two_ranks], ids=["alone", "two"])
def test_masters_equal_a_float32_run_bit_for_bit(name, ranks):
    assert_follows_float32(ranks, name)


@pytest.mark.parametrize("name", LIVE)
def test_masters_equal_a_float32_run_in_a_hierarchy(name):
    assert_follows_float32(on_two_hosts, name)


@pytest.mark.parametrize("name", ["OneBitAdam", "ZeroOneAdam"])
def test_masked_coordinates_are_held_in_master_and_parameter(name):
    assert_follows_float32(on_two_ranks, name, mask=torch.arange(2100) % 2, lr=0.02)


def test_the_reference_kernels_keep_masters_too(monkeypatch):
    monkeypatch.setenv(kernels.OVERRIDE, "reference")
    assert_follows_float32(on_two_ranks, "ZeroOneAdam")


@pytest.mark.filterwarnings("ignore:All ranks have the same")
@settings(max_examples=8)
@given(
    name=st.sampled_from(LIVE),
    tensors=st.lists(
        st.tuples(st.tuples(st.integers(1, 1500)), st.sampled_from([F32, F16, BF16])),
        min_size=2,
        max_size=4,
    ),
)
def test_any_mixture_of_types_and_sizes_equals_a_float32_run(name, tensors):
    shapes, dtypes = zip(*tensors, strict=True)
    assert_follows_float32(on_two_ranks, name, dtypes, shapes=shapes)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_updates_far_below_the_resolution_add_up(dtype):
    p = nn.Parameter(torch.ones(5, dtype=dtype))
    optimizer = AdamW([p], 2**-14, weight_decay=0)
    p.grad = torch.ones_like(p)
    optimizer.step()
    assert (p == 1).all()
    for _ in range(127):
        optimizer.step()
    assert (p == 1 - 2**-7).all()


def test_a_float16_parameter_stops_at_its_largest_value():
    p = nn.Parameter(torch.tensor([65000.0, -65000.0], dtype=F16))
    optimizer = AdamW([p], 1000, weight_decay=0)
    p.grad = -p.detach().sign()
    for _ in range(2):
        optimizer.step()
    assert p.tolist() == [65504, -65504]
    assert precise(optimizer, [p]).tolist() == pytest.approx([66992, -66992])


def test_a_parameter_with_gaps_has_a_master_and_keeps_its_gaps():
    base, plain = torch.zeros(80, dtype=BF16), model([F32], [(40,)])
    gapped = [nn.Parameter(base[::2].copy_(plain[0].detach()))]
    for params in gapped, plain:
        optimizer = AdamW(params, 0.01)
        for step in range(3):
            take_step(optimizer, params, step, 0)
    assert torch.equal(base[::2], plain[0].to(BF16))
    assert not base[1::2].any()


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("name", ["AdamW", "OneBitAdam"])
def test_an_overflow_in_a_16_bit_gradient_skips_the_step(name, dtype, monkeypatch):
    monkeypatch.setenv(kernels.OVERRIDE, "portable")  # it has no instruction to widen float16
    (p,) = model([dtype], [(9,)])
    optimizer, before = BUILDERS[name]([p]), p.detach().clone()
    p.grad = torch.ones_like(p).index_fill_(0, torch.tensor(8), torch.inf)
    with pytest.warns(UserWarning, match="skipped step 1"):
        optimizer.step()
    assert torch.equal(precise(optimizer, [p]), before.float())


@pytest.mark.parametrize(
    ("name", "ranks"), [*((name, on_two_ranks) for name in BUILDERS), ("OneBitAdam", on_two_hosts)]
)
def test_a_loss_scale_that_is_a_power_of_two_changes_no_bit(name, ranks):
    run = partial(history, name=name, dtypes=MIXED)
    assert_same_runs(ranks, partial(run, scale=1024.0), run)


def test_unscaling_keeps_what_float16_cannot_hold_and_leaves_the_gradient_alone():
    (p,) = model([F16], [(3,)])
    optimizer = AdamW([p], betas=(0.5, 0.5))
    p.grad = torch.full_like(p, 2**-20)
    step_with_scale(optimizer, 2.0**16)
    assert (optimizer.state[p]["exp_avg"] == 2**-37).all()
    assert (p.grad == 2**-20).all()
    twin = copy.deepcopy(optimizer)
    (q,) = twin.param_groups[0]["params"]
    q.grad = -p.grad
    step_with_scale(twin, 2.0**16)
    assert (twin.state[q]["exp_avg"] == -(2**-38)).all()


@pytest.mark.parametrize("dtype", [BF16, F16, torch.float64])
def test_lazy_rows_and_float64_take_masters_and_a_scale(dtype):
    def train(transport, dtype, scale):
        params = model([dtype, torch.float64], [(20, 4), (5,)])
        optimizer = Adam(params, 1e-3, lazy_mode=True, process_group=transport)
        for step in range(4):
            for number, p in enumerate(params):
                p.grad = (short(gradient(p.shape, number, step, transport.rank)) * scale).to(
                    p.dtype
                )
            params[0].grad[transport.rank + step :: 2] = 0
            if transport.rank or dtype is not torch.float64:
                params[0].grad = params[0].grad.to_sparse(1)
            step_with_scale(optimizer, scale)
        values = precise(optimizer, params)
        assert torch.equal(values[:80].to(dtype).float(), params[0].detach().view(-1).float())
        return values[None]

    plain = dtype if dtype is torch.float64 else F32
    runs = partial(train, dtype=dtype, scale=64.0), partial(train, dtype=plain, scale=1.0)
    assert_same_runs(on_two_ranks, *runs)


EDITS = {
    "copy_": lambda p, values: p.detach().copy_(values),
    ".data.copy_": lambda p, values: p.data.copy_(values),
    ".data =": lambda p, values: setattr(p, "data", values),
}


@pytest.mark.parametrize(
    ("name", "ranks", "edit"),
    [
        *((name, on_two_ranks, ".data.copy_") for name in BUILDERS),
        *((name, on_two_hosts, ".data.copy_") for name in LIVE),
        ("OneBitAdam", on_two_ranks, "copy_"),
        ("OneBitAdam", on_two_ranks, ".data ="),
    ],
)
def test_masters_follow_edits_and_keep_their_digits_elsewhere(name, ranks, edit):
    def between(step, optimizer, params):
        if step in (0, 5):
            optimizer.synchronize()
            values = params[0].detach().clone()
            values[::3] = 8 + step
            EDITS[edit](params[0], values)

    assert_follows_float32(ranks, name, between=between)


@pytest.mark.parametrize("weights_first", [True, False])
def test_masters_and_weights_load_in_either_order(weights_first):
    params, fresh = model(MIXED), model(MIXED)
    optimizer, other = AdamW(params, 0.01), AdamW(fresh, 0)
    take_step(optimizer, params, 0, 0)
    saved, before = optimizer.state_dict(), precise(optimizer, params)

    def load_weights():
        torch._foreach_copy_([p.data for p in fresh], [p.data for p in params])

    def load_masters():
        other.load_state_dict(saved)
        other.param_groups[0]["lr"] = 0
        other.state_dict()  # looking must not cost them their digits

    for load in (load_weights, load_masters)[:: 1 if weights_first else -1]:
        load()
    take_step(other, fresh, 1, 0)
    assert_identical([precise(other, fresh), before])
    other.param_groups[0]["lr"] = 0.01
    take_step(other, fresh, 2, 0)
    assert_identical([precise(optimizer, params), before])  # the two share no memory


@pytest.mark.parametrize("name", BUILDERS)
def test_a_resumed_run_keeps_the_masters_digits(name):
    def reload(step, optimizer, params):
        if step in (0, 5):
            saved = copy.deepcopy(optimizer.state_dict())
            for master in masters_of(optimizer).values():
                master.zero_()
            optimizer.load_state_dict(saved)

    run = partial(history, name=name, dtypes=MIXED)
    assert_same_runs(on_two_ranks, partial(run, between=reload), run)


@pytest.mark.parametrize("name", ["AdamW", "OneBitLamb", "ZeroOneAdam", "published ZeroOneAdam"])
def test_a_model_that_is_cast_and_cast_back_goes_on(name):
    def casting(step, optimizer, params):
        if step in (1, 6):
            optimizer.synchronize()
            for p in params:
                p.grad, p.data = None, p.data.to(BF16 if step == 1 else F32)

    def rounding(step, optimizer, params):
        if step in (1, 6):
            optimizer.synchronize()
        for p in params if step == 1 else ():
            p.data = p.data.to(BF16).float()

    run = partial(history, name=name, dtypes=[F32] * len(SHAPES))
    assert_same_runs(on_two_ranks, partial(run, between=casting), partial(run, between=rounding))


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("autocast", [True, False])
def test_a_real_model_learns_under_autocast_and_in_16_bits(dtype, autocast):
    models = [nn.Linear(8, 1).to(F32 if autocast else dtype) for _ in range(2)]

    def train(transport):
        net, random = models[transport.rank], torch.Generator().manual_seed(transport.rank)
        optimizer = OneBitAdam(net.parameters(), 0.05, freeze_step=10, process_group=transport)
        for _ in range(80):
            x = torch.randn(32, 8, generator=random).to(net.weight.dtype)
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype, enabled=autocast):
                y = net(x)
            assert y.dtype is dtype
            (y[:, 0].float() - x.sum(1)).square().mean().backward()
            optimizer.step()
        return net.weight.detach().float()

    results = on_two_ranks(train)
    assert_identical(results)
    assert (results[0] - 1).abs().max() < 0.2


def test_a_step_inside_autocast_is_the_same_step():
    def inside(transport):
        with torch.autocast("cpu", BF16):
            return history(transport, "OneBitLamb", MIXED)

    assert_same_runs(on_two_ranks, inside, partial(history, name="OneBitLamb", dtypes=MIXED))


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (lambda p: p.to("meta"), "is on meta, but the optimizer is on cpu.*move it back"),
        (lambda p: p[:2].clone(), "has 2 elements, but had 4.*Build a new optimizer"),
    ],
    ids=["moved", "resized"],
)
def test_a_moved_or_resized_parameter_is_refused_with_advice(dtype, change, advice):
    (p,) = model([dtype], [(4,)])
    optimizer = AdamW([p])
    torch.utils.swap_tensors(p, nn.Parameter(change(p.detach())))
    p.grad = torch.ones_like(p)
    with pytest.raises(ValueError, match=f"parameter 0 of group 0 {advice}"):
        optimizer.step()
    assert not optimizer.state


def test_a_replaced_parameter_is_refused_until_the_optimizer_has_the_new_one():
    net = nn.Linear(2, 2, bias=False)
    optimizer = AdamW(net.named_parameters())
    net.load_state_dict({"weight": torch.ones(2, 2)}, assign=True)
    net(torch.ones(2)).sum().backward()
    with pytest.raises(RuntimeError, match=r"parameter weight of group 0 was replaced.*assign"):
        optimizer.step()
    optimizer.add_param_group({"params": net.named_parameters()})
    optimizer.step()
    assert (net.weight < 1).all()


def test_tying_weights_after_the_optimizer_was_built_is_no_replacement():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = AdamW(net.parameters())
    net[1].weight = net[0].weight
    net(torch.ones(2)).sum().backward()
    optimizer.step()
    assert optimizer.stats()["step"] == 1
