"""Our side of NCCL, against a stand-in for torch's back end. tests/gpu has the real one."""

from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from compressed_optim.comm.group import Group, LostRankError
from compressed_optim.comm.transports.base import Solo
from compressed_optim.comm.transports.torch_distributed import _Collectives, _Subgroup

CPU = torch.device("cpu")
ROWS = torch.zeros(3, 2)
WATCHDOG = timedelta(minutes=10)
COLLECTIVES = {
    "allreduce": lambda group: group.all_reduce(ROWS),
    "alltoall_base": lambda group: group.all_to_all(ROWS, ROWS),
    "_allgather_base": lambda group: group.all_gather(ROWS, ROWS[0]),
    "_reduce_scatter_base": lambda group: group.reduce_scatter(ROWS[0], ROWS),
    "broadcast": lambda group: group.broadcast(ROWS),
    "send": lambda group: group.send(ROWS[0], 1, 2),
}


@pytest.fixture
def nccl(monkeypatch):
    """Each collective takes ``seconds`` after the one before, on a clock that sleeping advances."""
    world = SimpleNamespace(now=0.0, busy_until=0.0, seconds=0.0, limits=[], events=[], made=[])

    class Backend:
        Options = SimpleNamespace

        def __init__(self, store, rank, size, options):
            self.rank, self.size, self.options = lambda: rank, lambda: size, options
            for name in "abort", "shutdown", "_group_start", "_group_end":
                setattr(self, name, partial(world.events.append, (name, len(world.made))))
            vars(self).update(dict.fromkeys(COLLECTIVES, self.start))
            world.made.append(self)

        def set_timeout(self, timeout):
            self.options._timeout = timeout

        def start(self, *arguments):
            world.limits.append(self.options._timeout)
            end = world.busy_until = max(world.busy_until, world.now) + world.seconds
            return mock.Mock(is_completed=lambda: world.now >= end)

    def sleep(_):
        world.now += 10

    def group(timeout):
        transport = _Subgroup("nccl", dist.HashStore(), 1, range(3), Solo, WATCHDOG)
        return Group(transport, CPU, timeout)

    clock = SimpleNamespace(monotonic=lambda: world.now, sleep=sleep)
    monkeypatch.setattr("compressed_optim.comm.transports.nccl.time", clock)
    monkeypatch.setattr(dist, "ProcessGroupNCCL", Backend, raising=False)
    world.group = group
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield world
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.parametrize("start", COLLECTIVES.values(), ids=COLLECTIVES)
def test_a_timeout_limits_every_collective(nccl, start):
    nccl.seconds = 100
    with pytest.raises(LostRankError, match="timed out after 60 s"):
        start(nccl.group(timeout=60)).wait()


def test_without_a_timeout_the_host_never_waits(nccl):
    nccl.seconds = 100
    nccl.group(timeout=None).all_reduce(ROWS).wait()
    assert (nccl.now, nccl.limits) == (0, [WATCHDOG])


def test_a_long_queue_that_moves_outlasts_the_timeout_and_the_watchdog(nccl):
    nccl.seconds, group = 3000, nccl.group(timeout=3600)
    [group.all_reduce(ROWS) for _ in range(5)][-1].wait()
    assert nccl.now == 15000
    assert all(limit.total_seconds() > 3600 * n for n, limit in enumerate(nccl.limits, start=1))
    assert nccl.made[0].options._timeout == WATCHDOG  # for the script's own collectives


def test_an_exchange_in_the_background_holds_the_host_only_once_it_is_needed(nccl):
    nccl.seconds, group = 100, nccl.group(timeout=60)
    background = group.background
    background.start(iter([background.link.all_reduce(ROWS)]))
    assert nccl.now == 0
    with pytest.raises(LostRankError, match="timed out"):
        background.wait()
    aborts = [("abort", 1), ("abort", 0)]
    assert nccl.events == [("_group_start", 1), *aborts, ("_group_end", 1)]


def test_destroy_process_group_shuts_our_communicators_down_and_optimizers_share_them(nccl):
    group = nccl.group(timeout=None)
    links = [group.like(group.transport).background for _ in range(3)]
    assert (len(links), len(nccl.made), nccl.events) == (3, 2, [])
    dist.destroy_process_group()
    assert nccl.events == [("shutdown", 1), ("shutdown", 0)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("alltoall_base", "all_to_all_single"),
        ("_allgather_base", "all_gather_single"),
        ("_reduce_scatter_base", "reduce_scatter_single"),
    ],
)
def test_no_deprecated_method_is_called_where_torch_has_its_successor(old, new):
    group = mock.create_autospec(dist.ProcessGroup, instance=True)
    group.rank, group.size = lambda: 1, lambda: 3
    COLLECTIVES[old](_Collectives(group, "nccl", Solo))
    assert [call[0] for call in group.method_calls] == [new if hasattr(group, new) else old]
