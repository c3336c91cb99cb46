"""The exact optimizers."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from compressed_optim.optim import options
from compressed_optim.optim.base import DataParallelOptimizer
from compressed_optim.optim.exact import ExactRule
from compressed_optim.optim.rule import Rule


class AdamW(DataParallelOptimizer):
    """Exact AdamW on the mean gradient over ranks: the baseline for :class:`OneBitAdam`.

    With ``g`` the mean gradient and ``k`` the tensor's step::

        m = β1·m + (1 - β1)·g
        v = β2·v + (1 - β2)·g²
        p = p·(1 - lr·weight_decay) - lr·m / (1 - β1^k) / (sqrt(v / (1 - β2^k)) + eps)

    The rule is from Loshchilov and Hutter, "Decoupled Weight Decay Regularization" (arXiv
    1711.05101). Defaults are torch's, and the arguments mean what OneBitAdam's do.

    Example::

        optimizer = AdamW(model.parameters(), lr=1e-3)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        max_grad_norm: float | None = 0.0,
        amsgrad: bool = False,
        process_group: object = None,
        comm_backend_name: str = "auto",
        cuda_aware: bool = False,
    ) -> None:
        options.require_one_of("amsgrad", amsgrad, False)
        settings = {
            "max_grad_norm": options.number("max_grad_norm", max_grad_norm or 0),
            "comm_backend_name": comm_backend_name,
            "cuda_aware": cuda_aware,
        }
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults, settings, process_group)

    def _new_rule(self) -> Rule:
        return ExactRule(self._run)
