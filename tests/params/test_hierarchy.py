import copy
import os
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import network, traffic
from compressed_optim import OneBitAdam
from compressed_optim.comm.transports.threads import ThreadTransport, simulate
from compressed_optim.warnings import CompressedOptimWarning
from tests.helpers import assert_identical, flat, gradient, parameters, set_gradients, take_steps

OPTIONS = {"lr": 0.01, "weight_decay": 0.1, "freeze_step": 4}


def train(transport, steps=24, shapes=None, **options):
    params = parameters(*[shapes] if shapes else [], seed=transport.rank)
    optimizer = OneBitAdam(params, **OPTIONS | options, process_group=transport)
    return take_steps(optimizer, params, steps, transport.rank), optimizer


@pytest.mark.parametrize("hosts", ["aabb", "abab", "abbaab", "abccba"])
@pytest.mark.parametrize("max_norm", [0, 5])
def test_the_warm_up_is_adamw_on_the_mean_over_all_ranks(hosts, max_norm):
    histories = simulate(len(hosts), lambda t: train(t, max_grad_norm=max_norm)[0], hosts=hosts)
    assert_identical(histories)
    params = parameters()
    adamw = torch.optim.AdamW(params, lr=0.01, weight_decay=0.1)
    for step in range(4):
        for n, p in enumerate(params):
            p.grad = sum(gradient(p.shape, n, step, r) for r in range(len(hosts))) / len(hosts)
        if max_norm:
            torch.nn.utils.clip_grad_norm_(params, max_norm)
        adamw.step()
    torch.testing.assert_close(histories[0][3], flat(params), atol=2e-6, rtol=0)


@pytest.mark.parametrize("max_norm", [0, 5])
def test_compressed_steps_follow_those_of_one_rank_per_host_with_its_mean_gradient(max_norm):
    def as_host(transport):
        params = parameters()
        optimizer = OneBitAdam(params, **OPTIONS, max_grad_norm=max_norm, process_group=transport)
        for step in range(40):
            for n, p in enumerate(params):
                p.grad = (
                    sum(gradient(p.shape, n, step, 3 * transport.rank + r) for r in range(3)) / 3
                )
            optimizer.step()
        return flat(params)

    ours = simulate(6, lambda t: train(t, 40, max_grad_norm=max_norm)[0][-1], hosts="aaabbb")[0]
    expected, begin = simulate(2, as_host)[0], flat(parameters())
    assert (ours - expected).norm() < 0.1 * (expected - begin).norm()


@given(
    sizes=st.lists(st.integers(0, 4000), min_size=1, max_size=5),
    hosts=st.sampled_from(["aabb", "ababab", "aabbcc"]),
    seed=st.integers(0, 2**31),
)
def test_replicas_stay_identical_whichever_gradients_are_missing(sizes, hosts, seed):
    random = torch.Generator().manual_seed(seed)
    missing = torch.rand(9, len(hosts), len(sizes), generator=random) < 0.3
    missing |= torch.rand(9, 1, len(sizes), generator=random) < 0.3

    def work(transport):
        params = parameters([(size,) for size in sizes])
        optimizer = OneBitAdam(params, **OPTIONS, max_grad_norm=3, process_group=transport)
        for step, absent in enumerate(missing):
            set_gradients(params, step, transport.rank)
            for p, gone in zip(params, absent[transport.rank], strict=True):
                p.grad = None if gone else p.grad
            before = [p.detach().clone() for p in params]
            optimizer.step()
            for p, old, idle in zip(params, before, absent.all(0), strict=True):
                assert torch.equal(p, old) == (idle or not p.numel())
        return flat(params)

    assert_identical(simulate(len(hosts), work, hosts=hosts))


