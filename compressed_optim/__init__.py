"""1-bit optimizers for data-parallel PyTorch training on slow networks."""

from compressed_optim import schedules
from compressed_optim.comm.all_reduce import CompressedAllReduce
from compressed_optim.config.building import from_config
from compressed_optim.optim.adam import AdamW, OneBitAdam

__all__ = ["AdamW", "CompressedAllReduce", "OneBitAdam", "from_config", "schedules"]
