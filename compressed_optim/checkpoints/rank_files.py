"""Each rank's optimizer state, in a file of its own within a framework's checkpoint.

Frameworks save rank 0's and hand it to all, but residuals and variances differ by rank.
"""

import re
from pathlib import Path
from typing import Any

from torch.amp.grad_scaler import GradScaler

from compressed_optim.checkpoints import resizing, state
from compressed_optim.checkpoints.ranks import Optimizer, Ranks
from compressed_optim.checkpoints.reshard import Mean, Pool
from compressed_optim.checkpoints.state import Saved
from compressed_optim.checkpoints.store import Store, write

SCALER = "scaler"  # the key of its state, which local steps let differ by rank
_WEIGHTS = "weights"


def save(optimizer: Optimizer, folder: Path) -> None:
    """Every rank must call it, and ``synchronize()`` before the framework saves any weights."""
    ranks, files = Ranks(optimizer, f"cannot save the optimizer's state in {folder}"), Store(folder)
    try:
        with ranks.together():  # no rank replaces its file unless all have written theirs
            files.put(_name(ranks.rank), _own(optimizer))
        with ranks.together():
            files.commit()
    finally:
        files.discard()


def save_own(optimizer: Optimizer, folder: Path, scaler: GradScaler | None) -> None:
    """As ``save``, but it waits for no other rank."""
    saved = _own(optimizer) | {SCALER: scaler and scaler.state_dict()}
    write(folder / _name(optimizer.group.rank), saved)


def saved_ranks(optimizer: Optimizer, folder: Path) -> set[int]:
    """Those whose files any rank finds there. Every rank must call it."""
    found = (re.fullmatch(_name(r"(\d+)"), file.name) for file in folder.glob(_name("*")))
    return set().union(*optimizer.group.gather([int(name[1]) for name in found if name]))


def restore(optimizer: Optimizer, folder: Path, first: Saved) -> Saved | None:
    """The state for this rank to load in place of rank 0's, ``first``. Every rank must call it.

    It is None if there are no files, or only those of an earlier save into the same folder. Weights
    from between two exchanges are put back at once, so the framework must have loaded rank 0's.
    """
    own = read(optimizer, folder) if state.header_in(first) else None
    if own is None or _place(own)[0] != _place(first)[0]:
        return None
    local = optimizer.rule.placement.parameters.local
    for tensor, weight in zip(local, own.get(_WEIGHTS, ()), strict=False):
        tensor.detach().copy_(weight)
    return own


def read(optimizer: Optimizer, folder: Path) -> Saved | None:
    """The state for this rank to load, or None if no rank finds any. Every rank must call it.

    On the ranks that saved, each needs to see only its own file. On others, all files are pooled.
    """
    ranks = Ranks(optimizer, f"cannot load the optimizer's state from {folder}")
    rule = optimizer.rule
    with ranks.together():
        own = _read(folder, ranks.rank) if (folder / _name(ranks.rank)).exists() else None
        place = own and _place(own)
    found = ranks.gather(place)
    if not any(found):
        return None
    now = ranks.gather(rule.placement.fresh().shard)
    alike = all(found) and {(p[0], p[1]) for p in found} == {(found[0][0], ranks.world_size)}
    if alike and resizing.same_ranks([p[2:] for p in found], now, rule):
        return own
    with ranks.together():
        header, pool, weights = state.read_header(_read(folder, 0)), Pool(rule), Mean()
        step, world_size = header["step"], header["world_size"]
        for rank in range(world_size):
            if _place(saved := _read(folder, rank))[:2] != [step, world_size]:
                raise ValueError(f"{_name(rank)} is from another save than rank 0's")
            pool.add(state.parse(saved, rule))
            for number, weight in enumerate(saved.get(_WEIGHTS, ())):
                weights.add(number, weight)
    pooled = state.as_state_dict(pool.result(resizing.warning(header, rule)), rule)
    return pooled | {_WEIGHTS: list(weights.values.values())}


def _own(optimizer: Optimizer) -> Saved:
    saved = optimizer.rank_state()
    if optimizer.rule.progress.local_steps:  # the framework keeps only rank 0's
        saved[_WEIGHTS] = [tensor.detach() for tensor in optimizer.rule.placement.parameters.local]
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


def _place(saved: Saved) -> list[int]:
    header = state.read_header(saved)
    return [header[key] for key in ("step", "world_size", "local_rank", "ranks_per_host")]
