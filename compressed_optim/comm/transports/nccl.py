"""Time limits under NCCL, and the end of the communicators that we build.

NCCL takes no limit for one collective. Torch's watchdog has one for each communicator, counts from
when work was queued, and ends the process. So we wait on the host, and leave the watchdog to catch
a wait that we never reach. A communicator connects within its first collective, which only the
store's own limit covers.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from compressed_optim.comm.transports.base import Pending

PAUSE = 2e-5  # seconds between looks at a collective


class Queue:
    """One communicator's unfinished collectives. Each has ``timeout`` once it is the oldest."""

    def __init__(self, backend: Any, timeout: timedelta, *, blocking: bool) -> None:
        """Unless ``blocking``, a collective's wait only orders streams, until our own ``wait``."""
        self._backend, self._timeout, self._blocking = backend, timeout, blocking
        self._works: deque[Any] = deque()

    def start(self, collective: Callable[[], Any]) -> Pending:
        backend, usual = self._backend, self._backend.options._timeout
        # A collective keeps the limit that its communicator had when it was queued.
        backend.set_timeout(max(usual, self._timeout * (len(self._works) + 2)))
        try:
            work: Pending = collective()
        finally:
            backend.set_timeout(usual)
        self._works.append(work)
        return _OnHost(self, work) if self._blocking else work

    def wait(self, last: object = None) -> None:
        """For all of them, or for those up to ``last``."""
        while self._works and (last is None or last in self._works):
            seconds = self._timeout.total_seconds()
            deadline = time.monotonic() + seconds
            while not self._works[0].is_completed():
                if time.monotonic() > deadline:
                    _abort_all(self._backend)
                    raise RuntimeError(f"an NCCL collective timed out after {seconds:g} s")
                time.sleep(PAUSE)
            self._works.popleft().wait()  # for its errors


@dataclass
class _OnHost:
    queue: Queue
    work: Pending

    def wait(self) -> None:
        self.queue.wait(self.work)
        self.work.wait()


class _Ours:
    """Our communicators, which stand among torch's process groups as one."""

    def __init__(self) -> None:
        self.backends: list[Any] = []

    def shutdown(self) -> None:
        while self.backends:
            self.backends.pop().shutdown()

    def abort(self) -> None:
        while self.backends:
            self.backends.pop().abort()


_ours = _Ours()


def end_with_torchs(backend: Any) -> None:
    """Have ``destroy_process_group`` shut it down. All its ranks then do so at the same point.

    As after ``new_group``, ranks then count one more group, and all ranks of a later group that is
    made with ``use_local_synchronization`` must count alike.
    """
    _ours.backends.append(backend)
    _groups()[_ours] = "compressed-optim"


def _abort_all(backend: Any) -> None:
    """In one NCCL group, since aborting one waits for the kernels that another has running."""
    backend._group_start()
    for group in list(_groups()):
        group.abort()
    backend._group_end()


def _groups() -> dict[Any, Any]:
    return dist.distributed_c10d._world.pg_names
