"""The outer step: one bit of each replica's pseudo-gradient, and Nesterov momentum on the mean."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.buckets import Bucket, plan_for
from compressed_optim.comm.exchange import Exchange
from compressed_optim.comm.fusing import fuse
from compressed_optim.comm.pipeline import Collectives
from compressed_optim.comm.transports.base import Transport
from compressed_optim.kernels.jobs import Received
from compressed_optim.kernels.tables import (
    Coefficients,
    Flags,
    Floats,
    Scalars,
    Slices,
    TensorList,
    among,
    indices,
)
from compressed_optim.kernels.wire import ONE_BIT
from compressed_optim.params.flat import arranged
from compressed_optim.params.placement import Placement
from compressed_optim.rules.spec import Entry
from compressed_optim.rules.state import State
from compressed_optim.rules.window_masks import MASK
from compressed_optim.rules.window_mean import mean_direction

ANCHOR, MOMENTUM, RESIDUAL = "outer_anchor", "outer_momentum", "outer_residual"
SENT, ARRIVED = "outer_sent", "outer_bits"
SPEC = {
    ANCHOR: Entry("elements", "replicated", "sometimes"),  # the weights at the last exchange
    MOMENTUM: Entry("elements", "replicated", "sometimes"),  # as it is subtracted from them
    RESIDUAL: Entry("elements", "zero", "sometimes", torch.float16),
    SENT: Entry("elements", "mean", "sometimes"),  # with overlap: the weights as they were sent
    ARRIVED: Entry("bits", "replicated", "sometimes"),  # and the mean that is yet to be applied
}
FORGETTING = 0.7  # what is left of a residual after a window, in which it has grown stale
_PLANS = 16
_NOT_FINITE = 255  # four such bytes are a NaN


class WindowExchange:
    """With ``offload``, the state comes to the device for a few tensors at a time."""

    def __init__(self, placement: Placement, state: State, *, offload: bool) -> None:
        self._placement, self._state, self._offload = placement, state, offload
        self._kernels = placement.kernels
        self._plans: dict[tuple[bytes, Transport], Exchange] = {}

    def send(
        self,
        ends: TensorList | None,
        chosen: Flags,
        c: Scalars[Floats],
        link: Transport,
        *,
        left_out: bool,
    ) -> tuple[Collectives, int]:
        """What brings the chosen tensors' mean into their state, and the bytes that it will send.

        Args:
            ends: Where this replica's window has taken them; None if that is in the state.
            c: With the window's decay, and its sum of learning rates as ``lr``.
        """
        kernels, exchange = self._kernels, self._plan(chosen, link)
        gain = np.divide(1, c.lr, out=np.zeros_like(c.lr), where=chosen)
        table = Coefficients(c._replace(momentum_gain=gain))
        self._state.create(ARRIVED, chosen)
        arrived, keys = self._state.tensors(ARRIVED), (ANCHOR, RESIDUAL, *[SENT] * (ends is None))
        given = [] if ends is None else [ends]

        def encode(bucket: Bucket, out: Tensor) -> None:
            if left_out:
                out.fill_(_NOT_FINITE)
                return
            with self.staged(bucket.others.needs, *keys, changed=[RESIDUAL]) as lists:
                anchor, residual, params = lists + given
                for number, start, count, _ in bucket.others.rows.tolist():
                    residual[number].view(-1)[start:][:count] *= FORGETTING
                kernels.pack_pseudo_gradient(bucket.others, table, params, anchor, residual, out)

        def average(bucket: Bucket, out: Tensor, received: Received) -> None:
            others = [row for rank, row in enumerate(received.messages) if rank != received.rank]
            for number, start, count, offset in bucket.owned.rows.tolist():
                place = slice(offset, offset + ONE_BIT.size(count))
                with self.staged([number], *keys, changed=[RESIDUAL]) as lists:
                    parts = (each[number].view(-1)[start:][:count] for each in lists + given)
                    anchor, residual, weights = parts
                    own = anchor.mul(c.decay[number]).sub_(weights)
                    own *= np.nan if left_out else gain[number]
                    rows = self._rows(number, start)
                    mean = mean_direction(own, [row[place] for row in others], kernels, *rows)
                    kernels.encode(mean, residual.mul_(FORGETTING), out[place])

        def decode(bucket: Bucket, message: Tensor) -> None:
            kernels.store(bucket.everything, arrived, message)

        def stages() -> Collectives:
            yield from exchange.start(encode, average, decode)

        return stages(), exchange.payload

    def apply(self, chosen: Flags, c: Scalars[Floats], outer_lr: float, momentum: float) -> None:
        """Move the anchors. Each operation rounds alike on all hardware, so replicas agree."""
        sizes, device = self._placement.sizes, self._placement.device
        masks, lr = self._state.tensors(MASK), outer_lr * c.lr
        none = TensorList([None] * len(sizes), sizes, torch.uint8, device)
        of_momentum = Coefficients(Scalars(decay=np.array(momentum), lr=-momentum * lr))
        of_anchor = Coefficients(c._replace(lr=lr))
        for batch in self.batches(chosen):
            slices = Slices.whole(sizes, among(batch, len(sizes)))
            message = torch.cat([self._state.take(ARRIVED, number) for number in batch])
            with self.staged(batch, ANCHOR, MOMENTUM, changed=[ANCHOR, MOMENTUM]) as lists:
                for table, values in zip((of_anchor, of_momentum), lists, strict=True):
                    self._kernels.apply_update(slices, table, values, none, message, masks)
                torch._foreach_sub_(*([each[number] for number in batch] for each in lists))

    def forget_plans(self) -> None:
        """A link has other ranks now."""
        self._plans.clear()

    def batches(self, chosen: Flags) -> Iterator[list[int]]:
        return fuse({number: 4 * int(self._placement.sizes[number]) for number in indices(chosen)})

    def view(self, key: str, number: int) -> Tensor:
        """Of one tensor's state, flat, wherever that is."""
        return arranged(self._state[number][key], self._placement.order(number)).view(-1)

    @contextmanager
    def staged(
        self, numbers: Iterable[int], *keys: str, changed: Iterable[str] = ()
    ) -> Iterator[list[TensorList]]:
        """A list for each key, on the device, that holds these tensors."""
        sizes, device, lists = self._placement.sizes, self._placement.device, {}
        for key in keys:
            tensors: list[Tensor | None] = [None] * len(sizes)
            for number in numbers:
                tensors[number] = self.view(key, number).to(device, copy=self._offload)
            lists[key] = TensorList(tensors, sizes, SPEC[key].dtype, device)
        yield list(lists.values())
        for key in changed if self._offload else ():
            for number in numbers:
                self.view(key, number).copy_(lists[key][number])

    def _plan(self, chosen: Flags, link: Transport) -> Exchange:
        if (key := (chosen.tobytes(), link)) not in self._plans:
            if len(self._plans) == _PLANS:
                self._plans.clear()
            buckets = plan_for(Slices.whole(self._placement.sizes, chosen), link)
            self._plans[key] = Exchange(buckets, link, self._placement.device)
        return self._plans[key]

    def _rows(self, number: int, start: int) -> tuple[int, int]:
        """For ``mean_direction``, given where an owner's part begins in this rank's shard."""
        if self._placement.parameters.tensors[number].dim() < 2:
            return 0, 0
        before, length = self._placement.rows(number)
        return -(before + start) % length, length
