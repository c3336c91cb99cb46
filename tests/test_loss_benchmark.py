"""The arithmetic and the bookkeeping of benchmarks/convergence.py."""

import json
import math
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch.distributed as dist

from benchmarks import convergence
from benchmarks.losses import clock
from benchmarks.losses.cache import Cache, NotRun
from benchmarks.losses.contest import Contest, search
from benchmarks.losses.training import FLOOR, Trial, finished, rate
from benchmarks.racing.entrants import DDP, NO_COMMUNICATION, POST_LOCAL, WARM_UP
from tests.helpers import on_gloo

# A plain step takes 0.5 s, and each bit per parameter is 1.25 MB, or 0.1 s on the link.
RACE = {
    name: {"seconds": {"median": seconds}, "over no communication": {"median": seconds / 0.5}}
    | {"MB": 1.25 * bits}
    for name, seconds, bits in [
        (NO_COMMUNICATION, 0.5, 0),
        (DDP, 3.7, 32),
        (WARM_UP, 3.8, 32),
        ("OneBitAdam", 0.6, 1),
        (POST_LOCAL, 1.5, 8),
        ("ZeroOneAdam", 0.52, 0.25),
    ]
}


def curve(like, bits, losses=()):
    return {"parameters": 800, "like": like, "sent": [100 * b for b in bits], "losses": losses}


@pytest.mark.parametrize(
    ("like", "bits", "seconds"),
    [
        ([WARM_UP, "OneBitAdam"], [32, 1], 3.8 + 0.6),
        (["OneBitAdam"] * 2, [9, 1], 1.2 + 0.8),  # an early refresh
        (["OneBitAdam"], [0], 0.6),  # never faster than in the race
        (["ZeroOneAdam"] * 4, [1, 0, 0, 0], 4 * 0.52),
        ([NO_COMMUNICATION] * 2, [0, 32], 1 + 4.0),  # an average costs what it did in the race
    ],
)
def test_steps_cost_the_races_time_and_their_surplus_bytes(like, bits, seconds):
    assert clock.elapsed(curve(like, bits), RACE)[-1] == pytest.approx(seconds)


def test_the_first_crossing_of_the_target_is_interpolated():
    losses = [(10, 5.0), (20, 4.0), (30, 4.5), (40, 3.0)]
    found = [clock.steps_to(target, losses) for target in (6, 4.25, 3, 2.9)]
    assert found == [10, 17.5, 40, None]


def test_a_run_goes_on_at_the_floor_only_while_it_may_reach_the_target():
    assert rate(100, 100) == rate(120, 100) == pytest.approx(FLOOR)
    assert not finished([(50, 2.9)], 100, 3)
    assert finished([(50, 2.9), (100, 3.01)], 100, 3)
    assert not finished([(100, 3.01)], 100, 3)
    assert finished([(100, 4)], 100, 3)
    assert finished([(125, 3.01)], 100, 3)
    assert finished([(50, math.inf)], 100, 3)


@pytest.mark.parametrize(("best", "tried"), [(8, [2, 4, 8, 16]), (4, [2, 4, 8]), (2, [1, 2, 4])])
def test_the_search_ends_with_a_worse_rate_on_either_side(best, tried):
    assert list(search(lambda lr: abs(math.log(lr / best)), 4)) == tried


def test_the_cache_tells_runs_apart_by_their_settings(tmp_path):
    cache, trial = Cache(tmp_path), Trial("gpt", "OneBitAdam", 1e-3)
    cache.put(trial.settings(), [1, math.inf])
    assert cache.get(trial.settings()) == [1, math.inf]
    with pytest.raises(NotRun):
        cache.get(replace(trial, seed=1).settings())


def run_command(monkeypatch, folder, *arguments):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", ["convergence", *arguments])
    monkeypatch.setattr("os.environ", {})
    convergence.main()


def test_cached_curves_are_timed_and_plotted_without_training(tmp_path, monkeypatch):
    results = tmp_path / convergence.RESULTS
    cache = Cache(results / "convergence-cache")

    def invent(trial):
        final = 3 + abs(math.log2(trial.lr / 2e-3))
        made = curve([DDP] * 800, [32] * 800, [(200, 7), (400, 6), (600, 5), (800, final)])
        if trial.entrant != DDP:
            made = curve([trial.entrant] * 900, [1] * 900, [(800, 3.03), (900, 2.97)])
        cache.put(trial.settings(), made)
        return made

    invent(Contest(["gpt"], [], 1, cache, Path()).trial("gpt", "OneBitAdam", 0, invent))
    (results / "race.json").write_text(json.dumps({"links": {clock.LINK: RACE}}))
    run_command(monkeypatch, tmp_path, "--cached")
    rows = json.loads((results / "convergence.json").read_text())["models"]["gpt"]["entrants"]
    (exact,), (ours,) = (row["seeds"] for row in rows.values())
    assert rows["OneBitAdam"]["lr"] == 2e-3
    assert ours["cost in %"] == pytest.approx(1)
    seconds = [seed["until reached or given up"]["modelled seconds"] for seed in (exact, ours)]
    assert seconds == pytest.approx([800 * 3.7, 850 * 0.6])
    assert (results / "convergence.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--images", "."], "apt-get install dataset-fashion-mnist"),
        (["--race", "absent.json"], "make bench-race"),
        (["--models", "gpt", "--lr", "0.1"], "give --scenarios too"),
        (["--seeds", "0"], "must be positive"),
        (["--fine-tune"], "make bench-fine-tuning"),
        (["--fine-tune", "--cached"], "runs alone"),
    ],
)
def test_bad_arguments_fail_before_any_training(tmp_path, monkeypatch, capsys, arguments, advice):
    with pytest.raises(SystemExit):
        run_command(monkeypatch, tmp_path, *arguments)
    assert advice in capsys.readouterr().err


def test_a_launcher_must_start_two_ranks(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["convergence", "--cached"])
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(SystemExit):
        convergence.arguments()
    assert "trains on 2 ranks, but the launcher started 3" in capsys.readouterr().err


def resumed_with_a_disk_each(folder):
    cache, trained = Cache(folder / str(dist.get_rank())), []

    def train(trial, images):
        trained.append(trial.lr)
        return curve([DDP], [32], [(800, 3 + abs(math.log2(trial.lr / 1e-3)))])

    if dist.get_rank() == 0:
        cache.put(Trial("gpt", DDP, 1e-3).settings(), curve([DDP], [32], [(800, 3)]))
    with patch("benchmarks.losses.contest.train", train):
        Contest(["gpt"], [], 1, cache, Path()).run()
    return trained


@pytest.mark.slow
def test_ranks_train_the_same_runs_though_only_the_first_has_the_cache(tmp_path):
    assert on_gloo(2, partial(resumed_with_a_disk_each, tmp_path)) == [[5e-4, 2e-3]] * 2
