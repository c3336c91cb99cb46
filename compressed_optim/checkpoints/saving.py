"""``save_checkpoint``."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from compressed_optim.checkpoints import contents, folder, models
from compressed_optim.checkpoints.contents import Contents, Stateful
from compressed_optim.checkpoints.ranks import Optimizer, Ranks
from compressed_optim.checkpoints.state import BOXES
from compressed_optim.checkpoints.store import Store
from compressed_optim.warnings import warn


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
    raise. Saving does not change the run, so it needs no ``synchronize()`` first.

    Args:
        path: A folder, on a file system that all ranks share. It is made if need be.
        model: It must hold all the optimizer's parameters, and may be compiled, wrapped in DDP or
            sharded by FSDP.
        extra: This rank's own, such as its place in the data or its random state. It must load
            with ``weights_only=True``.
    """
    ranks = Ranks(optimizer, f"cannot save a checkpoint at {path}")
    placement, step = optimizer.rule.placement, optimizer.rule.progress.step
    with ranks.together():
        root = Path(path).expanduser().absolute()
        own: Contents = {"optimizer": optimizer.rank_state(), "extra": extra}
        # In this order: FSDP may leave whole weights in modules until it is asked for their state.
        own["model"] = models.state_of(model)
        own["names"] = models.names_of(placement.parameters, model)
        if boxes := models.boxes_of(model):
            own[BOXES] = boxes
        for name, part in contents.companions(scheduler, scaler).items():
            own[name] = None if part is None else (type(part).__name__, part.state_dict())
        contents.require_loadable(own)
        prints = contents.fingerprints(own)
    first = ranks.gather(prints if ranks.rank == 0 else None)[0]
    shared = contents.take_out(
        own, {place for place in prints if prints[place] == first.get(place)}
    )
    places = ranks.gather([step, *placement.shard])
    with ranks.together():
        if step != places[0][0]:
            raise ValueError(f"this rank is at step {step}, rank 0 at {places[0][0]}")
    with ranks.together():
        new = folder.new_generation(root) if ranks.rank == 0 else None
    generation = root / ranks.gather(new)[0]

    files = {folder.SHARED: shared} if ranks.rank == 0 else {}
    entries = _write(ranks, generation, files | {folder.rank_file(ranks.rank): own})
    facts = {"step": step, "places": [place[1:] for place in places], "files": entries}
    facts |= {"format_version": folder.SHARDED_VERSION} if boxes else {}
    with ranks.together():
        if ranks.rank == 0:
            folder.commit(generation, facts)
            _remove_all_but(generation)


def _write(ranks: Ranks, generation: Path, files: dict[str, Any]) -> dict[str, Any]:
    """Returns the entries of all ranks' files."""
    try:
        with ranks.together():
            if not generation.is_dir():
                raise OSError(f"this rank cannot see the folder of rank 0. {folder.NOT_SHARED}")
            store = Store(generation)
            own = {name: store.put(name, part) for name, part in files.items()}
            store.commit()
    except OSError:  # a full disk needs the room back
        with ranks.together(), suppress(OSError):
            if ranks.rank == 0:
                folder.remove(generation)
        raise
    return {name: entry for entries in ranks.gather(own) for name, entry in entries.items()}


def _remove_all_but(generation: Path) -> None:
    for old in folder.generations(generation.parent):
        try:
            if old != generation:
                folder.remove(old)
        except OSError as error:
            warn(f"The checkpoint is saved, but an old one's files are still there: {error}")
