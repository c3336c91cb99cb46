"""Stopping, resuming and mixed precision, with a narrow model on ranks that are threads."""

import json
import math
import shutil
import warnings
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st

from compressed_optim.cli.train import folder, job, learner, loop
from compressed_optim.cli.train.data import corpus_of
from compressed_optim.cli.train.files import Files
from compressed_optim.cli.train.learner import ResumeError
from compressed_optim.cli.train.model import GPT
from compressed_optim.warnings import CompressedOptimWarning
from tests.checkpoints.crashes import crashes, restored, truncate
from tests.checkpoints.released_rule import released_rule
from tests.helpers import flat
from tests.train.runs import TEXT, events, metrics, on_threads

LOCAL = {"var_freeze_step": 3, "local_step_scaler": 1, "local_step_clipper": 4}
CYCLE = {"cycle_min_lr": 0.001, "cycle_max_lr": 0.01, "cycle_first_step_size": 5}
WARMUP = {"type": "WarmupLR", "params": {"warmup_num_steps": 20, "warmup_type": "linear"}}


@pytest.fixture(autouse=True)
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loop, "WIDTH", 8)
    monkeypatch.setattr(loop, "LAYERS", 1)

    def run(out, steps, *, ranks=2, stop_after=None, kind="OneBitAdam", params=(), top=(), **flags):
        params = {
            "lr": 0.01,
            **({} if kind == "OneBitDiLoCo" else {"freeze_step": 3}),
            **dict(params),
        }
        source = {"optimizer": {"type": kind, "params": params}, "scheduler": WARMUP}
        source |= {"train_micro_batch_size_per_gpu": 2, **dict(top)}
        (path := tmp_path / "config.json").write_text(json.dumps(source))
        flags = {"data": TEXT, "seed": 0, "compare": False} | flags
        prepared = job.prepare(path, out=tmp_path / out, steps=steps, world_size=ranks, **flags)
        with warnings.catch_warnings(
            record=True, action="always", category=CompressedOptimWarning
        ) as seen:
            prepared = folder.claim(prepared)
            run.warnings = " ".join(str(warning.message) for warning in seen)
            on_threads(prepared, "a" * ranks, stop_after)
        # After a load, the optimizer spends a few bytes on checking that the ranks agree.
        unsettled = dict.fromkeys(["seconds", "bytes_sent", "bits_per_parameter"])
        return [record | unsettled for record in metrics(tmp_path / out)]

    return run


def same_weights(*files):
    first, second = (torch.load(file, weights_only=True)["model"] for file in files)
    return all(torch.equal(first[name], second[name]) for name in first)


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    "case",
    [
        {"kind": "ZeroOneAdam", "params": LOCAL},
        {"kind": "OneBitLamb", "compare": True},
        {"kind": "OneBitLamb", "params": {"overlap": True}, "compare": True},
        {"top": {"scheduler": {"type": "OneCycle", "params": CYCLE}}, "compare": True},
        {"top": {"fp16": {"enabled": True, "initial_scale_power": 19, "loss_scale_window": 3}}},
    ],
    ids=["local steps", "lamb", "overlap", "cycle", "fp16"],
)
def test_a_run_that_is_stopped_finished_and_extended_is_the_run_that_never_stopped(train, case):
    whole = train("whole", 12, **case)
    assert len(train("parts", 9, stop_after=2, **case)) == 2
    train("parts", 9, resume=True, **case)
    assert train("parts", 12, resume=True, **case) == whole
    assert train.warnings == "The run goes on with changes: --steps was 9, and is now 12."
    assert same_weights("whole/model.pt", "parts/model.pt")


def test_a_run_in_windows_stops_at_its_next_exchange_and_reports_every_step(train):
    case = {"kind": "OneBitDiLoCo", "params": {"inner": "Muon"}, "compare": True}
    whole = train("whole", 10, **case)
    assert [(r["optimizer"], r["step"]) for r in whole] == [
        (name, step) for name in ("OneBitDiLoCo", "Muon") for step in range(1, 11)
    ]
    assert whole[0]["loss"] == whole[10]["loss"]
    assert len(train("parts", 10, stop_after=2, **case)) == 4
    assert train("parts", 10, resume=True, **case) == whole


@pytest.mark.slow
def test_it_can_stop_at_any_step_of_a_comparison(train, tmp_path_factory):
    case = {"kind": "ZeroOneAdam", "params": LOCAL, "compare": True}
    whole = train("whole", 8, **case)

    @settings(max_examples=4)
    @given(st.lists(st.integers(1, 15), min_size=1, max_size=2))
    def check(stops):
        out = tmp_path_factory.mktemp("parts")
        for stop_after in [*stops, None]:
            records = train(out, 8, stop_after=stop_after, resume=True, **case)
        assert records == whole
        assert same_weights("whole/model-adamw.pt", out / "model-adamw.pt")

    check()


