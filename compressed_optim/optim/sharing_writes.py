"""Gives all replicas what a script has written on only some, or during local steps."""

import zlib
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from compressed_optim.comm.fusing import broadcast
from compressed_optim.comm.transport import Transport, gather_by_replica, gather_json
from compressed_optim.optim import modules
from compressed_optim.optim.writes import HABIT, NOT_LOADED

if TYPE_CHECKING:
    from compressed_optim.optim.run import Run

# In sums of learning rates, local steps part replicas by less: as a root mean square, at most.
_WIDEST_SPREAD = 4, 100


def share(run: "Run", host: Transport | None = None) -> None:
    """Every rank must call it, or in a local step every rank of a ``host``."""
    progress, everyone, replicas = run.progress, host or run.watched, host or run.replicas
    gather = partial(gather_by_replica, everyone, replicas.world_size, device=run.device)
    reports = [[dict(shard) for shard in replica] for replica in gather([*progress.writes.items()])]
    written = sorted({number for replica in reports for shard in replica for number in shard})
    writes = {n: [[shard.get(n) for shard in replica] for replica in reports] for n in written}
    writes = {n: each for n, each in writes.items() if each.count(each[0]) < len(each)}
    sums = gather([_checksum(run.writes.copies(run, number)) for number in writes])
    for place, (number, each) in enumerate(writes.items()):
        kinds = [{write[1] for write in replica if write} for replica in each]
        writers = [r for r, own in enumerate(kinds) if own - {NOT_LOADED}] or [*range(len(each))]
        values = [tuple(shard[place] for shard in replica) for replica in sums]
        if len(set(values)) > 1:
            agreed = len({values[r] for r in writers}) == 1
            _reconcile(
                run, number, writers, everyone, replicas, agreed=agreed, habit=kinds[0] == {HABIT}
            )
        progress.writes[number] = next(
            w for r in (*writers, *range(len(each))) for w in each[r] if w
        )
        if host is None and 0 <= number < len(progress.window_lr):
            _restart_window(run, number)


def _reconcile(
    run: "Run",
    number: int,
    writers: list[int],
    everyone: Transport,
    replicas: Transport,
    *,
    agreed: bool,
    habit: bool,
) -> None:
    copies = run.writes.copies(run, number)
    trained = number >= 0 and run.parameters.tensors[number].requires_grad
    label = run.parameters.labels[number] if number >= 0 else "a parameter that is not trained"
    problem = f"Before step {run.progress.step + 1}, the script wrote to {label} on ranks {writers}"
    if not agreed:
        if not trained:
            return
        if run.parameters.tensors[number] in modules.renormalized():
            run.writes.exempt.add(number)
            return
        unparted = run.writes.starting and not run.progress.widest_window
        if not unparted and _average(run, number, writers, everyone, replicas):
            if habit and not run.progress.widest_window:  # it only rounds differently on each rank
                run.writes.exempt.add(number)
            return
        problem += ", with different values"
        if not run.writes.starting:  # where rank 0's weights win, as when DDP starts
            raise RuntimeError(
                f"{problem}, so replicas would stay apart. Write the same values on every rank "
                "(seed any random ones alike), or write them on one rank only."
            )
    if not agreed or len(writers) < replicas.world_size:
        if run.options["on_drift"] == "raise":
            raise RuntimeError(f"{problem}. on_drift='repair' would give all ranks the first's.")
        run.notify_once("written", f"{problem}. All ranks now have rank {writers[0]}'s values.")
        broadcast(copies, replicas, source=writers[0])


def _average(
    run: "Run", number: int, writers: list[int], everyone: Transport, replicas: Transport
) -> bool:
    """Take the writers' exact mean, if local steps or rounding can explain how they differ."""
    copies = run.parameters.copies(number)
    tensor, precise = copies[0].detach(), copies[-1].detach()
    wrote = replicas.rank in writers
    mean = (precise if wrote else torch.zeros_like(precise)).clone(
        memory_format=torch.contiguous_format
    )
    if mean.numel():
        replicas.all_reduce(mean).wait()
    mean /= len(writers)
    rounding = 4 * torch.finfo(tensor.dtype).eps * (mean.abs() + mean.square().mean().sqrt())
    gaps = (precise - mean).abs_().sub_(rounding).clamp_(min=0)
    usual, most = (limit * run.progress.widest_window for limit in _WIDEST_SPREAD)
    wide = wrote and bool(gaps.square().mean().sqrt() > usual or (gaps > most).any())
    if any(gather_json(everyone, wide, run.device)):
        return False
    precise.copy_(mean)
    tensor.copy_(mean)
    return True


def _restart_window(run: "Run", number: int) -> None:
    """Replicas agree on this tensor now, so the next exchange concerns only what follows."""
    progress, state = run.progress, run.state.get(run.parameters.tensors[number], {})
    for key in ("anchor", "travel"):
        state.pop(key, None)
    progress.window_lr[number] = 0.0
    if progress.window_decay:
        progress.window_decay[number] = 1.0


def _checksum(tensors: list[Tensor]) -> int:
    flat = (t.detach().cpu().contiguous().view(-1) for t in tensors if t.numel())
    return sum(zlib.crc32(values.view(torch.uint8).numpy().data) for values in flat)
