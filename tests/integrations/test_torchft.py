"""Hosts are threads here, with a real lighthouse and real Gloo links between them."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchft.coordination import LighthouseServer

from compressed_optim import OneBitAdam, OneBitDiLoCo, load_checkpoint, save_checkpoint
from compressed_optim.checkpoints import handover
from compressed_optim.comm.group import Group, LostRankError
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.integrations import _lighthouse, torchft
from compressed_optim.integrations._quorum import Quorum, Report
from compressed_optim.integrations.torchft import Membership
from tests.helpers import assert_identical, flat

pytestmark = pytest.mark.filterwarnings("ignore:After step .* the hosts are", "ignore:Waiting ")


class DiedError(Exception):
    pass


@pytest.fixture
def address(monkeypatch):
    for module in (torchft, _lighthouse):
        monkeypatch.setattr(module, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(torchft, "FIRST_PATIENCE", 1)
    server = LighthouseServer("127.0.0.1:0", 1, 600_000, 10, 1000)
    yield f"127.0.0.1:{server.address().rpartition(':')[2]}"
    server.shutdown()


class Host:
    def __init__(self, address, seed=0, min_hosts=2, width=40, timeout=20, **options):
        self.model = nn.Sequential(
            nn.Embedding(50, width), nn.BatchNorm1d(width), nn.Linear(width, 9)
        )
        random = torch.Generator().manual_seed(seed)
        for p in self.model.parameters():
            p.data = torch.randn(p.shape, generator=random)
        inner = torch.optim.AdamW(self.model.parameters(), 0.02, weight_decay=0)
        options |= {"drift_check_interval": 1, "on_drift": "raise", "timeout": timeout}
        self.optimizer = OneBitDiLoCo(inner, **options)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        self.hosts = Membership(address, min_hosts=min_hosts, **self.parts)
        self.sizes = {}  # by step

    def train(self, total, each=lambda host, step: None):
        try:
            for step in self.hosts.steps(total):
                each(self, step)
                self.sizes[step] = self.hosts.world_size
                learn(self.model, step, self.hosts.rank)
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.scheduler.step()
        except DiedError:
            return None
        finally:  # as when its process ends
            if self.hosts._lighthouse:
                self.hosts.disconnect()
                self.hosts._lighthouse.leave()
        return self

    def weights(self):
        return flat([*self.model.parameters(), self.model[1].running_mean])


def learn(model, step, rank):
    tokens = torch.randint(45, (6,), generator=torch.Generator().manual_seed(100 * step + rank))
    nn.functional.cross_entropy(model(tokens), tokens % 9).backward()


def together(*works):
    with ThreadPoolExecutor(len(works)) as pool:
        return [future.result() for future in [pool.submit(work) for work in works]]


def dies_at(when):
    def each(_, step):
        if step == when:
            raise DiedError

    return each


def test_with_no_fault_it_is_the_run_of_a_process_group(address):
    def plain(transport):
        host = Host("unused")
        inner = torch.optim.AdamW(host.model.parameters(), 0.02, weight_decay=0)
        optimizer = OneBitDiLoCo(inner, process_group=transport)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        optimizer.attach(host.model)
        for step in range(14):
            learn(host.model, step, transport.rank)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        optimizer.synchronize()
        return host.weights()

    hosts = together(*[lambda: Host(address, min_hosts=3).train(14)] * 3)
    assert_identical([host.weights() for host in hosts] + simulate(3, plain))


def test_survivors_go_on_down_to_the_last_and_lose_none_of_their_steps(address):
    hosts = [Host(address, seed, min_hosts=3) for seed in range(3)]
    together(
        *(lambda h=h, n=n: h.train(24, dies_at(n)) for h, n in zip(hosts, (6, 14, 99), strict=True))
    )
    assert hosts[2].sizes == dict(enumerate([3] * 8 + [2] * 8 + [1] * 8))


def test_a_newcomer_takes_the_state_at_an_exchange(address, capsys):
    newcomer, may_come = Host(address, seed=1), threading.Event()

    def wait_for_it(_, step):
        if step == 9:
            may_come.set()
            while not (newcomer.hosts._lighthouse and newcomer.hosts._lighthouse._client):
                time.sleep(0.05)
            time.sleep(0.3)

    hosts = together(
        *[lambda: Host(address).train(20, wait_for_it)] * 2,
        lambda: may_come.wait(60) and newcomer.train(20),
    )
    assert_identical([host.weights() for host in hosts])
    assert newcomer.sizes == dict.fromkeys(range(12, 20), 3)
    assert [host.scheduler.last_epoch for host in hosts] == [20] * 3
    assert [int(state["step"]) for state in newcomer.optimizer.state.values()] == [20] * 5
    assert "Fetching step 12 from 127.0.0.1/" in capsys.readouterr().err
    # The rows of tokens that never come.
    assert torch.equal(newcomer.model[0].weight[45:], Host(address).model[0].weight[45:])


def failing(host, collective, step, error):
    """Its ``collective``-th from ``step`` on raises. Returns a list that then gains an entry."""
    count, struck = itertools.count(1), []
    for group in (host.optimizer.placement.world, host.optimizer.placement.replicas):
        for name in ("all_reduce", "all_to_all", "all_gather", "broadcast"):

            def call(*arguments, name=name, group=group):
                if host.optimizer.rule.progress.step >= step and next(count) == collective:
                    struck.append(True)
                    raise error()
                return getattr(Group, name)(group, *arguments)

            setattr(group, name, call)
    return struck


@pytest.mark.parametrize("collective", [1, 2, 5, 6, 7, 8, 11, 12])
def test_an_exchange_is_applied_by_all_survivors_or_by_none_wherever_it_breaks(address, collective):
    """The host dies at an even collective, and only loses its link at an odd one."""
    hosts = [Host(address, min_hosts=3) for _ in range(3)]
    error = partial(LostRankError, 0, None, "a reset") if collective % 2 else DiedError
    struck = failing(hosts[0], collective, 4, error)
    left = [h for h in together(*(lambda h=h: h.train(9) for h in hosts)) if h]
    assert struck
    assert_identical([host.weights() for host in left])
    assert [list(host.sizes) for host in left] == [[*range(9)]] * (2 + collective % 2)


def test_each_host_saves_alone_and_the_furthest_checkpoint_wins(address, tmp_path):
    def saving(name, when):
        def each(host, step):
            if step == when:
                save_checkpoint(tmp_path / name, **host.parts)

        return lambda: Host(address).train(12, each)

    def resuming(name, total):
        host = Host(address, seed=1, min_hosts=3)
        if name:
            load_checkpoint(tmp_path / name, **host.parts)
        return host.train(total)

    together(saving("a", 6), saving("b", 10))
    hosts = together(*(lambda name=name: resuming(name, 16) for name in ("a", "b", None)))
    assert_identical([host.weights() for host in hosts])
    assert [list(host.sizes) for host in hosts] == [[*range(10, 16)]] * 3

    def under_a_launcher(transport):
        host = Host("unused")
        inner = torch.optim.AdamW(host.model.parameters())
        optimizer = OneBitDiLoCo(inner, process_group=transport)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        parts = {"model": host.model, "optimizer": optimizer, "scheduler": scheduler}
        load_checkpoint(tmp_path / "ab"[transport.rank], **parts)
        return optimizer.stats()["step"]

    with pytest.warns(UserWarning, match="from 1 rank"):
        assert simulate(2, under_a_launcher) == [10, 10]


@pytest.mark.parametrize(
    ("how", "problem"),
    [
        ({"sync_every": 5}, "hosts differ in sync_every: 32 on 127.0.0.1/.*, 5 here"),
        ({"width": 8}, "hosts differ in the parameters"),
        ({}, r"two different runs: .* has run \w+ at step 8, and this host has run \w+ at step 30"),
    ],
)
def test_a_host_that_does_not_belong_is_told_why_and_the_run_goes_on(address, how, problem):
    stranger, may_come = Host(address, **how), threading.Event()
    stranger.optimizer.rule.progress.step = 0 if how else 30

    def wait_for_it(_, step):
        if step == 5:
            may_come.set()
            time.sleep(0.7)

    def intrude():
        may_come.wait(60)
        with pytest.raises(ValueError, match=problem):
            stranger.train(40)

    host, _ = together(lambda: Host(address, min_hosts=1).train(12, wait_for_it), intrude)
    assert host.sizes == dict.fromkeys(range(12), 1)


def test_replicas_that_are_given_one_path_take_turns_and_one_resumes_alone(
    address, tmp_path, monkeypatch
):
    def save(host, _):
        save_checkpoint(tmp_path / "both", **host.parts)

    together(*[lambda: Host(address).train(10, save)] * 2)
    monkeypatch.setattr(torchft, "RESUMING_SECONDS", 0.1)
    load_checkpoint(tmp_path / "both", **(host := Host(address)).parts)
    assert host.train(11).sizes == {9: 1, 10: 1}


def test_a_newcomer_joins_though_the_state_takes_longer_to_pack_than_hosts_wait(
    address, monkeypatch
):
    def slowly(*arguments, real=handover.packed):
        time.sleep(1.5)
        return real(*arguments)

    monkeypatch.setattr(handover, "packed", slowly)
    hosts = [Host(address, seed, min_hosts=3) for seed in (0, 0, 1)]
    together(*(partial(host.train, 16) for host in hosts))
    assert_identical([host.weights() for host in hosts])
    assert hosts[2].sizes[15] == 3


@pytest.mark.usefixtures("address")
def test_when_the_lighthouse_comes_back_all_hosts_go_on_together():
    servers = [LighthouseServer("127.0.0.1:0", 1, 600_000, 10, 1000)]
    own = f"127.0.0.1:{servers[0].address().rpartition(':')[2]}"

    def restart(host, step):
        if step == 6 and host.hosts.rank == 0:
            servers.pop().shutdown()
            time.sleep(2.5)  # so that the hosts' attempts to connect lie far apart
            servers.append(LighthouseServer(own, 1, 600_000, 10, 1000))

    hosts = together(*[lambda: Host(own).train(12, restart)] * 2)
    assert [host.sizes for host in hosts] == [dict.fromkeys(range(12), 2)] * 2
    assert_identical([host.weights() for host in hosts])


def test_a_quorum_that_has_an_older_report_of_this_host_is_not_taken(address, monkeypatch):
    ask, reports = _lighthouse.Lighthouse._ask, iter([{"step": 1}, {"step": 2}])
    monkeypatch.setattr(_lighthouse.Lighthouse, "_ask", lambda self, _: ask(self, next(reports)))
    lighthouse = _lighthouse.Lighthouse(*_lighthouse.parsed(address), timeout=20)
    assert lighthouse.quorum({"step": 2}) == [{"step": 2}]
    lighthouse.leave()


def test_no_wait_is_endless(address):
    with pytest.raises(TimeoutError, match="only 1 of the 2 hosts that it takes to start came"):
        Host(address, timeout=0.3).train(4)
    with pytest.raises(TimeoutError, match=r"127\.0\.0\.1:1 gave no quorum .* nothing listens"):
        Host("127.0.0.1:1", timeout=0.3).train(4)


def test_what_it_cannot_do_is_refused():
    model = nn.Linear(2, 2)

    def build(address="host", **options):
        optimizer = OneBitDiLoCo(torch.optim.SGD(model.parameters()), **options)
        Membership(address, model=model, optimizer=optimizer)
        return optimizer

    with pytest.raises(TypeError, match="needs a OneBitDiLoCo, not OneBitAdam"):
        Membership("host", model=model, optimizer=OneBitAdam(model.parameters()))
    with pytest.raises(ValueError, match="has overlap"):
        build(overlap=True)
    with pytest.raises(ValueError, match="has a process group"):
        simulate(2, lambda transport: build(process_group=transport))
    with pytest.raises(ValueError, match="must be HOST or HOST:PORT"):
        build("host:port")
    with pytest.raises(ValueError, match="add all groups before"):
        build().add_param_group({"params": [torch.zeros(1)]})
    (optimizer := build()).step()
    with pytest.raises(RuntimeError, match=r"in a loop over Membership\.steps"):
        optimizer.synchronize()


@pytest.mark.parametrize("typed", ["h:29510", " h ", "http://h:29510/", "http://H"])
def test_an_address_is_taken_as_people_write_it(typed):
    assert _lighthouse.parsed(typed) == ("h", 29510)


@given(st.data())
def test_all_hosts_conclude_the_same_and_none_follows_a_host_that_is_behind(data):
    fields = {name: st.sampled_from("xy") for name in ("run", "settings", "anchors")}
    fields |= {"facts": st.just({}), "step": st.integers(0, 2), "nonce": st.text(max_size=2)}
    fields |= {
        "finished": st.sampled_from([None, "a", "b"]),
        "link": st.none(),
        "patience": st.just(1),
    }
    one = st.builds(Report, **fields)
    reports = data.draw(st.lists(one, min_size=1, max_size=4, unique_by=lambda each: each.name))
    quorum, other = Quorum(reports), Quorum(data.draw(st.permutations(reports)))
    assert vars(quorum) == vars(other)
    assert quorum.first.step == max(each.step for each in quorum.kin)
    assert any(each.joined for each in quorum.kin) == any(each.joined for each in reports)
    assert not quorum.applies or {each.finished for each in quorum.current} == {quorum.applies}
