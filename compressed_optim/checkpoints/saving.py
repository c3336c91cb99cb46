"""``save_checkpoint``."""

import os
import secrets
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from torch import nn

from compressed_optim.checkpoints import contents, folder
from compressed_optim.checkpoints.contents import Contents, Stateful
from compressed_optim.checkpoints.holdings import is_a_replica
from compressed_optim.checkpoints.ranks import Optimizer, Ranks
from compressed_optim.checkpoints.state import BOXES
from compressed_optim.checkpoints.store import Store


def save_checkpoint(
    path: str | os.PathLike[str],
    *,
    model: nn.Module,
    optimizer: Optimizer,
    scheduler: Stateful | None = None,
    scaler: Stateful | None = None,
    extra: Any = None,
) -> None:
    """Save every rank's state, atomically. Every rank of the optimizer must call it.

    The checkpoint that was at ``path`` stays whole until the new one is. If any rank fails, all
    raise. Saving does not change the run, so it needs no ``synchronize()`` first. With several
    optimizers on one model, give each its own path, and load one that takes local steps last.

    Args:
        path: A folder, which is made if need be. Hosts may share it, or each have their own.
        model: It must hold all the optimizer's parameters, and may be compiled, wrapped in DDP or
            sharded by FSDP.
        extra: This rank's own, such as its place in the data or its random state. It must load
            with ``weights_only=True``.
    """
    ranks = Ranks.of(optimizer, f"cannot save a checkpoint at {path}")
    with ranks.together():
        root = Path(path).expanduser().absolute()
        own = contents.taken(model, optimizer, scheduler, scaler, extra)
    with folder.taking_turns(root) if optimizer.rule.elastic else nullcontext():
        _save(ranks, root, own, optimizer)


def _save(ranks: Ranks, root: Path, own: Contents, optimizer: Optimizer) -> None:
    step = optimizer.rule.progress.step
    with ranks.together():
        prints, old = contents.fingerprints(own), folder.replaceable(root)
    if optimizer.rule.elastic and old and old.run == optimizer.run_id and old.step > step:
        return  # this replica has yet to catch up with one that shares its disk
    reports = ranks.gather([step, optimizer.rule.placement.shard, old, secrets.token_hex(8)])
    steps, places, olds, tokens = zip(*reports, strict=True)
    with ranks.together():
        if step != steps[0]:
            raise ValueError(f"this rank is at step {step}, rank 0 at {steps[0]}")
    generation, leaders = root / f"generation-{tokens[0]}", ranks.leaders(root)
    leader, like = leaders[ranks.rank], prints
    for other in sorted({first for rank, first in enumerate(leaders) if first != rank}):
        theirs = ranks.group.share(prints if ranks.rank == other else None, other)
        like = theirs if other == leader else like
    shared = contents.take_out(own, {key for key in prints if prints[key] == like.get(key)})
    files = {folder.shared_file(leader): shared} if ranks.rank == leader else {}
    entries, failure = _write(generation, files | {folder.rank_file(ranks.rank): own})

    # A host whose disk is full must not keep the others from saving.
    written = ranks.gather(entries)
    failed = {leaders[rank] for rank, each in enumerate(written) if not each}
    saved = [rank for rank, first in enumerate(leaders) if first not in failed]
    whole = is_a_replica(places[rank] for rank in saved)
    facts = folder.lineage(optimizer.run_id, step, olds) | {"places": places}
    facts["files"] = {name: entry for rank in saved for name, entry in written[rank].items()}
    with ranks.together():
        if ranks.rank == leader and whole and leader not in failed:
            folder.commit(root, folder.manifest(generation.name, facts, leaders, BOXES in own))
        elif ranks.rank == leader:
            with suppress(OSError):
                folder.remove(generation)
        if failure:
            raise OSError(f"{failure}. The other hosts have saved it.") if whole else failure


def _write(generation: Path, files: dict[str, Any]) -> tuple[dict[str, Any], Exception | None]:
    """Their entries, or else none and the reason."""
    try:
        store = Store(generation)
        entries = {name: store.put(name, part) for name, part in files.items()}
        store.commit()
    except Exception as error:
        return {}, error
    return entries, None
