"""Checks and copies the saved state of a published rule."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compressed_optim.optim import saved_state
from compressed_optim.optim.parameters import State
from compressed_optim.optim.published.all_reduce import RESIDUALS, drop_residuals, residual_sizes
from compressed_optim.optim.run import Run

_MOMENTS = frozenset({"exp_avg", "exp_avg_sq"})


class Layout(NamedTuple):
    """A rule's keys, besides the moments and the residuals."""

    numbers: frozenset[str] = frozenset()  # in every tensor's state
    later_tensors: frozenset[str] = frozenset()  # of the parameter's shape, after the freeze
    later_numbers: frozenset[str] = frozenset()  # these come together with the later tensors
    counters: frozenset[str] = frozenset()  # of the run
    fused: bool = False  # the first compressed tensor keeps the residuals of them all

    @property
    def once_compressed(self) -> frozenset[str]:
        return self.later_tensors | self.later_numbers | set(RESIDUALS)


def restore(saved: dict[str, Any], run: Run, layout: Layout) -> saved_state.Restored:
    """Nothing in ``run`` or ``saved`` is changed."""
    header, restored = saved_state.read(saved, run)
    progress, transport = restored.progress, run.transport
    if progress.step and progress.counters.keys() != layout.counters:
        raise ValueError(f"the saved counters are not {run.name}'s. Did another optimizer save it?")
    reals = dict(zip(run.parameters.tensors, run.parameters.local, strict=True))
    fused_size = sum(reals[p].numel() for p, state in restored.states.items() if "factor" in state)
    for param, state in restored.states.items():
        number = run.parameters.numbers[param]
        label = run.parameters.labels[number]
        _check_keys(state, layout, label, run.name)
        if "anchor" in state and number >= len(progress.window_lr):
            raise ValueError(f"the saved state lacks the rates of the local steps of {label}")
        own = reals[param]
        sizes = residual_sizes(fused_size if layout.fused else own.numel(), header["world_size"])
        shapes = dict.fromkeys(_MOMENTS | layout.later_tensors, tuple(own.shape))
        shapes |= {key: (size,) for key, size in sizes.items()}
        restored.states[param] = {
            key: _copy(value, shapes.get(key), f"the saved {key} of {label}", run.device)
            for key, value in state.items()
        }

    if saved_state.moved(header, run) and progress.compressing:
        for state in restored.states.values():
            drop_residuals(state)
        outlook = "agree from the next exchange" if progress.local_steps else "stay identical"
        restored.notices.append(
            f"Rank {transport.rank} of {transport.world_size} loaded the state of rank "
            f"{header['rank']} of {header['world_size']}, so its residuals restart from zero. "
            f"Replicas {outlook}. For an exact resume, save and load each rank's own state."
        )
    return restored


def _check_keys(state: State, layout: Layout, label: str, optimizer: str) -> None:
    needed = _MOMENTS | layout.numbers
    if foreign := state.keys() - needed - layout.once_compressed:
        raise ValueError(
            f"the saved state of {label} holds {', '.join(sorted(foreign))}, which {optimizer} "
            "does not keep. Did another optimizer save it?"
        )
    if state.keys() & set(RESIDUALS):
        needed |= set(RESIDUALS)
    if layout.later_numbers and state.keys() & layout.once_compressed:
        needed |= layout.later_numbers | layout.later_tensors
    if "travel" in state:
        needed |= {"anchor"}
    if missing := needed - state.keys():
        raise ValueError(f"the saved state of {label} lacks {', '.join(sorted(missing))}")


def _copy(value: Any, shape: tuple[int, ...] | None, name: str, device: torch.device) -> Any:
    """A ``shape`` of None stands for a number."""
    if shape is None:
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise ValueError(f"{name} is {value!r}, but must be a finite number")
        return value
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} is a {type(value).__name__}, but must be a tensor")
    if value.shape != shape:
        raise ValueError(f"{name} has shape {tuple(value.shape)}, but this model needs {shape}")
    return torch.empty(shape, dtype=torch.float32, device=device).copy_(value)
