import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compressed_optim import CompressedAllReduce
from compressed_optim.comm.transports.threads import simulate
from tests.helpers import assert_identical, gradient


def run(ranks, inputs, dtype=torch.float32):
    """For inputs ``[ranks, calls, numel]``: the outputs, and the residuals after each call."""

    def work(transport):
        reduce = CompressedAllReduce(inputs.shape[2], process_group=transport, residual_dtype=dtype)
        calls = [(reduce(x), reduce.residual.float().clone()) for x in inputs[transport.rank]]
        return [torch.stack(column) for column in zip(*calls, strict=True)]

    outputs, residuals = zip(*simulate(ranks, work), strict=True)
    return outputs, torch.stack(residuals)


@given(
    ranks=st.integers(1, 5),
    numel=st.integers(1, 6000),
    dtype=st.sampled_from([torch.float32, torch.float16]),
    seed=st.integers(0, 1000),
)
def test_outputs_and_residuals_sum_to_the_means_of_the_inputs(ranks, numel, dtype, seed):
    calls = 40
    inputs = torch.randn(ranks, calls, numel, generator=torch.Generator().manual_seed(seed)) + 0.3
    outputs, residuals = run(ranks, inputs, dtype)
    assert_identical(outputs)
    delivered = outputs[0].double().sum(0) + residuals[:, -1].double().mean(0)
    error = (delivered - inputs.double().mean(0).sum(0)).abs().max()
    # Each call rounds a few times, at the size of the values or of the residual.
    assert error <= 2 * calls**0.5 * torch.finfo(dtype).eps * (residuals.abs().max() + 4)


def hard_input(kind, ranks, calls, numel):
    random, shape = torch.Generator().manual_seed(0), (ranks, calls, numel)
    if kind == "heavy-tailed":  # Student's t with two degrees of freedom: no finite variance
        spread = torch.randn(2, *shape, generator=random).square().mean(0).sqrt()
        return torch.randn(shape, generator=random) / spread
    x = torch.full(shape, float(kind == "constant"))
    x[..., 5] += kind == "one-hot"
    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("kind", ["one-hot", "constant", "zero", "heavy-tailed"])
def test_residuals_stay_bounded(kind, dtype):
    inputs = hard_input(kind, 3, 1200, 1500)
    outputs, residuals = run(3, inputs, dtype)
    assert_identical(outputs)
    size = residuals.square().mean((0, 2)).sqrt()
    assert size[900:].median() <= 1.3 * size[300:600].median()  # a random walk's grows 1.5-fold
    assert residuals.abs().max() <= 200 * inputs.abs().max()
    if kind in ("constant", "zero"):
        torch.testing.assert_close(outputs[0], inputs[0])


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
def test_a_value_that_is_not_finite_spoils_its_block_once(culprit, bad):
    inputs = torch.randn(2, 3, 4096, generator=torch.Generator().manual_seed(0))
    inputs[culprit, 1, 1500] = bad
    outputs, residuals = run(2, inputs)
    spoiled = torch.zeros(3, 4096, dtype=torch.bool)
    spoiled[1, 1024:2048] = True
    assert all(torch.equal(output.isnan(), spoiled) for output in outputs)
    assert residuals.isfinite().all()


@pytest.mark.parametrize("kernels", ["", "reference"])
def test_a_residual_never_grows_too_large_to_send(monkeypatch, kernels):
    monkeypatch.setenv("COMPRESSED_OPTIM_KERNELS", kernels)
    inputs = torch.ones(1, 4, 1024)
    inputs[0, 0, 0] = 1.5e19  # its square is finite, but twice that is not
    assert run(1, inputs)[0][0].isfinite().all()


def test_the_result_has_the_shape_and_type_of_an_input_that_is_left_alone():
    x = gradient((6, 5), 0, 0, 0).to(torch.bfloat16).t().requires_grad_()
    before = x.detach().clone()
    result = CompressedAllReduce(30)(x)
    assert (result.shape, result.dtype) == (x.shape, x.dtype)
    assert torch.equal(result.sign(), before.sign())
    assert torch.equal(x, before)
    assert CompressedAllReduce(0)(torch.zeros(0, 3)).shape == (0, 3)


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_traffic_follows_the_formula(ranks):
    def work(transport):
        reduce = CompressedAllReduce(1_000_000, process_group=transport)
        reduce(torch.ones(1_000_000))
        return 8 * reduce.bytes_sent / 1_000_000

    expected = 2 * (ranks - 1) / ranks * 33 / 32
    assert simulate(ranks, work) == [pytest.approx(expected, rel=0.01)] * ranks


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"passed 9 elements .* built for 8"):
        CompressedAllReduce(8)(torch.zeros(9))
    with pytest.raises(TypeError, match="floating-point"):
        CompressedAllReduce(8)(torch.zeros(8, dtype=torch.int64))
    with pytest.raises(ValueError, match="numel must not be negative"):
        CompressedAllReduce(-1)
    with pytest.raises(ValueError, match="residual_dtype"):
        CompressedAllReduce(8, residual_dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="numel: 8 on rank 0, 9 on rank 1"):
        simulate(2, lambda t: CompressedAllReduce(8 + t.rank, process_group=t))


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "array",
    [
        np.linspace(-1, 2, 3000, dtype=np.float32).reshape(30, 100),
        np.linspace(-1, 2, 3000).reshape(30, 100).T[::-1],
        read_only(np.linspace(-1, 2, 5, dtype=np.float16)),
        np.ones(1, np.float32)[::-1],
        np.array(3.0),
    ],
    ids=["plain", "reversed", "read-only", "one, reversed", "no dimensions"],
)
def test_a_numpy_array_comes_back_as_one_with_a_tensors_values(array):
    mean = CompressedAllReduce(array.size)(array)
    assert (type(mean), mean.dtype, mean.flags.writeable) == (np.ndarray, array.dtype, True)
    assert mean.tolist() == CompressedAllReduce(array.size)(torch.tensor(array.copy())).tolist()


def test_a_numpy_array_is_read_where_it_lies(monkeypatch):
    array, reduce, read = np.ones(2000, np.float32), CompressedAllReduce(2000), []
    monkeypatch.setattr(reduce._kernels, "pack", lambda _, values, *more: read.append(values[0]))
    reduce(array)
    assert {values.data_ptr() for values in read} == {array.ctypes.data}


@pytest.mark.parametrize("other", [[1.0], np.ma.masked_array([1.0], [True])])
def test_what_is_no_plain_array_is_refused(other):
    with pytest.raises(TypeError, match="plain NumPy or CuPy array"):
        CompressedAllReduce(1)(other)
