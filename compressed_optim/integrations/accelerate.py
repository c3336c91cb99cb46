"""Our optimizers in a training loop that is written with Hugging Face Accelerate."""

import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from compressed_optim.checkpoints import rank_files
from compressed_optim.checkpoints.mirroring import latest, mirror
from compressed_optim.checkpoints.ranks import Ranks
from compressed_optim.checkpoints.state import Saved
from compressed_optim.integrations._frameworks import Method, needing, parameters_of, refuse, wrap
from compressed_optim.integrations._releases import require_names, require_release
from compressed_optim.optimizers.base import DataParallelOptimizer
from compressed_optim.params import modules
from compressed_optim.schedules.base import Schedule
from compressed_optim.warnings import warn

with needing("accelerate"):
    require_release("accelerate")
    from accelerate import (
        Accelerator,
        DDPCommunicationHookType,
        DistributedDataParallelKwargs,
        checkpointing,
    )
    from accelerate.optimizer import AcceleratedOptimizer

__all__ = ["setup"]

_WHOLE = "compressed_optim.saved"  # an empty file, once Accelerate has written all of its own
_REDUCERS = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}
# Each optimizer's stats() at the last log, or when it was prepared or loaded.
_logged: WeakKeyDictionary[DataParallelOptimizer, dict[str, Any]] = WeakKeyDictionary()


def setup(accelerator: Accelerator) -> None:
    """Make an ``Accelerator`` work with our optimizers. Call it before ``prepare``.

    From then on ``prepare`` stops DDP from averaging their gradients, ``clip_grad_norm_`` clips the
    mean gradient, ``log`` adds the traffic, and ``save_state`` and ``load_state`` keep each rank's
    own state. Other optimizers work as before. ``wait_for_everyone`` also calls ``synchronize()``.
    Our schedulers advance by one per call, and any other once per process, as always here.

    If only the main process calls ``save_state``, all resume from its state, with a warning. To
    hand our parameters to one of torch's optimizers, call ``accelerator.free_memory()``, and
    prepare the unwrapped model again. To stop DDP from broadcasting constant buffers, give the
    Accelerator ``kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False)]``.

    Example::

        setup(accelerator)
        optimizer = OneBitAdam(model.to(accelerator.device).parameters(), lr=1e-3)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    Raises:
        ValueError: The call comes too late, or DeepSpeed, FSDP or the like reduces the gradients.
    """
    if not isinstance(accelerator, Accelerator):
        raise TypeError(f"setup() takes an Accelerator, not {type(accelerator).__name__}")
    require_names(accelerator, "_models", "_optimizers")
    if accelerator._models or accelerator._optimizers:
        raise ValueError("call setup(accelerator) before accelerator.prepare(), not after it")
    take_over(accelerator)


def take_over(accelerator: Accelerator) -> "Adapter":
    if reducer := _REDUCERS.get(accelerator.distributed_type.name):
        raise refuse(reducer)
    if (mesh := accelerator.parallelism_config) and mesh.total_size > mesh.dp_replicate_size:
        raise refuse("parallelism_config")
    if (ddp := accelerator.ddp_handler) and ddp.comm_hook != DDPCommunicationHookType.NO:
        raise ValueError(
            "DDP takes one communication hook, which the optimizer needs. Remove comm_hook from "
            "DistributedDataParallelKwargs; communication_dtype makes exact steps send 16 bits."
        )
    adapter: Adapter = getattr(accelerator, "compressed_optim", None) or Adapter(accelerator)
    accelerator.compressed_optim = adapter
    return adapter


