"""Makes torch's functions that clip gradients, or take their norm, work on the mean over ranks.

Under DDP each ``.grad`` is that mean. Here it is this rank's own, so these functions ask the
optimizer. One factor on all ranks then clips the mean, because the mean is linear.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import utils

from compressed_optim.optim import averaging, shards
from compressed_optim.optim.measuring import Measurement, measure, of_last_step
from compressed_optim.optim.noise import overall_noise_ratio

if TYPE_CHECKING:
    from compressed_optim.optim.base import DataParallelOptimizer

Tensors = Tensor | Iterable[Tensor]
Owned = dict["DataParallelOptimizer", list[int]]  # the numbers of some of each one's parameters

_optimizers: "WeakKeyDictionary[DataParallelOptimizer, None]" = WeakKeyDictionary()
_torch: dict[str, Callable[..., Any]] = {}  # the functions as they were


def register(optimizer: "DataParallelOptimizer") -> None:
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
    known = (p for optimizer in list(_optimizers) for p in optimizer._run.parameters.tensors)
    by_grad = {_place(p.grad): p for p in known if p.grad is not None}
    owned, others = _split([by_grad[key] for key in map(_place, given) if key in by_grad])
    if not owned:
        return _torch["total_norm"](given, norm_type, error_if_nonfinite, foreach)
    rest = [tensor for tensor in given if _place(tensor) not in by_grad] + _grads(others)
    exactly = partial(_norm, owned, rest, float(norm_type), error_if_nonfinite)
    runs = {optimizer._run: numbers for optimizer, numbers in owned.items()}
    if all(of_last_step(run, numbers) for run, numbers in runs.items()):
        return exactly(reading=True)
    for run in runs:
        run.has_read_norm = True
    if all(run.all_read_norm for run in runs):
        return exactly(reading=True)
    # It may be for rank 0's log, while the others wait for that rank in a collective of the script.
    run.share.bind(run.state, np.zeros(len(run.parameters), np.bool_))
    factor = run.parameters.unscaling / overall_noise_ratio(run.share) ** 0.5
    estimate = _torch["total_norm"](given, norm_type, False, foreach) * factor
    run.passes.estimate = estimate, exactly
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
    for run in (optimizer._run for optimizer in owned):
        given, run.passes.estimate = run.passes.estimate, None
        # All ranks clip, so now they can be asked. The script may have copied the estimate.
        if given and np.isclose(norm, float(_whole(given[0])), rtol=0.01, atol=0, equal_nan=True):
            norm = float(_whole(given[1](reading=False)))
            if not shards.is_sharded(total_norm):
                total_norm.fill_(norm)
    if (factor := float(max_norm) / (norm + 1e-6)) >= 1:
        return
    _scale(others, factor)
    for optimizer, numbers in owned.items():
        run = optimizer._run
        factors = np.where(np.isin(np.arange(len(run.parameters)), numbers), factor, 1)
        with optimizer._working() as rule, rule.early.scaling(factors):
            _scale([run.parameters.tensors[number] for number in numbers], factor)


@_replacing(utils.clip_grad_value_)
def clip_value(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    owned, others = _split(_listed(parameters), clipping=True)
    if others or not owned:
        _torch["clip_value"](others, clip_value, foreach)
    for optimizer, numbers in owned.items():
        run = optimizer._run
        bound = float(clip_value) * run.parameters.grad_scale
        tensors = [run.parameters.tensors[number] for number in numbers]
        if (found := measure(optimizer, numbers, norms=False)) and found.together:
            # Where no rank's own gradient passes the bound, their mean does not.
            averaging.for_script(run, numbers, "clip_grad_value_()", bound)
        for grad in _grads(tensors):
            shards.local(grad).clamp_(-bound, bound)


def _split(parameters: list[Tensor], *, clipping: bool = False) -> tuple[Owned, list[Tensor]]:
    """Those whose gradients an optimizer has yet to average, and the others."""
    owned: Owned = {}
    for optimizer in reversed(list(_optimizers)):
        run, known = optimizer._run, optimizer._run.parameters.numbers
        if not (numbers := [known[p] for p in parameters if p in known]):
            continue
        if clipping:
            run.default_max_norm = 0.0
        if run.share.peers.world_size > 1 and not run.parameters.ignored.issuperset(numbers):
            owned[optimizer], parameters = numbers, [p for p in parameters if p not in known]
    return owned, parameters


def _norm(
    owned: Owned, others: list[Tensor], order: float, error_if_nonfinite: bool, *, reading: bool
) -> Tensor:
    """If the script is only ``reading``, it may be doing so after the step."""
    alone = False
    parts = [float(_whole(_torch["total_norm"](others, order)))] if others else []
    for optimizer, numbers in owned.items():
        run = optimizer._run
        found: Measurement | None = of_last_step(run, numbers) if reading and order == 2 else None
        found = found or measure(optimizer, numbers, norms=order == 2)
        alone |= bool(found and found.alone)
        if found and found.norm is not None:
            parts.append(found.norm)
            continue
        if found and found.together:
            averaging.for_script(run, numbers, f"A norm of order {order:g}" if order != 2 else None)
        grads = _grads([run.parameters.tensors[number] for number in numbers])
        parts.append(float(_whole(_torch["total_norm"](grads, order))) * run.parameters.unscaling)
    norm = float(np.linalg.norm(parts, order or 1))
    if alone and others:  # which are the same on all ranks, and must stay so
        total = torch.full((1,), norm / run.watched.world_size, device=run.device)
        with run.naming_the_step():
            run.watched.all_reduce(total).wait()
        norm = float(total)
    if error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(
            f"the mean gradient's norm of order {order} is non-finite (see error_if_nonfinite)"
        )
    like = run.parameters.tensors[numbers[0]]
    dtype = torch.promote_types(like.dtype.to_real(), torch.float32)
    return shards.replicated(torch.full((), norm, dtype=dtype, device=like.device), like)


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
