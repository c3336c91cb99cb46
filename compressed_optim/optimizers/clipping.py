"""Makes torch's functions that clip gradients, or take their norm, work on the mean over ranks.

Under DDP each ``.grad`` is that mean. Here it is this rank's own, so these functions ask the
optimizer. One factor on all ranks then clips the mean, because the mean is linear.

``clip_grad_norm_`` costs a round trip. If ``max_grad_norm`` is set too, both limits apply. With a
norm other than 2, float64 or ``lazy_mode``, the gradients are averaged exactly first.
``clip_grad_value_`` sends a tensor in full if any rank's gradient passes the bound.
``get_total_norm`` estimates from this rank's gradients until all ranks are seen to call it.

Clipping that is written by hand shows in samples of the gradients, which are taken in the first 16
steps, in every 32nd, and in all once some has been seen. The step then takes it back, and does it
to the mean, at the cost of three round trips or of sending clamped tensors in full. Until then,
and for the first clamp, it stays each rank's own.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import utils

from compressed_optim.guards import averaging
from compressed_optim.kernels.tables import among
from compressed_optim.optimizers.stepping import Measurement, SteppingOptimizer
from compressed_optim.params import shards

Tensors = Tensor | Iterable[Tensor]
Owned = dict[SteppingOptimizer, list[int]]  # the numbers of some of each one's parameters

_optimizers: WeakKeyDictionary[SteppingOptimizer, None] = WeakKeyDictionary()
_torch: dict[str, Callable[..., Any]] = {}  # the functions as they were


def register(optimizer: SteppingOptimizer) -> None:
    """From now on, it answers for its parameters in place of any older one."""
    _optimizers[optimizer] = None


def unowned(parameters: list[Tensor]) -> list[Tensor]:
    """Those whose gradients none of our optimizers averages."""
    return _split(parameters)[1]


def _replacing(function: Any) -> Callable[[Callable[..., Any]], None]:
    """Inside torch's ``no_grad`` wrapper, which a script may have imported by name already."""

    def replace(ours: Callable[..., Any]) -> None:
        (cell,) = function.__closure__
        _torch[ours.__name__] = cell.cell_contents
        cell.cell_contents = torch.compiler.disable(ours)

    return replace


