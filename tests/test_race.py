"""The race's bookkeeping and the scaling fit, on runs that are simulated."""

import json
import math
import sys
from pathlib import Path

import pytest

from benchmarks import race, scaling
from benchmarks.losses.training import evaluations, finished
from benchmarks.racing import standings
from benchmarks.racing.links import LINKS
from benchmarks.racing.plot import plot
from compressed_optim.cli.doctor.forecast import Workload, forecast

FP16, POWER = "DDP, fp16 hook", "PowerSGD, rank 1"
# Seconds per step, and the step at which the loss is 3.
PACES = {
    "DDP": (2, 40),
    "OneBitAdam": (1, 40),
    "ZeroOneAdam": (1, 44),
    FP16: (3, 40),
    POWER: (1, 42),
}


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Returns the runs that a command trained, and what it saved."""
    trained = []

    def train(trial, limit):
        trained.append((trial.entrant, trial.link))
        (pace, arrival), points = PACES[trial.entrant], []
        for step in evaluations(trial.steps):
            loss = 3 + (arrival - step) / 100
            points.append({"step": step, "loss": loss, "seconds": pace * step, "sent": 1e6 * step})
            if finished(points, trial, limit):
                break
        return {"parameters": 10**6, "step_time": 0.5, "points": points}

    def run(*arguments):
        trained.clear()
        monkeypatch.setattr(sys, "argv", ["race", "--steps=40", "--entrants", *PACES, *arguments])
        race.Race(race.arguments()).run()
        return list(trained), json.loads(Path("runs/benchmarks/race.json").read_text())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(race, "train", train)
    monkeypatch.setattr(race.network, "on_hosts", lambda work, *_, **__: [work()])
    monkeypatch.setattr(race, "plot", lambda *_: None)
    return run


def test_the_first_crossing_of_the_target_is_interpolated():
    points = [{"seconds": s, "loss": loss} for s, loss in [(10, 5), (20, 4), (30, 4.5), (40, 3)]]
    found = [standings.seconds_to(target, points) for target in (6, 4.25, 3, 2.9)]
    assert found == [10, 17.5, 40, None]


def test_a_modelled_entrant_pays_the_extra_travel_of_its_bytes(run):
    trained, results = run("--links", "100 Mbit")
    assert [link for name, link in trained if name == "DDP"] == ["1 Gbit"]
    rows = results["links"]["100 Mbit"]
    assert [name for name, row in rows.items() if row["modelled"]] == ["DDP"]
    assert rows["DDP"]["seconds"] - 80 == pytest.approx(0.9 * 40 * 8 / 100, rel=0.06)


def test_a_peer_that_has_lost_is_stopped_and_runs_again_given_more_patience(run, capsys):
    _, results = run("--links", "1 Gbit")
    assert results["links"]["1 Gbit"][FP16]["points"][-1]["step"] == 20  # first after 1.25 * 44 s
    assert "> 60.0 s" in capsys.readouterr().out
    trained, results = run("--links", "1 Gbit", "--patience", "inf")
    assert trained == [(FP16, "1 Gbit")]
    assert results["links"]["1 Gbit"][FP16]["seconds to target"] == 120


def test_finished_runs_are_reused_unless_named_with_fresh(run):
    run("--links", "1 Gbit")
    assert run()[0] == [(name, "100 Mbit") for name in list(PACES)[1:]]
    trained, _ = run("--fresh", "--entrants", "OneBitAdam")
    assert trained == [("OneBitAdam", "1 Gbit"), ("OneBitAdam", "100 Mbit")]
    assert run("--fresh", "--entrants", "DDP")[0] == [("DDP", "1 Gbit")]


def test_ours_must_arrive_before_every_peer(run):
    _, results = run("--links", "1 Gbit")
    arrivals = {said: met for said, met in results["targets"].items() if "reaches" in said}
    assert list(arrivals.values()) == [True, False]
    assert f"behind {POWER}" in list(arrivals)[1]


@pytest.mark.parametrize(("slowdown", "met"), [(0.8, False), (1.1, True), (1.3, False)])
def test_the_forecast_is_judged_against_the_scheduled_steps(slowdown, met):
    plan = forecast(Workload(10**6, 0.5, 40), LINKS["100 Mbit"].nominal())["DDP"]
    points = [{"step": 40, "loss": 3, "seconds": slowdown * plan.seconds, "sent": 1}]
    curve = {"parameters": 10**6, "step_time": 0.5, "points": points}
    row = standings.standing("DDP", "100 Mbit", curve, 40, 3)
    assert list(standings.judge({"100 Mbit": {"DDP": row | {"modelled": False}}}).values()) == [met]
    assert not standings.judge({"100 Mbit": {"DDP": row | {"modelled": True}}})


def test_the_plot_is_drawn_although_a_run_diverged(run, tmp_path):
    links = run()[1]["links"]
    links["1 Gbit"][POWER]["points"][-1]["loss"] = math.inf
    plot(links, tmp_path / "race.png")
    assert (tmp_path / "race.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--steps", "0"], "must be positive"),
        (["--modelled", "OneBitLamb"], "--entrants lacks"),
        (["--modelled", "DDP", "--links", "1 Gbit"], "needs a slower link"),
        (["--patience", "0.5"], "at least 1"),
        (["--patience", "2", "--entrants", POWER], "an entrant of ours"),
    ],
)
def test_bad_arguments_fail_before_any_training(run, capsys, arguments, advice):
    with pytest.raises(SystemExit):
        run(*arguments)
    assert advice in capsys.readouterr().err


def test_the_fit_finds_a_links_bandwidth_although_computation_hides_some_travel():
    rows = [{"ranks": 2, "parameters": n * 10**6, "busy": n * 1e-3} for n in (1, 4, 16, 250)]
    for row in rows:
        row["seconds"] = scaling.modelled(row, 2e-3, 1e9)
    rows[-1]["seconds"] *= 2  # held out
    link = scaling.fit(rows, 3)
    assert (link["latency"], link["bandwidth"]) == pytest.approx((2e-3, 1e9), rel=0.01)
    assert rows[-1]["modelled"] == pytest.approx(rows[-1]["seconds"] / 2, rel=0.01)
