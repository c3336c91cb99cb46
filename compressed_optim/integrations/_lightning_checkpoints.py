"""Keeps each rank's optimizer state in a folder beside a Lightning checkpoint.

In the checkpoint itself it would all pass through rank 0, and every rank would load all of it.
The state of ``last.ckpt`` is in ``last.ckpt.ranks/<token>``. The checkpoint holds the token, which
is new for each save, so it is never paired with the state of another save.
"""

import hashlib
import shutil
import uuid
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch.distributed as dist

from compressed_optim.checkpoints import rank_files
from compressed_optim.checkpoints.mirroring import BESIDE, mirror
from compressed_optim.checkpoints.state import Saved, read_header
from compressed_optim.checkpoints.store import sync
from compressed_optim.integrations._frameworks import Method, all_ranks, wrap
from compressed_optim.optimizers.base import DataParallelOptimizer
from compressed_optim.params.parameters import Groups
from compressed_optim.warnings import warn

_KEY = "compressed_optim"
_TOKENS = "[0-9a-f]" * 32  # a pattern for glob
_REQUEUED = "hpc_ckpt_"  # begins the name of what Lightning saves when Slurm signals


def ours(trainer: Any) -> dict[int, DataParallelOptimizer]:
    """By their places among the trainer's optimizers."""
    return {n: o for n, o in enumerate(trainer.optimizers) if isinstance(o, DataParallelOptimizer)}


class Checkpoints:
    """A method that takes ``theirs`` wraps Lightning's method of the same name."""

    def __init__(self) -> None:
        self.training = self.failed = False
        self._run_token = ""  # the same on all ranks, and new for each fit
        self.entries: dict[str, Any] = {}  # for the checkpoint that is being saved
        self._leads = False  # this rank is the first on the disk of the last checkpoint
        self._written: set[Path] = set()  # on such a rank, the checkpoints that have a folder
        self.groups: dict[DataParallelOptimizer, Groups] = {}  # the lists that each was built with

    def take_over(self, trainer: Any) -> None:
        """For good, because scripts also save after ``fit``."""
        self.training = self.failed = False
        wrap(trainer, self.save_checkpoint, trainer=trainer)
        wrap(trainer._checkpoint_connector, self.resume_start, trainer=trainer)
        wrap(trainer.strategy, self.remove_checkpoint, trainer=trainer)
        wrap(trainer.strategy, self.load_optimizer_state_dict, trainer=trainer)
        wrap(trainer.fit_loop, self.on_run_end, trainer=trainer)

    def start_training(self, trainer: Any) -> None:
        self.training, self._run_token = True, trainer.strategy.broadcast(uuid.uuid4().hex)

    def synchronize(self, trainer: Any) -> None:
        """Only in training: afterwards Lightning moves the model off its device."""
        if self.training and not self.failed:
            for optimizer in ours(trainer).values():
                optimizer.synchronize()

    def tidy(self) -> None:
        """ModelCheckpoint can put a link in a checkpoint's place, and tells nobody."""
        for path in [path for path in self._written if path.is_symlink()]:
            self._discard(path)

    def on_run_end(self, theirs: Method, trainer: Any) -> None:
        """Before any callback's ``on_train_end``, which may read the weights or replace them."""
        self.synchronize(trainer)
        theirs()

    def save_checkpoint(
        self,
        theirs: Method,
        filepath: Any,
        weights_only: bool | None = None,
        *args: Any,
        trainer: Any,
        **kwargs: Any,
    ) -> None:
        # After an exception or a signal the other ranks may be anywhere, so none is waited for.
        together = not (self.failed or Path(filepath).name.startswith(_REQUEUED))
        connected = trainer.world_size == 1 or dist.is_initialized()  # or rank 0 goes on alone
        together &= connected
        self._leads, path = trainer.is_global_zero, _local(filepath)
        leader = 0
        if together:
            self.synchronize(trainer)
        if together and path:
            ranks = all_ranks(trainer.strategy.root_device, "cannot save")
            leader = ranks.leaders(path.parent)[ranks.rank]
            self._leads = leader == ranks.rank
        run_token = None if together else self._run_token
        whole = connected and not weights_only
        own = _write(trainer, filepath, run_token, leader) if whole else None
        self.entries, strategy = {_KEY: own} if own else {}, trainer.strategy
        write = strategy.checkpoint_io.save_checkpoint if leader and self._leads else None
        try:
            with patch.object(strategy, "save_checkpoint", write) if write else nullcontext():
                theirs(filepath, weights_only, *args, **kwargs)
        finally:
            self.entries = {}
        if self._leads and path:
            if own and path.exists():  # on the disk, before the state of the last one is removed
                sync(path)
                sync(path.parent)
            self._discard(path, keep=own["token"] if own else None)
            self.tidy()

    def resume_start(
        self, theirs: Method, checkpoint_path: Any = None, *args: Any, trainer: Any, **kwargs: Any
    ) -> None:
        """From the newest that any host has. One with an empty disk may know of no path."""
        if trainer.state.fn != "fit" or "://" in str(checkpoint_path):
            theirs(checkpoint_path, *args, **kwargs)
            return
        path, own = _local(checkpoint_path) if checkpoint_path else None, None
        ranks = all_ranks(trainer.strategy.root_device, "cannot resume")
        if path and path.is_file():
            theirs(checkpoint_path, *args, **kwargs)
            own = trainer._checkpoint_connector._loaded_checkpoint.get("global_step", 0), path.name
        paths = [Path(each) for each in ranks.gather(path and str(path)) if each]
        root, (step, name) = (path or [*paths, Path()][0]).parent, own or (None, None)
        found = mirror(ranks, root, name, step=step)
        if not found or found[:2] != own:
            theirs(str(root / found.name) if found else checkpoint_path, *args, **kwargs)

    def load_optimizer_state_dict(self, theirs: Method, checkpoint: Saved, trainer: Any) -> None:
        # On a resume, BaseFinetuning restores the groups that it had added by assigning a new list.
        while self.groups:
            optimizer, known = self.groups.popitem()
            if added := optimizer.param_groups[len(known) :]:
                del optimizer.param_groups[len(known) :]
                for group in added:
                    optimizer.add_param_group(group)
        states = list(checkpoint["optimizer_states"])
        if _KEY in checkpoint:
            _read(trainer, checkpoint[_KEY], states)
        theirs(checkpoint | {"optimizer_states": states})

    def remove_checkpoint(self, theirs: Method, filepath: Any, trainer: Any) -> None:
        theirs(filepath)
        if (trainer.is_global_zero or self._leads) and (path := _local(filepath)):
            if not trainer.is_global_zero:
                trainer.strategy.checkpoint_io.remove_checkpoint(filepath)
            self._discard(path)

    def _discard(self, path: Path, keep: str | None = None) -> None:
        for save in list(_folder(path).glob(_TOKENS)):
            if save.name != keep:
                shutil.rmtree(save)
        if keep:
            self._written.add(path)
        else:
            self._written.discard(path)
            with suppress(OSError):  # there is none, or it has files that are not ours
                _folder(path).rmdir()


