"""The optimizers that exchange one bit per parameter."""

from typing import Any, ClassVar, NamedTuple

from torch import Tensor
from torch.optim.optimizer import ParamsT

from compressed_optim.optimizers.adam import Betas
from compressed_optim.optimizers.base import DataParallelOptimizer, checked_options
from compressed_optim.optimizers.keywords import TorchKeywords, spelled_out
from compressed_optim.params.parameters import Groups
from compressed_optim.rules.base import Rule
from compressed_optim.rules.deepspeed.adam import DeepSpeedAdam
from compressed_optim.rules.deepspeed.lamb import DeepSpeedLamb
from compressed_optim.rules.deepspeed.zero_one import DeepSpeedZeroOne
from compressed_optim.rules.delayed import DelayedRule
from compressed_optim.rules.lamb import LambRule
from compressed_optim.rules.local_steps import LocalStepsRule
from compressed_optim.rules.options import CompressedOptions, Options
from compressed_optim.warnings import warn


class Resolved(NamedTuple):
    rule: type[Rule]
    options: Options
    remarks: list[str]


class CompressedOptimizer(DataParallelOptimizer):
    RULES: ClassVar[dict[str, type[Rule]]]  # by the value of the option ``rule``

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        process_group: object = None,
        **options: Any,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= TorchKeywords.taken_from(options)
        rule, checked, remarks = self.resolve(options | {"amsgrad": amsgrad or False})
        super().__init__(params, rule, defaults, process_group=process_group, **dict(checked))
        if remarks := remarks + self.remarks_on(self.param_groups):
            warn(" ".join(remarks))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, with rank 0's values. Every rank must call it."""
        super().add_param_group(param_group)
        for remark in self.remarks_on([param_group]) if hasattr(self, "rule") else ():
            warn(remark)

    @classmethod
    def resolve(cls, given: dict[str, Any]) -> Resolved:
        """What these options come to, without building anything. One rule may get the other's."""
        name = CompressedOptions.of({"rule": given.get("rule") or "live"}).rule
        rule, (other,) = cls.RULES[name], (each for key, each in cls.RULES.items() if key != name)
        own, theirs = (each.declared("options").model_fields for each in (rule, other))
        idle = {key: value for key, value in given.items() if key in theirs and key not in own}
        checked_options(other, idle)  # for its errors
        options = checked_options(rule, {key: given[key] for key in given if key not in idle})
        # False asks for just what DeepSpeed's rules do.
        unused = [key for key, value in idle.items() if value is not None and value is not False]
        unused += options.unused()
        remarks = [f"The {name} rule leaves these unused: {', '.join(unused)}."] if unused else []
        if different := options.unlike_deepspeed():
            remarks.append(f"Unlike in DeepSpeed, {'; '.join(different)}.")
        return Resolved(rule, options, remarks)

    def remarks_on(self, groups: Groups) -> list[str]:
        """On the keys of these groups that the rule does not read."""
        keys = (k for rule in self.RULES.values() for k in rule.declared("options").model_fields)
        idle = [key for key in keys if not hasattr(self.options, key)]
        if unused := ", ".join(key for key in idle if any(group.get(key) for group in groups)):
            return [f"The {self.rule.family} rule leaves these group keys unused: {unused}."]
        return []


