"""--wandb, offline, read back from the files that ``wandb sync`` would send."""

import json
from unittest import mock

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.internal.datastore import DataStore

from compressed_optim.cli.train import folder, job, loop
from compressed_optim.warnings import CompressedOptimWarning
from tests.train.runs import TEXT, events, metrics, on_threads


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setattr(loop, "WIDTH", 8)
    yield
    wandb.teardown()


def train(out, steps, resume=False):
    flags = {"wandb": True, "tensorboard": True}
    on_threads(
        folder.claim(job.prepare(None, TEXT, out, steps, 2, 0, False, resume, **flags)), "aa"
    )


def history(file):
    (store := DataStore()).open_for_scan(str(file))
    records = (Record.FromString(data) for data in iter(store.scan_data, None))
    items = (record.history.item for record in records if record.HasField("history"))
    return [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in each} for each in items]


def test_one_rank_logs_each_step_beside_tensorboard_and_a_resume_keeps_the_run(tmp_path):
    train(out := tmp_path / "out", 2)
    (first,) = out.glob("wandb/offline-*/*.wandb")
    assert len(history(first)) == 2
    first.parent.rename(tmp_path / "synced")  # a folder is named by the second that it began in
    with pytest.warns(CompressedOptimWarning, match="--steps was 2"):
        train(out, 4, resume=True)
    (second,) = out.glob("wandb/offline-*/*.wandb")
    assert second.name == first.name
    logged = [(row["_step"], row["loss"], row["bytes_sent"]) for row in history(second)]
    assert logged == [(r["step"], r["loss"], r["bytes_sent"]) for r in metrics(out)]
    assert [step for step, _ in events(out, "OneBitAdam", "loss")] == [1, 2, 3, 4]


def test_a_run_outlives_a_wandb_that_cannot_start(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "not/a:name")
    with pytest.warns(CompressedOptimWarning, match="goes on without wandb.*not/a:name"):
        train(tmp_path / "out", 2)
    assert len(metrics(tmp_path / "out")) == 2


@pytest.mark.parametrize("method", ["log", "finish"])
def test_a_run_outlives_a_wandb_whose_process_has_ended(tmp_path, monkeypatch, method):
    run = mock.Mock(step=0, **{f"{method}.side_effect": ConnectionResetError("Connection lost")})
    monkeypatch.setattr(wandb, "init", lambda **_: run)
    with pytest.warns(CompressedOptimWarning, match="goes on without wandb.*Connection lost"):
        train(tmp_path / "out", 2)
    assert (tmp_path / "out" / "model.pt").exists()
