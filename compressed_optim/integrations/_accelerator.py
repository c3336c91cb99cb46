"""An Accelerator that leaves averaging, clipping and loss scaling to our optimizers."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from compressed_optim.integrations import _rank_states
from compressed_optim.integrations._extras import needing
from compressed_optim.integrations._prepared import Prepared
from compressed_optim.notices import notify
from compressed_optim.optim.base import DataParallelOptimizer
from compressed_optim.schedules.base import Schedule

with needing("accelerate"):
    from accelerate import Accelerator, DDPCommunicationHookType
    from accelerate.optimizer import AcceleratedOptimizer

_REDUCERS = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


def extend(instance: object, overrides: type) -> None:
    """Put a class's methods before those of an object that the script has already built."""
    instance.__class__ = type(type(instance).__name__, (overrides, type(instance)), {})


def refuse(reducer: str) -> ValueError:
    return ValueError(
        f"{reducer} reduces full gradients itself, so nothing would be compressed. Turn it off. To "
        "shard a model, the way is FSDP2 within each host: see docs/integrations/fsdp.md."
    )


def take_over(accelerator: Accelerator) -> None:
    if isinstance(accelerator, _Overrides):
        return
    if reducer := _REDUCERS.get(accelerator.distributed_type.name):
        raise refuse(reducer)
    if (mesh := accelerator.parallelism_config) and mesh.total_size > mesh.dp_replicate_size:
        raise refuse("parallelism_config")
    if (ddp := accelerator.ddp_handler) and ddp.comm_hook != DDPCommunicationHookType.NO:
        raise ValueError(
            "DDP takes one communication hook, which the optimizer needs. Remove comm_hook from "
            "DistributedDataParallelKwargs; communication_dtype makes exact steps send 16 bits."
        )
    extend(accelerator, _Overrides)
    accelerator._replicas = WeakKeyDictionary()
    accelerator.register_load_state_pre_hook(accelerator._note_checkpoint)


class _Overrides(Accelerator):
    # DDP's wrappers, which Accelerate does not keep, and the parameters that each leaves local.
    _replicas: WeakKeyDictionary[nn.Module, set[Tensor]]
    _checked = False

    def prepare_model(self, *args: Any, **kwargs: Any) -> Any:
        model = super().prepare_model(*args, **kwargs)
        if isinstance(replica := getattr(model, "_orig_mod", model), DistributedDataParallel):
            for old in [r for r in self._replicas if r.module is replica.module]:
                if old is not replica:
                    del self._replicas[old]
            self._replicas.setdefault(replica, set())
            self._attach([replica], self._ours())
        return model

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        # The Trainer prepares it again, with a new DDP wrapper, after running out of memory.
        inner = optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
        if not isinstance(inner, DataParallelOptimizer):
            self._require_averaged(inner)
            return super().prepare_optimizer(optimizer, device_placement)
        placing = self.device_placement if device_placement is None else device_placement
        if placing and (device := inner._run.device).type != self.device.type:
            raise ValueError(
                f"the optimizer was built on {device}, and cannot follow the model to "
                f"{self.device}. Call model.to({str(self.device)!r}) before building it."
            )
        # Placing would save and load the state, which is where it belongs already.
        wrapper = super().prepare_optimizer(optimizer, device_placement=False)
        prepared = Prepared.of(wrapper)
        wrapper.stats, wrapper.synchronize = inner.stats, prepared.synchronize
        self._attach(self._replicas, [prepared])
        return wrapper

    def prepare_scheduler(self, scheduler: Any) -> Any:
        wrapper = super().prepare_scheduler(scheduler)
        if isinstance(scheduler, Schedule):  # it counts steps, so it must not step once per rank
            wrapper.split_batches = True
        return wrapper

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        if not self._checked and not self._ours():
            notify(
                "Nothing is compressed: accelerator.prepare() has been given none of "
                "compressed-optim's optimizers. Build one, such as OneBitAdam, and prepare it."
            )
        self._checked = True
        super().backward(loss, **kwargs)

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        """In one call, which tells the optimizer that all ranks are making it."""
        self.unscale_gradients()
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def log(self, values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super().log(self._traffic() | values, *args, **kwargs)

    def wait_for_everyone(self) -> None:
        self._synchronize()
        super().wait_for_everyone()

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        checkpoint = super().save_state(*args, **kwargs)
        for prepared, folder in self._folders(checkpoint):
            # Many scripts save on the main process alone, which must then wait for nobody.
            scaler = self.scaler and self.scaler.state_dict()  # local steps let them differ
            _rank_states.save_own(prepared.optimizer, folder, scaler=scaler)
        return checkpoint

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().load_state(*args, **kwargs)
            for prepared in self._ours():
                if self.scaler and prepared.saved_scaler:
                    self.scaler.load_state_dict(prepared.saved_scaler)
        finally:
            for prepared in self._ours():
                prepared.checkpoint = prepared.saved_scaler = None

    def _note_checkpoint(self, _: object, checkpoint: str) -> None:
        for prepared, folder in self._folders(checkpoint):
            if _rank_states.others_saved(prepared.optimizer, folder):
                prepared.checkpoint = folder

    def _folders(self, checkpoint: str) -> list[tuple[Prepared, Path]]:
        return [
            (prepared, Path(checkpoint, f"compressed_optim_{number}" if number else ""))
            for number, prepared in enumerate(self._ours())
        ]

    def _ours(self) -> list[Prepared]:
        return [
            Prepared.of(wrapper)
            for wrapper in self._optimizers
            if isinstance(wrapper.optimizer, DataParallelOptimizer)
        ]

    def _attach(self, replicas: Iterable[nn.Module], optimizers: list[Prepared]) -> None:
        for replica in replicas:
            for prepared in optimizers:
                if own := prepared.optimizer._run.parameters.numbers.keys() & replica.parameters():
                    prepared.optimizer.attach(replica)
                    self._replicas[replica] |= own

    def _require_averaged(self, optimizer: Any) -> None:
        given = {p for group in optimizer.param_groups for p in group["params"]}
        if any(given & local for local in self._replicas.values()):
            raise ValueError(
                f"nothing would average this {type(optimizer).__name__}'s gradients: DDP leaves "
                "them to one of compressed-optim's optimizers. To change over, call "
                "accelerator.free_memory(), and then prepare(accelerator.unwrap_model(model), "
                "optimizer)."
            )

    def _synchronize(self) -> None:
        for prepared in self._ours():
            prepared.synchronize()

    def _traffic(self) -> dict[str, float]:
        """Figures to log, if there have been steps since the last ones."""
        ours = self._ours()
        recent = [prepared.take_traffic() for prepared in ours]
        if not (elements := sum(count for _, count in recent)):
            return {}
        return {
            "bits_per_parameter": 8 * sum(sent for sent, _ in recent) / elements,
            "bytes_sent": sum(prepared.optimizer.stats()["bytes_sent"] for prepared in ours),
        }