@spelled_out
class OneBitAdam(CompressedOptimizer):
    """AdamW that, after a brief warm-up, exchanges one error-compensated bit per parameter.

    With ``g`` this rank's own gradient, ``r`` the measured ratio of its power to the mean
    gradient's, and ``d`` a shared, periodically synced Adam denominator::

        v = β2·v + (1 - β2)·g² / r
        b = (1 - β1) / (1 - β1^k)
        u = one_bit_mean((1 - b)·u + b·g / max(d, sqrt(v / (1 - β2^k) / ranks)))
        p = p·(1 - lr·weight_decay) - lr·u

    The step shrinks while ``d`` lags behind a growing variance. The rule descends from Tang et al.,
    "1-bit Adam" (arXiv 2102.02888), but does not freeze the variance. With one rank, or no process
    group, it is exact AdamW throughout. Every rank must construct it, and all then hold rank 0's
    parameters.

    Example::

        optimizer = OneBitAdam(model.parameters(), lr=1e-3)
        optimizer.attach(model)
        loss.backward(); optimizer.step(); optimizer.zero_grad()

    Args:
        params: Parameters on one device, or groups of them. A group with ``non_freeze`` stays
            exact, and is sent in every step. Its ``exp_avg_mask`` is a tensor of 0 and 1 that
            broadcasts to each parameter. Where it is 0, compressed steps only decay the parameter.
        lr: The learning rate.
        freeze_step: The number of exact steps before compression starts. By default there are
            16 whose gradients travel in 8 bits. DeepSpeed's rule takes one fewer, but at least
            one, and its default is 100,000.
        betas: The decay rates of the momentum and the variance.
        eps: Added to the denominator. It must be positive.
        weight_decay: Decoupled, as in AdamW.
        max_grad_norm: Clips the mean gradient to this global norm; 0 turns clipping off. It
            does what ``clip_grad_norm_`` does, with one round trip fewer. The norm is exact in
            the steps of a ``freeze_step``, and otherwise estimated.
        refresh_interval: The steps between variance syncs. By default half of the steps so far,
            up to 256.
        process_group: The ranks that share these parameters, as a torch.distributed group or an
            mpi4py communicator; by default all of them.
        comm_backend_name: ``"auto"``, or ``"gloo"``, ``"nccl"`` or ``"mpi"`` to insist on one.
            ``"mpi"`` with no ``process_group`` takes ``MPI.COMM_WORLD``.
        rule: ``"live"``, or ``"deepspeed"`` for the published rule, step for step.
        hierarchical: Average exactly within each host, and send one bit per parameter per host.
            Each rank then keeps a shard of the state. ``"auto"`` does so when several hosts hold
            the same number of ranks, more than one.
        bias_correction: On by default. DeepSpeed's rule has none.
        eps_inside_sqrt: Add ``eps`` to the variance instead. DeepSpeed's rule never does.
        amsgrad: Must be False.
        cuda_aware: Hand device buffers to MPI, instead of staging them in pinned memory.
        communication_dtype: The type in which Adam's own steps send gradients. By default
            float32, but float8 in the default warm-up.
        max_skipped_steps: More steps than this in a row whose gradients are not finite raise an
            error. None is no limit.
        drift_check_interval: The steps between checks that replicas are identical; 0 is never.
        on_drift: ``"repair"`` gives all ranks one rank's values, with a warning; or ``"raise"``.
        timeout: The seconds for which a rank waits without hearing from another. By default the
            process group's own limit, or 30 minutes under MPI.
        overlap: Exchange in the background, during the next forward and backward passes, and
            delay each compressed update by a step. ``synchronize()`` applies the last. The
            default warm-up then has 100 steps. MPI must allow ``MPI_THREAD_MULTIPLE``, as it does
            under mpi4py by default.
        maximize: Climb the gradient instead. A group can set its own.
        foreach, capturable, fused: Torch's hints, which change nothing here.
        differentiable: Must be False.
        decoupled_weight_decay: Must be True, unless there is no weight decay.
    """

    RULES: ClassVar = {"live": DelayedRule, "deepspeed": DeepSpeedAdam}


@spelled_out
class ZeroOneAdam(CompressedOptimizer):
    """:class:`OneBitAdam` with local steps, which send nothing at all.

    Between exchanges each rank follows its own momentum. With ``a`` the last common parameters,
    ``Π`` the product of the weight decays since then, and ``Σ`` the sum of the learning rates::

        p = a·Π - Σ·one_bit_mean((a·Π - p) / Σ)

    Replicas differ between exchanges, so call ``synchronize()`` before evaluating or saving. The
    idea is from Lu et al., "0/1 Adam" (arXiv 2202.06009).

    Example::

        optimizer = ZeroOneAdam(model.parameters(), lr=1e-3)

    Args:
        var_freeze_step: Until this step, or to the end of the warm-up, every step is exchanged.
        local_step_scaler: After that, the steps per exchange double once in so many steps. By
            default 140 on two replicas, and 220 on more.
        local_step_clipper: The most steps per exchange. By default 8.
        var_update_scaler: The steps between variance syncs are the step number over this, up to
            128. By default they are the step number, up to 256.

    Under ``rule="deepspeed"`` these four have DeepSpeed's meanings and defaults, and there is no
    ``freeze_step``. The other arguments are OneBitAdam's, but for ``overlap``.
    """

    RULES: ClassVar = {"live": LocalStepsRule, "deepspeed": DeepSpeedZeroOne}


@spelled_out
class OneBitLamb(CompressedOptimizer):
    """LAMB that, after a brief warm-up, exchanges one error-compensated bit per parameter.

    It takes :class:`OneBitAdam`'s step, decay included, times each tensor's trust ratio::

        clip(|p| / |u + weight_decay·p|, min_coeff, max_coeff)

    or 1 if either norm is zero. Compressed steps estimate the norm that ``u`` would have without
    compression. With one rank it is exact LAMB (You et al., arXiv 1904.00962) throughout. The
    published 1-bit rule is from Li et al., "1-bit LAMB" (arXiv 2104.06069).

    Example::

        optimizer = OneBitLamb(model.parameters(), lr=1e-2, weight_decay=0.01)

    Args:
        max_coeff, min_coeff: The ratio's bounds, by default 10 and 0.01. A group can set its own.
        coeff_beta, factor_max, factor_min, factor_threshold: Only for ``rule="deepspeed"``, which
            freezes the ratio. By default 0.9, 4, 0.5 and 0.1.

    The other arguments are OneBitAdam's.
    """

    RULES: ClassVar = {"live": LambRule, "deepspeed": DeepSpeedLamb}
    rule: LambRule | DeepSpeedLamb

    def get_lamb_coeffs(self) -> list[float]:
        """Each parameter's trust ratio in its latest step, in the order of the groups."""
        return self.rule.trust_ratios()
