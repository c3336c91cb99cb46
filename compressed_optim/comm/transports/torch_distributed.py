"""The transport over torch.distributed, for Gloo and NCCL.

Under NCCL nothing here blocks the host or copies to it. A collective starts after the work that is
on the current stream, and ``wait`` makes that stream wait for it.

Gloo's all-reduce and all-gather go round a ring, and each hop costs a round trip. An all-to-all
costs one in all, so gathers and small sums are made of that.

Gloo holds a message back until its receiver has asked for it, and the request shares a socket with
the data. Its own all-to-all sends before it asks, so a late rank's request waits behind its data,
and the link's two directions take turns. Ours asks first. It also needs neither of Gloo's two
worker threads, so any number can be in flight.
"""

import itertools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from operator import methodcaller
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import (
    AllreduceOptions,
    AllToAllOptions,
    BroadcastOptions,
    PrefixStore,
    Store,
)

from compressed_optim.comm.pipeline import Pipeline, sum_in_parts
from compressed_optim.comm.transports.base import Pending, Solo, SumOnArrival, Transport
from compressed_optim.comm.transports.connection import (
    Connection,
    Finder,
    derived,
    require_same_place,
)

SMALL_SUM_BYTES = 2**18
TAG = 0x1B17ADA3  # keeps our messages apart from the user's own sends on the same group

# Each NCCL communicator takes seconds and GPU memory, so the optimizers of a group share them.
_subgroups: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, "_Subgroup"]]
_subgroups = weakref.WeakKeyDictionary()
# An announced collective is sent out of turn, so it has a tag of its own.
_announced: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()
_inherited: list[Any] = []  # back ends of the process that this one was forked from


