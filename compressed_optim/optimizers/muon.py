"""Muon for a whole model."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from compressed_optim.optimizers.adam import Betas
from compressed_optim.optimizers.keywords import TorchKeywords
from compressed_optim.optimizers.wrapping import WrappingOptimizer
from compressed_optim.params import modules, shards
from compressed_optim.rules.adam import MOMENTS
from compressed_optim.rules.muon import MuonGroup, MuonRule
from compressed_optim.rules.orthogonal import orthogonalized

ADAMW_RMS = 0.2  # of its usual steps, in learning rates (Liu et al., arXiv 2502.16982)
CHOSEN = "muon_params"  # in a group: for each of its parameters, whether Muon trains it
_ONLY_TORCHS = {"nesterov", "ns_steps", "ns_coefficients", "adjust_lr_fn"}


class LocalMuon(Optimizer):
    """The steps of :class:`Muon`, from whatever ``.grad`` holds."""

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        super().__init__(params, {"decoupled_weight_decay": True} | defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            wanted = MuonGroup.of(group).use_muon
            for key in sorted(group.keys() & _ONLY_TORCHS):
                raise ValueError(f"{key} is set for a group, but only torch's Muon has it")
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        outer = modules.embeddings_and_heads(group["params"]) if wanted is None else set()
        group[CHOSEN] = [
            wanted is not False and _is_matrix(p) and p not in outer for p in group["params"]
        ]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not all(CHOSEN in group for group in state_dict["param_groups"]):
            raise ValueError("the state is another optimizer's, from which Muon cannot go on")
        super().load_state_dict(state_dict)

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        for group in self.param_groups:
            rest = []
            for p, chosen in zip(group["params"], group[CHOSEN], strict=True):
                if p.grad is not None and chosen:
                    self._muon_step(p, p.grad, group)
                elif p.grad is not None:
                    rest.append(p)
            self._adamw_step(rest, group)
        return loss

    def _muon_step(self, p: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        state, lr, momentum = self.state[p], float(group["lr"]), group["momentum"]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(p)
        grad = _dense(-grad if group.get("maximize") else grad)
        direction = grad.lerp(state["momentum_buffer"].lerp_(grad, 1 - momentum), momentum)
        whole = direction.full_tensor() if shards.is_sharded(direction) else direction
        update = orthogonalized(whole.flatten(1))
        scale = ADAMW_RMS * math.sqrt(max(update.shape))
        own = shards.local(p).mul_(1 - lr * group["weight_decay"])
        own.sub_(shards.box_of(p).cut(update.reshape(p.shape)), alpha=lr * scale)

    def _adamw_step(self, params: list[Tensor], group: dict[str, Any]) -> None:
        for p in params:
            if not self.state[p]:
                self.state[p].update({key: torch.zeros_like(p) for key in MOMENTS}, step=0)
            self.state[p]["step"] += 1
        states = [self.state[p] for p in params]
        exp_avgs, exp_avg_sqs = ([shards.local(state[key]) for state in states] for key in MOMENTS)
        steps = [state["step"] - 1 for state in states]  # to which it adds this one
        adamw(
            [shards.local(p) for p in params],
            [shards.local(_dense(p.grad)) for p in params if p.grad is not None],
            exp_avgs,
            exp_avg_sqs,
            [],
            list(torch.tensor(steps, dtype=torch.float32, device="cpu")),
            foreach=True,
            has_complex=any(p.is_complex() for p in params),
            amsgrad=False,
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            lr=float(group["lr"]),
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=bool(group.get("maximize")),
        )


class Muon(WrappingOptimizer):
    """Muon on a model's hidden matrices and AdamW on the rest, from the exact mean gradient.

    With ``g`` that gradient of a matrix, whose rows are its first dimension::

        m = momentum·m + (1 - momentum)·g
        u = newton_schulz(momentum·m + (1 - momentum)·g)
        p = p·(1 - lr·weight_decay) - lr·0.2·sqrt(max(rows, columns))·u

    That makes its steps about as long as AdamW's, so start from AdamW's learning rate. AdamW takes
    vectors, embeddings, and the model's last matrix, which is its head. The rule is from Jordan et
    al., "Muon" (2024), and the scale from Liu et al. (arXiv 2502.16982). Wrap it in
    :class:`OneBitDiLoCo` for a slow network, or if the ranks' hardware differs: on its own, each
    rank computes every step, and other hardware would round it differently.

    Example::

        optimizer = Muon(model.parameters(), lr=1e-3)

    Args:
        params: Parameters on one device, or groups of them. A group's ``use_muon`` gives all its
            matrices to Muon if it is True, and none if it is False.
        betas, eps: AdamW's.
        weight_decay: Decoupled, for both.
        momentum: Muon's.
        options: Those of :class:`AdamW` that concern the whole optimizer, such as
            ``max_grad_norm``, ``communication_dtype`` and ``process_group``.
    """

    RULES: ClassVar = {"live": MuonRule}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        momentum: float = 0.95,
        **options: Any,
    ) -> None:
        adam = {"betas": betas, "eps": eps, "weight_decay": weight_decay}
        adam |= TorchKeywords.taken_from(options)
        inner = LocalMuon(params, lr=lr, momentum=momentum, **adam)
        super().__init__(inner, MuonRule, **options)

    def _require_agreement(self) -> None:
        super()._require_agreement()
        facts: dict[str, object] = {
            f"{key} of group {number}": group[key]
            for number, group in enumerate(self.param_groups)
            for key in ("momentum", CHOSEN)
        }
        self.placement.world.require_agreement(facts)


def _is_matrix(p: Tensor) -> bool:
    return p.dim() > 1 and min(p.shape[0], p.shape[1:].numel()) > 1 and not p.is_complex()


def _dense(grad: Tensor) -> Tensor:
    return grad.to_dense() if grad.is_sparse else grad
