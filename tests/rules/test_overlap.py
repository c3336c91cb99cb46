import copy
import threading
import weakref
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compressed_optim import OneBitAdam, OneBitLamb, ZeroOneAdam, from_config
from compressed_optim.checkpoints.state import own_form
from compressed_optim.comm.background import Background
from compressed_optim.comm.pipeline import drive
from compressed_optim.comm.transports.base import Solo
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.warnings import CompressedOptimWarning
from tests.helpers import (
    assert_identical,
    error_from,
    flat,
    gradient,
    parameters,
    set_gradients,
    take_steps,
)

OPTIONS = {"lr": 0.01, "weight_decay": 0.1, "freeze_step": 4}
SAVED = Path(__file__).parent / "saved_with_overlap.pt"
every_layout = pytest.mark.parametrize("hosts", ["aa", "aaa", "aabb"])


def start(transport, kind=OneBitAdam, **options):
    params = parameters()
    return params, kind(params, **OPTIONS | options, process_group=transport)


@every_layout
def test_it_takes_the_usual_steps_delayed_with_the_same_bytes_and_stands_ahead_meanwhile(hosts):
    def train(transport, overlap):
        params, optimizer = start(transport, overlap=overlap, weight_decay=0)
        history, sent, before = [], [], optimizer.stats()["bytes_sent"]
        for step in range(12):
            optimizer.param_groups[0]["lr"] = 0.01 * (1 + step % 3)
            history += take_steps(optimizer, params, [step], transport.rank)
            sent.append(optimizer.stats()["bytes_sent"] - before)
        optimizer.synchronize()
        return torch.stack([*history, flat(params)]), sent

    (usual, usual_bytes), (late, late_bytes) = simulate(
        len(hosts), lambda t: (train(t, overlap=False), train(t, overlap=True)), hosts=hosts
    )[0]
    assert late_bytes == usual_bytes
    assert torch.equal(late[:4], usual[:4])
    assert torch.equal(late[4], late[3])
    moves = usual[3:-1].diff(dim=0)
    expected = torch.cat([usual[4:-2] + 1.35 * moves[:-1], usual[-1:]])
    errors = late[5:] - expected  # an owner's residual rounds once more, which flips a few signs
    assert (errors.norm(dim=1) < 0.2 * moves.norm(dim=1)).all()
    assert (errors.abs().median(dim=1).values < 2e-4).all()


@given(
    sizes=st.lists(st.integers(0, 4000), min_size=1, max_size=4),
    hosts=st.sampled_from(["aa", "aaa", "aabb"]),
    seed=st.integers(0, 2**31),
)
def test_when_updates_are_applied_changes_nothing_if_gradients_are_the_same(sizes, hosts, seed):
    random = torch.Generator().manual_seed(seed)
    missing = torch.rand(10, len(hosts), len(sizes), generator=random) < 0.3
    missing |= torch.rand(10, 1, len(sizes), generator=random) < 0.3
    chance = torch.rand(10, generator=random)

    def train(transport, hurried):
        params = parameters([(size,) for size in sizes])
        optimizer = OneBitAdam(params, **OPTIONS, overlap=True, process_group=transport)
        for step, absent in enumerate(missing):
            set_gradients(params, step, transport.rank)
            for p, gone in zip(params, absent[transport.rank], strict=True):
                p.grad = None if gone else p.grad
            optimizer.step()
            if chance[step] < hurried:
                optimizer.synchronize()
        optimizer.synchronize()
        optimizer.synchronize()
        return flat(params)

    results = simulate(len(hosts), lambda t: [train(t, h) for h in (0, 0.5)], hosts=hosts)
    patient, hurried = zip(*results, strict=True)
    assert_identical(patient)
    assert_identical(hurried)
    torch.testing.assert_close(patient[0], hurried[0])


def test_masked_coordinates_only_decay_and_exact_groups_are_on_time():
    def train(transport):
        masked, exact = parameters([(2, 1500), (9,)])
        groups = [
            {"params": [masked], "exp_avg_mask": torch.tensor([[1], [0]])},
            {"params": [exact], "non_freeze": True},
        ]
        optimizer = OneBitAdam(groups, **OPTIONS, overlap=True, process_group=transport)
        return take_steps(optimizer, [masked, exact], 6, transport.rank)[3:]

    warm, first, second = simulate(2, train)[0]
    assert torch.equal(first[:3000], warm[:3000])
    assert (first[3000:] != warm[3000:]).all()
    torch.testing.assert_close(second[1500:3000], first[1500:3000] * 0.999)
    assert (second[:1500] - first[:1500] * 0.999).abs().min() > 1e-3


def save(transport):
    params, optimizer = start(transport, overlap=True)
    take_steps(optimizer, params, 7, transport.rank)
    saved = copy.deepcopy({"weights": [p.data for p in params], "state": optimizer.state_dict()})
    optimizer.synchronize()
    return saved | {"synchronized": flat(params)}


@pytest.mark.filterwarnings("ignore", category=CompressedOptimWarning)
@pytest.mark.parametrize("hosts", ["aa", "aaa", "aabb"])
@pytest.mark.parametrize(
    "options", [{"overlap": True}, {}, {"kind": ZeroOneAdam}], ids=["same", "usual", "local"]
)
def test_the_update_that_a_saved_state_owes_is_applied_by_whoever_loads_it(hosts, options):
    """The file is ``simulate(2, save)``, as the first release with overlap saved it."""
    by_rank = torch.load(SAVED, weights_only=True)

    def load(transport):
        saved = by_rank[transport.rank % 2]
        params, optimizer = start(transport, **options)
        with torch.no_grad():
            torch._foreach_copy_(params, saved["weights"])
        optimizer.load_state_dict(saved["state"])
        optimizer.synchronize()
        return flat(params), take_steps(optimizer, params, range(7, 11), transport.rank)

    applied, histories = zip(*simulate(len(hosts), load, hosts=hosts), strict=True)
    assert_identical([by_rank[0]["synchronized"], *applied])
    assert_identical(histories)


