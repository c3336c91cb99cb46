"""The parameters as one numbered list, and columns of their values and gradients."""

import operator
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from compressed_optim.comm.fusing import broadcast
from compressed_optim.comm.transport import Transport, gather_json, require_agreement
from compressed_optim.kernels import select
from compressed_optim.kernels.interface import Kernels
from compressed_optim.kernels.tables import (
    GRAD_DTYPES,
    NARROW_DTYPES,
    Column,
    Flags,
    Mirror,
    Slices,
)
from compressed_optim.kernels.wire import Ints
from compressed_optim.optim import masters, modules, pairs, replaced
from compressed_optim.optim.checksums import sums_of_bits
from compressed_optim.optim.float_copies import FloatCopies
from compressed_optim.optim.options import has_l2_decay
from compressed_optim.optim.shards import Box

State = dict[str, Any]
Floats = NDArray[np.float64]
Order = tuple[int, ...] | None  # dimensions from the outermost in memory; None if as declared


class Hyperparameters(NamedTuple):
    """By tensor."""

    lr: Floats
    beta1: Floats
    beta2: Floats
    eps: Floats
    weight_decay: Floats
    # A group takes these from the optimizer's options, unless it has its own. Flags are 0 or 1.
    bias_correction: Floats
    eps_inside_sqrt: Floats
    non_freeze: Floats
    min_coeff: Floats
    max_coeff: Floats
    amsgrad: Floats
    lazy_mode: Floats
    new_param_scale: Floats  # 0 but for AdamScale
    l2_decay: Floats  # weight decay joins the gradient
    maximize: Floats

    @classmethod
    def of_group(cls, group: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
        beta1, beta2 = group["betas"]
        given = {"bias_correction": True, **options, **group, "beta1": beta1, "beta2": beta2}
        given["l2_decay"] = has_l2_decay(group, options)
        return {
            name: float(given.get(name) or 0) if name in _ALWAYS_READ or name in options else 0.0
            for name in cls._fields
        }

    def correction(self, beta: Floats, steps: NDArray[Any]) -> Floats:
        """What a moving average is divided by, after so many steps."""
        correction: Floats = 1 - beta**steps * self.bias_correction
        return correction


# Any other is read from a group only by an optimizer that has that option.
_ALWAYS_READ = {*Hyperparameters._fields[:5], "bias_correction", "non_freeze", "maximize"}
_ALWAYS_READ |= {"amsgrad", "lazy_mode", "new_param_scale"}  # the other optimizers refuse these


class Parameters:
    """Every rank numbers tensors, and the elements within them, in the same way.

    Elements are numbered in the order in which rank 0 held them in memory when they were added.
    A tensor that lies that way is used in place, and any other is copied for the step.
    """

    def __init__(self, device: torch.device, options: dict[str, Any]) -> None:
        """``options`` are the optimizer's."""
        self.device, self.options = device, options
        self.tensors: list[Tensor] = []
        self.local: list[Tensor] = []  # what this rank holds of each: here, all of it, as reals
        self.orders: list[Order] = []
        self.sizes: Ints = np.zeros(0, np.int64)
        self.doubles: Flags = np.zeros(0, np.bool_)  # the float64 ones that can be trained
        self.labels: list[str] = []
        self.numbers: dict[Tensor, int] = {}
        self.masters: dict[int, Tensor] = {}  # of 16-bit tensors, laid out as by ``zeros``
        self.ignored: set[int] = set()  # on DDP's ignore list, and so each rank's own
        self._overwritten: set[Tensor] = set()  # by rank 0's values, on some rank
        self.grad_scale: float = 1.0  # what each ``.grad`` is yet to be divided by
        self._complex: frozenset[int] = frozenset()
        self._maximized: frozenset[int] = frozenset()
        self._groups: list[int] = []
        self._listed: list[list[Tensor]] = []  # by group, as they were added
        self._withheld: Collection[int] = ()
        self._unscaled: FloatCopies | None = None

    def __len__(self) -> int:
        return len(self.tensors)

    def add(self, groups: dict[int, dict[str, Any]], transport: Transport) -> None:
        """Take on numbered groups, and give their parameters rank 0's values."""
        added: dict[Tensor, tuple[int, str]] = {}
        for number, group in groups.items():
            names = group.get("param_names", range(len(group["params"])))
            for name, tensor in zip(names, group["params"], strict=True):
                added.setdefault(tensor, (number, f"parameter {name} of group {number}"))
        facts: dict[str, object] = {"the number of parameters": len(added)}
        facts |= {label: f"{tuple(p.shape)} {p.dtype}" for p, (_, label) in added.items()}
        require_agreement(transport, facts, self.device)
        exact = "rule" not in self.options  # only the exact optimizers train float64
        doubles = [exact and p.dtype in (torch.float64, torch.complex128) for p in added]
        for tensor in added:
            pairs.make_viewable(tensor)
        local = [self._local_of(tensor) for tensor in added]
        for (tensor, (_, label)), own, double in zip(added.items(), local, doubles, strict=True):
            self._check(own, label, trained=tensor.requires_grad and not double)
        trained = (p for p in (*self.tensors, *added) if p.requires_grad)
        _require_distinct_memory(map(self._local_of, trained))
        for own in local:
            if own.data_ptr() % own.element_size():  # as a view of a safetensors file can be
                own.data = own.data.clone()

        self.orders += self._hand_out(list(added), transport)
        self._complex |= {n for n, p in enumerate(added, start=len(self)) if p.is_complex()}
        self.numbers |= {tensor: number for number, tensor in enumerate(added, start=len(self))}
        self.tensors += added
        self.local += local
        self.sizes = np.append(self.sizes, np.array([p.numel() for p in local], np.int64))
        self.doubles = np.append(self.doubles, np.array(doubles, np.bool_))
        self._listed += [list(group["params"]) for group in groups.values()]
        self._groups += [number for number, _ in added.values()]
        self.labels += [label for _, label in added.values()]
        for tensor in added:
            if tensor.requires_grad:
                self.precise(self.numbers[tensor])

    def ignore(self, tensors: set[Tensor]) -> None:
        """Leave those of these that are ours to each rank."""
        numbers = {self.numbers[tensor] for tensor in tensors if tensor in self.numbers}
        if lost := [n for n in sorted(numbers) if self.tensors[n] in self._overwritten]:
            raise ValueError(
                f"{self.labels[lost[0]]} is on DDP's ignore list, but was not when the optimizer "
                "gave it rank 0's values. Set that list before you build the optimizer, and if "
                "the model is a copy, wrap it in DistributedDataParallel before that too."
            )
        self.ignored |= numbers

    def require_unchanged(self, groups: list[dict[str, Any]]) -> None:
        listed = [group["params"] for group in groups]
        if list(map(len, listed)) != list(map(len, self._listed)) or not all(
            map(operator.is_, chain(*listed), chain(*self._listed))
        ):
            raise RuntimeError(
                "the parameters in param_groups were edited, which other ranks cannot see. Use "
                "add_param_group() to add some, and requires_grad_(False) to stop training some."
            )
        for number in self._complex:  # a view stays behind when its parameter gets new memory
            self.local[number] = self._local_of(self.tensors[number])
        rising = (group["params"] for group in groups if group.get("maximize"))
        self._maximized = frozenset(self.numbers[tensor] for tensor in chain(*rising))

    def hyperparameters(self, groups: list[dict[str, Any]]) -> Hyperparameters:
        table = np.array([[*Hyperparameters.of_group(g, self.options).values()] for g in groups])
        return Hyperparameters(*table.T.take(self._groups, axis=1))

    def box(self, tensor: Tensor) -> Box:
        """Where ``local`` lies in a parameter."""
        return Box.of(pairs.shape(tensor))

    def summed_over_shards(self, values: Tensor) -> Tensor:
        """Given integers that describe ``local``, those that describe whole parameters."""
        return values

    def unsharded(self, orders: list[Order]) -> "Parameters":
        """A stand-in that lays out the state of whole parameters in these orders."""
        whole = Parameters(self.device, self.options)
        whole.tensors, whole.orders = self.tensors, orders
        whole.local = [whole._local_of(tensor) for tensor in self.tensors]
        whole.sizes = np.array([tensor.numel() for tensor in whole.local], np.int64)
        return whole

    def arranged(self, number: int, tensor: Tensor) -> Tensor:
        """A view of a tensor of this parameter's shape, with dimensions in the agreed order."""
        order = self.orders[number]
        return tensor if order is None else tensor.permute(order)

    def zeros(self, number: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """New state of this parameter's shape, which lies in memory in the agreed order."""
        shape = self.local[number].shape
        order = self.orders[number] or tuple(range(len(shape)))
        return torch.empty_permuted(shape, order, dtype=dtype, device=self.device).zero_()

    def precise(self, number: int) -> Tensor:
        """The tensor that steps change: a 16-bit parameter's master, or else the parameter.

        A master follows changes to its parameter only in ``reading`` and ``writing``.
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
        return 1 / max(self.grad_scale, torch.finfo(torch.float32).tiny)

    def saved_masters(self) -> dict[int, Tensor]:
        """The masters, with any changes to their parameters. It changes and sends nothing."""
        return {n: masters.current(self.masters[n], self.local[n]) for n in sorted(self.masters)}

    def load_masters(self, saved: dict[int, Tensor]) -> None:
        """Replace all masters with copies of these. Set ``orders`` first.

        They meet the weights only in the next step, so those may be loaded before or after.
        """
        for number, master in saved.items():
            if not 0 <= number < len(self) or master.shape != self.local[number].shape:
                raise ValueError(f"the saved master of tensor {number} fits no parameter")
        with torch.inference_mode(False):
            self.masters = {n: self.zeros(n).copy_(master.detach()) for n, master in saved.items()}

    def require_as_added(self, number: int) -> None:
        tensor, label = self.local[number], self.labels[number]
        self._check(tensor, label, trained=not self.doubles[number])
        if self.doubles[number] and tensor.dtype is not torch.float64:
            raise TypeError(
                f"{label} is {tensor.dtype}, but was float64 when the optimizer took it. Cast the "
                "model before you build the optimizer."
            )

    @contextmanager
    def withholding(self, numbers: Collection[int]) -> Iterator[None]:
        """Meanwhile, ``gradients`` leaves these out."""
        self._withheld = numbers
        try:
            yield
        finally:
            self._withheld = ()

    @contextmanager
    def scaled(self, grad_scale: float) -> Iterator[None]:
        """Meanwhile, ``gradients`` divides by this."""
        before, self.grad_scale = self.grad_scale, grad_scale
        try:
            yield
        finally:
            self.grad_scale = before

    def to_descend(self, number: int, grad: Tensor) -> Tensor:
        """A gradient as the rules take it: real, and negated if its group maximizes."""
        return pairs.as_real(-grad if number in self._maximized else grad)

    def gradients(self, kernels: Kernels) -> Column:
        """Without their scale. Each ``.grad`` stays as it is."""
        self._require_not_replaced()
        grads = self._gradients()
        for number in chain(self._withheld, self.ignored):
            grads[number] = None
        for number in self._maximized | self._complex:
            if (grad := grads[number]) is not None:
                grads[number] = self.to_descend(number, grad)
        for number, (grad, order) in enumerate(zip(grads, self.orders, strict=True)):
            if grad is None:
                continue
            if grad.dtype not in kernels.grad_dtypes or grad.layout is not torch.strided:
                self.require_as_added(number)
                grads[number] = grad = grad.float().to_dense()
            if order or not grad.is_contiguous():
                grads[number] = self.arranged(number, grad).contiguous()
        own = self._column(grads, kernels.grad_dtypes)
        if self.grad_scale == 1:
            self._unscaled = None
            return own
        if self._unscaled is None or not np.array_equal(self._unscaled.chosen, own.held):
            self._unscaled = FloatCopies(self.sizes, own.held, self.device)
        return self._unscaled.of(own, self.unscaling, kernels)

    def nothing(self) -> Column:
        return self._column([None] * len(self))

    def reading(self, chosen: Flags) -> Column:
        """The chosen parameters in float32: themselves, their masters, or copies."""
        column, mirror, _ = self._open(indices(chosen))
        if mirror is not None:
            self._kernels.follow(Slices.whole(self.sizes, mirror.held), column.mirrored(mirror))
        return column

    @contextmanager
    def writing(self, chosen: Flags, *, fused: bool = False) -> Iterator[Column]:
        """The same, to be changed.

        Args:
            fused: Only kernels that keep a mirror will touch them, which saves two passes.
        """
        stepping = indices(chosen)
        column, mirror, copies = self._open(stepping)
        if mirror is None:
            yield column
        elif fused:
            yield column.mirrored(mirror)
        else:
            narrow = Slices.whole(self.sizes, mirror.held), column.mirrored(mirror)
            self._kernels.follow(*narrow)
            yield column
            self._kernels.reflect(*narrow)
        for view, dense in copies:
            view.copy_(dense)
        # Autograd cannot see a write through a pointer.
        torch.autograd.graph.increment_version([self.tensors[number] for number in stepping])

    def __getstate__(self) -> dict[str, Any]:
        """A copy must not use our pointers."""
        return vars(self) | {"_unscaled": None}

    @cached_property
    def _kernels(self) -> Kernels:
        return select(self.device)

    def _local_of(self, tensor: Tensor) -> Tensor:
        return pairs.as_real(tensor)

    def _hand_out(self, added: list[Tensor], transport: Transport) -> list[Order]:
        """Give new parameters rank 0's values, but for ignored ones. Returns their orders."""
        sums = sums_of_bits(added) if transport.world_size > 1 else []
        own_orders = [_memory_order(self._local_of(p)) for p in added]
        reports = gather_json(transport, [own_orders, sums], self.device)
        (orders, first), others = reports[0], [sums for _, sums in reports[1:]]
        differing = {
            p for own in others for p, a, b in zip(added, first, own, strict=True) if a != b
        }
        ignored = modules.ignored() if differing else set()
        self.ignored |= {n for n, p in enumerate(added, start=len(self)) if p in ignored}
        self._overwritten |= differing - ignored
        broadcast([p for p in added if p not in ignored], transport)
        return [order and tuple(order) for order in orders]

    def _gradients(self) -> list[Tensor | None]:
        return [tensor.grad for tensor in self.tensors]

    def _open(
        self, numbers: list[int]
    ) -> tuple[Column, Mirror | None, list[tuple[Tensor, Tensor]]]:
        """A float32 column, its mirror, and the parameters that had to be copied for them."""
        precise = {number: self.precise(number) for number in numbers} if self.masters else {}
        tensors: list[Tensor | None] = [None] * len(self)
        copies = []
        for number in numbers:
            tensors[number] = view = self.arranged(number, self.local[number])
            if not view.is_contiguous():
                tensors[number] = dense = view.contiguous()
                copies.append((view, dense))
        if not precise:
            with suppress(ValueError):  # as when the model has just been cast to 16 bits
                return Column(tensors, self.sizes, torch.float32, self.device), None, copies
            precise = {number: self.precise(number) for number in numbers}
        narrow: list[Tensor | None] = [None] * len(self)
        for number in precise.keys() & self.masters.keys():
            narrow[number], tensors[number] = (
                tensors[number],
                self.arranged(number, precise[number]),
            )
        column = self._column(tensors)
        with self._naming_the_cause(narrow):
            return column, Mirror(narrow, self.sizes, self.device), copies

    def _require_not_replaced(self) -> None:
        for old, new in replaced.superseded():
            if old in self.numbers and old.requires_grad and new not in self.numbers:
                raise RuntimeError(
                    f"{self.labels[self.numbers[old]]} was replaced in its module after the "
                    "optimizer took it, so the new one would never be trained. Load or copy values "
                    "into the old one (without assign=True), give the new one to "
                    "add_param_group(), or build a new optimizer and load this one's state_dict(). "
                    "If another optimizer trains it, call requires_grad_(False) on the old one."
                )

    def _column(
        self, tensors: list[Tensor | None], accepts: Collection[torch.dtype] = ()
    ) -> Column:
        with self._naming_the_cause(tensors):
            return Column(tensors, self.sizes, torch.float32, self.device, accepts)

    @contextmanager
    def _naming_the_cause(self, used: list[Tensor | None]) -> Iterator[None]:
        """Of a column that is refused because the model was moved, cast or resized."""
        try:
            yield
        except ValueError as error:
            for number, (tensor, label) in enumerate(zip(self.local, self.labels, strict=True)):
                self._check(tensor, label, trained=used[number] is not None)
                if tensor.numel() != self.sizes[number]:
                    raise ValueError(
                        f"{label} has {tensor.numel()} elements, but had {self.sizes[number]} when "
                        "the optimizer took it. Build a new optimizer after you resize a parameter."
                    ) from error
            raise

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
                "complex128, if the model is cast before they are built."
            )
        if tensor.layout is not torch.strided or hasattr(tensor, "__tensor_flatten__"):
            raise TypeError(
                f"{label} is sparse, sharded or wrapped; only plain tensors will do, and those of "
                "fully_shard if the optimizer was built with some"
            )


def indices(chosen: Flags) -> list[int]:
    numbers: list[int] = chosen.nonzero()[0].tolist()
    return numbers


def _memory_order(tensor: Tensor) -> Order:
    if tensor.is_contiguous():
        return None
    strides = tensor.stride()
    return tuple(sorted(range(tensor.dim()), key=strides.__getitem__, reverse=True))


def _require_distinct_memory(tensors: Iterable[Tensor]) -> None:
    """Two threads that stepped the same memory would race, and replicas would drift apart."""
    pointers = [p.data_ptr() for p in tensors if p.numel()]
    if len(set(pointers)) < len(pointers):
        raise ValueError(
            "two different parameters share their memory. Tie weights by sharing the parameter "
            "itself (a.weight = b.weight), not its data."
        )
