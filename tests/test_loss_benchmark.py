"""The training loop that the benchmarks share, and the bookkeeping of benchmarks/convergence.py."""

import json
import math
import sys
import warnings
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

from benchmarks import convergence
from benchmarks.losses import contest, field, models, training
from benchmarks.losses.cache import Cache
from benchmarks.losses.field import DDP, OVERLAP
from benchmarks.losses.training import FLOOR, Limit, Trial, evaluations, finished, rate, train
from compressed_optim import OneBitAdam, ZeroOneAdam
from tests.helpers import on_gloo

TRIAL = Trial("gpt", "OneBitAdam", 1e-3, steps=100, ranks=2, target=3)


@pytest.mark.parametrize(
    ("losses", "limit", "ends"),
    [
        ({50: 2.9}, math.inf, False),
        ({50: 2.9}, 10, False),  # it has arrived, so it finishes its schedule
        ({50: 3.5}, 10, True),
        ({50: 2.9, 100: 3.01}, math.inf, True),
        ({100: 3.01}, math.inf, False),
        ({100: 4}, math.inf, True),
        ({125: 3.01}, math.inf, True),
        ({50: math.inf}, math.inf, True),
    ],
)
def test_a_run_goes_on_only_while_it_may_reach_the_target_in_time(losses, limit, ends):
    points = [{"step": n, "loss": loss, "seconds": n, "sent": 0} for n, loss in losses.items()]
    assert finished(points, TRIAL, Limit(limit)) == ends


@pytest.mark.parametrize("steps", [1, 7, 1000])
def test_extra_steps_are_at_the_floor_and_end_with_an_evaluation(steps):
    due = evaluations(steps)
    assert steps in due
    assert due[-1] == math.ceil(1.25 * steps)
    assert rate(steps, steps) == rate(due[-1], steps) == pytest.approx(FLOOR)


@pytest.mark.parametrize(("best", "tried"), [(8, [2, 4, 8, 16]), (4, [2, 4, 8]), (2, [1, 2, 4])])
def test_the_search_ends_with_a_worse_rate_on_either_side(best, tried):
    assert list(contest.search(lambda lr: abs(math.log(lr / best)), 4)) == tried


def test_the_cache_tells_runs_apart_by_their_settings_and_our_rules(tmp_path, monkeypatch):
    cache = Cache(tmp_path)
    cache.put(TRIAL.settings(), [1, math.inf])
    assert cache.get(TRIAL.settings()) == [1, math.inf]
    assert cache.get(replace(TRIAL, ranks=8).settings()) is None
    (tmp_path / "one_bit.py").write_text("BRIEF_WARM_UP = 17")
    monkeypatch.setattr("benchmarks.losses.field.RULES", tmp_path)
    assert cache.get(TRIAL.settings()) is None


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Returns the invented runs that a command trained, and what it saved."""
    trained = []

    def invent(trial, images):
        trained.append(trial)
        loss, sent = 3 + abs(math.log2(trial.lr / 2e-3)), 900
        if trial.entrant != DDP:
            loss, sent = loss * (1.002, 1.012)[trial.seed], 20
        return {"points": [{"loss": loss, "sent": sent}]}

    def run(*arguments):
        trained.clear()
        monkeypatch.setattr(sys, "argv", ["convergence", "--models=gpt", "--seeds=2", *arguments])
        convergence.main()
        saved = json.loads((tmp_path / "runs/benchmarks/convergence.json").read_text())
        return list(trained), saved["results"]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(contest, "train", invent)
    monkeypatch.setattr(convergence, "on_gloo_ranks", lambda work, _: work())
    monkeypatch.setattr(convergence, "keep_freed_memory", lambda: None)
    return run


def test_targets_depend_on_the_ranks_and_are_judged_on_the_mean_over_seeds(run):
    two, eight = (result["rows"] for result in run()[1])
    assert two["OneBitAdam"]["by seed"] == pytest.approx([0.2, 1.2])
    assert [two[name]["cost met"] for name in ("OneBitAdam", "ZeroOneAdam")] == [False, True]
    assert [rows["ZeroOneAdam"]["saving met"] for rows in (two, eight)] == [False, True]


def test_the_search_runs_only_on_request(run, capsys):
    assert {trial.lr for trial in run()[0]} == {models.TASKS["gpt"].lr}
    assert run("--search")[1][0]["rows"]["OneBitAdam"]["lr"] == 2e-3
    assert "best learning rate is 0.002" in capsys.readouterr().out


def test_finished_runs_are_reused_unless_named_with_fresh(run):
    run()
    assert not run()[0]
    trained, _ = run("--fresh", "--entrants=OneBitAdam")
    assert [trial.entrant for trial in trained] == ["OneBitAdam"] * 4


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--models=convnet", "--images=."], "apt-get install dataset-fashion-mnist"),
        (["--images=."], "drop --images"),
        (["--ranks=3"], "divide gpt's batch"),
        (["--ranks=1"], "at least 2"),
        (["--seeds=0"], "must be positive"),
        (["--lr=0.1", "--search"], "not allowed with"),
    ],
)
def test_bad_arguments_fail_before_any_training(run, capsys, arguments, advice):
    with pytest.raises(SystemExit):
        run(*arguments)
    assert advice in capsys.readouterr().err


def with_a_disk_each(folder):
    cache = Cache(folder / str(dist.get_rank()))
    return [cache.once({}, lambda result=result: result) for result in ("first", "second")]


@pytest.mark.slow
def test_ranks_skip_the_same_runs_though_only_the_first_has_the_cache(tmp_path):
    assert on_gloo(2, partial(with_a_disk_each, tmp_path)) == [["first", "first"]] * 2


def linear(seed):
    torch.manual_seed(seed)
    return nn.Linear(256, 256)


def with_and_without_evaluations():
    random = torch.Generator().manual_seed(1)  # not the weights' seed, or they would correlate
    examples = torch.randn(64, 256, generator=random), torch.arange(64)
    task = models.TASKS["gpt"]._replace(network=linear)
    # So that a short run has compressed and local steps, whatever the defaults.
    local = partial(ZeroOneAdam, freeze_step=2, var_freeze_step=4, local_step_scaler=1)
    warnings.filterwarnings("ignore", "Unlike in DeepSpeed")
    with (
        patch.multiple(field, OneBitAdam=partial(OneBitAdam, freeze_step=2), ZeroOneAdam=local),
        patch.dict(training.TASKS, gpt=task),
        patch.object(models, "text", lambda _: models.Data(examples, examples)),
    ):
        return {
            name: [
                train(Trial("gpt", name, 1e-3, 30, 2, link=link))["points"][-1]
                for link in (None, "any")
            ]
            for name in (DDP, "OneBitAdam", "ZeroOneAdam", OVERLAP)
        }


@pytest.mark.slow
def test_evaluations_change_neither_the_run_nor_its_bytes():
    finals = on_gloo(2, with_and_without_evaluations)[0]
    weights = 4 * 257 * 256
    for plain, evaluated in finals.values():
        assert evaluated["loss"] == plain["loss"] < math.log(256)
        assert evaluated["sent"] == pytest.approx(plain["sent"], abs=weights / 4)
    # One for each step, and DDP's broadcast as it wraps the model. The rest is Gloo's headers.
    assert 31 < finals[DDP][0]["sent"] / weights < 31.5
