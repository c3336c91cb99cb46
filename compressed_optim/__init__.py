"""1-bit optimizers for data-parallel PyTorch training on slow networks."""

from compressed_optim import schedules
from compressed_optim.comm.all_reduce import CompressedAllReduce
from compressed_optim.config.building import from_config
from compressed_optim.optim.adam import Adam, AdamScale, AdamW
from compressed_optim.optim.compressed import OneBitAdam, OneBitLamb, ZeroOneAdam

__all__ = [
    "Adam",
    "AdamScale",
    "AdamW",
    "CompressedAllReduce",
    "OneBitAdam",
    "OneBitLamb",
    "ZeroOneAdam",
    "from_config",
    "schedules",
]
