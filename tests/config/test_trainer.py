"""The trainer with each kind of compressed optimizer."""

import json

import pytest

from tests.config.helpers import config
from tests.train.runs import simulated


@pytest.fixture
def compare(tmp_path, capsys):
    def run(kind, steps, **params):
        source = config({"freeze_step": 2, **params}, kind, train_micro_batch_size_per_gpu=1)
        (tmp_path / "short.json").write_text(json.dumps(source))
        records = simulated(tmp_path, "aa", steps, compare=True)
        return records[:steps], records[steps:], capsys.readouterr().out

    return run


def test_one_bit_lamb_is_compared_with_exact_lamb(compare, tmp_path):
    ours, exact, summary = compare("OneBitLamb", 5, lr=0.01)
    assert [r["loss"] for r in ours[:3]] == [r["loss"] for r in exact[:3]]
    assert (ours[-1]["phase"], exact[-1]["optimizer"]) == ("compressed", "LAMB")
    assert all(r["bits_per_parameter"] >= 32 for r in exact)
    assert "Against LAMB: loss" in summary
    assert {path.name for path in tmp_path.glob("*.pt")} == {"model.pt", "model-lamb.pt"}


def test_a_run_may_end_among_local_steps(compare):
    options = {"var_freeze_step": 2, "local_step_scaler": 1, "local_step_clipper": 2}
    for steps in (7, 8):  # one of them ends on a local step; replicas that differ raise
        ours, _, summary = compare("ZeroOneAdam", steps, **options)
        assert "local" in [r["phase"] for r in ours[-2:]]
        assert "spread over its 2 steps" in summary
        assert "Against AdamW: loss" in summary
