"""The parameters as one numbered list, with their values and gradients as kernels take them."""

import operator
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from compressed_optim.comm.transports.base import Transport
from compressed_optim.kernels import select
from compressed_optim.kernels.tables import (
    GRAD_DTYPES,
    NARROW_DTYPES,
    Flags,
    Mirror,
    Slices,
    TensorList,
    indices,
)
from compressed_optim.kernels.wire import Ints
from compressed_optim.params import complex_pairs, flat, masters, modules, shards
from compressed_optim.params.flat import FloatCopies, Order
from compressed_optim.params.shards import Box, is_sharded

Groups = list[dict[str, Any]]  # an optimizer's param_groups


class Weights(NamedTuple):
    """Some parameters in float32, to be changed and then handed to ``Parameters.store``."""

    chosen: Flags
    values: TensorList
    mirror: Mirror | None  # the 16-bit parameters, if the kernels do not keep them up to date
    copies: list[tuple[Tensor, Tensor]]  # parameters that lie in another order, and their copies


class Parameters:
    """Every rank numbers tensors, and the elements within them, in the same way.

    Elements are numbered in the order in which rank 0 held them in memory when they were added.
    A tensor that lies that way is used in place, and any other is copied for the step.

    Args:
        float64: Whether float64 parameters can be trained.
        fsdp: The ranks over which FSDP shards the model. A plain parameter is then cut by rows,
            as FSDP would cut it.
    """

    _anticipated: Weights | None = None

    def __init__(self, device: torch.device, *, float64: bool, fsdp: Transport | None) -> None:
        self.device, self.kernels = device, select(device)
        self._float64, self._fsdp = float64 and not fsdp, fsdp
        self.tensors: list[Tensor] = []
        self.local: list[Tensor] = []  # what this rank holds of each, as reals
        self.orders: list[Order] = []
        self.sizes: Ints = np.zeros(0, np.int64)
        self.doubles: Flags = np.zeros(0, np.bool_)  # the float64 ones that can be trained
        self.labels: list[str] = []
        self.numbers: dict[Tensor, int] = {}
        self.group_numbers: list[int] = []
        self.masters: dict[int, Tensor] = {}  # of 16-bit tensors, laid out as by ``zeros``
        self.ignored: set[int] = set()  # on DDP's ignore list, and so each rank's own
        self.overwritten: set[Tensor] = set()  # by rank 0's values, on some rank
        self.loss_scale = 1.0  # in the last step
        self.grad_scale = 1.0  # what each ``.grad`` is yet to be divided by
        self._complex: frozenset[int] = frozenset()
        self.maximized: frozenset[int] = frozenset()
        self._listed: list[list[Tensor]] = []  # by group, as they were added
        self._unscaled: FloatCopies | None = None

    def __len__(self) -> int:
        return len(self.tensors)

    @property
    def group_count(self) -> int:
        return len(self._listed)

    def labelled(self, groups: Groups) -> dict[Tensor, tuple[int, str]]:
        """The group's number and a label for each parameter of some groups that are to be added."""
        added: dict[Tensor, tuple[int, str]] = {}
        for number, group in enumerate(groups, start=self.group_count):
            names = group.get("param_names", range(len(group["params"])))
            for name, tensor in zip(names, group["params"], strict=True):
                added.setdefault(tensor, (number, f"parameter {name} of group {number}"))
        return added

    def prepare(self, groups: Groups) -> None:
        """Raise unless these can be added, and give them memory that kernels can use."""
        added = self.labelled(groups)
        for tensor, (_, label) in added.items():
            complex_pairs.make_viewable(tensor)
            trained = tensor.requires_grad and not self._is_double(tensor)
            self._check(self.local_of(tensor), label, trained=trained)
        trained_ones = (p for p in (*self.tensors, *added) if p.requires_grad)
        _require_distinct_memory(map(self.local_of, trained_ones))
        for own in map(self.local_of, added):
            if own.data_ptr() % own.element_size():  # as a view of a safetensors file can be
                own.data = own.data.clone()

    def add(self, groups: Groups, orders: list[Order]) -> None:
        added, first = self.labelled(groups), len(self)
        self.orders += orders
        self._complex |= {n for n, p in enumerate(added, start=first) if p.is_complex()}
        self.numbers |= {tensor: number for number, tensor in enumerate(added, start=first)}
        self.tensors += added
        self.local += map(self.local_of, added)
        sizes = [own.numel() for own in self.local[first:]]
        self.sizes = np.append(self.sizes, np.array(sizes, np.int64))
        self.doubles = np.append(self.doubles, np.array([*map(self._is_double, added)], np.bool_))
        self._listed += [list(group["params"]) for group in groups]
        self.group_numbers += [number for number, _ in added.values()]
        self.labels += [label for _, label in added.values()]
        for tensor in added:
            if tensor.requires_grad:
                self.precise(self.numbers[tensor])

    def ignore(self, tensors: set[Tensor]) -> None:
        """Leave those of these that are ours to each rank."""
        numbers = {self.numbers[tensor] for tensor in tensors if tensor in self.numbers}
        if lost := [n for n in sorted(numbers) if self.tensors[n] in self.overwritten]:
            raise ValueError(
                f"{self.labels[lost[0]]} is on DDP's ignore list, but was not when the optimizer "
                "gave it rank 0's values. Set that list before you build the optimizer, and if "
                "the model is a copy, wrap it in DistributedDataParallel before that too."
            )
        self.ignored |= numbers

    def follow(self, groups: Groups) -> None:
        """Take in what the script may have changed since the last call, or refuse it."""
        self._anticipated = None
        listed = [group["params"] for group in groups]
        if list(map(len, listed)) != list(map(len, self._listed)) or not all(
            map(operator.is_, chain(*listed), chain(*self._listed))
        ):
            raise RuntimeError(
                "the parameters in param_groups were edited, which other ranks cannot see. Use "
                "add_param_group() to add some, and requires_grad_(False) to stop training some."
            )
        # A view stays behind when its parameter gets new memory, as FSDP gives it at first use.
        for number in range(len(self)) if self._fsdp else self._complex:
            self.local[number] = self.local_of(self.tensors[number])
        rising = (group["params"] for group in groups if group.get("maximize"))
        self.maximized = frozenset(self.numbers[tensor] for tensor in chain(*rising))

    def box(self, tensor: Tensor) -> Box:
        """Where ``local`` lies in a parameter."""
        shape = complex_pairs.shape(tensor)
        if not self._fsdp:
            return Box.of(shape)
        if is_sharded(tensor):
            return shards.box_of(tensor)._replace(shape=list(shape))
        return Box.of(shape, 0, self._fsdp.rank, self._fsdp.world_size)

    def local_of(self, tensor: Tensor) -> Tensor:
        if not self._fsdp:
            return complex_pairs.as_real(tensor)
        if is_sharded(tensor):
            return complex_pairs.as_real(shards.local(tensor))
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise RuntimeError(
                "the optimizer holds a whole copy of a parameter, which FSDP had gathered for a "
                "forward pass and has freed since. Build the optimizer before the first forward "
                "pass, or call model.reshard() first."
            )
        return self.box(tensor).cut(complex_pairs.as_real(tensor.detach()))

    def arranged(self, number: int, tensor: Tensor) -> Tensor:
        """A view of a tensor of this parameter's shape, with dimensions in the agreed order."""
        return flat.arranged(tensor, self.orders[number])

    def zeros(self, number: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """A tensor of this parameter's shape, which lies in memory in the agreed order."""
        return flat.zeros(self.local[number].shape, self.orders[number], dtype, self.device)

    def precise(self, number: int) -> Tensor:
        """The tensor that steps change: a 16-bit parameter's master, or else the parameter.

        A master follows changes to its parameter only in ``weights``.
        """
        tensor, master = self.local[number], self.masters.get(number)
        if tensor.dtype not in NARROW_DTYPES:
            if master is not None:
                self.require_as_added(number)
                masters.hand_back(self.masters.pop(number), tensor)
            return tensor
        if master is None or not self.arranged(number, master).is_contiguous():
            self.require_as_added(number)
            values = tensor.detach() if master is None else master  # a load may change the order
            with torch.inference_mode(False):
                master = self.masters[number] = self.zeros(number).copy_(values)
        return master

    def copies(self, number: int) -> list[Tensor]:
        """What replicas must agree on: the parameter, and its master if it has or needs one."""
        tensor = self.local[number]
        if not (self.tensors[number].requires_grad or number in self.masters):
            return [tensor]
        if (master := self.precise(number)) is tensor:
            return [tensor]
        return [tensor, master.copy_(masters.current(master, tensor))]

    @property
    def unscaling(self) -> float:
        """What each ``.grad`` is to be multiplied by."""
        return _inverse(self.grad_scale)

    def require_as_added(self, number: int) -> None:
        tensor, label = self.local[number], self.labels[number]
        self._check(tensor, label, trained=not self.doubles[number])
        if self.doubles[number] and tensor.dtype is not torch.float64:
            raise TypeError(
                f"{label} is {tensor.dtype}, but was float64 when the optimizer took it. Cast the "
                "model before you build the optimizer."
            )

    def to_descend(self, number: int, grad: Tensor) -> Tensor:
        """A gradient as the rules take it: real, and negated if its group maximizes."""
        return complex_pairs.as_real(-grad if number in self.maximized else grad)

    def as_gradients(self, grads: list[Tensor | None], scale: float) -> TensorList:
        """Those of ``local``, divided by ``scale``. Each tensor stays as it is."""
        self._require_not_replaced()
        for number in self.maximized | self._complex:
            if (grad := grads[number]) is not None:
                grads[number] = self.to_descend(number, grad)
        own = self._readable(grads)
        if scale == 1:
            self._unscaled = None
            return own
        if self._unscaled is None or not np.array_equal(self._unscaled.chosen, own.held):
            self._unscaled = FloatCopies(self.sizes, own.held, self.device)
        return self._unscaled.of(own, _inverse(scale), self.kernels)

    def weights(self, chosen: Flags, *, fused: bool = False) -> Weights:
        """The chosen parameters in float32: themselves, their masters, or copies.

        Args:
            fused: Only kernels that keep a mirror will touch them, which saves two passes.
        """
        ready, self._anticipated = self._anticipated, None
        if fused and ready and ready.chosen.tobytes() == chosen.tobytes():
            return ready
        numbers, copies = indices(chosen), []
        if len(numbers) == len(self) and not (self.masters or any(self.orders)):
            with suppress(ValueError):  # the usual case, unless the model has been cast or laid out
                whole = TensorList(self.local, self.sizes, torch.float32, self.device)
                return Weights(chosen, whole, None, [])
        precise = {number: self.precise(number) for number in numbers} if self.masters else {}
        tensors: list[Tensor | None] = [None] * len(self)
        for number in numbers:
            tensors[number] = view = self.arranged(number, self.local[number])
            if not view.is_contiguous():
                tensors[number] = dense = view.contiguous()
                copies.append((view, dense))
        if not precise:
            with suppress(ValueError):  # as when the model has just been cast to 16 bits
                values = TensorList(tensors, self.sizes, torch.float32, self.device)
                return Weights(chosen, values, None, copies)
            precise = {number: self.precise(number) for number in numbers}
        narrow: list[Tensor | None] = [None] * len(self)
        for number in precise.keys() & self.masters.keys():
            narrow[number] = tensors[number]
            tensors[number] = self.arranged(number, precise[number])
        try:
            values = TensorList(tensors, self.sizes, torch.float32, self.device)
            mirror = Mirror(narrow, self.sizes, self.device)
        except ValueError:
            self._name_the_cause(tensors)
            raise
        if fused:
            return Weights(chosen, values.mirrored(mirror), None, copies)
        self.kernels.follow(Slices.whole(self.sizes, mirror.held), values.mirrored(mirror))
        return Weights(chosen, values, mirror, copies)

    def anticipate(self, chosen: Flags) -> None:
        """Do now the work of the next ``weights(chosen, fused=True)``."""
        self._anticipated = None
        if not (weights := self.weights(chosen, fused=True)).copies:  # a guard may outdate those
            self._anticipated = weights

    def store(self, weights: Weights) -> None:
        """Give the parameters the values that ``weights`` now have."""
        chosen, values, mirror, copies = weights
        if mirror is not None:
            self.kernels.reflect(Slices.whole(self.sizes, mirror.held), values.mirrored(mirror))
        for view, dense in copies:
            view.copy_(dense)
        # Autograd cannot see a write through a pointer.
        torch.autograd.graph.increment_version([*compress(self.tensors, chosen.tolist())])

    def __getstate__(self) -> dict[str, Any]:
        """A copy must not use our pointers."""
        return vars(self) | {"_unscaled": None, "_anticipated": None}

    def _readable(self, grads: list[Tensor | None]) -> TensorList:
        readable = self.kernels.grad_dtypes
        if not any(self.orders):
            with suppress(ValueError, RuntimeError):  # the second, for some sparse layouts
                return TensorList(grads, self.sizes, torch.float32, self.device, readable)
        for number, (grad, order) in enumerate(zip(grads, self.orders, strict=True)):
            if grad is None:
                continue
            if grad.dtype not in readable or grad.layout is not torch.strided:
                self.require_as_added(number)
                grads[number] = grad = grad.float().to_dense()
            if order or not grad.is_contiguous():
                grads[number] = self.arranged(number, grad).contiguous()
        try:
            return TensorList(grads, self.sizes, torch.float32, self.device, readable)
        except ValueError:
            self._name_the_cause(grads)
            raise

    def _is_double(self, tensor: Tensor) -> bool:
        return self._float64 and tensor.dtype in (torch.float64, torch.complex128)

    def _require_not_replaced(self) -> None:
        for old, new in modules.superseded():
            if old in self.numbers and old.requires_grad and new not in self.numbers:
                raise RuntimeError(
                    f"{self.labels[self.numbers[old]]} was replaced in its module after the "
                    "optimizer took it, so the new one would never be trained. Load or copy values "
                    "into the old one (without assign=True), give the new one to "
                    "add_param_group(), or build a new optimizer and load this one's state_dict(). "
                    "If another optimizer trains it, call requires_grad_(False) on the old one."
                )

    def _name_the_cause(self, used: list[Tensor | None]) -> None:
        """Of a tensor list that is refused because the model was moved, cast or resized."""
        for number, (tensor, label) in enumerate(zip(self.local, self.labels, strict=True)):
            self._check(tensor, label, trained=used[number] is not None)
            if tensor.numel() != self.sizes[number]:
                raise ValueError(
                    f"{label} has {tensor.numel()} elements, but had {self.sizes[number]} when "
                    "the optimizer took it. Build a new optimizer after you resize a parameter."
                )

    def _check(self, tensor: Tensor, label: str, *, trained: bool) -> None:
        if tensor.device != self.device:
            raise ValueError(
                f"{label} is on {tensor.device}, but the optimizer is on {self.device}. Put the "
                "whole model on one device before you build the optimizer. If it has moved since, "
                "move it back, or build a new optimizer and load this one's state_dict()."
            )
        if trained and tensor.dtype not in GRAD_DTYPES:
            raise TypeError(
                f"{label} is {tensor.dtype}, but only float32, bfloat16, float16 and complex64 "
                "parameters can be trained. Adam, AdamW and AdamScale also take float64 and "
                "complex128, if the model is not sharded and is cast before they are built."
            )
        if tensor.layout is not torch.strided or hasattr(tensor, "__tensor_flatten__"):
            raise TypeError(
                f"{label} is sparse, sharded or wrapped; only plain tensors will do, and those of "
                "fully_shard if the optimizer was built with some"
            )


def _inverse(scale: float) -> float:
    return 1 / max(scale, torch.finfo(torch.float32).tiny)


def _require_distinct_memory(tensors: Iterable[Tensor]) -> None:
    """Two threads that stepped the same memory would race, and replicas would diverge."""
    pointers = [p.data_ptr() for p in tensors if p.numel()]
    if len(set(pointers)) < len(pointers):
        raise ValueError(
            "two different parameters share their memory. Tie weights by sharing the parameter "
            "itself (a.weight = b.weight), not its data."
        )
