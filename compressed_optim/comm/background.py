"""Lets an exchange go on while the caller computes."""

import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from compressed_optim.comm.pipeline import Collectives, drive
from compressed_optim.comm.transports.base import Transport

# Their waits block the host. NCCL's only order streams, and simulated ranks take turns.
_BLOCKING = ("gloo", "mpi")


class Background:
    """Drives one generator of collectives at a time, on a thread and a stream of its own.

    Its collectives come at no fixed point among the caller's, so ``link`` must carry no others
    meanwhile. Python waits for the thread as it exits, so other ranks get all that they are due.
    """

    def __init__(self, link: Transport, device: torch.device) -> None:
        self.link, self._device = link, device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._thread = ThreadPoolExecutor(1, "compressed-optim") if link.name in _BLOCKING else None
        self._running: Future[None] | None = None
        if self._stream:  # what a dropped optimizer frees is reused without regard to this stream
            weakref.finalize(self, self._stream.synchronize).atexit = False

    def start(self, work: Collectives) -> None:
        """The tensors that it uses must stay allocated, and be left alone, until ``wait``."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        if self._thread:
            self._running = self._thread.submit(self._run_on_thread, work)
        elif self._stream:
            with torch.cuda.stream(self._stream):
                drive(work)
        else:
            drive(work)

    def wait(self) -> None:
        """Other ranks need not call it. If the work raised, so does every call."""
        if self._running:
            self._running.result()
            self._running = None
        self.link.queued().wait()
        if self._stream:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def _run_on_thread(self, work: Collectives) -> None:
        if self._stream:  # for good: a new thread's device is GPU 0, and going back would open it
            torch.cuda.set_stream(self._stream)
        with torch.no_grad():
            drive(work)
