"""The output folder: who may write there, and whether a job continues the run that it holds."""

import functools
import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from compressed_optim.checkpoints.folder import MANIFEST
from compressed_optim.checkpoints.store import Store, make_folder, write
from compressed_optim.cli.train.job import BATCH_KEYS, DEFAULT_PARENT, MODEL_FILE, Job, batch_sizes
from compressed_optim.warnings import warn

METRICS_FILE = "metrics.jsonl"
PLOT_FILE = "plot.png"
CHECKPOINTS = "checkpoints"  # with a folder for each optimizer
TENSORBOARD = "tensorboard"  # likewise
_SETTINGS = Path(CHECKPOINTS, "trainer.json")
# With another of these, the saved weights or state would mean something else.
_FIXED = (
    "--seed",
    "the model's checksum",
    "--window",
    "the text's checksum",
    "the optimizer",
    "rule",
    "the precision",
    "the loss scaling",
)
_OF_THE_MACHINE = "comm_backend_name", "cuda_aware", "timeout"


def claim(job: Job) -> Job:
    """Make the folder, and keep it for as long as this process lives. Returns the job to run."""
    out, settings = job.out, json.loads(json.dumps(job.settings()))
    saved = any(out.glob(f"{CHECKPOINTS}/*/{MANIFEST}"))
    results = {out / MODEL_FILE, *(job.runs() if job.pretrained else ())}
    if any(map(os.path.lexists, results)) and not (saved and job.resume):
        way = "add --resume to train it further, " if saved else ""
        raise ValueError(
            f"{out}: holds a trained model already; {way}remove it or pass another --out"
        )
    if saved and not job.resume:
        raise ValueError(f"{out}: holds an unfinished run; add --resume or pass another --out")
    _require_only_ours_in_the_way(job, saved=saved)
    if saved:
        job, notes = _continued(job, settings)
    else:
        notes = [f"{out} holds no checkpoint, so the run starts at step 1."] if job.resume else []
        total, micro = batch_sizes(job.config, job.world_size)
        job = replace(job, batch_size=total, micro_batch_size=micro, resume=False)
    try:
        make_folder(out / CHECKPOINTS)
        _lock(out.resolve())
        batches = [job.batch_size, job.micro_batch_size, job.world_size]
        write(out / _SETTINGS, {"settings": settings, "batches": batches})
    except Timeout:
        raise ValueError(f"{out}: another run is writing there; wait for it, or stop it") from None
    except OSError as error:
        raise ValueError(f"{out}: cannot be used as the output folder ({error.strerror})") from None
    if notes:
        warn(" ".join(notes))
    return job


def newest() -> Path:
    """The default folder whose checkpoint was written last."""
    manifests = list(DEFAULT_PARENT.glob(f"*/{CHECKPOINTS}/*/{MANIFEST}"))
    if not manifests:
        raise ValueError(f"no run in {DEFAULT_PARENT}/ has a checkpoint; name one with --out")
    return max(manifests, key=lambda path: path.stat().st_mtime_ns).parents[2]


def _require_only_ours_in_the_way(job: Job, *, saved: bool) -> None:
    """The metrics say which optimizers have run here, and so whose files bear our names."""
    out, ran = job.out, set()
    with suppress(OSError), (out / METRICS_FILE).open("rb") as file:
        for line in file:
            with suppress(ValueError, KeyError, TypeError):
                record = json.loads(line)
                ran |= {record["optimizer"]} if "bits_per_parameter" in record else set()
    theirs = [] if ran or (out / _SETTINGS).exists() else [METRICS_FILE, PLOT_FILE]
    for path, (name, _) in job.runs().items():
        if job.pretrained:
            theirs += [] if path.is_dir() else [path.name]
        elif name not in ran and not (saved and (out / CHECKPOINTS / name / MANIFEST).exists()):
            theirs.append(path.name)
    if taken := next((name for name in theirs if os.path.lexists(out / name)), None):
        raise ValueError(
            f"{out}: holds a {taken} that the trainer did not write, and would replace; move it "
            "or pass another --out"
        )


def _continued(job: Job, settings: dict[str, Any]) -> tuple[Job, list[str]]:
    try:
        record = Store(job.out / CHECKPOINTS).get(_SETTINGS.name)
        before, (total, micro, ranks) = record["settings"], record["batches"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{job.out}: cannot be resumed, since {_SETTINGS} is missing or damaged ({error})"
        ) from None
    changes = {
        key: f"{key} was {_shown(before[key])}, and is now {_shown(value)}"
        for key, value in settings.items()
        if before.get(key, value) != value and key not in _OF_THE_MACHINE
    }
    if refused := [changes[key] for key in _FIXED if key in changes]:
        # Another name is no fault if the weights are the same: the folder may have moved.
        if "--model" in changes and "the model's checksum" in changes:
            refused = [changes["--model"]]
        flags = "--model, " if before["--model"] or job.pretrained else ""
        flags += "--window, " if "--window" in changes else ""
        raise ValueError(
            f"{job.out}: cannot be resumed: {'; '.join(refused)}. Give the {flags}--seed, --data "
            "and --config that it began with, or start another run in another --out"
        )
    notes = [f"The run goes on with changes: {'; '.join(changes.values())}."] if changes else []
    if "max_grad_norm" in changes and job.config.default_max_norm:
        notes.append('That limit is the default; "gradient_clipping": 0 turns clipping off.')
    if not changes.keys().isdisjoint(BATCH_KEYS):
        total, micro = batch_sizes(job.config, job.world_size)
    elif job.world_size > total:
        notes.append(f"The batch grows from {total} to {job.world_size} windows, one per rank.")
        total = job.world_size
    elif job.world_size != ranks:
        notes.append(f"{job.world_size} rank(s) share the batch of {total} that {ranks} had.")
    return replace(job, batch_size=total, micro_batch_size=micro), notes


def _shown(value: object) -> str:
    return "not set" if value is None or value == {} else json.dumps(value)


@functools.cache  # which keeps the lock until the process ends
def _lock(out: Path) -> BaseFileLock:
    lock = FileLock(out / CHECKPOINTS / ".lock", blocking=False, thread_local=False)
    lock.acquire()
    return lock
