"""The launch code against the stand-in for the driver, and the emulator's own checks."""

import copy
import functools
import threading

import numpy as np
import pytest
import torch

from compressed_optim import kernels
from compressed_optim.kernels import driver, nvrtc
from compressed_optim.kernels.nvrtc import CudaError
from compressed_optim.kernels.tables import Slices, TensorList
from compressed_optim.warnings import CompressedOptimWarning
from tests.kernels import contract
from tests.kernels.contract import BF16, CPU, F32, Inputs, assert_matches_reference
from tests.kernels.cuda_emulator import Emulator, compiler

GPU = torch.device("cuda", 1)


@pytest.fixture
def emulator(monkeypatch):
    monkeypatch.delenv(kernels.OVERRIDE, raising=False)
    monkeypatch.setattr(kernels, "_warn_once", functools.cache(kernels.warn))
    return Emulator(monkeypatch)


def test_a_new_thread_launches_on_the_tensors_device_and_its_current_stream(emulator):
    both = [emulator.kernels(ordinal) for ordinal in (0, 1)]
    emulator.streams |= {0: 0x7F00_0000_1000, 1: 0x7F00_0000_2000}
    seen = []

    def launch():
        for cuda in both:
            assert_matches_reference(cuda, contract.unpack, [2000])
            depth = emulator.library.context_depth()
            seen.append((emulator.read("last_device"), emulator.read("last_stream"), depth))

    (thread := threading.Thread(target=launch)).start()
    thread.join()
    assert seen == [(0, 0x7F00_0000_1000, 0), (1, 0x7F00_0000_2000, 0)]


def test_a_table_goes_up_once_for_each_stream_and_not_with_a_copy(emulator, monkeypatch):
    cuda, i, uploads = emulator.kernels(), Inputs([3000, 5], 0, "normal"), []
    upload = kernels.cuda.upload
    monkeypatch.setattr(kernels.cuda, "upload", lambda *args: uploads.append(1) or upload(*args))
    arguments = i.bits, i.table, i.tensors(), i.packed_tensors(), i.message()
    counts, launches = [], emulator.read("launches")
    for emulator.streams[0] in (0, 0, 64, 0, 64):
        cuda.apply_update(*arguments)
        counts.append(len(uploads))
    assert counts == [4, 4, 8, 8, 8]
    assert emulator.read("launches") == launches + 5
    assert i.bits.uploads
    assert not copy.deepcopy(i.bits).uploads


@pytest.mark.parametrize("operation", contract.OPERATIONS)
def test_aligned_blocks_take_the_wide_path(emulator, operation):
    def moved():
        return np.array([emulator.library.bytes_moved(size) for size in (1, 2, 4, 8, 16)])

    cuda, before = emulator.kernels(), moved()
    operation(cuda, Inputs([4096] * 6, 0, "normal", CPU, cuda.grad_dtypes, shift=0), 2)
    single, half, word, *wide = moved() - before
    assert single == half == 0
    assert word < 0.2 * sum(wide)  # scales and signs


@pytest.mark.parametrize(
    "barrier", ["  // the last blocks have been read", "  // the next have been written"]
)
def test_the_emulator_catches_a_missing_barrier(monkeypatch, barrier):
    cuda = Emulator(monkeypatch, ("statistics.h", f"__syncthreads();{barrier}", "")).kernels()
    with pytest.raises(AssertionError, match="differs"):
        assert_matches_reference(cuda, contract.statistics, [70_000])


@pytest.mark.parametrize(
    ("mutation", "problem"),
    [
        (("job.h", "__ballot_sync(kAllLanes, begun)", "begun ? __ballot_sync(~0u, 1) : 1"), "part"),
        (("access.h", "% sizeof(Wide) == 0", "% 2 == 0"), "misaligned"),
        (("access.h", "place(i) < left() ? *global", "place(i) <= left() ? *global"), "bounds"),
    ],
    ids=["divergent ballot", "misaligned wide load", "read past the end"],
)
def test_the_emulator_catches_what_would_fault_on_a_gpu(monkeypatch, mutation, problem):
    emulator = Emulator(monkeypatch, mutation)
    with pytest.raises(CudaError, match=f"cuLaunchKernel failed.*{problem}"):
        assert_matches_reference(emulator.kernels(), contract.apply_update, [1500, 7])
    assert emulator.library.context_depth() == 0


