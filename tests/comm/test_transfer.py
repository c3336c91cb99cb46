import io
import itertools
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compressed_optim.comm import transfer as module
from compressed_optim.comm.group import Group
from compressed_optim.comm.hosts import hierarchy
from compressed_optim.comm.transfer import transfer
from compressed_optim.comm.transports.grid import Grid
from compressed_optim.comm.transports.threads import simulate

CPU = torch.device("cpu")


def sent(data, src, dst, prepare=lambda group, stream: None):
    """Among two hosts of two ranks."""

    def work(transport):
        group = Group(Grid(hierarchy(transport, True, CPU)), CPU)
        stream = io.BytesIO(data if group.rank == src else b"")
        prepare(group, stream)
        transfer(group, stream, src, dst, "Fetching it")
        return stream.getvalue()

    return simulate(4, work, hosts="aabb")


@given(st.integers(0, 4 * module.FEWEST_BYTES), st.permutations(range(4)))
def test_the_bytes_arrive_on_that_rank_alone(size, ranks):
    data, (src, dst, *_) = random.Random(size).randbytes(size), ranks
    assert sent(data, src, dst) == [data * (rank in (src, dst)) for rank in range(4)]


@pytest.mark.parametrize(("seconds", "growth"), [(0, [1, 2, 4, 1]), (2, [1] * 8)])
def test_rounds_grow_only_while_they_are_quick(monkeypatch, seconds, growth):
    sizes = []

    def watch(group, stream):
        if group.rank == 3:
            stream.write = lambda data: sizes.append(len(data))

    clock = itertools.count(0, seconds)
    monkeypatch.setattr(module, "time", type("Time", (), {"monotonic": lambda: next(clock)}))
    sent(bytes(8 * module.FEWEST_BYTES), 0, 3, watch)
    assert sizes == [module.FEWEST_BYTES * factor for factor in growth]


def test_bytes_that_change_on_the_way_are_refused():
    def corrupt(group, _):
        def send(values, *ends, real=group.send):
            values[0] += group.rank == 0
            return real(values, *ends)

        group.send = send

    with pytest.raises(OSError, match="what rank 2 received is not what rank 0 sent"):
        sent(b"abc", 0, 2, corrupt)


def test_a_stream_that_fails_is_named_on_every_rank():
    def work(transport):
        stream = io.BytesIO(b"abc") if transport.rank else io.BufferedReader(io.BytesIO())
        with pytest.raises(OSError, match="Fetching it failed on rank 0"):
            transfer(Group(transport, CPU), stream, 2, 0, "Fetching it")

    simulate(3, work)
