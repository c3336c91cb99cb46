"""AdamW, exact and at one bit per parameter."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from compressed_optim.optim import options
from compressed_optim.optim.base import DataParallelOptimizer

DEFAULT_FREEZE_STEP = 100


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
        super().__init__(
            params,
            {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay},
            max_grad_norm=max_grad_norm,
            freeze_step=None,
            refresh_interval=None,
            process_group=process_group,
            comm_backend_name=comm_backend_name,
            cuda_aware=cuda_aware,
            hierarchical=False,
        )


class OneBitAdam(DataParallelOptimizer):
    """AdamW that, after an exact warm-up, exchanges one error-compensated bit per parameter.

    With ``g`` this rank's own gradient, ``r`` the measured ratio of its power to the mean
    gradient's, and ``d`` a shared, periodically refreshed Adam denominator::

        v = β2·v + (1 - β2)·g² / r
        u = one_bit_mean(β1·u + (1 - β1)·g / max(d, sqrt(v / (1 - β2^k) / ranks)))
        p = p·(1 - lr·weight_decay) - lr·u

    The step shrinks while ``d`` lags behind a growing variance. The rule descends from Tang et al.,
    "1-bit Adam" (arXiv 2102.02888), but does not freeze the variance. With one rank, or no process
    group, it is exact AdamW throughout. Every rank must construct it, and all then hold rank 0's
    parameters.

    Example::

        optimizer = OneBitAdam(model.parameters(), lr=1e-3, freeze_step=100)
        optimizer.attach(model)  # only if model is wrapped in DistributedDataParallel
        loss.backward(); optimizer.step(); optimizer.zero_grad()

    Args:
        params: Float32 parameters on one device, or groups of them.
        lr: The learning rate.
        freeze_step: The number of exact steps before compression starts.
        betas: The decay rates of the momentum and the variance.
        eps: Added to the denominator. It must be positive.
        weight_decay: Decoupled, as in AdamW.
        max_grad_norm: Clips the mean gradient to this global norm; 0 turns clipping off. Gradients
            stay local, so use this instead of ``clip_grad_norm_``. The norm is exact in warm-up,
            and estimated afterwards.
        refresh_interval: The steps between refreshes of ``d``. By default an eighth of the steps
            so far, up to 128.
        process_group: The ranks that share these parameters, as a torch.distributed group or an
            mpi4py communicator; by default all of them.
        comm_backend_name: ``"auto"``, or ``"gloo"``, ``"nccl"`` or ``"mpi"`` to insist on one.
        cuda_aware: Hand device buffers to MPI, instead of staging them in pinned memory.
        hierarchical: Average exactly within each host, and send one bit per parameter per host.
            Each rank then keeps a slice of the state. ``"auto"`` does so when several hosts hold
            the same number of ranks, more than one.
        rule, bias_correction, eps_inside_sqrt, amsgrad: Only the default is supported.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        *,
        freeze_step: int = DEFAULT_FREEZE_STEP,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = 0.0,
        refresh_interval: int | None = None,
        process_group: object = None,
        comm_backend_name: str = "auto",
        rule: str = "live",
        hierarchical: bool | str = "auto",
        bias_correction: bool = True,
        eps_inside_sqrt: bool = False,
        amsgrad: bool = False,
        cuda_aware: bool = False,
    ) -> None:
        options.require_one_of("rule", rule, "live")
        options.require_one_of("hierarchical", hierarchical, "auto", True, False)
        options.require_one_of("bias_correction", bias_correction, True)
        options.require_one_of("eps_inside_sqrt", eps_inside_sqrt, False)
        options.require_one_of("amsgrad", amsgrad, False)
        if refresh_interval is not None:
            refresh_interval = options.count("refresh_interval", refresh_interval, zero=False)
        super().__init__(
            params,
            {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay},
            max_grad_norm=max_grad_norm,
            freeze_step=options.count("freeze_step", freeze_step),
            refresh_interval=refresh_interval,
            process_group=process_group,
            comm_backend_name=comm_backend_name,
            cuda_aware=cuda_aware,
            hierarchical=hierarchical if hierarchical == "auto" else bool(hierarchical),
        )