class Adapter:
    """A method that takes ``theirs`` wraps the Accelerator's method of the same name."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator, self._checked = accelerator, False
        # DDP's wrappers, which Accelerate does not keep, and the parameters that each leaves local.
        self._replicas: WeakKeyDictionary[nn.Module, set[Tensor]] = WeakKeyDictionary()
        self.loading = ExitStack()  # around the framework's loading of a checkpoint
        self._preparing: list[DataParallelOptimizer] = []  # in this call of prepare
        self._saving: dict[DataParallelOptimizer, Path] = {}  # the folders of the last save
        accelerator.register_save_state_pre_hook(self._before_saving)
        accelerator.register_load_state_pre_hook(self._before_loading)
        wrap(accelerator, self.prepare)
        wrap(accelerator, self.prepare_model, self.prepare_optimizer, self.prepare_scheduler)
        wrap(accelerator, self.backward, self.clip_grad_norm_, self.log)
        wrap(accelerator, self.wait_for_everyone, self.save_state, self.load_state)

    def prepare(self, theirs: Method, *args: Any, **kwargs: Any) -> Any:
        ours = [each for each in map(_unwrapped, args) if isinstance(each, DataParallelOptimizer)]
        with patch.object(self, "_preparing", ours):
            return theirs(*args, **kwargs)

    def prepare_model(self, theirs: Method, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """If one of our optimizers is about to be attached, DDP need not broadcast the model."""
        weights, known = set(model.parameters()), dict.fromkeys([*self._ours(), *self._preparing])
        owners = [optimizer for optimizer in known if parameters_of(optimizer) & weights]
        handler = self._accelerator.ddp_handler
        with patch.object(self._accelerator, "ddp_handler", _quiet(handler) if owners else handler):
            model = theirs(model, *args, **kwargs)
        if isinstance(replica := getattr(model, "_orig_mod", model), DistributedDataParallel):
            for old in [r for r in self._replicas if r.module is replica.module]:
                if old is not replica:
                    del self._replicas[old]
            for optimizer in owners if replica not in self._replicas else ():
                # A script may load weights on rank 0 after it builds the optimizer.
                shared = parameters_of(optimizer) - modules.ignored(replica.modules())
                with optimizer.working():
                    optimizer.placement.equalize([p for p in replica.parameters() if p in shared])
            self._replicas.setdefault(replica, set())
            for optimizer in self._ours():
                self._attach(replica, optimizer)
        return model

    def prepare_optimizer(
        self, theirs: Method, optimizer: Any, device_placement: bool | None = None
    ) -> Any:
        # The Trainer prepares it again, with a new DDP wrapper, after running out of memory.
        inner = _unwrapped(optimizer)
        if not isinstance(inner, DataParallelOptimizer):
            self._require_averaged(inner)
            return theirs(optimizer, device_placement)
        built_on, wanted = inner.group.device, self._accelerator.device
        if device_placement is None:
            device_placement = self._accelerator.device_placement
        if device_placement and built_on.type != wanted.type:
            raise ValueError(
                f"the optimizer was built on {built_on}, and cannot follow the model to {wanted}. "
                f"Call model.to({str(wanted)!r}) before building it."
            )
        # Placing would save and load the state, which is where it belongs already.
        wrapper = theirs(optimizer, device_placement=False)
        wrapper.stats, wrapper.synchronize = inner.stats, partial(_synchronize, wrapper)
        if wrapper.scaler is not None:
            require_names(wrapper, "_optimizer_patched_step_method", "_accelerate_step_called")
            wrapper._optimizer_patched_step_method = partial(_scaled_step, wrapper)
        if inner not in _logged:
            _mark_logged(inner)
            inner.register_load_state_dict_post_hook(_mark_logged)
        for replica in self._replicas:
            self._attach(replica, inner)
        return wrapper

    def prepare_scheduler(self, theirs: Method, scheduler: Any) -> Any:
        wrapper = theirs(scheduler)
        if isinstance(scheduler, Schedule):  # it counts steps, so it must not step once per rank
            require_names(wrapper, "split_batches")
            wrapper.split_batches = True
        return wrapper

    def backward(self, theirs: Method, loss: Tensor, **kwargs: Any) -> None:
        if not self._checked and not self._ours():
            warn(
                "Nothing is compressed: accelerator.prepare() has been given none of "
                "compressed-optim's optimizers. Build one, such as OneBitAdam, and prepare it."
            )
        self._checked = True
        theirs(loss, **kwargs)

    def clip_grad_norm_(
        self, theirs: Method, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        """In one call, which tells the optimizer that all ranks are making it."""
        self._accelerator.unscale_gradients()
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def log(self, theirs: Method, values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        theirs(self.take_traffic() | values, *args, **kwargs)

    def wait_for_everyone(self, theirs: Method) -> None:
        self.synchronize()
        theirs()

    def save_state(self, theirs: Method, *args: Any, **kwargs: Any) -> Any:
        """Many scripts save on the main process alone, which must then wait for nobody."""
        accelerator, project = self._accelerator, self._accelerator.project_configuration
        stands_in = accelerator.is_local_main_process and not accelerator.is_main_process
        save = partial(self._save_here, checkpointing.save) if stands_in else checkpointing.save
        with patch.object(checkpointing, "save", save):
            checkpoint = theirs(*args, **kwargs)
        if not self._writes_for_its_disk():
            return checkpoint
        Path(checkpoint, _WHOLE).touch()
        if stands_in and project.automatic_checkpoint_naming and project.total_limit:
            for number in range(project.iteration - project.total_limit):
                shutil.rmtree(
                    Path(checkpoint).with_name(f"checkpoint_{number}"), ignore_errors=True
                )
        return checkpoint

    def load_state(self, theirs: Method, input_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        """From the newest that any host has."""
        project, optimizer = self._accelerator.project_configuration, next(iter(self._ours()), None)
        if optimizer and (input_dir or project.automatic_checkpoint_naming):
            given = Path(input_dir).expanduser() if input_dir else None
            root = given.parent if given else Path(project.project_dir, "checkpoints")
            own = [given] if given else root.glob("checkpoint_*")
            name = latest([path.name for path in own if _is_whole(path)])
            if found := mirror(Ranks.of(optimizer, "cannot resume"), root, name, last=_WHOLE):
                input_dir = str(root / found.name)
        if optimizer:  # or all of rank 0's state would first go to every device
            kwargs.setdefault("map_location", "cpu")
        with self.loading:
            theirs(input_dir, *args, **kwargs)

    def use_rank_files(self, optimizer: DataParallelOptimizer, folder: Path) -> None:
        """Until ``loading`` ends, in place of rank 0's state, which the framework hands to all."""

        def own_state(_: object, first: Saved) -> Saved | None:
            own, scaler = rank_files.restore(optimizer, folder, first), self._accelerator.scaler
            if own and scaler and own.get(rank_files.SCALER):  # after the framework loads rank 0's
                self.loading.callback(scaler.load_state_dict, own[rank_files.SCALER])
            return own

        self.loading.enter_context(optimizer.register_load_state_dict_pre_hook(own_state))

    def synchronize(self) -> None:
        for wrapper in self._ours().values():
            wrapper.synchronize()

    def take_traffic(self) -> dict[str, float]:
        """Figures to log, if there have been steps since the last ones."""
        total = sent = elements = 0
        for optimizer in self._ours():
            before, now = _logged[optimizer], optimizer.stats()
            size = sum(p.numel() for p in parameters_of(optimizer) if p.requires_grad)
            total += now["bytes_sent"]
            sent += now["bytes_sent"] - before["bytes_sent"]
            elements += (now["step"] - before["step"]) * size
            _mark_logged(optimizer)
        return {"bits_per_parameter": 8 * sent / elements, "bytes_sent": total} if elements else {}

    def _ours(self) -> dict[DataParallelOptimizer, AcceleratedOptimizer]:
        return {
            wrapper.optimizer: wrapper
            for wrapper in self._accelerator._optimizers
            if isinstance(wrapper.optimizer, DataParallelOptimizer)
        }

    def _before_saving(self, _: object, __: object, checkpoint: str) -> None:
        self._saving = self._folders(checkpoint)
        for optimizer, folder in self._saving.items():
            rank_files.save_own(optimizer, folder, self._accelerator.scaler)
        if self._writes_for_its_disk():
            Path(checkpoint, _WHOLE).unlink(missing_ok=True)

    def _save_here(self, theirs: Method, value: Any, file: Any, **options: Any) -> None:
        """What Accelerate leaves to rank 0, which may be late, and may share this host's disk."""
        if options["save_on_each_node"] or not self._writes_for_its_disk():
            theirs(value, file, **options)
            return
        staged = Path(file).with_name(f".{Path(file).name}.{self._accelerator.process_index}")
        theirs(value, staged, **options | {"save_on_each_node": True})
        if self._writes_for_its_disk():
            staged.replace(file)
        staged.unlink(missing_ok=True)

    def _writes_for_its_disk(self) -> bool:
        """As far as is known: rank 0 saves its own state before anything else."""
        accelerator, saves = self._accelerator, self._saving.items()
        return accelerator.is_local_main_process and any(
            accelerator.is_main_process or not rank_files.has_first_ranks(*save) for save in saves
        )

    def _before_loading(self, _: object, checkpoint: str) -> None:
        for optimizer, folder in self._folders(checkpoint).items():
            if rank_files.saved_ranks(optimizer, folder) - {0}:  # or the main process saved alone
                self.use_rank_files(optimizer, folder)
            else:
                runs = [
                    run for own in optimizer.group.gather([*rank_files.runs(folder)]) for run in own
                ]
                optimizer.run_id = next(filter(None, runs), optimizer.run_id)

    def _folders(self, checkpoint: str) -> dict[DataParallelOptimizer, Path]:
        return {
            optimizer: Path(checkpoint, f"compressed_optim_{number}" if number else "")
            for number, optimizer in enumerate(self._ours())
        }

    def _attach(self, replica: nn.Module, optimizer: DataParallelOptimizer) -> None:
        if own := parameters_of(optimizer).intersection(replica.parameters()):
            optimizer.attach(replica)
            self._replicas[replica] |= own
            _mark_logged(optimizer)

    def _require_averaged(self, optimizer: Any) -> None:
        if any(parameters_of(optimizer) & local for local in self._replicas.values()):
            raise ValueError(
                f"nothing would average this {type(optimizer).__name__}'s gradients: DDP leaves "
                "them to one of compressed-optim's optimizers. To change over, call "
                "accelerator.free_memory(), and then prepare(accelerator.unwrap_model(model), "
                "optimizer)."
            )


