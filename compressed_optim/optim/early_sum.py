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

from compressed_optim.comm.transport import Pending
from compressed_optim.kernels.tables import Column, Flags, upload
from compressed_optim.optim.gradient_sum import GradientSum, batches_of
from compressed_optim.optim.parameters import Floats
from compressed_optim.optim.run import Run
from compressed_optim.optim.survey import Survey

STEPS_REMEMBERED = 8
MISSES_ALLOWED = 2


class EarlySum:
    """It is *armed* when all ranks expect the next step to be exact, as the last one was.

    It then sends a bucket once its tensors have had as many backward passes as in recent steps.
    The script may still change the gradients afterwards, even through ``.data``. So it surveys
    what it sends, and if any rank finds something else in ``step()``, all send again.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self.overlaps = True  # with the backward pass, where the run allows it
        self._armed = self._used = self._measured = False
        self._sum: GradientSum | None = None
        self._members: Flags = np.zeros(0, np.bool_)
        self._batches: list[list[int]] = []
        self._averagers: list[Callable[[Column], Column]] = []
        self._passes: Counter[int] = Counter()
        self._history: deque[Counter[int]] = deque(maxlen=STEPS_REMEMBERED)
        self._expected: Counter[int] = Counter()
        self._scale = 1.0  # the last step's loss scale, which is most likely the next one's
        self._sent = self._misses = 0
        self._surveyed: Tensor | float = 0.0  # of the buckets that were sent
        self._verdict: tuple[Pending, Tensor] | None = None

    @property
    def applies(self) -> bool:
        """Whether this step is to ``take`` its sum from here."""
        return self._measured or self._can_overlap()

    def offer(self, numbers: Iterable[int]) -> None:
        """A backward pass has finished these tensors' gradients."""
        if not self.overlaps:
            return
        self._passes.update(numbers)
        while self.is_armed() and self._sent < len(self._batches):
            if any(self._passes[n] < (self._expected[n] or 1) for n in self._batches[self._sent]):
                break
            with torch.no_grad(), self._run.parameters.scaled(self._scale):
                self._send_next()

    def check(self) -> None:
        """Before a survey: start to find out whether any rank's gradients have changed."""
        if self.is_armed():
            self._send_the_rest()
            if self._verdict:
                self._verdict[0].wait()
            changed = (self._survey_all() != self._surveyed).any().float().view(1)
            self._verdict = self._run.watched.all_reduce(changed), changed

    def take(self, survey: Survey) -> GradientSum:
        """The sum of this step's gradients, on its way."""
        self._used = True
        if len(self._members) != len(survey.stepping) or (survey.stepping & ~self._members).any():
            self._discard()
            self._lay_out(survey.stepping)
        elif self._verdict:
            pending, changed = self._verdict
            pending.wait()
            self._verdict, missed = None, bool(changed)
            if not self._measured:
                self._misses = self._misses + 1 if missed else 0
            if missed:
                self._discard()
        else:  # a step that raised may have left its sum behind
            self._discard()
        assert self._sum
        self._armed = False
        if not self._sent:
            self._sum.fit_to_float16(survey.sum_of_squares)
        self._send_the_rest()
        return self._sum

    def measure(self, survey: Survey) -> Floats:
        """The squared norm of each tensor's mean gradient. The step will use the same sum."""
        run = self._run
        run.share.bind(run.state, np.zeros_like(survey.present))
        squares = self.take(survey).squared_norms() / run.share.peers.world_size**2
        run.share.peers.broadcast(squares).wait()  # torch rounds differently on other processors
        self._armed, self._measured, self._surveyed = True, True, self._survey_all()
        return squares.cpu().numpy()

    @contextmanager
    def scaling(self, factors: Floats) -> Iterator[None]:
        """Around the multiplying of each tensor's gradient, by the same factor on all ranks."""
        intact = self._measured and self.is_armed()
        intact = intact and bool((self._survey_all() == self._surveyed).all())
        yield
        if intact and self._sum:
            self._sum.scale(factors)
            self._surveyed = self._survey_all()

    def end_step(self) -> None:
        if not self.applies:
            return
        self._discard()
        self._armed = self._used and self._can_overlap() and self._misses <= MISSES_ALLOWED
        self._used = self._measured = False
        self._history.append(self._passes)
        self._expected, self._passes = reduce(operator.or_, self._history), Counter()
        self._scale = self._run.loss_scale

    def close(self) -> None:
        """The next steps will not be exact, so free the buffers."""
        self._discard()
        self.overlaps = self._armed = self._measured = False
        self._sum, self._averagers, self._members = None, [], np.zeros(0, np.bool_)

    def _can_overlap(self) -> bool:
        run = self._run
        return (
            self.overlaps
            and run.attached
            and run.transport.world_size > 1
            and run.transport.name != "mpi"  # whose collectives advance only inside its calls
            and run.options["communication_dtype"] is not torch.float16  # scaled by the survey
        )

    def is_armed(self) -> bool:
        return self._armed and len(self._members) == len(self._run.parameters)

    def _lay_out(self, stepping: Flags) -> None:
        """For the tensors that have ever stepped, so that a resumed run adds in the same order."""
        share, sizes = self._run.share, self._run.parameters.sizes
        own = upload(share.holding("exp_avg").astype(np.uint8), share.device)
        self._members = stepping | share.of_every_share(own).cpu().numpy().any(axis=0)
        self._batches = batches_of(sizes, self._members)
        self._averagers = [share.averager(batch) for batch in self._batches]
        self._sum = GradientSum(share, self._members & (share.sizes > 0), self._batches)

    def _send_the_rest(self) -> None:
        while self._sent < len(self._batches):
            self._send_next()

    def _send_next(self) -> None:
        run, index = self._run, self._sent
        assert self._sum
        with run.parameters.withholding(set(range(len(run.parameters))) - {*self._batches[index]}):
            own = run.parameters.gradients(run.kernels)
        if self._armed:  # the rows of other tensors are zero
            self._surveyed += self._survey(own)
        self._sum.send(index, self._averagers[index](own))
        self._sent += 1

    def _survey(self, grads: Column) -> Tensor:
        return self._run.kernels.survey(grads, seed=0)

    def _survey_all(self) -> Tensor:
        return self._survey(self._run.parameters.gradients(self._run.kernels))

    def _discard(self) -> None:
        """Let what was sent arrive, so that its buffers are free."""
        if self._sum:
            self._sum.discard()
        if self._verdict:
            self._verdict[0].wait()
        self._sent, self._surveyed, self._verdict = 0, 0.0, None
