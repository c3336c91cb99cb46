"""``load_checkpoint``."""

import copy
import os
from contextlib import ExitStack, nullcontext, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compressed_optim.checkpoints import contents, folder, models, resizing
from compressed_optim.checkpoints.contents import Contents, Stateful
from compressed_optim.checkpoints.folder import Manifest, Summary
from compressed_optim.checkpoints.holdings import Holdings
from compressed_optim.checkpoints.ranks import Optimizer, Ranks
from compressed_optim.checkpoints.state import BOXES
from compressed_optim.warnings import warn


def load_checkpoint(
    path: str | os.PathLike[str],
    *,
    model: nn.Module,
    optimizer: Optimizer,
    scheduler: Stateful | None = None,
    scaler: Stateful | None = None,
) -> Any:
    """Go on from what ``save_checkpoint`` wrote. Every rank of the optimizer must call it.

    The ranks take the newest checkpoint that any of their hosts has at ``path``, and a host that
    lacks it fetches it. On the same ranks, with all files, the run goes on bit for bit. Otherwise a
    warning says what was rebuilt. A checkpoint that is damaged or does not fit raises on every
    rank, and changes nothing.

    Parameters must have the saved names, shapes, types and order. Devices, wrappers and FSDP meshes
    may differ. State is converted on the CPU, and only a rank's own part goes to its device. On
    another mesh, the residuals restart, and an update that ``overlap`` had delayed is dropped.

    The newest checkpoint is the one with the highest step. So if you have saved a rollback, a host
    that still has a step that it took back is an error.

    Returns:
        The ``extra`` that this rank saved; on another number of ranks, or if that is lost, that of
        the first rank whose files are left.

    Raises:
        FileNotFoundError: If no host has a checkpoint at ``path``, and for no other reason.
    """
    ranks = Ranks.of(optimizer, f"cannot load the checkpoint at {path}")
    with ranks.together():
        root = Path(path).expanduser().absolute()
    with folder.taking_turns(root) if optimizer.rule.elastic else nullcontext():
        return _load(ranks, root, model, optimizer, contents.companions(scheduler, scaler))


def _load(
    ranks: Ranks,
    root: Path,
    model: nn.Module,
    optimizer: Optimizer,
    parts: dict[str, Stateful | None],
) -> Any:
    rule = optimizer.rule
    with ranks.together():
        own = folder.read_manifest(root)
    found = ranks.gather(own and Summary.of(own))
    if not any(found):
        raise FileNotFoundError(f"there is no checkpoint at {root}")
    manifest, holdings, outdated = _newest(ranks, root, own, found)
    count, places = len(manifest["places"]), ranks.gather(rule.placement.fresh().shard)
    exact = len(holdings.anywhere) == count and resizing.same_ranks(
        manifest["places"], places, rule
    )
    (holdings.fetch_own if exact else holdings.fetch_a_replica)()

    read = _reader(holdings, manifest)
    is_own = count == ranks.world_size and ranks.rank in holdings.here
    with ranks.together():
        saved = read(ranks.rank if is_own else holdings.here[0])
        _require_fit(saved, model, optimizer, parts)
        sharded = resizing.involves_shards(saved, model, rule)
        exact = is_own and resizing.same_shards(saved, model, rule) if sharded else exact
    if not all(ranks.gather(exact)):
        holdings.fetch_a_replica()
        first = _first_ranks(ranks, holdings.here[0], saved)
        saved |= {} if is_own else first
        with ranks.together():
            rebuild = resizing.reshard if sharded else resizing.pool
            saved |= rebuild(
                read, {r: manifest["places"][r] for r in holdings.here}, saved, model, rule
            )
    install(ranks, saved, model, optimizer, parts)
    optimizer.run_id = Summary.of(manifest).run
    if found.count(found[0]) < len(found):
        leads = ranks.leaders(root)[ranks.rank] == ranks.rank
        with ranks.together(), suppress(OSError):  # the next save commits in any case
            if leads and outdated and not holdings.elsewhere:
                folder.commit(root, manifest)
    return saved["extra"]


def install(
    ranks: Ranks,
    saved: Contents,
    model: nn.Module,
    optimizer: Optimizer,
    parts: dict[str, Stateful | None],
) -> None:
    """If it does not fit on some rank, nothing changes on any."""
    with ranks.together():
        optimizer.check_state_dict(saved["optimizer"])
    with ExitStack() as undo:
        with ranks.together():
            _load_small_parts(saved, model, optimizer, parts, undo)
        undo.pop_all()
    with ranks.together():
        models.load(model, saved["model"])
        optimizer.load_state_dict(saved["optimizer"])  # last: it holds the learning rates


def _newest(
    ranks: Ranks, root: Path, own: Manifest | None, found: list[Any]
) -> tuple[Manifest, Holdings, bool]:
    """Of those of which the hosts have a whole replica. Also whether this rank's is older."""
    with ranks.together():
        candidates = folder.newest_first(found)
    problem = ""
    for place, summary in enumerate(candidates):
        holders = [rank for rank, each in enumerate(found) if each and Summary(*each) == summary]
        manifest: Any = own
        if len(holders) < ranks.world_size:
            manifest = ranks.group.share(own, holders[0])
        files, generation = folder.files_by_rank(manifest), root / summary.generation
        there = {f.name: f.stat().st_size for f in generation.glob("*.pt")}
        there = {name: size for name, size in there.items() if name in manifest["files"]}
        whole = {name for name, size in there.items() if size == manifest["files"][name]["bytes"]}
        shards = dict(enumerate(manifest["places"]))
        holdings, sound = (
            Holdings(ranks, generation, files, shards, [r for r in files if {*files[r]} <= names])
            for names in ({*there}, whole)
        )
        if sound.anywhere == holdings.anywhere:  # or else reading names the file that is cut short
            holdings = sound
        if holdings.has_a_replica():
            if problem:
                warn(f"{problem} The run goes on from the checkpoint of step {summary.step}.")
            return manifest, holdings, not own or Summary.of(own) not in candidates[: place + 1]
        names = files[min(files.keys() - holdings.anywhere)]
        lacking = generation / next(name for name in names if name not in there)
        problem = problem or f"{lacking} is missing, and no other host has a whole replica."
    with ranks.together():
        raise ValueError(f"{problem} If the checkpoint was copied, copy all of it.")


def _reader(holdings: Holdings, manifest: Manifest) -> resizing.Read:
    def get(name: str) -> Any:
        return holdings.store(name).get(name, manifest["files"][name])

    def read(rank: int) -> Contents:
        common, own = files[rank]
        return contents.put_back(get(own), shared(common))

    files, shared = folder.files_by_rank(manifest), lru_cache(1)(get)
    return read


def _first_ranks(ranks: Ranks, first: int, saved: Contents) -> Contents:
    """The parts that a script needs alike, where hosts have read the files of different ranks."""
    firsts, small = ranks.gather(first), {k: saved[k] for k in ("scheduler", "scaler", "extra")}
    if len(set(firsts)) == 1:
        return small
    data = ranks.group.share_bytes(contents.as_bytes(small), firsts.index(min(firsts)))
    return dict(contents.from_bytes(data))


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
