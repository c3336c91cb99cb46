"""The output folder: who may write there, and whether a job continues the run that it holds."""

import errno
import functools
import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import BaseFileLock, FileLock, Timeout

from compressed_optim.checkpoints.folder import MANIFEST, Summary, newest_first, replaceable
from compressed_optim.checkpoints.ranks import Ranks
from compressed_optim.checkpoints.store import Store, make_folder, write
from compressed_optim.cli.train import raw_text
from compressed_optim.cli.train.job import (
    BATCH_KEYS,
    DEFAULT_PARENT,
    MODEL_FILE,
    TEXT,
    Job,
    batch_sizes,
)
from compressed_optim.comm.group import Group
from compressed_optim.comm.transports.base import Solo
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
    "--lora",
    "--window",
    TEXT,
    "the optimizer",
    "rule",
    "the precision",
    "the loss scaling",
)
_OF_THE_MACHINE = "comm_backend_name", "cuda_aware", "timeout"


def claim(job: Job, ranks: Ranks | None = None) -> Job:
    """Make the folder on each disk, and keep it until this process ends. Returns the job."""
    ranks = ranks or Ranks(Group(Solo(), torch.device("cpu")))
    out = job.out
    leads = ranks.leaders(out / CHECKPOINTS)[ranks.rank] == ranks.rank
    with ranks.together():
        own = _checkpoints(out) if leads else {}
        if leads:
            _require_room(job, saved=bool(own))
    found = ranks.gather(own)
    with ranks.together():
        for name in sorted(set().union(*found)):
            newest_first([each.get(name) for each in found])  # for its error
        ages = [sum(1 + (summary or [0])[0] for summary in each.values()) for each in found]
        furthest = ages.index(max(ages))
        record = _record(out) if own and ranks.rank == furthest else None
    record = ranks.group.share(record, furthest)
    job, texts, notes = _with_its_data(job, record[0][TEXT].split() if record else [], ranks)
    settings = json.loads(json.dumps(job.settings())) | {TEXT: " ".join(sorted(texts))}
    if record:
        if notes:  # which say how the text has changed
            record[0][TEXT] = settings[TEXT]
        job, changes = _continued(job, settings, record)
        notes += changes
    else:
        notes = [f"{out} holds no checkpoint, so the run starts at step 1."] if job.resume else []
        total, micro = batch_sizes(job.config, job.world_size)
        job = replace(job, batch_size=total, micro_batch_size=micro, resume=False)
    with ranks.together():
        if leads:
            _take(job, settings, saved=bool(own))
    if notes and not (job.lighthouse and not record):  # there, other hosts may have the run
        warn(" ".join(notes))
    return job


def newest(ranks: Ranks | None = None) -> Path:
    """The default folder whose checkpoint was written last, on any host."""
    manifests = DEFAULT_PARENT.glob(f"*/{CHECKPOINTS}/*/{MANIFEST}")
    own = max(((p.stat().st_mtime_ns, os.fspath(p.parents[2])) for p in manifests), default=None)
    if not (found := [each for each in (ranks.gather(own) if ranks else [own]) if each]):
        raise ValueError(f"no run in {DEFAULT_PARENT}/ has a checkpoint; name one with --out")
    return Path(max(found)[1])


def _checkpoints(out: Path) -> dict[str, Summary | None]:
    """By optimizer. One that is damaged has no summary, and is named when it is loaded."""
    found: dict[str, Summary | None] = {}
    for manifest in out.glob(f"{CHECKPOINTS}/*/{MANIFEST}"):
        found[manifest.parent.name] = None
        with suppress(ValueError):
            found[manifest.parent.name] = replaceable(manifest.parent)
    return found


def _require_room(job: Job, *, saved: bool) -> None:
    out = job.out
    results = {out / MODEL_FILE, *(job.runs() if job.pretrained else ())}
    if any(map(os.path.lexists, results)) and not (saved and job.resume):
        way = "add --resume to train it further, " if saved else ""
        raise ValueError(
            f"{out}: holds a trained model already; {way}remove it or pass another --out"
        )
    if saved and not job.resume:
        raise ValueError(f"{out}: holds an unfinished run; add --resume or pass another --out")


def _take(job: Job, settings: dict[str, Any], *, saved: bool) -> None:
    out, batches = job.out, [job.batch_size, job.micro_batch_size, job.world_size]
    _require_only_ours_in_the_way(job, saved=saved)
    try:
        make_folder(out / CHECKPOINTS)
        _lock(out.resolve())
        write(out / _SETTINGS, {"settings": settings, "batches": batches})
    except Timeout:
        raise ValueError(f"{out}: another run is writing there; wait for it, or stop it") from None
    except OSError as error:
        if not (saved and error.errno == errno.ENOSPC):  # a full disk must not stop a resume
            problem = f"cannot be used as the output folder ({error.strerror})"
            raise ValueError(f"{out}: {problem}") from None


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


def _record(out: Path) -> list[Any]:
    """The settings that the run had, its batch sizes and its number of ranks."""
    try:
        record = Store(out / CHECKPOINTS).get(_SETTINGS.name)
        total, micro, ranks = record["batches"]
        return [record["settings"], total, micro, ranks]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{out}: cannot be resumed, since {_SETTINGS} is missing or damaged ({error})"
        ) from None


def _with_its_data(job: Job, recorded: list[str], ranks: Ranks) -> tuple[Job, set[str], list[str]]:
    """Also the checksums of the data of all sites that the run has had, and what has changed."""
    corpus, notes, parsed = job.corpus, [], False
    known = not set(ranks.gather(corpus.checksum)).isdisjoint(recorded)
    with ranks.together():
        if corpus.problem and corpus.checksum not in recorded:
            raise ValueError(corpus.problem)
        if corpus.problem:
            notes.append(f"The run goes on with raw text, as it began: {corpus.problem}.")
        elif len(recorded) == 1 and not known:
            tokenizer = job.pretrained and job.pretrained.tokenizer()
            corpus, parsed = raw_text.continuation(
                corpus, job.data, job.column, tokenizer, recorded[0]
            )
    checksums, changed = zip(*ranks.gather([corpus.checksum, parsed]), strict=True)
    texts = set(checksums)
    if any(changed):
        notes.append(raw_text.PARSED)
    elif not texts.isdisjoint(recorded):  # sites come and go, and so does their data
        if new := [rank for rank, each in enumerate(checksums) if each not in recorded]:
            notes.append(f"The data of rank(s) {new} is new to the run.")
        texts.update(recorded)
    return replace(job, corpus=corpus), texts, notes


def _continued(job: Job, settings: dict[str, Any], record: list[Any]) -> tuple[Job, list[str]]:
    before, total, micro, ranks = record
    before = {"--lora": None} | before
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
        flags += "".join(f"{flag}, " for flag in ("--lora", "--window") if flag in changes)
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
