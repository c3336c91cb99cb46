"""These tests run on a GPU, where they are marked ``gpu``, and with the same bodies without one."""

import pytest
import torch

from compressed_optim import kernels
from tests.kernels.cuda_emulator import Emulator


def first_gpu():
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def cuda(request, monkeypatch):
    """The CUDA kernels. Put their tensors on ``cuda.device``."""
    monkeypatch.delenv(kernels.OVERRIDE, raising=False)
    found = (
        kernels.select(first_gpu()) if request.param == "gpu" else Emulator(monkeypatch).kernels()
    )
    assert found.name == "cuda"
    return found


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return first_gpu() if request.param == "gpu" else torch.device("cpu")
