"""The transport over torch.distributed, for Gloo and NCCL.

Under NCCL nothing here copies to the host, or blocks it unless there is a timeout. A collective
starts after the work that is on the current stream, and ``wait`` makes that stream wait for it.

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
from datetime import timedelta
from functools import partial
from operator import methodcaller
from typing import Any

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
from compressed_optim.comm.transports import nccl
from compressed_optim.comm.transports.base import Done, Pending, Solo, SumOnArrival, Transport
from compressed_optim.comm.transports.connection import (
    Connection,
    Finder,
    derived,
    require_same_place,
)
from compressed_optim.comm.transports.messages import Messages

_OWN_BACK_ENDS = "gloo", "nccl"  # those that we can build
SMALL_SUM_BYTES = 2**18
TAG = 0x1B17ADA3  # keeps our messages apart from the user's own sends on the same group
# Of bare back ends, and of process groups before torch 2.13.
_OLDER_NAMES = {
    "all_to_all_single": "alltoall_base",
    "all_gather_single": "_allgather_base",
    "reduce_scatter_single": "_reduce_scatter_base",
}

# Each NCCL communicator takes seconds and GPU memory, so the optimizers of a group share them.
_subgroups: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, "_Subgroup"]]
_subgroups = weakref.WeakKeyDictionary()
# An announced collective is sent out of turn, so it has a tag of its own.
_announced: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()
_inherited: list[Any] = []  # back ends of the process that this one was forked from


class _Collectives(Connection):
    """Over a process group, or over a bare back end, which has the same methods.

    ``names`` are what errors call its ranks, if not by their numbers in it.
    """

    _timeout: timedelta | None = None
    _queue: nccl.Queue | None = None  # under NCCL, with a timeout
    _in_background = False

    def __init__(self, group: Any, name: str, find: Finder, names: Sequence[object] = ()) -> None:
        self.group, self.backend, self.name, self.find = group, group, name, find
        self._names = names or range(group.size())
        self.rank, self.world_size = group.rank(), group.size()
        # Each rank begins with its neighbour, so that they do not all send to the same one.
        self._others = [(self.rank + hop) % self.world_size for hop in range(1, self.world_size)]
        self._expected: dict[int, Messages] = {}  # by the address of their rows
        # Gloo breaks a connection whose message has lost its buffer, as when a step raises.
        self._unfinished: set[Messages] = set()

    def all_reduce(self, values: Tensor) -> Pending:
        if self.name == "gloo" and self.world_size > 1 and 0 < values.nbytes <= SMALL_SUM_BYTES:
            return self._small_sum(values.view(-1))
        return self._start(self.group.allreduce, [values], self._options(AllreduceOptions))

    def all_to_all(self, received: Tensor, sent: Tensor) -> Pending:
        if self.name == "gloo" and sent.is_cpu:  # its sends take nothing else
            return self._send(received, self._rows(sent))
        options = self._options(AllToAllOptions)
        return self._start(self._method("all_to_all_single"), received, sent, [], [], options)

    def all_gather(self, received: Tensor, sent: Tensor) -> Pending:
        if self.name == "nccl":  # given a list, it would gather elsewhere and copy each row
            return self._start(self._method("all_gather_single"), received, sent)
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
            return self._start(self._method("reduce_scatter_single"), received, sent)
        return super().reduce_scatter(received, sent)

    def broadcast(self, values: Tensor, src: int = 0) -> Pending:
        options = self._options(BroadcastOptions)
        options.rootRank = src
        return self._start(self.group.broadcast, [values], options)

    def send(self, values: Tensor, src: int, dst: int) -> Pending:
        if self.rank not in (src, dst):
            return Done()
        call, peer = (self.group.send, dst) if self.rank == src else (self.group.recv, src)
        if self.name != "gloo":
            return self._start(call, [values], peer, TAG)
        messages = self._messages([values] * self.world_size, TAG)
        messages.post(call, messages.rows, [peer])
        return messages

    def limited(self, seconds: float) -> Transport:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _original=self)  # whose end would shut a subgroup down
        twin.find = derived(self.find, methodcaller("limited", seconds))
        twin._timeout = timedelta(seconds=seconds)
        if self.name == "nccl":
            twin._queue = nccl.Queue(self.backend, twin._timeout, blocking=not self._in_background)
        return twin

    def queued(self) -> Pending:
        return self._queue or Done()

    def _start(self, call: Callable[..., Pending], *arguments: object) -> Pending:
        return self._queue.start(partial(call, *arguments)) if self._queue else call(*arguments)

    def _method(self, name: str) -> Any:
        return getattr(self.group, name, None) or getattr(self.group, _OLDER_NAMES[name])

    def _messages(self, rows: Sequence[Tensor], tag: int) -> Messages:
        return Messages(rows, tag, self._unfinished, self._timeout, self._names, self.rank)

    def _ask(self, received: Tensor, tag: int = TAG) -> Messages:
        """Messages of one tag arrive in the order in which they were sent."""
        messages = self._messages(self._rows(received), tag)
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


class _Subgroup(_Collectives):
    """A bare back end. ``timeout`` limits its collectives, and ``patience`` its connecting.

    With an ``address`` it is Gloo's, and listens there.
    """

    def __init__(
        self,
        name: str,
        store: Store,
        rank: int,
        names: Sequence[object],
        find: Finder,
        timeout: timedelta,
        patience: timedelta | None = None,
        address: str | None = None,
    ) -> None:
        backend: Any
        if address:
            options: Any = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
            options._timeout = timeout
            backend = dist.ProcessGroupGloo(store, rank, len(names), options)
        elif name == "gloo":
            backend = dist.ProcessGroupGloo(store, rank, len(names), patience or timeout)
            backend.set_timeout(timeout)
        else:
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout
            backend = dist.ProcessGroupNCCL(store, rank, len(names), options)
        super().__init__(backend, name, find, names)
        self._store, self._default, self._duplicates = store, timeout, itertools.count(1)
        self._kept: list[Transport] = []  # under NCCL, its one duplicate, which its twins share
        if name == "nccl":
            nccl.end_with_torchs(backend)
        else:
            weakref.finalize(self, _shut_down, backend, os.getpid())

    def duplicate(self) -> Transport:
        if self._kept:  # no thread starts NCCL's collectives, so optimizers can share it
            return self._kept[0]
        store = PrefixStore(f"duplicate-{next(self._duplicates)}", self._store)
        find = derived(self.find, methodcaller("duplicate"))
        other = _Subgroup(
            self.name, store, self.rank, self._names, find, self._default, self._timeout
        )
        other._in_background = True
        if self.name == "nccl":
            self._kept.append(other)
        return other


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
        super().__init__(whole, backends[device.type], find, members)
        if self.name in _OWN_BACK_ENDS:
            backend = whole._get_backend(device)  # which TORCH_DISTRIBUTED_DEBUG=DETAIL wraps
            self.backend = getattr(backend, "wrapped_pg", backend)

    def split(self, ranks: list[int]) -> Transport:
        # new_group would need the ranks outside this group to call it too. With
        # use_local_synchronization, it hangs if its members have joined unequal numbers of groups.
        if self.name not in _OWN_BACK_ENDS:
            return super().split(ranks)
        key = f"compressed-optim/{self.name}/{','.join(map(str, ranks))}"
        known = _subgroups.setdefault(self.group, {})
        if key not in known:
            store = PrefixStore(key, self.group.get_group_store())
            timeout = self.backend.options._timeout
            rank, find = ranks.index(self.rank), derived(self.find, methodcaller("split", ranks))
            names = [self._names[member] for member in ranks]
            known[key] = _Subgroup(self.name, store, rank, names, find, timeout, self._timeout)
        return known[key]

    def duplicate(self) -> Transport:
        shared = super().duplicate()  # with other optimizers
        limit = self._timeout and self._timeout.total_seconds()
        return (shared.limited(limit) if limit else shared).duplicate()


def over_gloo(
    store: Store, rank: int, names: Sequence[object], address: str, timeout: timedelta
) -> Transport:
    """Among ranks that have no process group. A pickle of it finds no other rank."""
    return _Subgroup("gloo", store, rank, names, Solo, timeout, address=address)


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
    """Only after ``destroy_process_group``, since other ranks may still be waiting for it."""
    if os.getpid() != owner:  # its destructor would wait for threads that a fork leaves behind
        _inherited.append(backend)
    elif not dist.is_initialized():
        backend.shutdown()
