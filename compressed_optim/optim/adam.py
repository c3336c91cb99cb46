"""The exact optimizers."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from compressed_optim.optim import options
from compressed_optim.optim.base import DataParallelOptimizer
from compressed_optim.optim.exact_rule import ExactRule
from compressed_optim.optim.rule import Rule


class ExactOptimizer(DataParallelOptimizer):
    _GROUP_KEYS = frozenset({"amsgrad", "lazy_mode"})

    def __init__(self, arguments: dict[str, Any]) -> None:
        """``arguments`` are a subclass's ``locals()``."""
        by_group = {"lr", "betas", "eps", "weight_decay", *self._GROUP_KEYS}
        defaults = {name: value for name, value in arguments.items() if name in by_group}
        others = {"self", "__class__", "params", "process_group", *by_group}
        settings = {name: value for name, value in arguments.items() if name not in others}
        decoupled = options.flag("decoupled_weight_decay", settings.pop("decoupled_weight_decay"))
        settings["l2_decay"] = not decoupled
        defaults |= options.take_torch_keywords(settings)
        super().__init__(arguments["params"], defaults, settings, arguments["process_group"])

    def _new_rule(self) -> Rule:
        return ExactRule(self._run)


class Adam(ExactOptimizer):
    """Exact Adam on the mean gradient over ranks, with weight decay as an L2 penalty.

    With ``g`` the clipped mean gradient plus ``weight_decay·p``, and ``k`` the tensor's step::

        m = β1·m + (1 - β1)·g
        v = β2·v + (1 - β2)·g²
        p = p - lr·m / (1 - β1^k) / (sqrt(v / (1 - β2^k)) + eps)

    The rule is from Kingma and Ba, "Adam" (arXiv 1412.6980). Defaults are torch's.

    Example::

        optimizer = Adam(model.parameters(), lr=1e-3)

    Args:
        params: Floating-point parameters on one device, or groups of them.
        amsgrad: Divide by the largest ``v`` so far. A group can set its own.
        lazy_mode: A sparse gradient changes only the rows that some rank lists, and only those are
            sent. Otherwise the other rows have a gradient of zero. A group can set its own.
        communication_dtype: ``torch.float16`` or ``torch.bfloat16`` halves what float32 gradients
            send. Float64 gradients and lazy rows are always sent as they are.
        decoupled_weight_decay: Decay weights as :class:`AdamW` does. A group can set its own.

    The other arguments mean what OneBitAdam's do.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        max_grad_norm: float | None = 0.0,
        lazy_mode: bool = False,
        process_group: object = None,
        comm_backend_name: str = "auto",
        cuda_aware: bool = False,
        communication_dtype: torch.dtype | None = None,
        max_skipped_steps: int | None = 100,
        drift_check_interval: int = 128,
        on_drift: str = "repair",
        timeout: float | None = None,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(locals())


class AdamW(ExactOptimizer):
    """Exact AdamW on the mean gradient over ranks: the baseline for :class:`OneBitAdam`.

    With ``g`` the mean gradient and ``k`` the tensor's step::

        m = β1·m + (1 - β1)·g
        v = β2·v + (1 - β2)·g²
        p = p·(1 - lr·weight_decay) - lr·m / (1 - β1^k) / (sqrt(v / (1 - β2^k)) + eps)

    The rule is from Loshchilov and Hutter, "Decoupled Weight Decay Regularization" (arXiv
    1711.05101). Defaults are torch's, and the arguments are :class:`Adam`'s.

    Example::

        optimizer = AdamW(model.parameters(), lr=1e-3)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        max_grad_norm: float | None = 0.0,
        lazy_mode: bool = False,
        process_group: object = None,
        comm_backend_name: str = "auto",
        cuda_aware: bool = False,
        communication_dtype: torch.dtype | None = None,
        max_skipped_steps: int | None = 100,
        drift_check_interval: int = 128,
        on_drift: str = "repair",
        timeout: float | None = None,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = True,
    ) -> None:
        super().__init__(locals())


class AdamScale(ExactOptimizer):
    """:class:`Adam` with longer early steps, so that new layers catch up with pretrained ones.

    With Adam's ``m``, ``v`` and ``k``::

        boost = min(1 / (1 - sqrt(β2^k)), new_param_scale)
        p = p - boost·lr·sqrt(1 - β2^k) / (1 - β1^k)·m / (sqrt(v) + eps)

    Example::

        optimizer = AdamScale(
            [{"params": body.parameters(), "new_param_scale": 1}, {"params": head.parameters()}]
        )

    Args:
        new_param_scale: The largest boost. A group can set its own.

    The other arguments are Adam's.
    """

    _GROUP_KEYS = ExactOptimizer._GROUP_KEYS | {"new_param_scale"}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        new_param_scale: float = 5.0,
        max_grad_norm: float | None = 0.0,
        lazy_mode: bool = False,
        process_group: object = None,
        comm_backend_name: str = "auto",
        cuda_aware: bool = False,
        communication_dtype: torch.dtype | None = None,
        max_skipped_steps: int | None = 100,
        drift_check_interval: int = 128,
        on_drift: str = "repair",
        timeout: float | None = None,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(locals())
