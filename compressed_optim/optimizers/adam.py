"""The exact optimizers."""

from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from compressed_optim.optimizers.base import DataParallelOptimizer
from compressed_optim.optimizers.keywords import TorchKeywords, spelled_out
from compressed_optim.rules.base import Rule
from compressed_optim.rules.sparse import AdamScaleRule, SparseRule

Betas = tuple[float | Tensor, float | Tensor]


class ExactOptimizer(DataParallelOptimizer):
    RULES: ClassVar[dict[str, type[Rule]]] = {"live": SparseRule}
    DECOUPLED: ClassVar[bool] = False  # by default

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        rule = self.RULES["live"]
        if options.get("decoupled_weight_decay") is None:
            options["decoupled_weight_decay"] = self.DECOUPLED
        keywords = TorchKeywords.taken_from(options)
        l2_decay = not keywords.pop("decoupled_weight_decay", True)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"amsgrad": amsgrad, **keywords}
        for name, field in rule.declared("group_options").model_fields.items():
            if field.description and name not in defaults:
                given = options.pop(name, None)
                defaults[name] = field.default if given is None else given
        super().__init__(params, rule, defaults, l2_decay=l2_decay, **options)


@spelled_out
class Adam(ExactOptimizer):
    """Exact Adam on the mean gradient over ranks, with weight decay as an L2 penalty.

    With ``g`` the clipped mean gradient plus ``weight_decay·p``, and ``k`` the tensor's step::

        m = β1·m + (1 - β1)·g
        v = β2·v + (1 - β2)·g²
        p = p - lr·m / (1 - β1^k) / (sqrt(v / (1 - β2^k)) + eps)

    The rule is from Kingma and Ba, "Adam" (arXiv 1412.6980). Defaults are torch's.

    It also trains float64 and complex128 parameters, if the model is cast before it is built. Where
    ranks have different processors or builds of torch, each step broadcasts rank 0's such results.

    Example::

        optimizer = Adam(model.parameters(), lr=1e-3)

    Args:
        params: Floating-point parameters on one device, or groups of them.
        amsgrad: Divide by the largest ``v`` so far. A group can set its own.
        lazy_mode: A sparse gradient changes only the rows that some rank lists, and only those are
            sent. Otherwise the other rows have a gradient of zero. A group can set its own.
        communication_dtype: ``torch.float16`` or ``torch.bfloat16`` halves what float32 gradients
            send. Each value is rounded twice, on any number of ranks, and float16 is scaled so that
            no sum overflows. Float64 gradients and lazy rows are always sent as they are.
        decoupled_weight_decay: Decay weights as :class:`AdamW` does. A group can set its own.

    The other arguments mean what OneBitAdam's do.
    """


@spelled_out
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

    DECOUPLED = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)


@spelled_out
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
        new_param_scale: The largest boost, by default 5. A group can set its own.

    The other arguments are Adam's.
    """

    RULES: ClassVar = {"live": AdamScaleRule}
