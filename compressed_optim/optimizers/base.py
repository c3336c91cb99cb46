"""What a script or an adapter can ask of any of our optimizers."""

import math
import secrets
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, overload

import torch
from torch import nn
from torch.optim.optimizer import ParamsT

from compressed_optim.checkpoints import export, fsdp_state, portable, restore, state
from compressed_optim.checkpoints.state import Saved
from compressed_optim.comm.connect import connect, require_still_alone
from compressed_optim.comm.group import Group
from compressed_optim.comm.hosts import hierarchy
from compressed_optim.comm.transports.base import Solo
from compressed_optim.guards.combined import Guards
from compressed_optim.guards.resets import States
from compressed_optim.optimizers import attach, clipping
from compressed_optim.optimizers.ignored import Ignored
from compressed_optim.optimizers.stepping import SteppingOptimizer
from compressed_optim.params.fsdp import FsdpPlacement
from compressed_optim.params.hierarchical import HierarchicalPlacement
from compressed_optim.params.parameters import Groups, Parameters
from compressed_optim.params.placement import Placement
from compressed_optim.params.shards import is_sharded
from compressed_optim.rules.base import Rule
from compressed_optim.rules.options import Options
from compressed_optim.warnings import warn


class DataParallelOptimizer(SteppingOptimizer):
    """A ``torch.optim.Optimizer`` that takes each rank's own gradients, and does the communication.

    Build it on every rank. All then hold rank 0's parameters, of which only those that differ are
    sent. If ranks differ in shapes, options or later in learning rates, all raise.

    Parameters must be on one device, in any memory format. Trained ones can be float32, bfloat16,
    float16 or complex64. A 16-bit one gets a float32 master, which follows the parameter wherever
    the script changes that. So the model can be loaded, or cast between these types, at any step.
    Moving or resizing a parameter is an error, and so is replacing one in its module, as by
    ``load_state_dict(assign=True)``. The replacement of a whole submodule goes unnoticed.

    To reset moments, remove a parameter's entry from ``state`` on every rank, or clear it all.

    A deep copy can go on stepping if every rank steps its copy. A pickle holds one rank's state,
    steps only on that rank of as many, and opens only in the version that wrote it.
    """

    run_id: str  # tells its checkpoints from another run's; loading one takes that one's
    _IGNORED: ClassVar = Ignored
    _wants_blank = False  # torch has asked a fresh optimizer for the keys of its state

    def __init__(
        self, params: ParamsT, rule: type[Rule], defaults: dict[str, Any], /, **options: Any
    ) -> None:
        process_group = options.pop("process_group", None)
        checked = checked_options(rule, options)
        super().__init__(params, defaults)
        for group in self.param_groups:
            rule.check_group(group, checked)
        self.guards, self._ignored = Guards(type(self).__name__), self._IGNORED()
        self.rule = rule(
            checked, _placement(self.param_groups, rule, checked, process_group), self.param_groups
        )
        self._require_agreement()
        world = self.placement.world
        self.run_id = world.gather(secrets.token_hex(8))[0]
        wanted = type(self.placement) is Placement and checked.wanted_hierarchy
        if wanted and (levels := hierarchy(self.group, wanted, world.device)):
            self.rule.restart(HierarchicalPlacement(self.placement, *map(world.like, levels)))
        self._join(self.param_groups)
        self.rule.connect()
        self.guards.clipping.by_hand.watch(self.rule)
        self.guards.misuse.check_mesh(self.rule)
        self.rule.progress.bytes_sent += self.placement.take_bytes_sent()
        clipping.register(self)

    @property
    def options(self) -> Options:
        """As the constructor has checked and completed them. They cannot be changed."""
        return self.rule.options

    @property
    def group(self) -> Group:
        """All the ranks that train these parameters."""
        return self.placement.world

    @overload
    def step(self, closure: None = None, *, max_grad_norm: float = 0.0) -> None: ...

    @overload
    def step(self, closure: Callable[[], float], *, max_grad_norm: float = 0.0) -> float: ...

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(
        self, closure: Callable[[], float] | None = None, *, max_grad_norm: float = 0.0
    ) -> float | None:
        """Take one step from each rank's own gradients. Every rank must call it.

        A gradient that is None on some ranks counts as zero there. If it is None on all, the tensor
        is left alone, as in torch. Sparse gradients are made dense, except under ``lazy_mode``.

        Weights that the script has written since the last step stand:

        - If only some ranks have written, all take their values, with a warning. A frozen
          parameter's third such write stays on its rank, as a moving average should.
        - Values that differ as little as local steps or rounding explain are averaged exactly.
          Others raise on all ranks, except at the start or after a load, when the first rank's win.
        - A small change in every step, such as a clamp, counts as part of training.
        - A write through ``.data`` shows only in samples that local steps take, or in the periodic
          check of the replicas. So do the rows that an embedding's ``max_norm`` rewrites.

        It waits once for a GPU. It waits more often under MPI, in local steps and at their
        exchanges, with a loss scaler, with ``lazy_mode`` and under ``rule="deepspeed"``.

        Args:
            max_grad_norm: For this step, in place of the constructor's.
        """
        loss = None if closure is None else torch.enable_grad()(closure)()
        if max_grad_norm:
            self.clip_next_step(max_grad_norm)
        passes = self.guards.discards.passes
        require_still_alone(self.placement.world.transport)
        grads = (p.grad for p in self.placement.parameters.tensors)
        if not self.state and portable.torch_wants_keys(self.param_groups):
            self._make_keys()
        elif passes.skipped and not any(grad is not None and grad.any() for grad in grads):
            passes.skipped = False  # zero_grad() has taken this rank's part
        else:
            self.take_step()
        return loss

    def clip_next_step(self, max_grad_norm: float) -> None:
        """As ``step(max_grad_norm=...)``, for when a framework makes that call."""
        if max_grad_norm != math.inf:  # which frameworks pass in order to log the norm
            max_grad_norm = Options.of({"max_grad_norm": max_grad_norm}).max_grad_norm
        self.guards.clipping.next_step = max_grad_norm

    def clip_by_default(self, max_grad_norm: float) -> None:
        """Clip every step to this norm, unless an option or the script says how. 0 is off."""
        self.guards.clipping.default = Options.of({"max_grad_norm": max_grad_norm}).max_grad_norm

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch. If that comes in place of a step on only some ranks, all skip the step.

        The others wait for this call, so make it before any collective or forward pass, and clear
        several optimizers in the order in which they step. Some scripts, such as a GAN's, throw
        sound gradients away all the time. After three such steps close together, or under
        OneBitDiLoCo after one, that counts as a routine. The script must then decide on a skip by
        ``clip_grad_norm_`` or by the scaler, which are the same on all ranks.

        If a rank holds its scheduler back for a step that it skipped alone, later exchanges take
        rank 0's learning rates, at the cost of three more round trips.
        """
        super().zero_grad(set_to_none)
        self.after_clearing()

    def attach(self, model: nn.Module) -> None:
        """Keep all of a model in step, as DDP would. Call it on every rank, before training.

        All ranks take rank 0's frozen parameters and buffers, of which only those that differ are
        sent. So a ``DistributedDataParallel`` wrapper can have ``init_sync=False``. It stops
        averaging this optimizer's gradients, and does the rest as before. Without one, the
        gradients that another package's optimizer needs are averaged here, so freeze what nothing
        trains. Buffers that change are then sent from rank 0 in every step that exchanges.

        Parameters on DDP's ignore list stay each rank's own, and take exact steps from its
        gradients. Set that list before you build the optimizer. A copy of a DDP wrapper is not
        attached. To go back to one of torch's optimizers, wrap the model again.
        """
        with self.working():
            attach.attach(model, self)

    def synchronize(self) -> None:
        """Make replicas agree, before evaluating or saving. Every rank must call it.

        The local steps of ZeroOneAdam and OneBitDiLoCo let them differ. With ``overlap``, this
        applies the update that is on its way. Otherwise it does nothing.
        """
        if self.guards.discards.passes.cleared_in_local_step():
            self.after_clearing()
        with self.working():
            self.flush()
        self._has_stepped = False

    def stats(self) -> dict[str, Any]:
        """This rank's figures. It calls no collective.

        Returns:
            A dict with ``step`` (steps taken), ``phase`` (of the last step: ``"warmup"``,
            ``"compressed"``, ``"local"``, or ``"exact"`` if it will never compress), ``bytes_sent``
            (all payload of the run), ``bits_per_parameter`` (in the last step), ``skipped_steps``,
            ``kernel``, ``hierarchical``, ``grad_norm`` (of the last mean gradient, before clipping,
            and mostly an estimate) and ``repairs`` (of replicas that differed). In a hierarchy,
            only what goes to other hosts counts as sent. Under FSDP so does only what goes to other
            replicas, and the bits are per parameter of this rank's shards.
        """
        rule, progress, (sent, elements) = self.rule, self.rule.progress, self._last_step
        return {
            "step": progress.step,
            "phase": rule.phase(),
            "bytes_sent": progress.bytes_sent + self.placement.bytes_sent(),
            "bits_per_parameter": 8 * sent / elements if elements else 0.0,
            "skipped_steps": progress.skipped_steps,
            "kernel": rule.kernels.name,
            "hierarchical": self.placement.shards.world_size > 1,
            "grad_norm": None if rule.grad_norm is None else float(rule.grad_norm),
            "repairs": progress.repairs,
        }

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, with rank 0's values. Every rank must call it."""
        if not hasattr(self, "rule"):  # the constructor takes on all groups at once
            self._append(param_group)
            return
        with self.working():
            self._append(param_group)
            try:
                self.rule.check_group(self.param_groups[-1], self.options)
                if self.rule.takes_local_steps:  # which the others may have yet to hear of
                    overflow = self.guards.overflow
                    overflow.has_skipped_alone = any(self.group.gather(overflow.has_skipped_alone))
                self._require_agreement()
                self._join(self.param_groups[-1:])
            except (TypeError, ValueError):
                self.param_groups.pop()
                raise

    def state_dict(self) -> Saved:
        """This rank's state. It calls no collective, and loads with ``weights_only=True``."""

        def complete(_: object, saved: Saved) -> None:
            more = self.guards.saved(self.rule) | self._ignored.saved()
            blank = self._wants_blank and not (self.rule.progress.step or self.state)
            own = state.taken(saved["param_groups"], self.rule, more)
            if isinstance(self.placement, FsdpPlacement):
                saved |= fsdp_state.common_form(
                    portable.blank(own, self.rule) if blank else own, self.rule
                )
            else:
                saved |= (portable.blank_form if blank else portable.portable_form)(own, self.rule)

        self._follow_script()
        self._count_between_steps()
        self.guards.misuse.has_saved = True
        with self.register_state_dict_post_hook(complete, prepend=True):
            return super().state_dict()

    def rank_state(self) -> Saved:
        """The same, for a file of each rank's own: without what stands in for the others'."""
        return fsdp_state.own_form(state.own_form(self.state_dict(), backup=False), self.rule)

    def load_state_dict(self, state_dict: Saved) -> None:
        """Go on from a ``state_dict()``. One that does not fit raises, and changes nothing.

        Every rank must load, and from the same step; if the model is sharded, at the same time.
        The groups' keys are loaded, as in torch, and other options come from the constructor. A run
        that has begun to compress goes on compressing, whatever ``freeze_step`` is.

        A rank's own state resumes bit for bit. Load its own weights too, after the constructor has
        run, and with ``overlap`` save both with no ``synchronize()`` between them. With any other
        state, a warning says what was rebuilt:

        - Another rank's, or that of another number of ranks: the residuals restart from zero.
        - Hierarchical, where a rank lacks its shard: the moments come from a copy that each rank
          saves. A version 2 file has none, and takes 32 exact steps with a rising learning rate.
        - Flat, on ranks that could form a hierarchy: it stays flat unless ``hierarchical=True``.
        - Compressed, on one rank alone: steps are exact, and a pending update is discarded.
        - torch's Adam or AdamW: the moments are kept, except under ``rule="deepspeed"``.
        - DeepSpeed 0.19.6's: the moments are scaled to give its step, and from then on corrected
          for bias. Under fp16, pass its wrapper's whole state dict. ZeRO's partitions do not load.

        With ``torch.distributed.checkpoint``, give ``async_save`` a process group of its own. A
        parameter that never had a gradient needs a partial load, as with torch's optimizers. Load
        a distributed checkpoint of torch's AdamW into that class first. State that was gathered
        with ``full_state_dict=True`` must come here directly, and not through ``set_state_dict``.
        """
        restored: restore.Restored
        ignored: Ignored

        def take_over(_: object, saved: Saved) -> Saved:
            nonlocal restored, ignored
            with self.working():
                opened = fsdp_state.opened(saved, self.rule)
                restored = restore.restore(opened, self.rule)
            ignored = Ignored.loaded(opened.header, self.rule, self._alone)
            # Torch would cast the state to each parameter's type, so it gets only the groups.
            return {"state": {}, "param_groups": restored.saved.groups}

        def install(_: object) -> None:
            rule, self._fallback = self.rule, restored.fallback
            states = self._keep_state({})
            rule.groups = self.param_groups
            restore.install(restored, rule)
            if rule.inner:
                rule.inner.load(restored.saved)
                rule.groups = self.param_groups
            states.settled(compressing=rule.progress.compressing)
            self.guards.load(restored.saved.header, rule)
            vars(self._ignored).update(vars(ignored))
            self.placement.parameters.ignored.update(ignored.numbers)
            if restored.saved.warnings:
                warn(" ".join(restored.saved.warnings))

        # As the innermost hooks, so that the user's own see the whole state.
        with (
            self.register_load_state_dict_pre_hook(take_over),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def check_state_dict(self, state_dict: Saved) -> None:
        """Raise whatever loading a ``rank_state()`` would. It changes and sends nothing."""
        with self.working():
            restore.restore(state.parse(state_dict, self.rule), self.rule)

    def to_adamw_state_dict(self) -> Saved:
        """State for a ``torch.optim.AdamW`` over the same groups. Every rank must call it.

        It synchronizes first, and the run can go on. Float32 masters are not exported.
        """
        self.synchronize()
        with self.working():
            if export.lacks_state(self.rule, can_fall_back=self._fallback is not None):
                self._replace_missing_state()
            exported = export.to_adamw(self.rule, type(self).__name__)
        if numbers := self._ignored.numbers:
            states = self._ignored.optimizer.to_adamw_state_dict()["state"]
            exported["state"] |= {numbers[place]: own for place, own in states.items()}
        return exported

    def __getstate__(self) -> dict[str, Any]:
        self._follow_script()
        kept = "rule", "guards", "_ignored", "_fallback", "_has_stepped", "_last_step", "run_id"
        return super().__getstate__() | {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # A deep copy's is a plain dict. Torch also calls this, with no rule, to load a state dict.
        if "rule" in state and not isinstance(states := self.rule.state.by_parameter, States):
            self._keep_state(states)
        clipping.register(self)

    def _append(self, group: dict[str, Any]) -> None:
        super().add_param_group(group)

    def _keep_state(self, states: Any) -> States:
        self.state = self.rule.state.by_parameter = kept = States(states)
        return kept

    def _make_keys(self) -> None:
        """In place of the step with which torch makes a fresh optimizer's state."""
        self._wants_blank = True
        portable.add_placeholders(self.state, self.rule)

    def _require_agreement(self) -> None:
        guards = self.guards
        guards.consistency.require(
            self.rule, guards.resets.resets, lr=not guards.overflow.has_skipped_alone
        )

    def _join(self, groups: Groups) -> None:
        self.placement.add(groups)
        self.guards.writes.accept(self.rule)

    def _alone(self, groups: Groups) -> "DataParallelOptimizer":
        own = {"comm_backend_name": "auto", "cuda_aware": False, "max_grad_norm": 0.0}
        options = dict(self.options) | own | {"process_group": _OnPurpose()}
        return DataParallelOptimizer(groups, type(self.rule), self.defaults, **options)


class _OnPurpose(Solo):
    """Alone, though there is a process group."""


def checked_options(rule: type[Rule], given: Mapping[str, Any]) -> Options:
    """None stands for an option's default, but for the limit on skipped steps."""
    kind: type[Options] = rule.declared("options")
    for name in given.keys() - kind.model_fields:
        raise TypeError(
            f"there is no option {name!r}; the options are {', '.join(kind.model_fields)}"
        )
    return kind.of({k: v for k, v in given.items() if v is not None or k == "max_skipped_steps"})


def _placement(
    groups: Groups, rule: type[Rule], options: Options, process_group: object
) -> Placement:
    """Flat, or FSDP's. It has no parameters yet."""
    if not (tensors := [p for group in groups for p in group["params"]]):
        raise ValueError("optimizer got an empty parameter list")
    device, sharded = tensors[0].device, [tensor for tensor in tensors if is_sharded(tensor)]
    if sharded and not rule.trains_sharded_models:
        raise ValueError(
            f"rule={rule.family!r} works on whole tensors, and cannot train sharded ones"
        )
    if sharded and (wanted := getattr(options, "hierarchical", "auto")) != "auto":
        raise ValueError(
            f"hierarchical is {wanted}, but the mesh decides that for a sharded model; drop it"
        )
    if sharded and device.type == "meta":
        raise ValueError(
            "the parameters are on the meta device. Call model.to_empty() and initialize them "
            "before you build the optimizer."
        )
    transport = connect(
        process_group, options.comm_backend_name, device, cuda_aware=options.cuda_aware
    )
    if sharded:  # by the one with the largest mesh, so that a 2-D one among the others is found
        widest = max(sharded, key=lambda tensor: tensor.device_mesh.size())
        return FsdpPlacement(widest, transport, options.timeout)
    parameters = Parameters(device, float64=rule.trains_float64, fsdp=None)
    return Placement(parameters, Group(transport, device, options.timeout))
