"""Trains the parameters on DDP's ignore list, of which each rank has its own."""

from typing import TYPE_CHECKING, Any

from compressed_optim.comm.transport import Solo
from compressed_optim.optim import averaging
from compressed_optim.optim.run import Run
from compressed_optim.optim.survey import clip_factor

if TYPE_CHECKING:
    from compressed_optim.optim.base import DataParallelOptimizer

KEY = "ignored"  # in the header of a state dict: their numbers, and their own state dict
_ALONE = {"comm_backend_name": "auto", "cuda_aware": False, "max_grad_norm": 0.0}


def squared_norm(run: Run, numbers: set[int]) -> float:
    """Of this rank's gradients of these tensors, without their loss scale."""
    grads = [g for n in sorted(numbers) if (g := run.parameters.tensors[n].grad) is not None]
    return averaging.squared_norm(grads) * run.parameters.unscaling**2


class _OnPurpose(Solo):
    """Alone, though there is a process group."""


class Ignored:
    """An optimizer of the same class on this rank alone, with a group for each parameter."""

    def __init__(self, outer: "DataParallelOptimizer", numbers: list[int]) -> None:
        self.numbers, run = numbers, outer._run
        self.optimizer = outer._alone(self._groups(run), run.options | _ALONE, _OnPurpose())

    def take_over(self, run: Run, older: "Ignored | None") -> None:
        """Go on from the moments that an ``older`` one has, or that ``run`` has loaded."""
        for tensor in self.optimizer._run.parameters.tensors:
            state = run.state.pop(tensor, None) or (older and older.optimizer.state.get(tensor))
            if state and "exp_avg" in state and state["exp_avg"].shape == tensor.shape:
                self.optimizer.state[tensor] = state

    def step(self, run: Run) -> None:
        """After the step of ``run``, with its learning rates, clipping and loss scale."""
        self.optimizer.param_groups = self._groups(run)
        clip = clip_factor(float(run.grad_norm or 0) ** 2, run.max_norm)
        with self.optimizer._run.parameters.scaled(run.parameters.grad_scale / clip):
            self.optimizer._take_step()

    def _groups(self, run: Run) -> list[dict[str, Any]]:
        homes = {p: group for group in reversed(run.groups) for p in group["params"]}
        tensors = [run.parameters.tensors[number] for number in self.numbers]
        return [
            {key: value for key, value in homes[p].items() if key != "param_names"}
            | {"params": [p]}
            for p in tensors
        ]
