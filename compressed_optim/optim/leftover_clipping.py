"""Notices when a script still clips a sharded model's gradients, which are only one replica's."""

import torch
from torch import Tensor

from compressed_optim.notices import notify
from compressed_optim.optim import shards

# Each makes the host wait for a GPU. Gradients are large early on, so clipping shows by then.
CHECKED_STEPS = 16


class ClippingCheck:
    """Compares one gradient with what FSDP left: clipping does not raise a DTensor's version."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter, self._steps_left = parameter, CHECKED_STEPS
        self._reduced: Tensor | None = None
        self._hook = parameter.register_post_accumulate_grad_hook(self._keep)

    def before_step(self) -> None:
        reduced, self._reduced = self._reduced, None
        if reduced is None or (grad := self._parameter.grad) is None:
            return
        self._steps_left -= 1
        changed = not torch.equal(reduced, _bytes(grad))
        if changed or not self._steps_left:
            self._hook.remove()
        if changed:
            notify(
                "Gradients were changed between backward() and step(), when each replica holds "
                "only its own. In place of clip_grad_norm_() and unscale_(), give the optimizer "
                "max_grad_norm. Scaling by a factor that is the same on all ranks does no harm."
            )

    def _keep(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self._reduced = _bytes(parameter.grad).clone()


def _bytes(grad: Tensor) -> Tensor:
    """As floats, a NaN would differ from itself."""
    return shards.local(grad).flatten().view(torch.uint8)