class _Collectives(Connection):
    """Over a process group, or over a bare back end, which has the same methods."""

    def __init__(
        self, group: Any, name: str, find: Finder, timeout: timedelta | None = None
    ) -> None:
        self.group, self.name, self.find, self._timeout = group, name, find, timeout
        self.rank, self.world_size = group.rank(), group.size()
        # Each rank begins with its neighbour, so that they do not all send to the same one.
        self._others = [(self.rank + hop) % self.world_size for hop in range(1, self.world_size)]
        self._expected: dict[int, _Messages] = {}  # by the address of their rows
        # Gloo breaks a connection whose message has lost its buffer, as when a step raises.
        self._unfinished: set[_Messages] = set()

    def all_reduce(self, values: Tensor) -> Pending:
        if self.name == "gloo" and self.world_size > 1 and 0 < values.nbytes <= SMALL_SUM_BYTES:
            return self._small_sum(values.view(-1))
        work = self.group.allreduce([values], self._options(AllreduceOptions))
        # NCCL takes no limit for one collective, but can wait for one on the host. Every step
        # does that for its gradient statistics, which are queued behind all earlier collectives.
        blocking = self._timeout and self.name == "nccl"
        return _OnHost(work, self._timeout) if blocking else cast(Pending, work)

    def all_to_all(self, received: Tensor, sent: Tensor) -> Pending:
        if self.name == "gloo" and sent.is_cpu:  # its sends take nothing else
            return self._send(received, self._rows(sent))
        return cast(
            Pending,
            self.group.alltoall_base(received, sent, [], [], self._options(AllToAllOptions)),
        )

    def all_gather(self, received: Tensor, sent: Tensor) -> Pending:
        if self.name == "nccl":  # given a list, it would gather elsewhere and copy each row
            return cast(Pending, self.group._allgather_base(received, sent))
        if self.name == "gloo" and sent.is_cpu:
            return self._send(received, [sent.detach().contiguous().view(-1)] * self.world_size)
        copies = sent.reshape(1, sent.numel()).repeat(self.world_size, 1)
        return self.all_to_all(received.view_as(copies), copies)

    def expect(self, received: Tensor) -> None:
        if self.name == "gloo" and received.is_cpu:
            number = next(_announced.setdefault(self.group, itertools.count()))
            self._expected[received.data_ptr()] = self._ask(received, TAG + 1 + number % 2**30)

    def reduce_scatter(self, received: Tensor, sent: Tensor) -> Pending:
        if self.name == "nccl":
            return cast(Pending, self.group._reduce_scatter_base(received, sent))
        return super().reduce_scatter(received, sent)

    def broadcast(self, values: Tensor, src: int = 0) -> Pending:
        options = self._options(BroadcastOptions)
        options.rootRank = src
        return cast(Pending, self.group.broadcast([values], options))

    def limited(self, seconds: float) -> Transport:
        find = derived(self.find, methodcaller("limited", seconds))
        return _Collectives(self.group, self.name, find, timedelta(seconds=seconds))

    def _ask(self, received: Tensor, tag: int = TAG) -> "_Messages":
        """Messages of one tag arrive in the order in which they were sent."""
        messages = _Messages(self._rows(received), tag, self._unfinished, self._timeout)
        messages.post(self.group.recv, messages.rows, self._others[::-1])
        return messages

    def _send(self, received: Tensor, sent: Sequence[Tensor]) -> Pending:
        messages = self._expected.pop(received.data_ptr(), None) or self._ask(received)
        messages.post(self.group.send, sent, self._others)
        messages.rows[self.rank].copy_(sent[self.rank])
        return messages

    def _rows(self, tensor: Tensor) -> Sequence[Tensor]:
        return tensor.detach().view(self.world_size, tensor.numel() // self.world_size).unbind()

    def _small_sum(self, values: Tensor) -> Pending:
        if self.world_size > 2:
            return Pipeline([sum_in_parts(self, values, values.dtype)])
        both = values.new_empty(2, len(values))
        return SumOnArrival(self.all_gather(both, values), both, values)

    def _options(self, kind: Any) -> Any:
        options = kind()
        if self._timeout:
            options.timeout = self._timeout
        return options


class _Messages:
    """Sends and receives, which ``unfinished`` keeps alive until they have been waited for."""

    def __init__(
        self,
        rows: Sequence[Tensor],
        tag: int,
        unfinished: set["_Messages"],
        timeout: timedelta | None,
    ) -> None:
        self.rows, self._tag = rows, tag
        self.works: list[Any] = []
        self.error: RuntimeError | None = None
        self._unfinished, self._limit = unfinished, [timeout] if timeout else []
        unfinished.add(self)

    def post(self, call: Callable[..., Any], rows: Sequence[Tensor], peers: list[int]) -> None:
        try:
            self.works += (call([rows[peer]], peer, self._tag) for peer in peers if len(rows[peer]))
        except RuntimeError as error:  # a peer is gone, which collectives report in wait
            self.error = error

    def wait(self) -> None:
        try:
            while self.works and not self.error:
                self.works.pop().wait(*self._limit)  # a second wait for one would never return
        except RuntimeError as error:
            self.error = error
        self._unfinished.discard(self)
        if self.error:
            raise self.error


@dataclass
class _OnHost:
    work: Any
    timeout: timedelta | None

    def wait(self) -> None:
        self.work.wait(self.timeout)


class _Subgroup(_Collectives):
    """A bare back end, whose ranks meet through ``store``."""

    def __init__(
        self, name: str, store: Store, rank: int, size: int, timeout: timedelta, find: Finder
    ) -> None:
        backend: Any
        if name == "gloo":
            backend = dist.ProcessGroupGloo(store, rank, size, timeout)
        else:
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout
            backend = dist.ProcessGroupNCCL(store, rank, size, options)
        super().__init__(backend, name, find)
        self._store, self._patience, self._duplicates = store, timeout, 0
        weakref.finalize(self, _shut_down, backend, os.getpid())

    def duplicate(self) -> Transport:
        self._duplicates += 1
        store = PrefixStore(f"duplicate-{self._duplicates}", self._store)
        find = derived(self.find, methodcaller("duplicate"))
        return _Subgroup(self.name, store, self.rank, self.world_size, self._patience, find)


class TorchTransport(_Collectives):
    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        # Such as "cpu:gloo,cuda:nccl".
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        if device.type not in backends:
            raise ValueError(
                f"the tensors are on {device}, but the process group only carries tensors on "
                f"{', '.join(backends)}. Move them, or pass another process_group."
            )
        whole: Any = dist.group.WORLD if group is None else group
        place = dist.get_rank(), dist.get_world_size()
        members = dist.get_process_group_ranks(whole)
        find = partial(_find, place, members, whole.group_name, backends[device.type], device)
        super().__init__(whole, backends[device.type], find)
        self._device = device

    def split(self, ranks: list[int]) -> Transport:
        # new_group would need the ranks outside this group to call it too. With
        # use_local_synchronization, it hangs if its members have joined unequal numbers of groups.
        if self.name not in ("gloo", "nccl"):
            return super().split(ranks)
        key = f"compressed-optim/{self.name}/{','.join(map(str, ranks))}"
        known = _subgroups.setdefault(self.group, {})
        if key not in known:
            store = PrefixStore(key, self.group.get_group_store())
            timeout = self.group._get_backend(self._device).options._timeout
            rank, find = ranks.index(self.rank), derived(self.find, methodcaller("split", ranks))
            known[key] = _Subgroup(self.name, store, rank, len(ranks), timeout, find)
        return known[key]

    def duplicate(self) -> Transport:
        return super().duplicate().duplicate()  # the first is shared with other optimizers


def _find(
    place: tuple[int, int], members: list[int], label: str, backend: str, device: torch.device
) -> Transport:
    """The group of these ranks, and of several such, the one that has the same label."""
    joined = dist.is_initialized()
    require_same_place(place, (dist.get_rank(), dist.get_world_size()) if joined else (0, 1))
    if len(members) == 1:
        return Solo()
    fitting = [
        group
        for group in dist.distributed_c10d._world.pg_map
        if dist.get_process_group_ranks(group) == members
        and f"{device.type}:{backend}" in dist.get_backend_config(group).split(",")
    ]
    if not fitting:
        raise RuntimeError(
            f"this object was pickled with a {backend} process group of ranks {members}, and rank "
            f"{place[0]} is in no such group. Make that group before the object is first used."
        )
    return TorchTransport(max(fitting, key=lambda group: group.group_name == label), device)


def _shut_down(backend: Any, owner: int) -> None:
    """Only after ``destroy_process_group``. NCCL's waits for all ranks, so a crash would hang."""
    if os.getpid() != owner:  # its destructor would wait for threads that a fork leaves behind
        _inherited.append(backend)
    elif not dist.is_initialized():
        backend.shutdown()
