"""1-bit optimizers for data-parallel PyTorch training on slow networks."""

from compressed_optim import integrations, schedules
from compressed_optim.checkpoints.loading import load_checkpoint
from compressed_optim.checkpoints.saving import save_checkpoint
from compressed_optim.comm.all_reduce import CompressedAllReduce
from compressed_optim.config.building import from_config
from compressed_optim.optimizers.adam import Adam, AdamScale, AdamW
from compressed_optim.optimizers.compressed import OneBitAdam, OneBitLamb, ZeroOneAdam
from compressed_optim.optimizers.diloco import OneBitDiLoCo
from compressed_optim.optimizers.muon import Muon
from compressed_optim.optimizers.scaler import GradScaler

__all__ = [
    "Adam",
    "AdamScale",
    "AdamW",
    "CompressedAllReduce",
    "GradScaler",
    "Muon",
    "OneBitAdam",
    "OneBitDiLoCo",
    "OneBitLamb",
    "ZeroOneAdam",
    "from_config",
    "integrations",
    "load_checkpoint",
    "save_checkpoint",
    "schedules",
]