def test_a_gpu_gets_the_cuda_kernels_which_a_copy_keeps(emulator):
    cuda = copy.deepcopy(kernels.select(GPU))
    assert (cuda.name, cuda.device) == ("cuda", GPU)


def test_tensors_on_the_cpu_never_reach_a_gpu(emulator):
    cuda, i = kernels.select(GPU), Inputs([8], 0, "normal")
    with pytest.raises(ValueError, match="on another device"):
        cuda.unpack(i.bits, i.tensors(), i.message())
    with pytest.raises(ValueError, match="contiguous bytes on cuda:1"):
        cuda.average_variance(i.floats, i.table, i.float_message()[None], i.out(i.floats))


def test_only_gradients_may_mix_types(emulator):
    sizes = np.array([8])
    mixed = TensorList([torch.zeros(8, dtype=BF16)], sizes, F32, CPU, [F32, BF16])
    slices, message = Slices.whole(sizes, sizes > 0), torch.zeros(8, dtype=torch.uint8)
    with pytest.raises(ValueError, match="wrong type"):
        emulator.kernels().unpack(slices, mixed, message)
    with pytest.raises(ValueError, match="wrong type"):
        kernels.select(CPU).unpack(slices, mixed, message)
    with pytest.raises(ValueError, match=r"but got 8 torch\.bfloat16"):
        TensorList(mixed.tensors, sizes, F32, CPU, [F32])


@pytest.mark.parametrize(("version", "wheel"), [("12.8", "nvrtc-cu12"), ("13.0", "nvrtc==13")])
def test_without_nvrtc_one_warning_names_the_install_command(emulator, monkeypatch, version, wheel):
    monkeypatch.setattr(nvrtc, "_places", lambda major: ["/absent/libnvrtc.so"])
    monkeypatch.setattr(torch.version, "cuda", version)
    command = f'pip install "nvidia-cuda-{wheel}'
    with pytest.warns(CompressedOptimWarning, match=f"reference.*not found.*{command}") as notices:
        assert {kernels.select(GPU).name for _ in range(2)} == {"reference"}
    assert len(notices) == 1
    monkeypatch.setenv(kernels.OVERRIDE, "cuda")
    with pytest.raises(CudaError, match=f"{kernels.OVERRIDE} is 'cuda'.*{command}"):
        kernels.select(GPU)


def test_torchs_own_version_of_nvrtc_comes_first(monkeypatch):
    compiler(12), compiler(13)
    for major, other in (12, 13), (13, 12):
        monkeypatch.setattr(torch.version, "cuda", f"{major}.0")
        assert [found.version[0] for found in nvrtc.compilers()] == [major, other]


def test_an_image_that_the_driver_refuses_gives_way_to_the_next_compilers(emulator, monkeypatch):
    best, refused = compiler(), copy.copy(compiler())
    refused.image_for = lambda architecture: b"from a newer CUDA"
    monkeypatch.setattr(nvrtc, "compilers", lambda: [refused, best])
    assert_matches_reference(emulator.kernels(), contract.unpack, [8])


def test_without_a_driver_or_on_rocm_it_is_the_reference(emulator, monkeypatch):
    monkeypatch.setattr(driver, "LIBRARY", "/absent/libcuda.so.1")
    with pytest.warns(CompressedOptimWarning, match="driver could not be loaded"):
        assert kernels.select(GPU).name == "reference"
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.warns(CompressedOptimWarning, match="no native kernels for ROCm"):
        assert kernels.select(GPU).name == "reference"
