"""Each rank's optimizer state, in a file of its own within a framework's checkpoint.

Frameworks save rank 0's and hand it to all, but residuals and variances differ by rank.
"""

import re
from pathlib import Path
from typing import NamedTuple

from torch.amp.grad_scaler import GradScaler

from compressed_optim.checkpoints import resizing, state
from compressed_optim.checkpoints.holdings import Holdings
from compressed_optim.checkpoints.ranks import Optimizer, Ranks, require_one_run
from compressed_optim.checkpoints.reshard import Mean, Pool
from compressed_optim.checkpoints.state import Saved
from compressed_optim.checkpoints.store import Store, write
from compressed_optim.rules.base import Rule

SCALER = "scaler"  # the key of its state, which local steps let differ by rank
_WEIGHTS, _RUN = "weights", "run"


class Place(NamedTuple):
    """Of one file's state."""

    run: str | None
    step: int
    world_size: int
    shard: int
    shards: int


def save(optimizer: Optimizer, folder: Path) -> None:
    """Every rank must call it, and ``synchronize()`` before the framework saves any weights."""
    ranks = Ranks.of(optimizer, f"cannot save the optimizer's state in {folder}")
    files = Store(folder)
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


def number(file: Path) -> int | None:
    """The rank whose file it is, if it is any's."""
    named = re.fullmatch(_name(r"(\d+)"), file.name)
    return int(named[1]) if named else None


def place(file: Path) -> Place:
    saved = Store(file.parent).peek(file.name)
    header = state.read_header(saved)
    keys = "step", "world_size", "local_rank", "ranks_per_host"
    return Place(saved.get(_RUN), *(header[key] for key in keys))


def has_first_ranks(optimizer: Optimizer, folder: Path) -> bool:
    """Whether rank 0's file of the present step is there. It waits for no other rank."""
    now = optimizer.run_id, optimizer.rule.progress.step
    return (folder / _name(0)).exists() and place(folder / _name(0))[:2] == now


def runs(folder: Path) -> set[str | None]:
    """That of the first rank's file there, if there is any. Earlier releases' name none."""
    return {place(folder / _name(rank)).run for rank in sorted(_numbers(folder))[:1]}


def saved_ranks(optimizer: Optimizer, folder: Path) -> set[int]:
    """Those whose files any rank finds there. Every rank must call it."""
    return set().union(*optimizer.group.gather(_numbers(folder)))


def restore(optimizer: Optimizer, folder: Path, first: Saved) -> Saved | None:
    """The state for this rank to load in place of rank 0's, ``first``. Every rank must call it.

    It is None if there are no files, or only those of an earlier save into the same folder. Weights
    from between two exchanges are put back at once, so the framework must have loaded rank 0's.
    """
    step = state.read_header(first)["step"] if state.header_in(first) else None
    if step is None or (own := read(optimizer, folder, step)) is None:
        return None
    local = optimizer.rule.placement.parameters.local
    for tensor, weight in zip(local, own.get(_WEIGHTS, ()), strict=False):
        tensor.detach().copy_(weight)
    return own


def read(optimizer: Optimizer, folder: Path, step: int) -> Saved | None:
    """The state for this rank to load, or None if no rank finds any. Every rank must call it.

    On the ranks that saved, each takes its own file. On others, or if some files are lost, each
    pools those that its host has. A host fetches what it lacks.
    """
    ranks = Ranks.of(optimizer, f"cannot load the optimizer's state from {folder}")
    rule, now = optimizer.rule, ranks.gather(optimizer.rule.placement.fresh().shard)

    def is_exact(places: dict[int, Place]) -> bool:
        shards = [list(places[rank][3:]) for rank in sorted(places)]
        whole = {each.world_size for each in places.values()} == {len(places)}
        return whole and resizing.same_ranks(shards, now, rule)

    for numbers in [ranks.rank], _numbers(folder):  # most often a rank's own file will do
        held, places = _survey(ranks, folder, numbers, step)
        if exact := is_exact(places):
            break
    if not places:
        return None
    files, shards = {r: [_name(r)] for r in places}, {r: each[3:] for r, each in places.items()}
    holdings = Holdings(ranks, folder, files, shards, held)
    if not holdings.has_a_replica():
        lacking = min({*range(len(places) + 1)} - places.keys())
        with ranks.together():
            raise OSError(
                f"{_name(lacking)} is missing, and no other host has that shard. Copy it from the "
                f"host of rank {lacking}, or resume from another checkpoint."
            )
    (holdings.fetch_own if exact else holdings.fetch_a_replica)()
    with ranks.together():
        own = _read(holdings, ranks.rank) if exact else _pooled(holdings, rule)
    optimizer.run_id = places[min(places)].run or optimizer.run_id
    return own


def _survey(
    ranks: Ranks, folder: Path, numbers: list[int], step: int
) -> tuple[list[int], dict[int, Place]]:
    """Of the files of this step: those among ``numbers`` here, and the places of any rank's."""
    with ranks.together():
        files = {rank: folder / _name(rank) for rank in numbers}
        here = {rank: place(file) for rank, file in files.items() if file.exists()}
        here = {rank: each for rank, each in here.items() if each.step == step}
    found = [{rank: Place(*each) for rank, each in own} for own in ranks.gather([*here.items()])]
    with ranks.together():
        require_one_run([own[min(own)][:2] if own else None for own in found])
    places = {rank: each for own in found[::-1] for rank, each in own.items()}
    places = {rank: each for rank, each in places.items() if each[:3] == places[min(places)][:3]}
    return [rank for rank, each in here.items() if each == places.get(rank)], places


def _pooled(holdings: Holdings, rule: Rule) -> Saved:
    pool, weights, held = Pool(rule), Mean(), holdings.here
    for rank in held:
        pool.add(snapshot := state.parse(saved := _read(holdings, rank), rule))
        for number, weight in enumerate(saved.get(_WEIGHTS, ())):
            weights.add(number, weight)
    pooled = pool.result(resizing.warning(snapshot.header, rule, held))
    return state.as_state_dict(pooled, rule) | {_WEIGHTS: list(weights.values.values())}


def _own(optimizer: Optimizer) -> Saved:
    saved = optimizer.rank_state() | {_RUN: optimizer.run_id}
    if optimizer.rule.progress.local_steps:  # the framework keeps only rank 0's
        saved[_WEIGHTS] = [tensor.detach() for tensor in optimizer.rule.placement.parameters.local]
    return saved


def _name(rank: int | str) -> str:
    return f"compressed_optim_rank{rank}.pt"


def _numbers(folder: Path) -> list[int]:
    return [rank for rank in map(number, folder.glob(_name("*"))) if rank is not None]


def _read(holdings: Holdings, rank: int) -> Saved:
    return dict(holdings.store(_name(rank)).get(_name(rank)))
