"""A tensor's state under the live rule, and conversions to and from it."""

from collections.abc import Callable

import torch
from torch import Tensor

from compressed_optim.kernels import wire
from compressed_optim.optim.parameters import Hyperparameters, Parameters, State
from compressed_optim.optim.share import Share

RESIDUAL = torch.float16  # bfloat16 would round small steady gradients away
MASK = "zero_grad_mask"  # of the elements whose gradient has always been zero, on every peer
_LARGEST_DIRECTION = 8.0  # with the usual betas, Adam's own never exceeds 7.3


def enter(share: Share, numbers: list[int], hyper: Hyperparameters) -> None:
    """Turn Adam's state, or none, into the live rule's. Where it is Adam's, all peers must call."""
    warm = [number for number in numbers if "exp_avg" in share.states[number]]
    # One for all tensors: the allocator cannot give back memory that lies between new state.
    scratch = torch.empty(
        share.sizes[warm].max(initial=0), dtype=torch.float32, device=share.device
    )
    for number in numbers:
        _convert(share, number, hyper, scratch)
    if not warm:
        return
    variances = [share.states[number]["exp_avg_sq"] for number in warm]
    sums = torch.stack([torch.stack([v.sum(), v.min()]) for v in variances])
    share.peers.broadcast(sums).wait()  # they choose collectives, and processors round differently
    corrections = hyper.correction(hyper.beta2, share.read("step")).tolist()
    for number, (total, least) in zip(warm, sums.cpu().tolist(), strict=True):
        if least > 0:
            del share.states[number][MASK]
        share.states[number] |= {
            "variance_sum": total,
            "refreshed_sum": total / corrections[number],
        }


def _convert(share: Share, number: int, hyper: Hyperparameters, scratch: Tensor) -> None:
    state, length = share.states[number], wire.ONE_BIT.size(int(share.sizes[number]))
    eps, inside = float(hyper.eps[number]), bool(hyper.eps_inside_sqrt[number])
    state["update_bits"] = torch.zeros(length, dtype=torch.uint8, device=share.device)
    state[MASK] = wire.full_mask(int(share.sizes[number]), share.device)  # see ZeroGradients
    state["residual"] = share.zeros(number, RESIDUAL)
    state["denominator"] = share.zeros(number, torch.bfloat16).fill_(eps**0.5 if inside else eps)
    if "exp_avg" not in state:
        state |= {"step": 0, "exp_avg_sq": share.zeros(number)}
        state |= {"variance_sum": 0.0, "refreshed_sum": 0.0}
        return
    first, correction = (
        1 - float(beta[number]) ** state["step"] * bool(hyper.bias_correction[number])
        for beta in (hyper.beta1, hyper.beta2)
    )
    variance = state["exp_avg_sq"]
    corrected = torch.div(
        variance, correction, out=scratch.as_strided(variance.shape, variance.stride())
    )
    denominator = corrected.add_(eps).sqrt_() if inside else corrected.sqrt_().add_(eps)
    state["denominator"].copy_(denominator)
    # Adam's last direction takes over the momentum's memory, until the first bits replace it.
    state["update"] = state.pop("exp_avg").div_(denominator).div_(first)


def leave(parameters: Parameters, number: int, state: State, beta1: float) -> State:
    """Adam's state, rebuilt from the live rule's. Without bias correction, ``beta1`` is 0."""
    exp_avg = parameters.zeros(number)
    values = momentum(state, lambda key: parameters.arranged(number, state[key]).view(-1), beta1)
    parameters.arranged(number, exp_avg).view(-1).copy_(values)
    return {"step": state["step"], "exp_avg": exp_avg, "exp_avg_sq": state["exp_avg_sq"]}


def momentum(state: State, flat: Callable[[str], Tensor], beta1: float) -> Tensor:
    """The one with which Adam would have made the last update. ``flat`` looks up state, flat."""
    denominator = flat("denominator")
    if "update" in state:
        update = flat("update")
    else:
        newest = "late_bits" if "late_bits" in state else "update_bits"
        update = clear_masked(wire.decode(state[newest], len(denominator)), state)
    return (update * denominator).mul_(1 - beta1 ** state["step"])


def clear_masked(values: Tensor, state: State) -> Tensor:
    """Zero the masked elements of ``values``, whose dimensions are in the agreed order."""
    if MASK in state:
        values.masked_fill_(wire.decode_mask(state[MASK], values.numel()).view(values.shape), 0)
    return values


def bounded(momentum: Tensor, variance: Tensor) -> Tensor:
    """A compressed momentum, less the noise that a tiny frozen variance would blow up."""
    limit = variance.sqrt().mul_(_LARGEST_DIRECTION)
    return momentum.float().clamp(-limit, limit)
