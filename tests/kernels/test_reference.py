"""The reference against the mathematics, and the wire format against its description."""

import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compressed_optim.kernels import wire
from compressed_optim.kernels.interface import SKETCH
from compressed_optim.kernels.reference import ReferenceKernels
from compressed_optim.kernels.tables import Slices, TensorList
from tests.kernels.contract import CPU, F16, F32


def tensors(*tensors):
    return TensorList(tensors, np.array([t.numel() for t in tensors]), tensors[0].dtype, CPU)


def pack(values, dtype=F32):
    residual = torch.zeros(len(values), dtype=dtype)
    slices = Slices.whole(np.array([len(values)]), np.array([True]))
    out = torch.empty(slices.message_bytes, dtype=torch.uint8)
    ReferenceKernels().pack(slices, tensors(values), tensors(residual), out)
    return out, residual


def test_a_short_block_is_a_scale_and_one_word_of_bits():
    payload, _ = pack(torch.tensor([-3.0, 3, 3, -3, 3, 3, 3, 3, 3, -3]))
    assert payload.numpy().tobytes() == struct.pack("<fI", 3.0, 0b10_0000_1001)


@given(count=st.integers(1, 4000), seed=st.integers(0, 1000))
def test_a_block_decodes_to_its_signs_times_its_root_mean_square(count, seed):
    values = torch.randn(count, generator=torch.Generator().manual_seed(seed))
    payload, residual = pack(values)
    expected = torch.cat([b.sign() * b.square().mean().sqrt() for b in values.split(1024)])
    torch.testing.assert_close(wire.decode(payload, count), expected)
    torch.testing.assert_close(expected + residual, values)
    assert len(payload) == 4 * -(-count // 1024) + 4 * -(-count // 32)


def test_a_float16_residual_saturates():
    _, residual = pack(torch.tensor([1e7, 0, 0, 0]), F16)
    assert residual.tolist() == [65504, -65504, -65504, -65504]


def test_the_sketch_estimates_the_squared_norm_without_bias():
    # Constant and periodic gradients are the ones that poor signs would get wrong.
    grads = tensors(torch.ones(3000), torch.arange(70_000.0) % 32, torch.ones(40))
    reports = torch.tensor(
        np.stack([ReferenceKernels().statistics(grads, seed) for seed in range(200)])
    )
    exact = torch.stack([g.square().sum() for g in grads.tensors])
    torch.testing.assert_close(reports[0, :, SKETCH], exact)
    ratios = reports[:, :, :SKETCH].square().sum(-1) / exact
    assert (ratios.mean(0) - 1).abs().max() < 0.08
    assert ratios.std(0).max() < 1.2 * (2 / SKETCH) ** 0.5


def test_the_sketch_is_linear():
    a, b = torch.randn(2, 5000, generator=torch.Generator().manual_seed(0))
    sa, sb, both = (ReferenceKernels().statistics(tensors(g), 3)[0, :SKETCH] for g in (a, b, a + b))
    torch.testing.assert_close(sa + sb, both, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "row", [(0, 1, 1024, 0), (0, 0, 1000, 0), (0, 1024, 1024, 0), (0, 0, 1024, 2), (0, 0, 1024, -4)]
)
def test_a_slice_outside_its_tensor_or_off_a_block_is_refused(row):
    with pytest.raises(ValueError, match="whole blocks"):
        Slices(np.array([row]), np.array([2000]), wire.ONE_BIT)


@pytest.mark.parametrize("tensor", [torch.zeros(7), torch.zeros(8).half(), torch.zeros(16)[::2]])
def test_a_tensor_list_refuses_a_tensor_of_another_size_type_or_stride(tensor):
    with pytest.raises(ValueError, match="expected 8 contiguous"):
        TensorList([tensor], np.array([8]), F32, CPU)
