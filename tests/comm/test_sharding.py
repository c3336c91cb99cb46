import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from compressed_optim import kernels
from compressed_optim.comm import fusing
from compressed_optim.comm.sharding import FloatShards, bounds
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.kernels.tables import TensorList
from compressed_optim.kernels.wire import BLOCK
from tests.comm.contract import CPU

SIZES = st.lists(st.integers(0, 9000), min_size=1, max_size=8).map(np.array)


@given(sizes=SIZES, ranks=st.integers(1, 9))
def test_shards_are_whole_blocks_that_cover_each_tensor_once_and_evenly(sizes, ranks):
    starts, counts = bounds(sizes, ranks)
    for number, size in enumerate(sizes):
        owners = np.zeros(size)
        for start, count in zip(starts[:, number], counts[:, number], strict=True):
            assert start % BLOCK == 0 or not count
            assert count < size / ranks + 2 * BLOCK
            owners[start : start + count] += 1
        assert (owners == 1).all()
    assert np.array_equal(bounds(np.append(sizes, 5000), ranks)[0][:, :-1], starts)


def test_small_tensors_are_spread_over_the_ranks():
    assert bounds(np.full(12, 100), 4)[1].sum(axis=1).tolist() == [300] * 4


@given(sizes=SIZES, ranks=st.integers(2, 4))
def test_means_reach_their_owners_and_come_back(monkeypatch, sizes, ranks):
    monkeypatch.setattr(fusing, "FUSED_BYTES", 8000)  # more buckets than can be in flight

    def work(host):
        tensors = [torch.arange(float(size)) + ranks * host.rank for size in sizes]
        values = TensorList(tensors, sizes, torch.float32, CPU)
        shards = FloatShards(sizes, sizes > 0, host, kernels.select(CPU), CPU)
        starts = bounds(sizes, ranks)[0][host.rank]
        for tensor, mean, start in zip(
            tensors, shards.scatter(values).tensors, starts, strict=True
        ):
            if mean is not None:
                tensor[start : start + len(mean)] = mean
        shards.gather(values, sizes > 0)
        return torch.cat(tensors)

    expected = torch.cat([torch.arange(float(size)) + ranks * (ranks - 1) / 2 for size in sizes])
    for result in simulate(ranks, work):
        torch.testing.assert_close(result, expected)


def test_one_large_tensor_needs_no_buffer_of_its_size(monkeypatch):
    monkeypatch.setattr(fusing, "FUSED_BYTES", 2**16)
    sizes = np.array([2**20, 5])

    def work(host):
        shards = FloatShards(sizes, sizes > 0, host, kernels.select(CPU), CPU)
        return sum(buffer.nbytes for buffer in (shards._memory, *shards._spare))

    assert max(simulate(4, work)) < 4 * 2**20 / 4 + 3 * 2**16
