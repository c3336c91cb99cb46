"""Checks that a compressed all-reduce works on these ranks."""

import hashlib

import torch

from compressed_optim.comm.all_reduce import CompressedAllReduce
from compressed_optim.comm.group import Group
from compressed_optim.kernels.wire import BLOCK

CALLS = 16
ROUNDING = 1e-3  # one wrong sign would be worth about 1
# Error feedback leaves about 0.1 after these calls, signs alone 0.6, and sending nothing 1.
LARGEST_ERROR = 0.35


def check_all_reduce(group: Group) -> list[str]:
    """What is wrong, the same on every rank."""
    numel = BLOCK * (group.world_size + 8) + 37  # a chunk for every rank, and a short block
    all_reduce = CompressedAllReduce(numel, process_group=group, device=group.device)
    shared, own = (
        torch.randn(numel, generator=torch.Generator().manual_seed(seed)).to(group.device)
        for seed in (0, 1 + group.rank)
    )
    values = shared + own
    outputs = torch.stack([all_reduce(values) for _ in range(CALLS)])
    means = torch.stack([values, all_reduce.residual]) / group.world_size
    group.all_reduce(means).wait()
    exact, residual = means

    missing = CALLS * exact - outputs.sum(dim=0)
    report = {
        "digest": hashlib.sha256(outputs.cpu().numpy().tobytes()).hexdigest(),
        "conserved": bool((missing - residual).abs().max() <= ROUNDING),
        "close": bool(missing.norm() <= LARGEST_ERROR * CALLS * exact.norm()),
    }
    reports = group.gather(report)
    faults = {
        "the result differs from rank 0's": [r["digest"] != reports[0]["digest"] for r in reports],
        "results and residuals do not add up to the inputs": [not r["conserved"] for r in reports],
        "the results do not approach the exact mean": [not r["close"] for r in reports],
    }
    return [
        f"{fault} on rank(s) {', '.join(str(rank) for rank, bad in enumerate(found) if bad)}"
        for fault, found in faults.items()
        if any(found)
    ]
