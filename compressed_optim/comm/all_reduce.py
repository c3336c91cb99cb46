"""The compressed all-reduce on its own."""

import operator
import sys
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from compressed_optim import kernels
from compressed_optim.comm.buckets import plan_for
from compressed_optim.comm.connect import connect, require_still_alone
from compressed_optim.comm.exchange import Exchange
from compressed_optim.comm.group import Group
from compressed_optim.kernels.tables import Slices, TensorList

Array = TypeVar("Array")


class CompressedAllReduce:
    """The mean of a tensor over ranks, at one bit per element, with error feedback.

    Each rank adds its residual to its input, and sends each chunk to its owner as signs, with one
    root-mean-square scale per 1,024 elements. The owner adds its own values, and shares the mean
    in the same form. What a rank loses in either role is sent by later calls, so that::

        sum(outputs) + mean over ranks of residual == sum(mean over ranks of the inputs)

    A single result is coarse; it is the running sum that is accurate. One rank alone compresses
    too. The scheme is from Tang et al., "1-bit Adam" (arXiv 2102.02888).

    Example::

        all_reduce = CompressedAllReduce(tensor.numel())
        mean = all_reduce(tensor)

    Args:
        numel: The number of elements in every input.
        process_group: The ranks to average over; by default all of them. Each of them must
            construct this object and make every call.
        comm_backend_name: ``"auto"``, or ``"gloo"``, ``"nccl"`` or ``"mpi"`` to insist on one.
        cuda_aware: Hand device buffers to MPI, instead of staging them in pinned memory.
        device: Where the inputs will be. For CuPy's arrays, that is ``"cuda"``.
        residual_dtype: ``torch.float32``, or ``torch.float16`` to halve the memory for inputs of
            about unit size.
    """

    @torch.inference_mode(False)  # or its buffers could not be changed outside that mode
    def __init__(
        self,
        numel: int,
        *,
        process_group: object = None,
        comm_backend_name: str = "auto",
        cuda_aware: bool = False,
        device: torch.device | str = "cpu",
        residual_dtype: torch.dtype = torch.float32,
    ) -> None:
        self._numel = operator.index(numel)
        if self._numel < 0:
            raise ValueError(f"numel must not be negative, but is {numel}")
        if residual_dtype not in (torch.float32, torch.float16):
            raise ValueError(f"residual_dtype must be float32 or float16, not {residual_dtype}")
        self._residual = torch.zeros(self._numel, dtype=residual_dtype, device=device)
        device = self._residual.device
        transport = connect(process_group, comm_backend_name, device, cuda_aware=cuda_aware)
        self._group = group = Group(transport, device)
        group.require_agreement({"numel": self._numel})
        self._kernels = kernels.select(device)
        self._sizes = np.array([self._numel])
        everything = Slices.whole(self._sizes, np.array([True]))
        self._exchange = Exchange(plan_for(everything, group), group, device)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, tensor: Array) -> Array:
        """Return the compressed mean as a new array of the input's kind, shape and type.

        It takes torch's tensors, and NumPy's and CuPy's arrays, and reads contiguous ones in place.

        A block of 1,024 in which any rank's input, or the sum of its squares, is not finite comes
        back as NaN. The residuals stay finite, so later calls are sound.
        """
        result: Any
        if isinstance(tensor, Tensor):
            result = self._mean(tensor)
        else:
            library = _library_of(tensor)
            # DLPack also makes each library's stream wait for the other's.
            mean = self._mean(from_dlpack(library.asarray(tensor, order="C")))
            # Older NumPy would make what it takes through DLPack read-only.
            result = mean.numpy() if library is np else library.from_dlpack(mean)
        return result  # type: ignore[no-any-return]

    @torch.no_grad()
    def _mean(self, tensor: Tensor) -> Tensor:
        require_still_alone(self._group.transport)
        device, dtype, run = self._residual.device, self._residual.dtype, self._kernels
        if tensor.numel() != self._numel or tensor.device != device:
            raise ValueError(
                f"rank {self._group.rank} passed {tensor.numel()} elements on {tensor.device} "
                f"to an all-reduce that was built for {self._numel} on {device}"
            )
        if not tensor.is_floating_point():
            raise TypeError(f"the tensor must be of a floating-point type, not {tensor.dtype}")
        mean = torch.empty(tensor.shape, dtype=torch.float32, device=device)
        readable = (tensor if tensor.dtype in run.grad_dtypes else tensor.float()).contiguous()
        values = TensorList([readable], self._sizes, torch.float32, device, run.grad_dtypes)
        result = TensorList([mean], self._sizes, torch.float32, device)
        residual = TensorList([self._residual], self._sizes, dtype, device)
        self._exchange.start(
            lambda bucket, out: run.pack(bucket.others, values, residual, out),
            lambda bucket, out, received: run.pack(bucket.owned, values, residual, out, received),
            lambda bucket, message: run.unpack(bucket.everything, result, message),
        ).wait()
        return mean.to(tensor.dtype)

    @property
    def residual(self) -> Tensor:
        """What this rank has yet to send, flat. To resume a run, copy the saved values into it."""
        return self._residual

    @property
    def bytes_sent(self) -> int:
        """The payload that this rank has sent to others."""
        return self._group.bytes_sent


def _library_of(array: object) -> Any:
    for library in filter(None, map(sys.modules.get, ("numpy", "cupy"))):
        if isinstance(array, library.ndarray) and not isinstance(array, np.ma.MaskedArray):
            return library
    raise TypeError(
        f"expected a torch tensor or a plain NumPy or CuPy array, but got {type(array).__name__}"
    )
