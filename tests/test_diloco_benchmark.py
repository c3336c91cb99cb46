import json
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import diloco
from benchmarks.losses import models, training
from benchmarks.racing import standings
from tests.helpers import on_gloo


def test_ddp_runs_once_on_two_ranks_and_its_bytes_grow_as_a_rings(monkeypatch, tmp_path):
    trained = []

    def train(trial):
        trained.append((trial.entrant, trial.ranks))
        exact = trial.entrant == "DDP"
        return {"points": [{"loss": 3.0 if exact else 3.03, "sent": 8000 if exact else 31}]}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(diloco, "train", train)
    monkeypatch.setattr(diloco, "on_gloo_ranks", lambda work, _: work())
    monkeypatch.setattr(diloco, "keep_freed_memory", int)
    monkeypatch.setattr(sys, "argv", ["diloco", "--cases", "gpt-4", "gpt-16"])
    diloco.main()
    assert trained == [("DDP", 2), ("OneBitDiLoCo", 4), ("OneBitDiLoCo", 16)]
    rows = json.loads(Path("runs/benchmarks/diloco.json").read_text())["rows"].values()
    assert [row["saving"] for row in rows] == pytest.approx([12_000 / 31, 15_000 / 31])
    assert [(row["saving met"], row["cost met"]) for row in rows] == [(False, False), (True, True)]


def first_batches():
    trial, places = training.Trial("gpt-four-texts", "DDP", 0.1, 1, 4), torch.arange(4000)
    batches = training._batches((places, places), trial)
    return torch.cat([next(batches)[0] for _ in range(20)])


def test_each_of_four_ranks_has_a_text_of_its_own():
    assert models.TASKS["gpt-four-texts"].texts == 4
    for rank, places in enumerate(on_gloo(4, first_batches)):
        assert (places // 1000).unique().tolist() == [rank]


@pytest.mark.parametrize(("seconds", "met"), [(10.9, True), (11.1, False)])
def test_windows_are_judged_against_their_own_steps(seconds, met):
    points = [{"step": 40, "loss": 3, "seconds": seconds, "sent": 1, "alone": 10}]
    curve = {"parameters": 10**6, "step_time": None, "points": points}
    row = standings.standing("OneBitDiLoCo", "1 Gbit", curve, 40, 3)
    assert list(standings.judge({"1 Gbit": {"OneBitDiLoCo": row}}).values()) == [True, met]
