import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compressed_optim.kernels import _native, wire
from compressed_optim.kernels.cpu import CpuKernels
from compressed_optim.kernels.tables import Slices, TensorList
from tests.conftest import slow
from tests.kernels import contract
from tests.kernels.contract import CPU, F16, F32, assert_matches_reference

# In `make test`, test_selection.py holds the narrower ones to the same bits.
WIDEST, *NARROWER = _native.instruction_sets()


@pytest.fixture(params=[WIDEST, *slow(NARROWER)])
def kernels(request):
    return CpuKernels(request.param, _native.run)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("operation", contract.OPERATIONS)
@pytest.mark.parametrize("kind", contract.KINDS)
def test_edge_sizes_match_the_reference_bit_for_bit(kernels, operation, kind):
    assert_matches_reference(kernels, operation, contract.EDGE_SIZES, kind=kind)


@pytest.mark.parametrize("operation", contract.OPERATIONS)
@given(
    sizes=st.lists(st.integers(1, 5000), min_size=1, max_size=4),
    seed=st.integers(0, 2**31),
    kind=st.sampled_from(contract.KINDS),
    replicas=st.integers(1, 7),
)
def test_any_shapes_match_the_reference_bit_for_bit(
    kernels, operation, sizes, seed, kind, replicas
):
    assert_matches_reference(kernels, operation, sizes, seed=seed, kind=kind, replicas=replicas)


@pytest.mark.parametrize("operation", contract.OPERATIONS)
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_results_do_not_depend_on_the_thread_count(kernels, operation, threads, set_threads):
    set_threads(threads)
    assert_matches_reference(kernels, operation, [70_001, 5, 0, 33_000, 1024])


def test_every_finite_float16_residual_is_read_exactly(kernels):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(F16)
    every = every[every.isfinite()]
    sizes = np.ones(len(every), np.int64)  # a block of one element sends that element
    slices = Slices.whole(sizes, sizes > 0)
    out = torch.empty(slices.message_bytes, dtype=torch.uint8)
    zeros = TensorList(torch.zeros(len(every)).split(1), sizes, F32, CPU)
    kernels.pack(slices, zeros, TensorList(every.clone().split(1), sizes, F16, CPU), out)
    assert torch.equal(out.view(F32)[::2], every.float().abs())


def test_the_extension_was_built_with_openmp():
    assert _native.threaded()


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match="cannot run the mmx kernels"):
        assert_matches_reference(CpuKernels("mmx", _native.run), contract.unpack, [8])


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"message": torch.zeros(131, dtype=torch.uint8)}, "too short"),
        ({"message": torch.zeros(264, dtype=torch.uint8)[::2]}, "contiguous bytes"),
        ({"message": torch.zeros(134, dtype=torch.uint8)[2:]}, "whole word"),
        ({"message": torch.zeros(132)}, "contiguous bytes"),
        ({"values": TensorList([None], np.array([1024]), F32, CPU)}, "missing"),
        ({"values": TensorList([torch.zeros(8)], np.array([8]), F32, CPU)}, "other sizes"),
        (
            {"values": TensorList([torch.zeros(1024).half()], np.array([1024]), F16, CPU)},
            "wrong type",
        ),
        ({"slices": Slices.whole(np.array([1024]), np.array([True]), wire.BFLOAT16)}, "format"),
    ],
)
def test_a_call_that_would_leave_its_memory_is_refused(kernels, change, problem):
    sizes = np.array([1024])
    call = {
        "slices": Slices.whole(sizes, np.array([True])),
        "values": TensorList([torch.zeros(1024)], sizes, F32, CPU),
        "message": torch.zeros(132, dtype=torch.uint8),
    }
    kernels.unpack(**call)
    with pytest.raises(ValueError, match=problem):
        kernels.unpack(**call | change)
