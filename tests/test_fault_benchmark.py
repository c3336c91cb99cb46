"""The short form of `make bench-faults`: real processes, each with a network and a disk."""

import os

import pytest

from benchmarks import faults
from benchmarks.network import available
from benchmarks.outages.campaign import KINDS, Plan
from tests.train.runs import TEXT

pytestmark = pytest.mark.skipif(
    not os.environ.get("CI") and not available(), reason="it needs iproute2, and namespaces"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "kinds", "steps"),
    [
        ("lighthouse", ["partition", "kill in a transfer", "full disk", "freeze"], 1000),
        ("torchrun", ["wiped disk"], 600),
    ],
)
def test_a_run_goes_on_unattended(tmp_path, engine, kinds, steps):
    plan = Plan(engine, kinds, steps, calm=(5, 95), silence=2, data=str(TEXT))
    outcome = faults.run(plan, tmp_path, ["--mbit=100"])
    assert [kind for kind, _ in outcome["lost"]] == kinds
    assert (outcome["identical"], outcome["repairs"], outcome["exits"]) == (True, 0, 0)
    assert outcome["each step once"] or engine == "lighthouse"


def test_a_plan_has_every_kind_of_fault_and_follows_its_seed():
    first, again, other = (faults.planned("lighthouse", 14, seed).faults for seed in (0, 0, 1))
    assert first == again != other
    assert sorted(first) == sorted(2 * KINDS)
