"""Starts an exact step's all-reduce during the backward pass, as DDP does.

The collectives are the same, and so are the results, whether a backward pass starts them or
``step()`` does, or the script's call for a norm. Each ``.grad`` stays this rank's own.
"""

import operator
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.pipeline import Collectives, Returning, drive
from compressed_optim.comm.transports.base import Pending
from compressed_optim.kernels.tables import Flags, Floats, TensorList
from compressed_optim.params.placement import Placement
from compressed_optim.rules.grad_stats import GradStats
from compressed_optim.rules.gradient_sum import GradientSum, batches_of
from compressed_optim.rules.state import State

STEPS_REMEMBERED = 8
MISSES_ALLOWED = 2


class EarlySum:
    """It is *armed* when all ranks expect the next step to be exact, as the last one was.

    It then sends a bucket once its tensors have had as many backward passes as in recent steps.
    The script may still change the gradients afterwards, even through ``.data``. So it sketches
    what it sends, and if any rank finds something else in ``step()``, all send again.
    """

    def __init__(self, placement: Placement, state: State, dtype: torch.dtype | None) -> None:
        self._placement, self._state, self._dtype = placement, state, dtype
        self.overlaps = (  # with the backward pass
            placement.world.world_size > 1
            and placement.world.name != "mpi"  # whose collectives advance only inside its calls
            and dtype is not torch.float16  # which is scaled by the gradient statistics
        )
        self._armed = self._used = self._measured = False
        self._sum: GradientSum | None = None
        self._members: Flags = np.zeros(0, np.bool_)
        self._batches: list[list[int]] = []
        self._scatterers: list[Callable[[TensorList], TensorList]] = []
        self._passes: Counter[int] = Counter()
        self._history: deque[Counter[int]] = deque(maxlen=STEPS_REMEMBERED)
        self._expected: Counter[int] = Counter()
        self._sent = self._misses = 0
        self._sketches: Tensor | float = 0.0  # of the buckets that were sent
        self._verdict: tuple[Pending, Tensor] | None = None

    def applies(self, attached: bool) -> bool:
        """Whether this step is to ``take`` its sum from here."""
        return self._measured or (self.overlaps and attached)

    def is_armed(self) -> bool:
        return self._armed and len(self._members) == len(self._placement.parameters)

    def offer(self, numbers: Iterable[int]) -> None:
        """A backward pass has finished these tensors' gradients."""
        if not self.overlaps:
            return
        self._passes.update(numbers)
        while self.is_armed() and self._has_room():
            if any(self._passes[n] < (self._expected[n] or 1) for n in self._batches[self._sent]):
                break
            with torch.no_grad():  # the last step's loss scale is most likely the next one's
                self._send_next(self._placement.parameters.loss_scale)

    def check(self) -> None:
        """Before the statistics: start to find out whether any rank's gradients have changed."""
        if self.is_armed():
            self._send_the_rest()
            if self._verdict:
                self._verdict[0].wait()
            changed = (self._sketch_sent() != self._sketches).any().float().view(1)
            self._verdict = self._placement.world.all_reduce(changed), changed

    def take(self, stats: GradStats, *, streamed: bool = False) -> Returning[GradientSum]:
        """The sum of this step's gradients, on its way. If a whole one has left, it is kept."""
        self._used = True
        fits = self._sum and (self._sum.streamed == streamed or (streamed and self._armed))
        fits = fits and len(self._members) == len(stats.stepping)
        if not fits or (stats.stepping & ~self._members).any():
            yield from self._discard()
            self._lay_out(stats.stepping, streamed=streamed)
        elif self._verdict:
            pending, changed = self._verdict
            yield pending
            self._verdict, missed = None, bool(changed)
            if not self._measured:
                self._misses = self._misses + 1 if missed else 0
            if missed:
                yield from self._discard()
        else:  # a step that raised may have left its sum behind
            yield from self._discard()
        assert self._sum
        self._armed = False
        if not self._sent:
            self._sum.fit_to_range(stats.sum_of_squares)
        self._send_the_rest()
        return self._sum

    def measure(self, stats: GradStats) -> Floats:
        """The squared norm of each tensor's mean gradient. The step will use the same sum."""
        squares = drive(drive(self.take(stats)).squared_norms())
        self._armed, self._measured, self._sketches = True, True, self._sketch_sent()
        return squares.cpu().numpy()

    @contextmanager
    def scaling(self, factors: Floats) -> Iterator[None]:
        intact = self._measured and self.is_armed()
        intact = intact and bool((self._sketch_sent() == self._sketches).all())
        yield
        if intact and self._sum:
            self._sum.scale(factors)
            self._sketches = self._sketch_sent()

    def end_step(self, attached: bool) -> None:
        if not self.applies(attached):
            return
        drive(self._discard())
        self._armed = self._used and self.overlaps and attached and self._misses <= MISSES_ALLOWED
        self._used = self._measured = False
        self._history.append(self._passes)
        self._expected, self._passes = reduce(operator.or_, self._history), Counter()

    def close(self) -> None:
        """The next steps will not be exact, so free the buffers."""
        drive(self._discard())
        self.overlaps = self._armed = self._measured = False
        self._sum, self._scatterers, self._members = None, [], np.zeros(0, np.bool_)

    def _lay_out(self, stepping: Flags, *, streamed: bool) -> None:
        """For the tensors that have ever stepped, so that a resumed run adds in the same order."""
        placement, self._sum = self._placement, None
        self._members = stepping | placement.on_any_shard(self._state.holding("exp_avg"))
        self._batches = batches_of(placement.parameters.sizes, self._members)
        self._scatterers = [placement.scatterer(batch) for batch in self._batches]
        present = self._members & (placement.sizes > 0)
        self._sum = GradientSum(placement, present, self._dtype, streamed, self._batches)

    def _has_room(self) -> bool:
        return self._sum is not None and self._sent < self._sum.room

    def _send_the_rest(self) -> None:
        while self._has_room():
            self._send_next()

    def _send_next(self, scale: float | None = None) -> None:
        index, count = self._sent, len(self._members)
        assert self._sum
        own = self._placement.gradients(set(range(count)) - {*self._batches[index]}, scale)
        if self._armed:  # the rows of other tensors are zero
            self._sketches += self._placement.kernels.statistics(own, seed=0)
        self._sum.send(index, self._scatterers[index](own))
        self._sent += 1

    def _sketch_sent(self) -> Tensor:
        unsent = [number for batch in self._batches[self._sent :] for number in batch]
        return self._placement.kernels.statistics(self._placement.gradients(unsent), seed=0)

    def _discard(self) -> Collectives:
        """Let what was sent arrive, so that its buffers are free."""
        if self._sum:
            yield from self._sum.discard()
        if self._verdict:
            yield self._verdict[0]
        self._sent, self._sketches, self._verdict = 0, 0.0, None
