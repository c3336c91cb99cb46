"""Exact steps that send 16 bits per element. Run as a module, it is one rank under mpiexec."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from compressed_optim import Adam, AdamScale, AdamW, OneBitAdam, OneBitLamb, ZeroOneAdam
from compressed_optim.comm import fusing
from compressed_optim.comm.transports.threads import simulate
from tests.conftest import ROOT
from tests.helpers import assert_identical, flat, gradient, parameters, take_steps

HALVES = [torch.float16, torch.bfloat16]
KINDS = [Adam, AdamW, AdamScale, OneBitAdam, ZeroOneAdam, OneBitLamb]


@pytest.mark.parametrize("kind", KINDS)
def test_sixteen_bits_halve_the_traffic_and_change_little(kind):
    def run(transport, dtype):
        params = parameters([(7,), (20_000,)])
        optimizer = kind(
            params, eps=0.1, max_grad_norm=100, communication_dtype=dtype, process_group=transport
        )
        before = optimizer.stats()["bytes_sent"]
        history = take_steps(optimizer, params, 2, transport.rank)
        return history, optimizer.stats()["bytes_sent"] - before

    exact, full = simulate(3, lambda transport: run(transport, torch.float32))[0]
    for dtype in HALVES:
        histories, sent = zip(*simulate(3, lambda t, d=dtype: run(t, d)), strict=True)
        assert_identical(histories)
        assert sent[0] / full == pytest.approx(0.5, abs=0.01)
        assert 0 < (histories[0] - exact).abs().mean() < 2e-5


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["fp16", torch.float64])
def test_other_types_are_refused(kind, dtype):
    with pytest.raises(ValueError, match=r"^communication_dtype .* torch\.bfloat16"):
        kind(parameters(), communication_dtype=dtype)


@pytest.mark.parametrize("dtype", HALVES)
def test_large_and_small_gradients_keep_their_precision(monkeypatch, dtype):
    monkeypatch.setattr(fusing, "FUSED_BYTES", 100)  # several buckets
    magnitudes = [1e17, 7e4, 1.0, 1e-9, 1e-24, 0.0]

    def grads(rank):
        """The last is the worst case: all of each rank's norm in the same element."""
        noisy = [m * (1 + gradient(11, 0, 0, rank).abs()) for m in magnitudes]
        return [*noisy, torch.eye(11)[3] * 65535]

    def run(transport):
        params = parameters([(11,)] * 7)
        for p, grad in zip(params, grads(transport.rank), strict=True):
            p.grad = grad
        optimizer = Adam(params, betas=(0, 0), communication_dtype=dtype, process_group=transport)
        optimizer.step()
        return 4 * flat(optimizer.state[p]["exp_avg"] for p in params)

    assert_identical(sums := simulate(4, run))
    expected = sum(flat(grads(rank)) for rank in range(4))
    torch.testing.assert_close(sums[0], expected, rtol=torch.finfo(dtype).eps, atol=0)


def every_kind_of_sum(rank, **options):
    """Sixteen bits, float64 and lazy rows, in one optimizer."""
    finals = []
    for dtype in HALVES:
        narrow, table, wide = parameters([(101,), (9, 2), (33,)])
        params = [narrow, table, nn.Parameter(wide.detach().double())]
        optimizer = Adam(params, lazy_mode=True, communication_dtype=dtype, **options)
        for step in range(3):
            for number, p in enumerate(params):
                p.grad = gradient(p.shape, number, step, rank).to(p.dtype) / 3
            table.grad = (table.grad * (torch.arange(9) < step * rank)[:, None]).to_sparse(1)
            optimizer.step()
        finals.append(flat(params))
    return flat(finals)


@pytest.mark.slow
def test_gloo_and_mpi_give_the_bits_that_threads_do(tmp_path):
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable]
    command += ["-m", "mpi4py", "-m", __name__, tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    real = [final for rank in range(2) for final in torch.load(tmp_path / str(rank))]
    assert_identical(real + simulate(2, lambda t: every_kind_of_sum(t.rank, process_group=t)))


if __name__ == "__main__":
    from mpi4py import MPI

    folder, me = Path(sys.argv[1]), MPI.COMM_WORLD.rank
    dist.init_process_group("gloo", f"file://{folder}/store", rank=me, world_size=2)
    torch.save(
        [every_kind_of_sum(me, comm_backend_name=n) for n in ("gloo", "mpi")], folder / str(me)
    )
    dist.destroy_process_group()
