"""The race's turns and the scaling fit, on a clock that is simulated."""

from types import SimpleNamespace

import pytest
import torch.distributed as dist

from benchmarks import race, scaling
from benchmarks.racing import targets
from benchmarks.racing.entrants import DDP, NO_COMMUNICATION, OVERLAP, Entrant

COMPUTE = 0.25


class Clock:
    now = 0.0
    busy_until = 0.0  # the link

    def perf_counter(self):
        return self.now


class Optimizer:
    def __init__(self, clock, seconds, background):
        self.clock, self.seconds, self.background = clock, seconds, background

    def step(self):
        assert self.background or self.clock.busy_until <= self.clock.now
        self.wait_for_background()
        self.clock.busy_until = self.clock.now + self.seconds
        if not self.background:
            self.wait_for_background()

    def wait_for_background(self):
        self.clock.now = max(self.clock.now, self.clock.busy_until)

    state_dict = wait_for_background


@pytest.fixture
def run(monkeypatch):
    clock = Clock()

    def backward():
        clock.now += COMPUTE

    def entrant(*seconds, **options):
        background = options.get("background")
        settings = {str(s): lambda _, s=s: Optimizer(clock, s, background).step for s in seconds}
        return Entrant(settings, **options)

    def run(exchange):
        field = {
            NO_COMMUNICATION: entrant(0),
            DDP: entrant(5, 4),
            "PowerSGD": entrant(0.25),
            "OneBitAdam": entrant(0.125, ours=True),
            OVERLAP: entrant(exchange, ours=True, background=True),
        }
        monkeypatch.setattr(race, "entrants", lambda: field)
        return race.race(20, None, "100 Mbit")

    model = SimpleNamespace(backward=backward, parameters=list)
    monkeypatch.setattr(race, "Transformer", lambda **_: model)
    monkeypatch.setattr(race, "time", clock)
    monkeypatch.setattr(race.network, "link_bytes", lambda: (0, 0))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield run
    dist.destroy_process_group()


@pytest.mark.parametrize(("exchange", "ratio"), [(0.125, 1), (0.75, 3)])
def test_a_background_exchange_costs_what_it_would_in_a_long_run(run, exchange, ratio):
    assert run(exchange)[OVERLAP]["over no communication"]["mean"] == pytest.approx(ratio)


def test_close_entrants_get_every_round_and_slow_ones_few_at_their_best_setting(run):
    results = run(0.125)
    assert [row["turns"] for row in results.values()] == [21, 3, 20, 20, 20]
    assert results[DDP]["setting"] == "4"
    assert results["PowerSGD"]["over DDP"]["median"] == pytest.approx(0.5 / 4.25)


def test_the_time_in_step_is_told_apart_from_the_passes(run):
    results = run(0.75)
    assert results["OneBitAdam"]["seconds in step()"]["median"] == 0.125
    assert results[OVERLAP]["seconds in step()"]["median"] == 0.75 - COMPUTE


def test_targets_are_judged_against_the_floor_and_the_fastest_peer(run):
    results = run(0.75)
    results["OneBitAdam"]["MB"] = 1.25  # a tenth of a second
    rows = targets.judge({"100 Mbit": results})
    assert [row["ratio"] for row in rows] == pytest.approx([0.375 / 0.35, 0.375 / 0.5, 3])
    assert [row["met"] for row in rows] == [True, True, False]
    assert "(PowerSGD)" in rows[1]["against"]


def test_the_fit_finds_a_links_bandwidth_although_computation_hides_some_travel():
    rows = [{"ranks": 2, "parameters": n * 10**6, "busy": n * 1e-3} for n in (1, 4, 16, 250)]
    for row in rows:
        row["seconds"] = scaling.modelled(row, 2e-3, 1e9)
    rows[-1]["seconds"] *= 2  # held out
    link = scaling.fit(rows, 3)
    assert (link["latency"], link["bandwidth"]) == pytest.approx((2e-3, 1e9), rel=0.01)
    assert rows[-1]["modelled"] == pytest.approx(rows[-1]["seconds"] / 2, rel=0.01)
