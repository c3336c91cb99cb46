"""What every adapter needs in dealing with its framework, which is an optional package."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from compressed_optim.checkpoints.ranks import Ranks
from compressed_optim.comm.group import Group
from compressed_optim.comm.transports.base import Solo
from compressed_optim.comm.transports.torch_distributed import TorchTransport
from compressed_optim.integrations._releases import require_names
from compressed_optim.optimizers.base import DataParallelOptimizer

Method = Callable[..., Any]

TO_SHARD = "To shard the model, use FSDP2 within each host: see docs/frameworks.md."


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around imports: if a package is missing, say how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{error}. Run pip install ".[{extra}]" in a clone of compressed-optim.',
            name=error.name,
        ) from error


class _Wrapped(partial[Any]):
    """One of our functions, with the framework's method as its first argument."""


def wrap(instance: object, *methods: Method, **context: Any) -> None:
    """Where a framework has no hook, put our methods around those of the same names on one object.

    Each gets the framework's method first, and also ``context``. It replaces any earlier one.
    """
    require_names(instance, *(ours.__name__ for ours in methods))
    for ours in methods:
        if isinstance(theirs := getattr(instance, ours.__name__), _Wrapped):
            theirs = theirs.args[0]
        setattr(instance, ours.__name__, _Wrapped(ours, theirs, **context))


def all_ranks(device: torch.device, failure: str) -> Ranks:
    """A framework looks for its checkpoint before there is any optimizer."""
    transport = TorchTransport(None, device) if dist.is_initialized() else Solo()
    return Ranks(Group(transport, device), failure)


def refuse(reducer: str) -> ValueError:
    return ValueError(
        f"{reducer} reduces full gradients itself, so nothing would be compressed. Turn it off. "
        f"{TO_SHARD}"
    )


def require_one_limit(optimizer: DataParallelOptimizer, name: str, limit: float) -> None:
    """``name`` is the framework's setting for clipping, and ``limit`` its value."""
    if (own := optimizer.options.max_grad_norm) and limit > 0 and own != limit:
        raise ValueError(
            f"the optimizer's max_grad_norm is {own}, but {name} is {limit}. Make them agree, or "
            "keep one."
        )


def parameters_of(optimizer: Optimizer) -> set[Tensor]:
    return {p for group in optimizer.param_groups for p in group["params"]}


def entry(config: Any, path: str) -> Any:
    """Of nested dicts, by a path such as ``fp16.enabled``. None if it is left out."""
    for key in path.split("."):
        config = config.get(key) if isinstance(config, dict) else None
    return config