def test_ranks_that_lack_their_shards_rebuild_instead():
    first = simulate(4, save, hosts="aabb")[0]["state"]

    def load(transport):
        params, optimizer = start(transport, overlap=True)
        optimizer.load_state_dict(copy.deepcopy(first))
        optimizer.synchronize()
        return take_steps(optimizer, params, 3, transport.rank)

    with pytest.warns(CompressedOptimWarning) as warned:
        assert_identical(simulate(4, load, hosts="aabb"))
    assert any("rebuilt from the last update" in str(warning.message) for warning in warned)


def test_one_rank_takes_its_momentum_from_the_pending_update_and_says_that_it_drops_that():
    def first_compressed_step(transport):
        params, optimizer = start(transport, overlap=True)
        take_steps(optimizer, params, 5, transport.rank)
        pending = copy.deepcopy(optimizer.state_dict())
        optimizer.synchronize()
        return pending, optimizer.state_dict()

    momenta, said = [], []
    for saved in simulate(2, first_compressed_step)[0]:
        _, optimizer = start(None)
        with pytest.warns(CompressedOptimWarning) as warned:
            optimizer.load_state_dict(saved)
        momenta.append(flat(state["exp_avg"] for state in optimizer.state.values()))
        said.append("left pending is dropped" in str(warned[0].message))
    assert_identical(momenta)
    assert said == [True, False]


def test_a_state_that_has_lost_a_tensors_pending_update_is_refused():
    saved = torch.load(SAVED, weights_only=True)[0]["state"]
    del saved["state"][4]
    errors = simulate(2, lambda t: error_from(lambda: start(t)[1].load_state_dict(saved)))
    assert "parameter 4 of group 0 lacks late_bits" in errors[0]


def test_a_rank_that_synchronizes_alone_raises():
    def work(transport):
        params, optimizer = start(transport, overlap=True)
        take_steps(optimizer, params, 6, transport.rank)
        optimizer.step() if transport.rank else optimizer.synchronize()

    with pytest.raises(RuntimeError, match=r"rank 0 called synchronize\(\) while another"):
        simulate(2, work)


def test_an_exchange_in_flight_keeps_no_gradient_alive(monkeypatch):
    def work(transport):
        params, optimizer = start(transport, overlap=True)
        take_steps(optimizer, params, 6, transport.rank)
        pending = []
        monkeypatch.setattr(optimizer.rule.replicas.background, "start", pending.append)
        optimizer.step()
        last = weakref.ref(params[-1].grad)
        optimizer.zero_grad()
        freed = last() is None
        drive(pending.pop())
        return freed

    assert simulate(2, work) == [True, True]


@every_layout
@pytest.mark.parametrize("kind", [OneBitAdam, OneBitLamb])
def test_masked_16_bit_parameters_end_near_where_they_would_without_it(kind, hosts):
    def train(transport, overlap):
        params = [torch.nn.Parameter(p.detach().bfloat16()) for p in parameters([(2, 2500), (9,)])]
        groups = [{"params": params[:1], "exp_avg_mask": torch.tensor([[1], [0]])}]
        groups += [{"params": params[1:]}]
        optimizer = kind(groups, **OPTIONS, overlap=overlap, process_group=transport)
        for step in range(12):
            for n, p in enumerate(params):
                p.grad = gradient(p.shape, n, step, transport.rank).bfloat16()
            optimizer.step()
        optimizer.synchronize()
        return flat(state["master"] for state in own_form(optimizer.state_dict())["state"].values())

    usual, late = zip(
        *simulate(len(hosts), lambda t: (train(t, False), train(t, True)), hosts=hosts), strict=True
    )
    assert_identical(late)
    moved = usual[0] - flat(parameters([(2, 2500), (9,)]))
    assert (late[0] - usual[0]).norm() < 0.05 * moved.norm()
    torch.testing.assert_close(late[0][2500:5000], usual[0][2500:5000], rtol=1e-4, atol=1e-6)


def test_one_rank_is_exact_adamw_with_no_delay():
    assert_identical([take_steps(*start(None, overlap=o)[::-1], 8, 0) for o in (False, True)])


def test_a_config_sets_it_and_what_cannot_overlap_says_so():
    def config(kind, **params):
        return {"optimizer": {"type": kind, "params": {"overlap": True, **params}}}

    def delayed(transport):
        params = parameters()
        made = from_config(params, config("OneBitLamb", freeze_step=1), process_group=transport)
        return torch.equal(*take_steps(made[0], params, 2, transport.rank))

    assert simulate(2, delayed) == [True, True]
    with pytest.raises(ValueError, match="unknown key 'overlap'"):
        from_config(parameters(), config("ZeroOneAdam"))
    with pytest.warns(CompressedOptimWarning, match="unused: overlap"):
        OneBitAdam(parameters(), rule="deepspeed", overlap=True)


def test_work_goes_on_after_start_returns_and_its_error_is_never_lost():
    link, go = Solo(), threading.Event()
    link.name = "gloo"

    def work():
        yield from ()
        raise RuntimeError("let go" if go.wait(30) else "start() waited for the work")

    background = Background(link, torch.device("cpu"))
    background.start(work())
    go.set()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="let go"):
            background.wait()
