"""``load_checkpoint``."""

import copy
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compressed_optim.checkpoints import contents, folder, models, resizing
from compressed_optim.checkpoints.contents import Contents, Stateful
from compressed_optim.checkpoints.folder import Manifest
from compressed_optim.checkpoints.ranks import Optimizer, Ranks
from compressed_optim.checkpoints.state import BOXES


def load_checkpoint(
    path: str | os.PathLike[str],
    *,
    model: nn.Module,
    optimizer: Optimizer,
    scheduler: Stateful | None = None,
    scaler: Stateful | None = None,
) -> Any:
    """Go on from what ``save_checkpoint`` wrote. Every rank of the optimizer must call it.

    On the same ranks, the run goes on bit for bit. On others, a warning says what was rebuilt. A
    checkpoint that is damaged or does not fit raises on every rank, and changes nothing.

    Returns:
        The ``extra`` that this rank saved; on another number of ranks, rank 0's.

    Raises:
        FileNotFoundError: If there is no checkpoint at ``path``, and for no other reason.
    """
    ranks = Ranks(optimizer, f"cannot load the checkpoint at {path}")
    with ranks.together():
        root = Path(path).expanduser().absolute()
        manifest = folder.read_manifest(root)
    found = ranks.gather(manifest and manifest["generation"])
    if not any(found):
        raise FileNotFoundError(f"there is no checkpoint at {path}")
    with ranks.together():
        if manifest is None or manifest["generation"] != found[0] is not None:
            raise OSError(f"the ranks do not all find the same one there. {folder.NOT_SHARED}")

    rule = optimizer.rule
    places = ranks.gather(rule.placement.fresh().shard)
    with ranks.together():
        parts = contents.companions(scheduler, scaler)
        read = partial(_read, root, manifest, folder.read(root, manifest, folder.SHARED))
        saved = read(ranks.rank if len(manifest["places"]) == ranks.world_size else 0)
        _require_fit(saved, model, optimizer, parts)
        sharded = resizing.involves_shards(saved, model, rule)
        own_shards = sharded and resizing.same_shards(saved, model, rule)
    own_shards = sharded and all(ranks.gather(own_shards))
    with ranks.together():
        if sharded and not own_shards:
            saved |= resizing.reshard(read, manifest["places"], saved, model, rule)
        elif not (sharded or resizing.same_ranks(manifest["places"], places, rule)):
            everyone = map(read, range(len(manifest["places"])))
            saved |= resizing.pool(everyone, saved, model, rule)
        optimizer.check_state_dict(saved["optimizer"])  # while no rank has changed anything
    with ExitStack() as undo:
        with ranks.together():
            _load_small_parts(saved, model, optimizer, parts, undo)
        undo.pop_all()
    with ranks.together():
        models.load(model, saved["model"])
        optimizer.load_state_dict(saved["optimizer"])  # last: it holds the learning rates
    return saved["extra"]


def _read(root: Path, manifest: Manifest, shared: dict[str, Any], rank: int) -> Contents:
    return contents.put_back(folder.read(root, manifest, folder.rank_file(rank)), shared)


def _require_fit(
    saved: Contents,
    model: nn.Module,
    optimizer: Optimizer,
    parts: dict[str, Stateful | None],
) -> None:
    for name, part in parts.items():
        if part is None and saved[name]:
            raise ValueError(f"it was saved with a {name} ({saved[name][0]}). Pass {name}= too.")
        if part is not None and not saved[name]:
            raise ValueError(f"it was saved with no {name}. Load it without {name}=.")
    if saved["scheduler"] and saved["scheduler"][0] != (kind := type(parts["scheduler"]).__name__):
        raise ValueError(f"its scheduler is a {saved['scheduler'][0]}, but this one is a {kind}")
    models.require_fit(model, saved["model"], saved.get(BOXES, {}))
    parameters = optimizer.rule.placement.parameters
    names = models.names_of(parameters, model)
    for label, ours, theirs in zip(parameters.labels, names, saved["names"], strict=False):
        if ours != theirs:
            raise ValueError(
                f"the optimizer's {label} is {ours}, but was {theirs}. List the parameters in the "
                "same groups and order."
            )


def _load_small_parts(
    saved: Contents,
    model: nn.Module,
    optimizer: Optimizer,
    parts: dict[str, Stateful | None],
    undo: ExitStack,
) -> None:
    """Other people's code loads these, so trying is the only way to know whether they fit."""
    for group in optimizer.param_groups:  # a scheduler may set the learning rates as it loads
        undo.callback(group.update, dict(group))
        if isinstance(group["lr"], torch.Tensor):
            undo.callback(group["lr"].copy_, group["lr"].clone())
    for name, part in parts.items():
        if part is not None:
            undo.callback(part.load_state_dict, copy.deepcopy(part.state_dict()))
            part.load_state_dict(saved[name][1])
    weights = models.weights_of(model)
    others = {name: value for name, value in models.state_of(model).items() if name not in weights}
    undo.callback(partial(models.load, model, copy.deepcopy(others)))
    models.load(model, {name: saved["model"][name] for name in others})
