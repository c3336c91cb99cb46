import platform

import pytest
import torch

from compressed_optim import OneBitAdam, kernels
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.kernels import _native
from tests.helpers import assert_identical, flat, parameters, take_steps
from tests.kernels.contract import CPU


def test_the_default_is_the_widest_path_that_torch_also_finds():
    expected = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability())
    if platform.machine() in ("aarch64", "arm64"):
        expected = "neon"
    assert kernels.select(CPU).name == (expected or "portable")


def test_an_override_that_is_not_available_lists_the_choices(monkeypatch):
    monkeypatch.setenv(kernels.OVERRIDE, "avx9000")
    with pytest.raises(ValueError, match=r"avx9000.*portable, reference"):
        kernels.select(CPU)


@pytest.mark.parametrize("name", ["portable", "reference"])
def test_torchs_default_type_changes_nothing(monkeypatch, name):
    def train(transport, params):
        optimizer = OneBitAdam(params, freeze_step=1, process_group=transport)
        for _ in range(3):
            for p in params:
                p.grad = p.detach() + transport.rank
            optimizer.step()
        return flat(params)

    monkeypatch.setenv(kernels.OVERRIDE, name)
    results = []
    for dtype in (torch.float32, torch.bfloat16):
        replicas = [parameters(), parameters()]
        torch.set_default_dtype(dtype)
        try:
            results += simulate(2, lambda t, replicas=replicas: train(t, replicas[t.rank]))
        finally:
            torch.set_default_dtype(torch.float32)
    assert_identical(results)


def test_every_path_trains_to_the_same_bits(monkeypatch):
    def train(transport):
        params = parameters()
        optimizer = OneBitAdam(params, freeze_step=3, max_grad_norm=1, process_group=transport)
        return take_steps(optimizer, params, 20, transport.rank), optimizer.stats()["kernel"]

    histories = []
    for name in [*_native.instruction_sets(), "reference"]:
        monkeypatch.setenv(kernels.OVERRIDE, name)
        history, used = simulate(3, train)[0]
        assert used == name
        histories.append(history)
    assert_identical(histories)
