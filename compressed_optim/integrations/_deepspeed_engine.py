"""DeepSpeed's engine, less the work that this library's optimizers do themselves."""

from inspect import isfunction
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine, PipelineModule
from deepspeed.checkpoint.constants import CHECKPOINT_PARALLEL_DIMS
from deepspeed.moe.layer import MoE
from deepspeed.runtime.sparse_tensor import SparseTensor
from torch import nn

from compressed_optim.checkpoints import rank_files
from compressed_optim.checkpoints.mirroring import mirror
from compressed_optim.checkpoints.ranks import Ranks
from compressed_optim.checkpoints.store import write
from compressed_optim.config.building import from_config
from compressed_optim.integrations._deepspeed_config import Plan
from compressed_optim.integrations._frameworks import TO_SHARD, parameters_of
from compressed_optim.integrations._releases import require_names
from compressed_optim.optimizers.base import DataParallelOptimizer
from compressed_optim.optimizers.scaler import GradScaler
from compressed_optim.warnings import WarnOnce, warn

_MODEL = "_model_states.pt"
_SCALERS = "compressed_optim_scalers"  # in each checkpoint that has the ranks' own files
# Scripts save the client_state that they loaded, which has these. The engine refuses the second,
# and would save the first in place of the present state.
_NOT_THE_CLIENTS = "optimizer", CHECKPOINT_PARALLEL_DIMS


def require_data_parallel(model: nn.Module, config: Any, mesh_param: object) -> None:
    """``config`` is a ``DeepSpeedConfig``."""
    features = {
        "a PipelineModule": isinstance(model, PipelineModule),
        "MoE layers": any(isinstance(module, MoE) for module in model.modules()),
        "expert_parallel": config.expert_parallel_config.enabled,
        "tensor_parallel": config.tensor_parallel_config.autotp_size > 1,
        "sequence parallelism": mesh_param
        or config._param_dict.get("sequence_parallel_size", 1) > 1,
        "an mpu that splits the model": config.world_size != dist.get_world_size(),
        "OptimizedLinear's shards": any(hasattr(p, "ds_optim_param") for p in model.parameters()),
        "hybrid_engine": config.hybrid_engine.enabled,
        "compile.deepcompile": config.compile_config.deepcompile,
        "checkpoint.load_universal": config.load_universal_checkpoint,
    }
    if used := next((name for name, on in features.items() if on), None):
        raise ValueError(
            f"compressed-optim cannot work with {used}: it needs the plain engine, with the whole "
            "model on every rank. Go without, or choose one of DeepSpeed's optimizers. "
            f"{TO_SHARD}"
        )


