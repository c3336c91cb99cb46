"""Our optimizers in a training loop that is written with Hugging Face Accelerate."""

from compressed_optim.integrations._accelerator import take_over
from compressed_optim.integrations._extras import needing

with needing("accelerate"):
    from accelerate import Accelerator

__all__ = ["setup"]


def setup(accelerator: Accelerator) -> None:
    """Make an ``Accelerator`` work with our optimizers. Call it before ``prepare``.

    From then on ``prepare`` stops DDP from averaging their gradients, ``clip_grad_norm_`` clips the
    mean gradient, ``log`` adds the traffic, and ``save_state`` and ``load_state`` keep each rank's
    own state. Other optimizers work as before.

    Example::

        setup(accelerator)
        optimizer = OneBitAdam(model.to(accelerator.device).parameters(), lr=1e-3)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    Raises:
        ValueError: The call comes too late, or DeepSpeed, FSDP or the like reduces the gradients.
    """
    if not isinstance(accelerator, Accelerator):
        raise TypeError(f"setup() takes an Accelerator, not {type(accelerator).__name__}")
    if accelerator._models or accelerator._optimizers:
        raise ValueError("call setup(accelerator) before accelerator.prepare(), not after it")
    take_over(accelerator)
