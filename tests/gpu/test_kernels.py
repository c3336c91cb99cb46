import mmap

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compressed_optim import kernels
from compressed_optim.kernels import native, wire
from compressed_optim.kernels.interface import SKETCH, TILE
from compressed_optim.kernels.jobs import Job, Operation, Received
from compressed_optim.kernels.tables import Mirror, Slices, TensorList
from tests.kernels import contract
from tests.kernels.contract import BF16, CPU, F16, F32, Inputs, assert_matches_reference


@pytest.mark.parametrize("operation", contract.OPERATIONS)
@pytest.mark.parametrize(
    ("kind", "shift"), [("normal", 0), ("normal", 1), *((k, None) for k in contract.KINDS[1:])]
)
def test_edge_sizes_match_the_reference_bit_for_bit(cuda, operation, kind, shift):
    assert_matches_reference(cuda, operation, contract.EDGE_SIZES, kind=kind, shift=shift)


@pytest.mark.parametrize("operation", contract.OPERATIONS)
@settings(max_examples=12)
@given(
    sizes=st.lists(st.integers(1, 5000) | st.sampled_from([1024, 2048]), min_size=1, max_size=4),
    seed=st.integers(0, 2**31),
    kind=st.sampled_from(contract.KINDS),
    replicas=st.integers(1, 7),
)
def test_any_shapes_match_the_reference_bit_for_bit(cuda, operation, sizes, seed, kind, replicas):
    options = {"seed": seed, "kind": kind, "replicas": replicas, "shift": None}
    assert_matches_reference(cuda, operation, sizes, **options)


@pytest.mark.parametrize("count", [32, 33, 1024, 1100])
def test_each_warp_finds_its_slice_among_many(cuda, count):
    sizes = [1 + number % 3 + 2048 * (number % 97 == 0) for number in range(count)]
    assert_matches_reference(cuda, contract.unpack, sizes)


def test_a_statistics_adds_more_tiles_than_a_warp_has_lanes(cuda):
    assert_matches_reference(cuda, contract.statistics, [33 * TILE + 1, 5, TILE], shift=0)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_a_master_is_rounded_to_even_and_never_to_infinity(cuda, dtype):
    step, most = torch.finfo(dtype).eps, torch.finfo(dtype).max
    master = torch.tensor([1 + step / 2, 1 + 3 * step / 2, -3.4e38, np.inf], device=cuda.device)
    seen, sizes = torch.zeros_like(master, dtype=dtype), np.array([4])
    param = TensorList([master], sizes, F32, cuda.device).mirrored(
        Mirror([seen], sizes, cuda.device)
    )
    cuda.reflect(Slices.whole(sizes, sizes > 0), param)
    assert seen.tolist() == [1, 1 + 2 * step, -most, np.inf]


def test_a_statistics_of_no_gradients_is_zero(cuda):
    report = cuda.statistics(TensorList([None], np.array([9]), F32, cuda.device), seed=1)
    assert report.device == cuda.device
    assert report.tolist() == [[0] * (SKETCH + 1)]


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_every_16_bit_gradient_is_read_exactly(cuda, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(dtype)
    every = every[~every.isnan()]
    sizes = np.array([len(every)])
    out = torch.empty(len(every), device=cuda.device)
    grad = TensorList([every.to(cuda.device)], sizes, F32, cuda.device, cuda.grad_dtypes)
    cuda.collect(Slices.whole(sizes, sizes > 0, wire.FLOAT32), grad, out.view(torch.uint8))
    assert torch.equal(out.cpu().view(torch.int32), every.float().view(torch.int32))


def test_denormal_values_are_not_flushed(cuda, monkeypatch):
    values = Inputs.values
    for scale in 1e-21, 1e-40:  # squares that are denormal; then the values themselves
        monkeypatch.setattr(Inputs, "values", lambda *args, scale=scale: values(*args) * scale)
        for operation in contract.OPERATIONS:
            assert_matches_reference(cuda, operation, [1500], shift=0)


def test_a_variance_that_is_nan_stays_nan_as_bfloat16(cuda):
    i = Inputs([8], 0, "normal", cuda.device)
    variance, out = i.tensors(), i.out(i.floats)
    variance.tensors[0].fill_(np.nan)
    cuda.pack_variance(i.floats, i.table, i.gradients(), variance, out)
    assert out.view(BF16).isnan().all()


def test_cpu_and_cuda_kernels_read_each_others_payloads(cuda):
    def mean(sender, owner, reader):
        sent, owned, read = (
            Inputs(contract.EDGE_SIZES, seed, "normal", k.device, shift=None)
            for seed, k in enumerate((sender, owner, reader))
        )
        sender.pack(sent.bits, sent.tensors(), sent.tensors(F16), message := sent.out(sent.bits))
        received = Received(message.to(owner.device).repeat(2, 1), rank=1)
        shared = owned.out(owned.bits)
        owner.pack(owned.bits, owned.tensors(), owned.tensors(F16), shared, received)
        reader.unpack(read.bits, result := read.tensors(), shared.to(reader.device))
        return torch.cat(result.tensors).cpu()

    cpu = kernels.select(CPU)
    expected = mean(cpu, cpu, cpu)
    assert torch.equal(mean(cpu, cuda, cpu), expected)
    assert torch.equal(mean(cuda, cpu, cuda), expected)


def vast(count, dtype, device):
    """A tensor of which only the parts that are touched take any memory, on the CPU."""
    if device.type == "cpu":
        no_reserve = 0x4000
        memory = mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE | no_reserve)
        return torch.frombuffer(memory, dtype=dtype)
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info(device)[0] < count * dtype.itemsize + 2**30:
        pytest.skip("this GPU has too little memory")
    return torch.empty(count, dtype=dtype, device=device)


def test_places_past_32_bits_are_reached(cuda):
    far, count, device = 2**32, 3000, cuda.device
    grad, out = vast(far + count, BF16, device), vast(far + 4 * count, torch.uint8, device)
    values = torch.randn(count, generator=torch.Generator().manual_seed(0)).to(BF16)
    grad[far:], out[far:] = values.to(device), 0
    sizes = np.array([len(grad)])
    grads = TensorList([grad], sizes, F32, device, cuda.grad_dtypes)
    cuda.collect(Slices(np.array([0, far, count, far]), sizes, wire.FLOAT32), grads, out)
    assert torch.equal(out[far:].view(F32).cpu(), values.float())

    message = (-values).to(device).view(torch.uint8)
    slices = Slices(np.array([0, far, count, 0]), sizes, wire.BFLOAT16)
    cuda.store(slices, TensorList([grad], sizes, BF16, device), message)
    assert torch.equal(grad[far:].cpu(), -values)

    last_tile = Slices(np.array([0, far, count, 0]), sizes, native.REPORTS)
    squares = cuda._statistics(Job(Operation.STATISTICS, last_tile, [grads]))[0, SKETCH].item()
    assert squares == pytest.approx(values.double().square().sum().item(), rel=1e-5)
