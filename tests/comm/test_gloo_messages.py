"""Over Gloo, all-to-alls and gathers are made of sends and receives."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from compressed_optim.comm.buckets import plan
from compressed_optim.comm.exchange import Exchange
from compressed_optim.comm.group import Group
from compressed_optim.comm.transports.base import Solo
from compressed_optim.comm.transports.torch_distributed import TorchTransport, _Collectives
from compressed_optim.kernels.tables import Slices
from tests.helpers import on_gloo

CPU = torch.device("cpu")


class Recorder:
    """Rank 1 of 3, which notes its calls."""

    def __init__(self, gone=None):
        self.calls, self.gone = [], gone
        self.rank, self.size = lambda: 1, lambda: 3

    def send(self, _, peer, __):
        return self._post("send", peer)

    def recv(self, _, peer, __):
        return self._post("recv", peer)

    def _post(self, kind, peer):
        if peer == self.gone:
            raise RuntimeError("Connection closed by peer")
        self.calls.append((kind, peer))
        return SimpleNamespace(wait=lambda: self.calls.append("wait"))


def test_a_rank_asks_for_everything_before_it_sends_and_waits_once_for_each():
    group = Recorder()
    pending = _Collectives(group, "gloo", Solo).all_to_all(torch.zeros(3, 2), torch.ones(3, 2))
    pending.wait()
    pending.wait()
    assert group.calls == [("recv", 0), ("recv", 2), ("send", 2), ("send", 0), *["wait"] * 4]


@pytest.mark.parametrize(("collective", "shape"), [("all_gather", [2]), ("all_to_all", [3, 2])])
def test_an_announced_collective_is_asked_for_at_once_and_not_again(collective, shape):
    group, rows = Recorder(), torch.zeros(3, 2)
    transport = Group(_Collectives(group, "gloo", Solo), CPU, timeout=5)
    transport.expect(rows)
    assert group.calls == [("recv", 0), ("recv", 2)]
    getattr(transport, collective)(rows, torch.ones(shape))
    assert group.calls[2:] == [("send", 2), ("send", 0)]


def test_an_exchange_asks_for_both_stages_of_every_bucket_before_it_sends_any():
    group, sizes = Recorder(), np.array([2 * 10**7])
    buckets = plan(Slices.whole(sizes, sizes > 0), rank=1, world_size=3)
    transport = Group(_Collectives(group, "gloo", Solo), CPU)
    exchange = Exchange(buckets, transport, CPU)
    pipeline = exchange.start(*[lambda *_: None] * 3)
    pipeline.wait()
    assert len(buckets) == 3
    assert [call[0] for call in group.calls if call != "wait"] == ["recv"] * 12 + ["send"] * 12
    assert pipeline.payload == transport.bytes_sent


def test_a_rank_that_has_already_gone_is_reported_by_wait():
    pending = _Collectives(Recorder(gone=2), "gloo", Solo).all_gather(
        torch.zeros(3, 2), torch.ones(2)
    )
    for _ in range(2):
        with pytest.raises(RuntimeError, match="closed by peer"):
            pending.wait()


def test_the_rank_that_has_gone_is_named_as_the_launcher_numbers_it():
    group = Group(_Collectives(Recorder(gone=2), "gloo", Solo, names=[4, 6, 8]), CPU)
    with pytest.raises(RuntimeError, match="rank 6 lost touch with rank 8: it has died"):
        group.stack(torch.ones(2))


def beside_other_messages():
    rank, transport = dist.get_rank(), TorchTransport(None, torch.device("cpu"))
    note, rows = torch.zeros(1), torch.zeros(20, 2, 1)
    own = dist.irecv(note, 1 - rank)
    if rank:  # so that rank 0 has dropped its buffers before anything can travel
        dist.barrier()
    transport.all_to_all(torch.zeros(2, 10**5), torch.ones(2, 10**5))
    gc.collect()
    if not rank:
        dist.barrier()
    values = torch.arange(20.0)[:, None] + 100 * rank
    for row in rows[::3].unbind()[::-1]:
        transport.expect(row)
    for pending in [*map(transport.all_gather, rows, values)][::-1]:
        pending.wait()
    dist.send(torch.tensor([7.0]), 1 - rank)
    own.wait()
    return note.item(), rows.squeeze().tolist()


def test_many_in_flight_mix_neither_with_each_other_nor_with_abandoned_ones_nor_with_the_users():
    expected = 7, [[number, 100 + number] for number in range(20)]
    assert on_gloo(2, beside_other_messages) == [expected] * 2
