"""Mends clipping that a script has written by hand, from the norms of its ``.grad`` tensors.

Each rank then scales its gradients by a factor of its own, which biases their mean. Samples from
the backward pass show those factors. The step takes them back, and clips the mean instead.
"""

import math
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from compressed_optim.comm.transport import gather_json
from compressed_optim.optim import shards
from compressed_optim.optim.averaging import squared_norm
from compressed_optim.optim.samples import spaced

if TYPE_CHECKING:
    from compressed_optim.optim.run import Run

# Until a script is seen to clip, only these steps are watched. Gradients are largest early on.
FIRST_STEPS, INTERVAL = 16, 32
TOLERANCE = 0.01  # bfloat16 rounds by less


class HandClipping:
    def __init__(self) -> None:
        self.factor: float | None = None  # of this rank's gradients, if all were scaled alike
        self.max_norm = 0.0  # what the script meant to clip this step to
        self._hooks: list[RemovableHandle] = []
        self._samples: dict[Tensor, Tensor] = {}

    def watch(self, run: "Run") -> None:
        """Get ready for the backward passes of the next step."""
        step, self.factor, self.max_norm = run.progress.step, None, 0.0
        self._samples.clear()
        due = run.progress.clips_by_hand or step < FIRST_STEPS or not step % INTERVAL
        if not due:
            self.stop()
        elif not self._hooks and run.share.peers.world_size > 1:
            keep = torch.compiler.disable(partial(_keep, self._samples))
            trained = (p for p in run.parameters.tensors if p.requires_grad and p.is_leaf)
            self._hooks = [p.register_post_accumulate_grad_hook(keep) for p in trained]

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def compare(self, run: "Run") -> None:
        """Before a step: find the ``factor``, apart from any loss scale."""
        pairs = [(old, _sample(p)) for p, old in self._samples.items()]
        pairs = [(old, new) for old, new in pairs if new is not None and new.shape == old.shape]
        if not pairs or run.passes.measured:
            return
        old, new = (torch.cat(each).cpu().double() for each in zip(*pairs, strict=True))
        factor = float(new @ old / (old @ old))
        if factor > 0 and (new - factor * old).norm() < TOLERANCE * new.norm():
            self.factor = factor * run.loss_scale / run.parameters.grad_scale

    def take_back(self, run: "Run") -> bool:
        """All ranks must call it. Returns whether their factors were those of clipping."""
        grads = [shards.local(p.grad) for p in run.parameters.tensors if p.grad is not None]
        squares = squared_norm(grads) * run.parameters.unscaling**2
        everyone = gather_json(run.watched, [self.factor, squares], run.device)
        size = run.watched.world_size // run.replicas.world_size  # FSDP's shards of a replica
        replicas = (everyone[first : first + size] for first in range(0, len(everyone), size))
        everyone = [(each[0][0], math.sqrt(sum(part for _, part in each))) for each in replicas]
        own, self.factor = everyone[run.replicas.rank][0], None
        known = [(factor, norm) for factor, norm in everyone if factor]
        common = max((factor for factor, _ in known), default=1.0)
        if not (clipped := [norm for factor, norm in known if factor < (1 - TOLERANCE) * common]):
            return False
        self.max_norm = max(clipped)
        if all(math.isclose(norm, self.max_norm, rel_tol=TOLERANCE) for _, norm in known):
            common = max(common, 1.0)  # every rank has clipped
        if own and grads:
            torch._foreach_mul_(grads, common / own)
        run.progress.clips_by_hand, run.default_max_norm = True, 0.0
        return True

    def __del__(self) -> None:
        self.stop()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return HandClipping, ()


def _keep(samples: dict[Tensor, Tensor], parameter: Tensor) -> None:
    if (sample := _sample(parameter)) is not None:
        samples[parameter] = sample.clone()


def _sample(parameter: Tensor) -> Tensor | None:
    grad = parameter.grad
    return None if grad is None or grad.is_sparse else spaced(shards.local(grad))