def _write(
    trainer: Any, filepath: Any, run_token: str | None, leader: int
) -> dict[str, Any] | None:
    """Returns what the checkpoint must hold, or None if rank 0's state is all that there is.

    Given a ``run_token``, it waits for no other rank. ``leader`` is the first on this one's disk.
    """
    optimizers = {n: o for n, o in ours(trainer).items() if o.options.exact_steps is not None}
    if not optimizers or trainer.world_size == 1:
        return None
    if (path := _local(filepath)) is None:
        warn(
            "A checkpoint that is saved to a URL holds only rank 0's optimizer state, so a resume "
            "from it is not exact. Save to a folder."
        )
        return None
    scaler = getattr(trainer.precision_plugin, "scaler", None)  # local steps let them differ
    if run_token is not None:
        # Ranks that stand at the same step arrive at the same token.
        steps = [optimizer.stats()["step"] for optimizer in optimizers.values()]
        token = hashlib.sha256(f"{run_token} {steps}".encode()).hexdigest()[:32]
        for number, optimizer in optimizers.items():
            files = _folder(path) / token / f"optimizer{number}"
            rank_files.save_own(optimizer, files, scaler)
        return {"token": token, "optimizers": list(optimizers), "scalers": [], "apart": True}
    group = next(iter(optimizers.values())).group
    everyone = group.gather([str(path), uuid.uuid4().hex, scaler and scaler.state_dict()])
    first, token = everyone[leader][0], everyone[0][1]  # a name may hold a rank's own metric
    for number, optimizer in optimizers.items():
        rank_files.save(optimizer, _folder(Path(first)) / token / f"optimizer{number}")
    return {"token": token, "optimizers": list(optimizers), "scalers": [e[2] for e in everyone]}


def _read(trainer: Any, own: dict[str, Any], states: list[Any]) -> None:
    """Put this rank's states in place of rank 0's. ``own`` is what ``_write`` returned."""
    path = Path(trainer.ckpt_path).expanduser().resolve()
    # Any folder beside it will do, so that it can be renamed or copied there.
    folder = next(path.parent.glob(f"*{BESIDE}/{own['token']}"), _folder(path) / own["token"])
    scaler, scalers = getattr(trainer.precision_plugin, "scaler", None), own["scalers"]
    for number, optimizer in ours(trainer).items():
        if number not in own["optimizers"]:
            continue
        files = folder / f"optimizer{number}"
        everyone = set(range(read_header(states[number])["world_size"]))
        if own.get("apart") and not everyone <= rank_files.saved_ranks(optimizer, files):
            warn(
                "Not every rank saved its optimizer state at this checkpoint's step, so all "
                "resume from rank 0's, which is not exact."
            )
        elif state := rank_files.restore(optimizer, files, states[number]):
            states[number] = state
            if scaler and state.get(rank_files.SCALER):
                scaler.load_state_dict(state[rank_files.SCALER])
        else:
            warn(
                f"{_folder(path)} is missing, so every rank resumes from rank 0's optimizer "
                "state, which is not exact. Move that folder along with its checkpoint."
            )
    if scaler and len(scalers) == trainer.world_size and scalers[trainer.global_rank]:
        scaler.load_state_dict(scalers[trainer.global_rank])


def _local(filepath: Any) -> Path | None:
    return None if "://" in str(filepath) else Path(filepath).expanduser().absolute()


def _folder(path: Path) -> Path:
    return path.with_name(path.name + BESIDE)
