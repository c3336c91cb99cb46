"""Adam's moments, rebuilt from the state of compressed steps. Any Adam can go on from them."""

import torch
from torch import Tensor

from compressed_optim.kernels import wire
from compressed_optim.params.flat import Order, arranged
from compressed_optim.rules.adam import Hyperparameters
from compressed_optim.rules.spec import TensorState

MASK = "zero_grad_mask"  # of the elements whose gradient has always been zero, on every replica
PENDING = "late_bits"  # an update that has arrived, and is yet to be applied
PENDING_TENSORS = "late_tensors"  # in the header
PENDING_DROPPED = (
    "The update that overlap had left pending is dropped; synchronize() before saving would have "
    "applied it."
)
_LARGEST_DIRECTION = 8.0  # with the usual betas, Adam's own never exceeds 7.3


def own_moments(state: TensorState, order: Order, hyper: Hyperparameters) -> TensorState:
    """This replica's variance, and the momentum with which Adam would have made the last update."""
    denominator = state["denominator"]
    if (update := state.get("update")) is None:
        update = torch.empty_like(denominator, dtype=torch.float32)
        values = wire.decode(state[PENDING if PENDING in state else "update_bits"], update.numel())
        view = arranged(update, order)
        clear_masked(view.copy_(values.view(view.shape)), state)
    momentum = (update.float() * denominator).mul_(
        float(hyper.correction(hyper.beta1, state["step"]))
    )
    return {"exp_avg": momentum, "exp_avg_sq": state["exp_avg_sq"]}


def common_moments(state: TensorState, order: Order, hyper: Hyperparameters) -> TensorState:
    """The same, and the step, from only what all replicas hold alike."""
    step, eps = state["step"] - state.get("local_steps", 0), float(hyper.eps)
    # A replica's own variance may know nothing of a row that only others have trained.
    inside, outside = (eps, 0.0) if hyper.eps_inside_sqrt else (0.0, eps)
    root = (state["denominator"].float() - outside).clamp_(min=0)
    variance = root.square_().sub_(inside).clamp_(min=0)
    clear_masked(arranged(variance, order), state)  # the denominator's eps was rounded
    variance *= float(hyper.correction(hyper.beta2, step))
    # In local steps each replica has its own momentum, but the last exchange's bits are common.
    common = {
        key: value for key, value in state.items() if key != "update" or "anchor" not in state
    }
    return own_moments(common | {"step": step, "exp_avg_sq": variance}, order, hyper) | {
        "step": step
    }


def clear_masked(values: Tensor, state: TensorState) -> Tensor:
    """Zero the masked elements of ``values``, whose dimensions are in the agreed order."""
    if MASK in state:
        values.masked_fill_(wire.decode_mask(state[MASK], values.numel()).view(values.shape), 0)
    return values


def from_frozen(state: TensorState, step: int, hyper: Hyperparameters) -> TensorState:
    """Moments that, once Adam has corrected their bias, give the steps of DeepSpeed's rules.

    The true correction of a frozen variance depends on when it froze, which is not saved. The
    momentum loses the compression's noise that a tiny variance would blow up.
    """
    variance = state["exp_avg_sq"].float()
    limit = variance.sqrt().mul_(_LARGEST_DIRECTION)
    first, second = (float(hyper.correction(beta, step)) for beta in (hyper.beta1, hyper.beta2))
    momentum = state["exp_avg"].float().clamp(-limit, limit)
    return {"exp_avg": momentum * first, "exp_avg_sq": variance * second}
