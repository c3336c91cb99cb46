"""What goes wrong on one rank raises on all, and nothing is lost."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn

from compressed_optim import OneBitAdam, load_checkpoint, save_checkpoint
from compressed_optim.checkpoints.store import Store, write
from compressed_optim.schedules import WarmupLR
from tests.checkpoints.crashes import flip, truncate
from tests.checkpoints.runs import Job, assert_same, on


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("original")
    on("aa", lambda transport: Job(transport).train(5).save(path))
    return path


@pytest.fixture
def path(original, tmp_path):
    return shutil.copytree(original, tmp_path / "checkpoint")


def assert_refused(path, problem, changes=lambda job: {}, hosts="aa", error=ValueError, **how):
    def work(transport):
        job = Job(transport, seed=1, **how).train(1)
        given, before = changes(job), job.snapshot()
        with pytest.raises(error, match=problem) as caught:
            job.load(path(job) if callable(path) else path, **given)
        assert (caught.type is FileNotFoundError) == (error is FileNotFoundError)
        assert_same(job.snapshot(), before)
        return str(caught.value).split(": ", 1)[-1]

    assert len(set(on(hosts, work))) == 1


def edit(**changes):
    return lambda file: file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def from_a_later_release(file):
    write(file, Store(file.parent).get(file.name) | {"format_version": 99})


@pytest.mark.parametrize(
    ("name", "damage", "problem"),
    [
        ("*/rank-1.pt", truncate, "rank-1.pt is truncated"),
        ("*/rank-1.pt", flip, "rank-1.pt is .*corrupted: its checksum"),
        ("*/shared.pt", lambda file: file.unlink(), "shared.pt is missing"),
        ("*/shared.pt", flip, "shared.pt is .*corrupted: its checksum"),
        ("generation-*", shutil.rmtree, "is missing"),
        ("checkpoint.json", truncate, "checkpoint.json is truncated"),
        ("checkpoint.json", edit(step=6), "checksum is wrong"),
        ("checkpoint.json", from_a_later_release, "version 99"),
        ("checkpoint.json", lambda file: file.write_text("[]"), "not written by save_checkpoint"),
    ],
)
@pytest.mark.parametrize("hosts", ["aa", "a"])
def test_a_damaged_checkpoint_is_refused(path, name, damage, problem, hosts):
    damage(*path.glob(name))
    assert_refused(path, problem, hosts=hosts)


def with_buffer(name, value):
    return lambda job: job.model.register_buffer(name, value) or {}


def reordered(job):
    groups = [{"params": job.params[1::-1]}, {"params": job.params[2:]}]
    return {"optimizer": OneBitAdam(groups, process_group=job.optimizer.group.transport)}


@pytest.mark.parametrize(
    ("problem", "how"),
    [
        (r"weights.2 is .* \(7,\), but .* \(8,\)", {"shapes": [(), (2, 3, 20, 20), (8,)]}),
        ("this model's is torch.bfloat16", {"dtype": torch.bfloat16}),
        ("saved under the live rule", {"kind": "published adam"}),
        ("its own variance", {"kind": "exact"}),
        ("this model has other,", {"changes": with_buffer("other", torch.ones(1))}),
        ("is weights.1, but was weights.0", {"changes": reordered}),
        ("saved with a scheduler", {"changes": lambda job: {"scheduler": None}}),
        ("saved with a scaler", {"changes": lambda job: {"scaler": None} if job.rank else {}}),
        ("is a WarmupLR", {"changes": lambda job: {"scheduler": WarmupLR(job.optimizer)}}),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(path, problem, how):
    assert_refused(path, problem, **how)


def test_a_failure_after_the_scheduler_has_loaded_is_undone_on_every_rank(path):
    def changes(job):
        load = type(job.scheduler).load_state_dict

        class ExponentialLR(type(job.scheduler)):
            def load_state_dict(self, state):  # as ours do
                load(self, state)
                self.optimizer.param_groups[0]["lr"] = 7.0

        job.scheduler.__class__ = ExponentialLR
        return with_buffer("seen", torch.ones(3))(job) if job.rank else {}

    assert_refused(path, "(?s)rank 1.*size mismatch for seen", changes, error=RuntimeError)


@pytest.mark.parametrize("name", ["scheduler", "scaler"])
def test_a_part_that_was_not_saved_is_refused(tmp_path, name):
    on("aa", lambda transport: Job(transport).save(tmp_path, **{name: None}))
    assert_refused(tmp_path, f"saved with no {name}")


def test_a_disabled_scaler_counts_as_none(tmp_path):
    job = Job()
    job.save(tmp_path, scaler=torch.amp.GradScaler("cpu", enabled=False), extra=1)
    assert job.load(tmp_path, scaler=None) == 1


def test_only_the_absence_of_a_checkpoint_is_a_file_not_found(path, tmp_path):
    for empty in (tmp_path, tmp_path / "nowhere"):
        assert_refused(empty, "there is no checkpoint at", error=FileNotFoundError)
    assert_refused(path / "checkpoint.json", "that is a file")
    assert_refused(next(path.glob("generation-*")), "the folder above")


def test_a_lost_manifest_is_not_taken_for_no_checkpoint(path):
    (path / "checkpoint.json").unlink()
    assert_refused(path, "checkpoint.json is missing")
    with pytest.raises(ValueError, match=r"checkpoint\.json is missing"):
        save_checkpoint(path, **Job().parts())


def listing(path):
    return sorted(path.rglob("*"))


@pytest.mark.parametrize(
    ("changes", "error", "problem"),
    [
        ({"extra": {"rng": np.zeros(2)}}, TypeError, "extra would not load.*numpy"),
        ({"extra": lambda: 0}, TypeError, "extra would not load"),
        ({"model": nn.Linear(1, 1)}, ValueError, "parameter 0 of group 0 is not in the model"),
        ({"model": {}}, TypeError, "must be an nn.Module"),
    ],
)
def test_a_save_that_one_rank_cannot_do_raises_on_all(path, changes, error, problem):
    def work(transport):
        own = dict(changes) if transport.rank else {}
        with pytest.raises(error, match=rf"\(rank 1\): .*{problem}"):
            Job(transport).save(path, **own)

    before = listing(path)
    on("aa", work)
    assert listing(path) == before


def test_saving_removes_only_what_is_ours(path):
    old = next(path.glob("generation-*"))
    theirs = [old / "notes.txt", path / "rank-0.pt", path / "generation-1" / "shared.pt"]
    debris = path / f"generation-{'0' * 16}" / "rank-7.pt"
    for file in (*theirs, debris):
        file.parent.mkdir(exist_ok=True)
        file.write_text("something")
    Job().save(path)
    assert all(file.exists() for file in theirs)
    assert listing(old) == theirs[:1]
    assert not debris.parent.exists()

    (path / "checkpoint.json").write_text("{}")
    with pytest.raises(ValueError, match="another program's"):
        Job().save(path)
    with pytest.raises(OSError, match=r"cannot save a checkpoint at .*Not a directory"):
        Job().save(theirs[0])


@pytest.mark.parametrize("function", [save_checkpoint, load_checkpoint])
def test_another_optimizer_is_refused(tmp_path, function):
    model = nn.Linear(1, 1)
    with pytest.raises(TypeError, match=r"but is a torch\.optim\.sgd\.SGD"):
        function(tmp_path, model=model, optimizer=torch.optim.SGD(model.parameters()))