class Engine(DeepSpeedEngine):
    optimizer: DataParallelOptimizer
    # The engine scales the loss and steps through this, in whatever precision.
    torch_autocast_z0_gradscaler: GradScaler | None

    def __init__(self, plan: Plan, **arguments: Any) -> None:
        overridden = (name for name, value in vars(Engine).items() if isfunction(value))
        require_names(self, *(name for name in overridden if name not in ("_build", "_resume")))
        self._plan, self._warn_once = plan, WarnOnce()
        given = isinstance(plan.optimizer, DataParallelOptimizer)
        super().__init__(optimizer=plan.optimizer if given else self._build, **arguments)
        if not given:  # so that optimizer_name() is the config's type
            self.client_optimizer = None
        if hasattr(DeepSpeedEngine, "_configure_python_gc"):  # 0.19.7 has no such setting
            self._configure_python_gc()

    def gradient_clipping(self) -> float:
        """The engine would clip this rank's own gradients. The optimizer clips their mean."""
        return 0.0

    def get_global_grad_norm(self) -> float | None:
        norm: float | None = self.optimizer.stats()["grad_norm"]
        return norm

    def eval(self) -> None:
        # It cannot synchronize: many scripts evaluate on one rank.
        if self.optimizer.stats()["phase"] == "local":
            self._warn_once(
                "evaluated",
                "The model is being evaluated between two exchanges, when "
                "replicas differ. Call optimizer.synchronize() on every rank first.",
            )
        super().eval()

    def save_checkpoint(
        self,
        save_dir: Any,
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """DeepSpeed's on each disk, and each rank's optimizer state. Every rank must call it."""
        if not save_dir:
            raise ValueError(f"save_dir must name a folder, but is {save_dir!r}")
        tag = f"global_step{self.global_steps}" if tag is None else str(tag)
        self.optimizer.synchronize()
        scaler = self.torch_autocast_z0_gradscaler  # local steps let the ranks' scalers differ
        own = [tag, scaler and scaler.state_dict()]
        tags, scalers = zip(*self.optimizer.group.gather(own), strict=True)
        # A tag may hold a rank's own loss. This comes before "latest" names rank 0's.
        rank_files.save(self.optimizer, Path(save_dir, tags[0]))
        extra = {k: v for k, v in (client_state or {}).items() if k not in _NOT_THE_CLIENTS}
        extra[_SCALERS] = list(scalers)
        ranks = Ranks(self.optimizer.group)
        leads = ranks.leaders(Path(save_dir))[ranks.rank] == ranks.rank
        with patch.object(self, "save_non_zero_checkpoint", self.save_non_zero_checkpoint or leads):
            saved = super().save_checkpoint(save_dir, tags[0], extra, save_latest, *args, **kwargs)
        if leads and ranks.rank and save_latest:
            write(Path(save_dir, "latest"), tags[0].encode())
        return saved

    def load_checkpoint(self, load_dir: Any, tag: object = None, *args: Any, **kwargs: Any) -> Any:
        """DeepSpeed's, from the newest that any host has. Every rank must call it."""
        root, name = Path(load_dir), None if tag is None else str(tag)
        if tag is None and (root / "latest").is_file():
            name = (root / "latest").read_text().strip()
        if name and not any((root / name).glob(f"*{_MODEL}")):
            name = None
        ranks = Ranks.of(self.optimizer, "cannot resume")
        found = mirror(ranks, root, name, last=_MODEL)
        loaded = super().load_checkpoint(load_dir, found.name if found else tag, *args, **kwargs)
        if found and tag is None and any(ranks.gather(name != found.name)):
            leads = ranks.leaders(root)[ranks.rank] == ranks.rank
            if leads and name != found.name:
                write(root / "latest", found.name.encode())
        return loaded

    def save_16bit_model(self, *args: Any, **kwargs: Any) -> Any:
        self.optimizer.synchronize()
        return super().save_16bit_model(*args, **kwargs)

    def _broadcast_model(self) -> None:
        """``_configure_optimizer`` does it, for only the parameters that differ."""

    def _get_gradients_for_reduction(self) -> tuple[list[Any], dict[str, Any]]:
        """The engine averages only what the optimizer does not. There are no experts."""
        held, grads = parameters_of(self.optimizer), []
        for p in self.module.parameters():
            if p.requires_grad and p not in held and p.numel():
                if p.grad is None:  # another rank may have one
                    p.grad = torch.zeros_like(p)
                grads.append(SparseTensor(p.grad) if p.grad.is_sparse else p.grad.detach())
        return grads, {}

    def _load_checkpoint(
        self, load_dir: Any, tag: object, *, load_optimizer_states: bool, **options: Any
    ) -> tuple[Any, Any]:
        resuming = load_optimizer_states and not options["load_module_only"]
        if not resuming:  # or the next exchange would take the new weights for training
            self.optimizer.synchronize()
        path, client = super()._load_checkpoint(
            load_dir, tag, load_optimizer_states=False, **options
        )
        if path is None:
            return path, client
        scalers = client.pop(_SCALERS, None)
        if resuming:
            self._resume(Path(load_dir, str(tag)), client["optimizer"], scalers)
        return path, client

    def _resume(self, folder: Path, shared: Any, scalers: list[Any] | None) -> None:
        """``shared`` is rank 0's state, and all that DeepSpeed's own engine saves."""
        if shared is None:
            raise ValueError(
                f"{folder} was saved under ZeRO, whose partitions do not load. Pass "
                "load_optimizer_states=False to go on with a fresh optimizer."
            )
        if scalers is None:
            self.optimizer.load_state_dict(shared)
            return
        if (own := rank_files.restore(self.optimizer, folder, shared)) is None:
            warn(
                f"{folder} lacks the files that each rank saved with it, so every rank resumes "
                "from rank 0's optimizer state, which is not exact."
            )
            own = shared
        self.optimizer.load_state_dict(own)
        saved = scalers[self.global_rank if len(scalers) == self.world_size else 0]
        if saved and (scaler := self.torch_autocast_z0_gradscaler):
            scaler.load_state_dict(saved)
            vars(self.optimizer)["cur_scale"] = scaler.get_scale()

    def _build(self, parameters: list[Any]) -> DataParallelOptimizer:
        """Only once the engine has given the model its device and its type."""
        described, notes, self._scheduler = self._plan.optimizer, [], None
        if unused := ", ".join(self._plan.unused):
            notes.append(f"The optimizer averages and unscales by itself, and ignores {unused}.")
        if isinstance(described, DataParallelOptimizer):
            optimizer = described
        else:
            options = described["optimizer"].get("params") or {}
            overrides: dict[str, Any] = {}
            # It was DeepSpeed's default, and so is in configs for any device.
            nccl = str(options.get("comm_backend_name")).lower() == "nccl"
            if nccl and self.device.type != "cuda":
                overrides["comm_backend_name"] = "auto"
                notes.append(f"comm_backend_name is 'nccl', but {self.dist_backend} is used here.")
            filled = [p for p in parameters if not (isinstance(p, dict) and p["params"] == [])]
            optimizer, self._scheduler = from_config(filled, described, **overrides)
        if optimizer.group.world_size != self.dp_world_size:
            raise ValueError(
                f"the engine has {self.dp_world_size} ranks, but the optimizer has "
                f"{optimizer.group.world_size}. Build it after "
                "deepspeed.init_distributed(), with no process_group."
            )
        if getattr(optimizer.options, "overlap", False) and (waits := self._plan.synchronizing()):
            notes.append(
                f"Under {' and '.join(waits)}, DeepSpeed waits for the whole device, so overlap "
                "cannot hide the exchange. Turn that off, or else overlap."
            )
        if notes:
            warn(" ".join(notes))
        return optimizer

    def _configure_optimizer(self, _: object, parameters: list[Any]) -> None:
        """No wrapper for 16 bits: the optimizer keeps masters, and ranks agree on overflows."""
        self.optimizer = self.basic_optimizer = self._build(parameters)
        with self.optimizer.working():
            self.optimizer.placement.equalize(list(self.module.parameters()))
        self._do_optimizer_sanity_check(self.optimizer)
        require_names(self, "torch_autocast_z0_gradscaler")
        scaler = None
        if self.fp16_enabled():
            scaler = GradScaler(
                self.device.type,
                init_scale=float(self.loss_scale() or self.initial_dynamic_scale()),
                growth_interval=self.dynamic_loss_scale_args()["scale_window"],
            )
        elif self.torch_autocast_z0_gradscaler:
            scaler = GradScaler(self.device.type)
        self.torch_autocast_z0_gradscaler = scaler
        # The engine and many scripts read these of DeepSpeed's wrappers.
        vars(self.optimizer).update(overflow=False, cur_scale=scaler.get_scale() if scaler else 1.0)

    def _scheduler_from_config(self, optimizer: DataParallelOptimizer) -> Any:
        return self._scheduler or super()._scheduler_from_config(optimizer)

    def _take_model_step(self, *args: Any) -> None:
        optimizer, before = self.optimizer, self.optimizer.stats()["step"]

        def note_overflow(*_: object) -> None:
            # A rank that skips a local step alone still counts it, so schedules stay the same.
            vars(optimizer)["overflow"] = optimizer.stats()["step"] == before

        with optimizer.register_step_post_hook(note_overflow):
            super()._take_model_step(*args)
        if scaler := self.torch_autocast_z0_gradscaler:
            if self.fp16_enabled() and self.loss_scale():
                scaler.update(float(self.loss_scale()))
            vars(optimizer)["cur_scale"] = scaler.get_scale()
        if self.monitor.enabled and self.global_rank == 0:
            stats, keys = optimizer.stats(), ("bytes_sent", "bits_per_parameter")
            events = [(f"Train/Samples/{key}", stats[key], self.global_samples) for key in keys]
            self.monitor.write_events(events)
