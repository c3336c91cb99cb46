"""Real process groups on one GPU. benchmarks/gpu_check trains on two ranks over NCCL."""

from functools import partial

import pytest
import torch.distributed as dist

from compressed_optim.comm.transports.base import Solo
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.comm.transports.torch_distributed import TorchTransport
from tests.comm.contract import CPU, exercise
from tests.gpu.training import assert_follows, train
from tests.helpers import assert_identical, on_gloo


@pytest.fixture
def group_of_one(device):
    backend = "gloo" if device == CPU else "nccl"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield backend
    dist.destroy_process_group()


def test_one_rank_keeps_the_contract_over_the_devices_own_back_end(device, group_of_one):
    transport = TorchTransport(None, device)
    assert transport.name == group_of_one
    assert_identical([exercise(transport, device), exercise(Solo())])
    assert_identical([train(transport, 0, device)[0], train(Solo(), 0, CPU)[0]])


def gloo_rank(device):
    runs = [train(None, dist.get_rank(), device, overlap=o)[0] for o in (False, True)]
    return exercise(None, device), *runs


@pytest.mark.slow
def test_gloo_processes_carry_the_devices_tensors(device):
    means, *runs = zip(*on_gloo(2, partial(gloo_rank, device)), strict=True)
    assert_identical([*means, *simulate(2, exercise)])
    for overlap, histories in zip((False, True), runs, strict=True):
        expected, _ = simulate(2, lambda t, o=overlap: train(t, t.rank, CPU, overlap=o))[0]
        assert_identical(histories)
        assert_follows(histories[0], expected, device)