@_replacing(utils.clip_grad_norm_)
def clip_norm(
    parameters: Tensors,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Any:
    given = _listed(parameters)
    owned, others = _split(given, clipping=max_norm != math.inf)
    if not owned:
        return _torch["clip_norm"](
            given or parameters, max_norm, norm_type, error_if_nonfinite, foreach
        )
    reading = max_norm == math.inf
    norm = _norm(owned, _grads(others), float(norm_type), error_if_nonfinite, reading=reading)
    utils.clip_grads_with_norm_(given, max_norm, norm, foreach)
    return norm


@_replacing(utils.get_total_norm)
def total_norm(
    tensors: Tensors,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Any:
    given = _listed(tensors)
    known = (p for optimizer in list(_optimizers) for p in optimizer.placement.parameters.tensors)
    by_grad = {_place(p.grad): p for p in known if p.grad is not None}
    owned, others = _split([by_grad[key] for key in map(_place, given) if key in by_grad])
    if not owned:
        return _torch["total_norm"](given, norm_type, error_if_nonfinite, foreach)
    rest = [tensor for tensor in given if _place(tensor) not in by_grad] + _grads(others)
    exactly = partial(_norm, owned, rest, float(norm_type), error_if_nonfinite)
    if all(_of_last_step(optimizer, numbers) for optimizer, numbers in owned.items()):
        return exactly(reading=True)
    for optimizer in owned:
        optimizer.guards.norms.has_read = True
    if all(optimizer.guards.norms.all_read for optimizer in owned):
        return exactly(reading=True)
    # It may be for rank 0's log, while the others wait for that rank in a collective of the script.
    optimizer.rule.state.bind()
    factor = optimizer.placement.parameters.unscaling / optimizer.rule.own_to_mean() ** 0.5
    estimate = _torch["total_norm"](given, norm_type, False, foreach) * factor
    optimizer.guards.norms.estimate = estimate, exactly
    return estimate


@_replacing(utils.clip_grads_with_norm_)
def clip_with_norm(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    owned, others = _split(_listed(parameters), clipping=max_norm != math.inf)
    if not owned:
        _torch["clip_with_norm"](others, max_norm, total_norm, foreach)
        return
    norm = float(_whole(total_norm))
    for norms in (optimizer.guards.norms for optimizer in owned):
        given, norms.estimate = norms.estimate, None
        # All ranks clip, so now they can be asked. The script may have copied the estimate.
        if given and np.isclose(norm, float(_whole(given[0])), rtol=0.01, atol=0, equal_nan=True):
            norm = float(_whole(given[1](reading=False)))
            if not shards.is_sharded(total_norm):
                total_norm.fill_(norm)
    if (factor := float(max_norm) / (norm + 1e-6)) >= 1:
        return
    _scale(others, factor)
    for optimizer, numbers in owned.items():
        tensors = optimizer.placement.parameters.tensors
        factors = np.where(among(numbers, len(tensors)), factor, 1)
        with optimizer.working(), optimizer.rule.scaling(factors):
            _scale([tensors[number] for number in numbers], factor)


@_replacing(utils.clip_grad_value_)
def clip_value(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    owned, others = _split(_listed(parameters), clipping=True)
    if others or not owned:
        _torch["clip_value"](others, clip_value, foreach)
    for optimizer, numbers in owned.items():
        bound = float(clip_value) * optimizer.placement.parameters.grad_scale
        if (found := optimizer.measure(numbers, norms=False)) and found.together:
            # Where no rank's own gradient passes the bound, their mean does not.
            cause = "clip_grad_value_()"
            averaging.for_script(optimizer.rule, optimizer.guards.misuse, numbers, cause, bound)
        for grad in _grads_of(optimizer, numbers):
            shards.local(grad).clamp_(-bound, bound)


def _split(parameters: list[Tensor], *, clipping: bool = False) -> tuple[Owned, list[Tensor]]:
    """Those whose gradients an optimizer has yet to average, and the others."""
    owned: Owned = {}
    for optimizer in reversed(list(_optimizers)):
        placement, known = optimizer.placement, optimizer.placement.parameters.numbers
        if not (numbers := [known[p] for p in parameters if p in known]):
            continue
        if clipping:
            optimizer.guards.clipping.default = 0.0
        if placement.replicas.world_size > 1 and not placement.parameters.ignored.issuperset(
            numbers
        ):
            owned[optimizer], parameters = numbers, [p for p in parameters if p not in known]
    return owned, parameters


def _norm(
    owned: Owned, others: list[Tensor], order: float, error_if_nonfinite: bool, *, reading: bool
) -> Tensor:
    """If the script is only ``reading``, it may be doing so after the step."""
    local = False
    parts = [float(_whole(_torch["total_norm"](others, order)))] if others else []
    for optimizer, numbers in owned.items():
        placement = optimizer.placement
        found = _of_last_step(optimizer, numbers) if reading and order == 2 else None
        found = found or optimizer.measure(numbers, norms=order == 2)
        local |= bool(found and found.local)
        if found and found.norm is not None:
            parts.append(found.norm)
            continue
        if found and found.together:
            cause = f"A norm of order {order:g}" if order != 2 else None
            averaging.for_script(optimizer.rule, optimizer.guards.misuse, numbers, cause)
        scaled = _whole(_torch["total_norm"](_grads_of(optimizer, numbers), order))
        parts.append(float(scaled) * placement.parameters.unscaling)
    norm = float(np.linalg.norm(parts, order or 1))
    if local and others:  # which are the same on all ranks, and must stay so
        total = torch.full((1,), norm / placement.world.world_size, device=placement.device)
        placement.world.all_reduce(total).wait()
        norm = float(total)
    if error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(
            f"the mean gradient's norm of order {order} is non-finite (see error_if_nonfinite)"
        )
    like = placement.parameters.tensors[numbers[0]]
    dtype = torch.promote_types(like.dtype.to_real(), torch.float32)
    return shards.replicated(torch.full((), norm, dtype=dtype, device=like.device), like)


def _of_last_step(optimizer: SteppingOptimizer, numbers: list[int]) -> Measurement | None:
    norm = optimizer.guards.norms.of_last_step(optimizer.placement.parameters.tensors, numbers)
    return None if norm is None else Measurement(norm)


def _grads_of(optimizer: SteppingOptimizer, numbers: list[int]) -> list[Tensor]:
    return _grads([optimizer.placement.parameters.tensors[number] for number in numbers])


def _scale(parameters: list[Tensor], factor: float) -> None:
    if grads := [shards.local(grad) for grad in _grads(parameters)]:
        torch._foreach_mul_(grads, factor)


def _listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _grads(parameters: list[Tensor]) -> list[Tensor]:
    return [p.grad for p in parameters if p.grad is not None]


def _place(grad: Tensor) -> object:
    """The same for a gradient, its ``detach()`` and its ``data``."""
    plain = grad.layout is torch.strided and not shards.is_sharded(grad) and grad.numel()
    return (grad.data_ptr(), grad.numel()) if plain else id(grad)


def _whole(norm: Tensor) -> Tensor:
    return norm.full_tensor() if shards.is_sharded(norm) else norm
