"""Simulated ranks that each have a stream, on which work is ordered only by events."""

import threading

import pytest
import torch
from torch.overrides import TorchFunctionMode

from compressed_optim.comm.transports import threads
from tests.comm.contract import collectives


class Stream(TorchFunctionMode):
    """Fails if an operation takes a tensor from another stream that this one has not waited for."""

    own = threading.local()

    def __init__(self, made):
        super().__init__()
        self.made, self.known = made, set()  # by address: the operation that made each tensor

    def record_event(self):
        return set(self.known)

    def wait_event(self, event):
        self.known |= event

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ not in ("__get__", "is_contiguous"):
            for tensor in torch.utils._pytree.tree_leaves(args):
                if isinstance(tensor, torch.Tensor) and id(tensor) in self.made:
                    assert id(tensor) in self.known, "a race between streams"
        if isinstance(result := function(*args, **kwargs or {}), torch.Tensor):
            self.made[id(result)] = result
            self.known.add(id(result))
        return result


def on_streams(monkeypatch):
    made = {}
    monkeypatch.setattr(threads, "_stream", lambda tensor: Stream.own.stream)

    def rank(transport):
        with Stream(made) as Stream.own.stream:
            collectives(transport)
        return len(Stream.own.stream.known)

    return threads.simulate(3, rank), len(made)


def test_every_collective_waits_for_the_streams_that_it_reads_from(monkeypatch):
    known, made = on_streams(monkeypatch)
    assert sum(known) > made  # so tensors have passed between them


def test_without_events_it_is_a_race(monkeypatch):
    monkeypatch.setattr(Stream, "wait_event", lambda self, event: None)
    with pytest.raises(AssertionError, match="a race between streams"):
        on_streams(monkeypatch)
