"""Each rank's optimizer state, in a file of its own within a framework's checkpoint.

Frameworks save rank 0's and hand it to all, but residuals and variances differ by rank.
"""

from pathlib import Path
from typing import Any

import torch

from compressed_optim.checkpoints import resizing
from compressed_optim.checkpoints.ranks import Ranks
from compressed_optim.checkpoints.store import Store, write
from compressed_optim.optim import saved_format
from compressed_optim.optim.base import DataParallelOptimizer
from compressed_optim.optim.pooling import Mean, Pool

_WEIGHTS = "weights"


def save(optimizer: DataParallelOptimizer, folder: Path) -> None:
    """Every rank must call it, and ``synchronize()`` before the framework saves any weights."""
    ranks, files = Ranks(optimizer, f"cannot save the optimizer's state in {folder}"), Store(folder)
    try:
        with ranks.together():  # no rank replaces its file unless all have written theirs
            files.put(_name(ranks.rank), _own(optimizer))
        with ranks.together():
            files.commit()
    finally:
        files.discard()


def save_own(optimizer: DataParallelOptimizer, folder: Path, **more: Any) -> None:
    """As ``save``, but it waits for no other rank. ``more`` is stored beside the state."""
    write(folder / _name(optimizer._run.transport.rank), _own(optimizer) | more)


def others_saved(optimizer: DataParallelOptimizer, folder: Path) -> bool:
    """Whether any rank but the first has saved there. Every rank must call it."""
    files = set(folder.glob(_name("*"))) - {folder / _name(0)}
    return any(Ranks(optimizer, f"cannot look into {folder}").gather(bool(files)))


def read(optimizer: DataParallelOptimizer, folder: Path) -> dict[str, Any] | None:
    """The state for this rank to load, or None if no rank finds any. Every rank must call it.

    On the ranks that saved, each needs to see only its own file. On others, all files are pooled.
    """
    ranks = Ranks(optimizer, f"cannot load the optimizer's state from {folder}")
    run, share = optimizer._run, optimizer._run.new_share(sliced=True)
    with ranks.together():
        own = _read(folder, ranks.rank) if (folder / _name(ranks.rank)).exists() else None
        place = own and _place(own)
    found = ranks.gather(place)
    if not any(found):
        return None
    now = ranks.gather([share.local_rank, share.ranks_per_host])
    alike = all(found) and {(p[0], p[1]) for p in found} == {(found[0][0], ranks.world_size)}
    if alike and resizing.same_ranks([p[2:] for p in found], now, run):
        return own
    with ranks.together():
        step, world_size, *_ = _place(_read(folder, 0))
        pool, weights = Pool(run), Mean()
        for rank in range(world_size):
            if _place(saved := _read(folder, rank))[:2] != [step, world_size]:
                raise ValueError(f"{_name(rank)} is from another save than rank 0's")
            pool.add(saved)
            for number, weight in enumerate(saved.get(_WEIGHTS, ())):
                weights.add(number, weight)
    pooled = pool.result([resizing.notice(pool.header, run)])
    return pooled | {_WEIGHTS: list(weights.values.values())}


def all_saved(optimizer: DataParallelOptimizer, folder: Path, first: dict[str, Any]) -> bool:
    """Whether each rank of the run that saved ``first`` has its file there. All must call it."""
    ranks = range(saved_format.read_header(first)["world_size"])
    seen = [rank for rank in ranks if (folder / _name(rank)).exists()]
    everyone = Ranks(optimizer, f"cannot look into {folder}").gather(seen)
    return set().union(*everyone) == set(ranks)


@torch.no_grad()
def load_weights(optimizer: DataParallelOptimizer, own: dict[str, Any]) -> None:
    """Those from between two exchanges. Call it after the framework has loaded rank 0's."""
    for tensor, weight in zip(optimizer._run.parameters.local, own.get(_WEIGHTS, ()), strict=False):
        tensor.copy_(weight)


def _own(optimizer: DataParallelOptimizer) -> dict[str, Any]:
    saved = saved_format.own_form(optimizer.state_dict(), host_copy=False)
    if optimizer._run.progress.local_steps:  # the framework keeps only rank 0's
        saved[_WEIGHTS] = [tensor.detach() for tensor in optimizer._run.parameters.local]
    return saved


def _name(rank: int | str) -> str:
    return f"compressed_optim_rank{rank}.pt"


def _read(folder: Path, rank: int) -> Any:
    if not (folder / _name(rank)).exists():
        raise OSError(
            f"{_name(rank)} is missing. Copy it from the host of rank {rank}, or resume from "
            "another checkpoint."
        )
    return Store(folder).get(_name(rank))


def _place(saved: dict[str, Any]) -> list[int]:
    header = saved_format.read_header(saved)
    return [header[key] for key in ("step", "world_size", "local_rank", "ranks_per_host")]