def _unwrapped(optimizer: Any) -> Any:
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer


def _is_whole(checkpoint: Path) -> bool:
    """One that this release did not write is taken on trust."""
    ours = any(rank_files.runs(checkpoint))
    return (checkpoint / _WHOLE).exists() or (not ours and (checkpoint / "optimizer.bin").exists())


def _quiet(handler: DistributedDataParallelKwargs | None) -> DistributedDataParallelKwargs:
    """With ``init_sync=False``, for which it has no field."""
    quiet = copy(handler or DistributedDataParallelKwargs())
    quiet.to_kwargs = ({"init_sync": False} | quiet.to_kwargs()).copy
    return quiet


def _mark_logged(optimizer: Any) -> None:
    _logged[optimizer] = optimizer.stats()


def _synchronize(wrapper: AcceleratedOptimizer) -> None:
    """End local steps, in which loss scales may have parted too."""
    optimizer, scaler = wrapper.optimizer, wrapper.scaler
    were_apart = optimizer.stats()["phase"] == "local"
    optimizer.synchronize()
    if were_apart and scaler is not None and scaler.is_enabled():
        states = optimizer.group.gather(scaler.state_dict())
        scaler.load_state_dict(min(states, key=lambda state: state["scale"]))


def _scaled_step(wrapper: AcceleratedOptimizer, *args: Any, **kwargs: Any) -> None:
    """Tell Accelerate of a skipped step, so that it holds the schedule back.

    An overflow in a local step still counts as a step, so that all ranks keep one learning rate.
    """
    before = wrapper.stats()["step"]
    wrapper._optimizer_original_step_method(*args, **kwargs)
    wrapper._accelerate_step_called = wrapper.stats()["step"] != before