@pytest.mark.parametrize("hosts", ["aabb", "aaaabbbb", "aabbccdd"])
def test_traffic_and_state_fall_by_the_ranks_per_host(hosts):
    def work(transport):
        _, optimizer = train(transport, 8, [(2**16,)] * 2, refresh_interval=16)
        state = [v for s in optimizer.state.values() for v in s.values() if torch.is_tensor(v)]
        assert optimizer.stats()["hierarchical"]
        return optimizer.stats()["bits_per_parameter"], sum(v.nbytes for v in state) / 2**17

    local = hosts.count("a")
    expected = traffic.formula(len(hosts) // local, 16) / local, 8.13 / local
    for figures in simulate(len(hosts), work, hosts=hosts):
        assert figures == pytest.approx(expected, rel=0.06)


def test_compressed_steps_move_bits_and_not_parameters_within_a_host(monkeypatch):
    gathered, all_gather = [], ThreadTransport.all_gather

    def counted(transport, received, sent):
        gathered.append(sent.nbytes)
        return all_gather(transport, received, sent)

    def work(transport):
        _, optimizer = train(transport, 6, [(2**16,)], refresh_interval=64)
        monkeypatch.setattr(ThreadTransport, "all_gather", counted)
        take_steps(optimizer, optimizer.param_groups[0]["params"], [6, 7], transport.rank)

    simulate(4, work, hosts="aabb")
    assert 2**15 / 8 < max(gathered) < 2**15 / 7


@pytest.mark.parametrize("step", [2, 7])
def test_an_overflow_on_one_rank_is_skipped_by_the_owners_of_all_shards(step):
    def work(transport):
        _, optimizer = train(transport, step)
        params = optimizer.param_groups[0]["params"]
        set_gradients(params, step, transport.rank)
        if transport.rank == 3:
            params[-1].grad[0] = torch.inf
        optimizer.step()
        return take_steps(optimizer, params, range(step, 24), transport.rank)[-1]

    with pytest.warns(CompressedOptimWarning, match="All ranks skipped"):
        finals = simulate(4, work, hosts="aabb")
    assert_identical([*finals, simulate(4, train, hosts="aabb")[0][0][-1]])


def test_memory_formats_added_groups_and_copies_keep_replicas_identical():
    def work(transport):
        params = parameters([(8, 5, 9, 9), (3000,)])
        if transport.rank != 1:
            params[0].data = params[0].data.to(memory_format=torch.channels_last)
        optimizer = OneBitAdam(params[:1], **OPTIONS, process_group=transport)
        take_steps(optimizer, params, 6, transport.rank)
        optimizer.add_param_group({"params": params[1:]})
        take_steps(optimizer, params, range(6, 9), transport.rank)
        levels = optimizer.placement.shards.transport, optimizer.placement.replicas.transport
        shared = {id(t): t for t in (transport, *levels)}
        params, optimizer = copy.deepcopy((params, optimizer), shared)
        return take_steps(optimizer, params, range(9, 12), transport.rank)

    histories = simulate(4, work, hosts="aabb")
    assert_identical(histories)
    assert (histories[0][-1] != histories[0][-2]).all()


def test_subgroups_each_find_their_own_hosts():
    def work(transport):
        return train(transport.split(list(range(transport.rank % 2, 8, 2))))[0]

    expected = simulate(4, train, hosts="aabb")[0][0]
    assert_identical([*simulate(8, work, hosts="aaaabbbb"), expected])


@pytest.mark.parametrize(
    ("hosts", "problem"),
    [("aa", "on one host"), ("ab", "each host has one rank"), ("aab", "from 1 to 2")],
)
def test_where_a_hierarchy_does_not_fit_true_is_an_error_and_auto_is_flat(hosts, problem, recwarn):
    with pytest.raises(ValueError, match=f"hierarchical is True, but .*{problem}"):
        simulate(len(hosts), partial(train, hierarchical=True), hosts=hosts)
    auto = simulate(len(hosts), train, hosts=hosts)[0]
    assert any(problem in str(warning.message) for warning in recwarn) == (hosts == "aab")
    assert not auto[1].stats()["hierarchical"]
    assert_identical([auto[0], simulate(len(hosts), partial(train, hierarchical=False))[0][0]])


def test_false_stays_flat_on_several_hosts():
    flat_run = simulate(4, partial(train, hierarchical=False), hosts="aabb")[0][0]
    assert_identical([flat_run, simulate(4, train)[0][0]])


@pytest.mark.slow
def test_hosts_in_network_namespaces_are_found_and_their_link_carries_a_bit_per_parameter():
    if not network.available() and not os.environ.get("CI"):
        pytest.skip("network namespaces need root and iproute2")
    ranks = traffic.on_hosts(partial(traffic.traffic, "auto", sizes=[2**20] * 3), 2)
    for rank in ranks:
        assert traffic.formula(2) < rank["sent"] < 1.3
        assert traffic.formula(2) < rank["received"] < 1.3
        assert rank["state"] == pytest.approx(8.13 / 2, rel=0.01)