def test_a_run_that_the_release_stopped_goes_on_as_it_would_have(train, tmp_path, monkeypatch):
    """It stopped after step 6 of 12. outcome.pt is how the release itself went on."""
    shutil.copytree(Path(__file__).parent / "saved" / "875211b", tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(loop, "WIDTH", 4)
    case = {"data": tmp_path / "text.txt", "window": 4, "top": {"gradient_clipping": 1}}
    with released_rule():
        records, expected = train("out", 12, resume=True, **case), torch.load("outcome.pt")
    assert not train.warnings
    assert [r["loss"] for r in records] == pytest.approx(expected["losses"], rel=1e-5)
    tokens, *others = torch.load("out/model.pt", weights_only=True)["model"].values()
    # The release also moved the embeddings of tokens that the text lacks.
    torch.testing.assert_close(flat(others), expected["weights"][tokens.numel() :])


def test_steps_after_the_last_checkpoint_are_reported_once(train, tmp_path, monkeypatch):
    whole, step = train("whole", 8), learner.Learner.step

    def failing(self, number):
        return step(self, number) if number < 8 else 1 / 0

    with monkeypatch.context() as patch:
        patch.setattr(learner.Learner, "step", failing)
        with pytest.raises(ZeroDivisionError):
            train("out", 8, save_every=5, tensorboard=True)
    with (tmp_path / "out" / "metrics.jsonl").open("a") as file:
        file.write('{"optimizer": "OneBitAdam", "st')
    assert train("out", 8, resume=True, tensorboard=True) == whole
    assert [step for step, _ in events(tmp_path / "out", "OneBitAdam", "lr")] == [*range(1, 9)]


def test_the_window_sets_the_small_gpts_context(train):
    train("out", 1, window=5)
    assert torch.load("out/model.pt", weights_only=True)["model"]["position.weight"].shape == (5, 8)


def test_a_crash_at_any_moment_leaves_a_run_that_goes_on(train, tmp_path):
    whole = train("whole", 2, ranks=1)
    train("out", 1, ranks=1)
    with crashes(tmp_path / "out") as moments:
        train("out", 2, ranks=1, resume=True)
    assert len(moments) > 10
    for number, files in enumerate(moments):
        out = restored(files, tmp_path / str(number))
        assert torch.load(out / "model.pt", weights_only=True)["model"]
        assert train(out, 2, ranks=1, resume=True)[-1] == whole[-1]
        assert same_weights("whole/model.pt", out / "model.pt")


@pytest.mark.parametrize(
    "damage", [truncate, lambda f: f.write_text(f.read_text().replace("9", "8"))]
)
def test_damaged_settings_are_named(train, tmp_path, damage):
    train("out", 9, stop_after=1)
    damage(tmp_path / "out/checkpoints/trainer.json")
    with pytest.raises(ValueError, match=r"trainer\.json is truncated or corrupted"):
        train("out", 9, resume=True)


@pytest.mark.parametrize("ranks", [1, 3])
def test_other_ranks_share_the_same_batch(train, ranks):
    case = {"params": {"freeze_step": 9}, "top": {"train_batch_size": 4}}
    whole = train("whole", 6, **case)
    train("out", 6, stop_after=2, **case)
    resized = train("out", 6, ranks=ranks, resume=True, **case)
    assert f"{ranks} rank(s) share the batch of 4" in train.warnings
    assert [r["loss"] for r in resized] == pytest.approx([r["loss"] for r in whole], rel=1e-5)


def test_the_batch_grows_if_it_has_fewer_windows_than_ranks(train):
    train("out", 4)
    assert math.isfinite(train("out", 6, ranks=5, resume=True)[-1]["validation_loss"])
    assert "The batch grows from 4 to 5" in train.warnings


def test_a_changed_learning_rate_takes_effect_with_a_warning(train):
    train("out", 3)
    records = train("out", 5, resume=True, params={"lr": 0.5}, top={"scheduler": None})
    assert "lr was 0.01, and is now 0.5" in train.warnings
    assert [r["lr"] == 0.5 for r in records] == [False] * 3 + [True] * 2


def test_what_would_spoil_a_run_is_refused_and_changes_nothing(train, tmp_path):
    train("out", 9, stop_after=2)
    (other := tmp_path / "other.txt").write_text(TEXT.read_text().upper())
    before = contents(tmp_path / "out")
    for change, problem in (
        ({"resume": False}, "holds an unfinished run; add --resume"),
        ({"seed": 1}, "--seed was 0, and is now 1"),
        ({"data": other}, "the text's checksum was"),
        ({"kind": "OneBitLamb"}, 'the optimizer was "OneBitAdam"'),
        ({"params": {"rule": "deepspeed"}}, 'rule was "live"'),
        ({"top": {"bf16": {"enabled": True}}}, 'the precision was "fp32"'),
    ):
        with pytest.raises(ValueError, match=problem):
            train("out", 9, **{"resume": True} | change)
    assert contents(tmp_path / "out") == before

    with pytest.raises(ResumeError, match="is at step 2 already, beyond --steps 1"):
        train("out", 1, resume=True)
    next(tmp_path.glob("out/checkpoints/*/*/rank-1.pt")).write_bytes(b"cut")
    with pytest.raises(ResumeError, match="truncated"):
        train("out", 9, resume=True)
    assert len(metrics(tmp_path / "out")) == 2


def test_two_runs_cannot_share_a_folder(train, tmp_path):
    (tmp_path / "out" / "checkpoints").mkdir(parents=True)
    with (
        FileLock("out/checkpoints/.lock"),
        pytest.raises(ValueError, match="another run is writing"),
    ):
        train("out", 2)
    assert len(train("out", 2)) == 2


def test_resume_takes_the_newest_run_or_starts_one(train):
    train("runs/b", 1, resume=True)
    assert "holds no checkpoint, so the run starts at step 1" in train.warnings
    train("runs/a", 1)
    assert folder.newest().name == "a"


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_the_forward_pass_has_the_configs_precision(train, monkeypatch, name, dtype):
    plain, forward, seen = train("plain", 5), GPT.forward, set()

    def watched(self, tokens):
        logits = forward(self, tokens)
        seen.update([logits.dtype] if logits.requires_grad else [])
        return logits

    monkeypatch.setattr(GPT, "forward", watched)
    mixed = train("mixed", 5, top={name: {"enabled": True, "initial_scale_power": 8}})
    assert seen == {dtype}
    for key in ("loss", "grad_norm"):
        assert [r[key] for r in mixed] == pytest.approx([r[key] for r in plain], rel=0.05)


def test_an_overflow_halves_the_scale_and_holds_the_schedule(train):
    fp16 = {"enabled": True, "initial_scale_power": 22, "loss_scale_window": 3}
    records = train("out", 14, top={"fp16": fp16})
    assert records[0]["loss_scale"] == 2**22
    good = [b["skipped_steps"] == a["skipped_steps"] for a, b in pairwise(records)]
    for before, after, taken in zip(records[1:], records[2:], good, strict=False):
        assert taken or after["loss_scale"] == before["loss_scale"] / 2
    assert 2 * records[-1]["loss_scale"] < 2**22
    assert any(b["loss_scale"] > a["loss_scale"] for a, b in pairwise(records))
    lrs = [r["lr"] for r in train("plain", 14)]
    assert [r["lr"] for r in records[1:]] == [
        lrs[r["step"] - r["skipped_steps"]] for r in records[:-1]
    ]


def test_a_fixed_scale_stays_even_if_it_overflows(train):
    records = train("out", 3, top={"fp16": {"enabled": True, "loss_scale": 2**30}})
    assert [(r["loss_scale"], r["skipped_steps"]) for r in records] == [
        (2**30, n) for n in (1, 2, 3)
    ]


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The release stopped each run after step 6 of 12, having read its data as raw text."""
    saved = Path(__file__).parent / "saved" / "875211b-tables"
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(loop, "WIDTH", 4)
    return {"data": tmp_path / "data", "window": 4, "ranks": 1, "resume": True}


def test_a_run_that_the_release_began_on_a_table_goes_on_with_it_parsed(train, released):
    before, rest = metrics(Path("out")), {k: v for k, v in released.items() if k != "data"}
    raw = corpus_of(Files(released["data"], None, raw=True), 4, None)
    with pytest.raises(ValueError, match="the text's checksum was"):
        train("out", 12, data=TEXT, **rest)
    shutil.copytree("out", "whole")
    saved = torch.load(next(Path("out").glob("checkpoints/*/*/shared.pt")))
    train("whole", 6, column="body", **released)
    assert "The data is now parsed" in train.warnings
    for name, weight in torch.load("whole/model.pt")["model"].items():
        assert torch.equal(weight, saved[f"model/{name}"])
    whole = train("whole", 12, column="body", **released)
    assert [r["loss"] for r in whole[:6]] == [r["loss"] for r in before]
    assert torch.load("whole/model.pt")["tokens"] == raw.vocabulary

    train("out", 12, column="body", stop_after=2, **released)
    assert train("out", 12, column="body", **released) == whole
    assert not train.warnings
    with pytest.raises(ValueError, match="the text's checksum was"):
        train("out", 12, data=released["data"] / "cabs.jsonl", column="body", **rest)


def test_it_goes_on_with_raw_text_if_the_table_cannot_be_parsed(train, released):
    assert len(train("out", 12, **released)) == 12
    assert "goes on with raw text, as it began" in train.warnings
    assert "pick one with --column" in train.warnings
    train("new", 1, window=4)
    with pytest.raises(ValueError, match="pick one with --column"):
        train("new", 2, **released)


def test_a_run_on_plain_text_keeps_the_files_that_it_began_with(train, tmp_path):
    (data := tmp_path / "data").mkdir()
    for name in ("README.md", "a.txt"):
        shutil.copy(TEXT, data / name)
    whole = train("whole", 4, data=data)
    train("out", 4, data=data, stop_after=2)
    (data / ".gitattributes").touch()  # which makes it a dataset, whose README is not data
    assert train("out", 4, data=data, resume=True) == whole
