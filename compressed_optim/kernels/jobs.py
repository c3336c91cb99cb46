"""One call of a kernel, as every back end takes it."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

from compressed_optim.kernels.tables import Coefficients, Slices, TensorList


class Operation(IntEnum):
    """In the order of Operation in csrc/cpu/job.h."""

    STATISTICS = 0
    ADAMW = 1
    PACK_FLOAT = 2
    PACK_HALF = 3
    PACK_UPDATE = 4
    UNPACK = 5
    APPLY_UPDATE = 6
    PACK_VARIANCE = 7
    AVERAGE_VARIANCE = 8
    STORE_BFLOAT16 = 9
    STORE_FLOAT = 10
    COLLECT = 11
    ADAMW_STATISTICS = 12
    UPDATE_STATISTICS = 13
    LOCAL_STEP = 14
    PACK_PSEUDO_GRADIENT = 15
    FOLLOW = 16
    REFLECT = 17
    AVERAGE = 18
    STORE_BITS = 19
    FIND_NONZERO = 20


class Received(NamedTuple):
    """What the other ranks sent for the slices that this rank owns."""

    messages: Tensor  # a row per rank
    rank: int  # this rank's own row, which only ``average`` reads


class Job(NamedTuple):
    operation: Operation
    slices: Slices
    lists: Sequence[TensorList]
    table: Coefficients | None = None
    output: Tensor | None = None
    received: Received | None = None
    message: Tensor | None = None  # to read, in place of ``received``
    seed: int = 0

    @property
    def input(self) -> Tensor | None:
        return self.message if self.received is None else self.received.messages

    @property
    def senders(self) -> tuple[int, ...]:
        """The ``replicas``, ``stride`` and ``rank`` of either C++ Job."""
        received = self.received
        return (0, 0, 0) if received is None else (*received.messages.shape, received.rank)

    @property
    def mirror(self) -> TensorList | None:
        return self.lists[0].mirror if self.lists else None
