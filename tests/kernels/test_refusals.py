"""Whatever is wrong with a call, native code never sees it."""

import numpy as np
import pytest
import torch

from compressed_optim.comm import sharding
from compressed_optim.kernels import wire
from compressed_optim.kernels.cpu import CpuKernels
from compressed_optim.kernels.jobs import Received
from compressed_optim.kernels.reference import ReferenceKernels
from compressed_optim.kernels.tables import Coefficients, Mirror, Scalars, Slices, TensorList
from tests.kernels import contract
from tests.kernels.contract import BF16, CPU, F32, Inputs

SIZES = np.array([8])


class Recorder:
    """Takes the place of kernels, and keeps their calls."""

    def __init__(self):
        self.calls = []

    def __getattr__(self, name):
        return lambda *args, **named: self.calls.append((name, args, named)) or torch.zeros(1)


def spoiled_messages(message):
    yield message[..., :-4].contiguous()
    yield torch.cat([message, message[..., :4]], dim=-1)
    yield message.view(torch.int8)
    yield message.to("meta")
    yield message[None]
    yield torch.stack([message, message], dim=-1)[..., 0]
    yield message.new_zeros(message.numel() + 1)[1:].view(message.shape)


def spoiled(argument):
    """Each way in which an argument can be wrong."""
    if isinstance(argument, TensorList):
        sizes, dtype = argument.sizes, argument.dtype
        yield TensorList([None] * len(sizes), sizes - 1, dtype, CPU)
        yield TensorList([None] * (len(sizes) - 1), sizes[1:], dtype, CPU)
        yield TensorList([None] * len(sizes), sizes, dtype, torch.device("cuda", 0))
        yield TensorList([torch.zeros(n).double() for n in sizes], sizes, torch.float64, CPU)
    elif isinstance(argument, Coefficients):
        yield Coefficients(Scalars(lr=np.ones(len(argument.rows) - 1)))
    elif isinstance(argument, Slices):
        other = wire.BFLOAT16 if argument.wire is wire.ONE_BIT else wire.ONE_BIT
        yield Slices.whole(argument.sizes, argument.sizes > 0, other)
    elif isinstance(argument, Received):
        yield from (Received(argument.messages, rank) for rank in (-1, len(argument.messages)))
        yield from (Received(m, argument.rank) for m in spoiled_messages(argument.messages))
    elif isinstance(argument, torch.Tensor):
        yield from spoiled_messages(argument)


@pytest.mark.parametrize("operation", contract.OPERATIONS)
def test_every_wrong_argument_of_every_operation_is_refused(operation):
    recorder, jobs = Recorder(), []
    operation(recorder, Inputs([1500, 7], 0, "normal"), 2)
    kernels = CpuKernels("portable", lambda _, job: jobs.append(job))
    for name, args, named in recorder.calls:
        getattr(kernels, name)(*args, **named)
        jobs.pop()
        for place, argument in enumerate(args):
            # The one tensor list of plain statistics says what the sizes are.
            for bad in list(spoiled(argument))[2 if name == "statistics" else 0 :]:
                with pytest.raises(ValueError, match=r"refused a kernel call|a message is too"):
                    getattr(kernels, name)(*args[:place], bad, *args[place + 1 :], **named)
    assert not jobs


def freed():
    tensor = torch.zeros(8)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: torch.zeros(7), "expected 8"),
        (lambda: torch.zeros(9), "expected 8"),
        (lambda: torch.zeros(16)[::2], "contiguous"),
        (lambda: torch.zeros(1).expand(8), "contiguous"),
        (lambda: torch.zeros(8, dtype=torch.int32), "int32"),
        (lambda: torch.zeros(8, device="meta"), "on meta"),
        (freed, "no memory"),
        (lambda: torch.frombuffer(bytearray(34), dtype=F32, offset=2), "whole element"),
    ],
    ids=["short", "long", "gaps", "repeats", "type", "device", "freed", "misaligned"],
)
def test_a_tensor_that_is_not_what_its_list_says_is_refused(make, problem):
    with pytest.raises(ValueError, match=problem):
        TensorList([make()], SIZES, F32, CPU)


@pytest.mark.parametrize(
    "row", [(1, 0, 8, 0), (0, 2**63 - 1024, 2**63 - 1024, 0), (0, 0, 8, 2**63 - 4)]
)
def test_a_slice_of_no_tensor_or_whose_sums_would_wrap_round_is_refused(row):
    with pytest.raises(ValueError, match="a slice must be"):
        Slices(np.array([row]), SIZES, wire.ONE_BIT)


def test_a_mirror_must_have_16_bits_and_masters_and_an_operation_that_keeps_it():
    masters, mirror = (
        TensorList([torch.zeros(8)], SIZES, F32, CPU),
        Mirror([torch.zeros(8, dtype=BF16)], SIZES, CPU),
    )
    with pytest.raises(ValueError, match=r"but got 8 torch\.float32"):
        Mirror(masters.tensors, SIZES, CPU)
    for unfit in (
        TensorList([None], SIZES, F32, CPU),
        TensorList([torch.zeros(9)], SIZES + 1, F32, CPU),
    ):
        with pytest.raises(ValueError, match="needs a master"):
            unfit.mirrored(mirror)
    slices, message = Slices.whole(SIZES, SIZES > 0), torch.zeros(8, dtype=torch.uint8)
    with pytest.raises(ValueError, match="ignore a tensor list's mirror"):
        CpuKernels("portable", None).unpack(slices, masters.mirrored(mirror), message)


@pytest.mark.parametrize(
    "kernels", [ReferenceKernels(), CpuKernels("portable", None)], ids=["reference", "native"]
)
@pytest.mark.parametrize(("change", "problem"), [(-4, "short"), (4, "long")])
def test_a_payload_of_the_wrong_size_is_refused_even_if_the_slices_fit(kernels, change, problem):
    bucket = sharding.plan(SIZES, SIZES > 0, wire.ONE_BIT, rank=0, ranks=2)
    values = TensorList([torch.ones(8)], SIZES, F32, CPU)
    message = torch.zeros(2 * bucket.chunk_bytes + change, dtype=torch.uint8)
    with pytest.raises(ValueError, match=f"too {problem}: it has {512 + change} bytes.* 512"):
        kernels.unpack(bucket.everything, values, message)
    assert values[0].all()
