"""Overflows, kills, resumes and resizes cost a run next to nothing.

The long form: pytest tests/faults -k 'long_campaign or loses_steps' -s
"""

import functools
import random
from collections import Counter

import pytest

from tests.conftest import slow
from tests.faults import campaign
from tests.faults.training import OPTIONS, Kill
from tests.launchers.running import require_mpi

EVERY_PHASE = "ZeroOneAdam"  # it takes exact, compressed and local steps
TOLERANCE = 0.005
QUICK = {"kills": 3, "overflows": 6, "sizes": [2, 3]}
LONG = {"kills": 12, "overflows": 15, "sizes": [2, 3, 4]}
LEAST_PER_LONG_RUN = 25  # eight runs make 200


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    @functools.cache
    def loss(kind):
        """On two ranks, where every transport gives the same bits."""
        return campaign.run(kind, "gloo", campaign.Plan(), tmp_path_factory.mktemp(kind) / "run")[0]

    return loss


@pytest.fixture(scope="module")
def totals():
    yield (counts := Counter())
    print(f"\n{faults(counts)} faults in all: {dict(sorted(counts.items()))}")


def faults(counts):
    return sum(count for name, count in counts.items() if not name.startswith("("))


@pytest.fixture
def survive(undisturbed, totals, tmp_path, pytestconfig):
    def run(kind, transport, form):
        """Checks the final loss, and returns the number of faults that struck."""
        if transport == "mpi":
            require_mpi()
        seed = pytestconfig.getoption("--campaign-seed", default=0)
        sizes = pytestconfig.getoption("--campaign-ranks", default=None) or form["sizes"]
        plan = campaign.plan(random.Random(f"{seed} {kind} {transport}"), **form | {"sizes": sizes})
        loss, counts = campaign.run(kind, transport, plan, tmp_path / "run")
        totals.update(counts)
        cost = loss / undisturbed(kind) - 1
        print(f"\n{kind} over {transport}: {faults(counts)} faults, loss {loss:.4f} ({cost:+.3%})")
        assert abs(cost) < TOLERANCE
        return faults(counts)

    return run


@pytest.mark.parametrize("transport", ["gloo", *slow(["mpi"])])
@pytest.mark.parametrize("kind", [EVERY_PHASE, *slow(k for k in OPTIONS if k != EVERY_PHASE)])
def test_a_run_survives_its_faults(kind, transport, survive):
    assert survive(kind, transport, QUICK) >= QUICK["overflows"]


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["gloo", "mpi"])
@pytest.mark.parametrize("kind", OPTIONS)
def test_a_run_survives_the_long_campaign(kind, transport, survive):
    assert survive(kind, transport, LONG) >= LEAST_PER_LONG_RUN


@pytest.mark.slow
@pytest.mark.parametrize("kind", OPTIONS)
def test_a_script_that_loses_steps_is_found_out(kind, undisturbed, tmp_path):
    plan = campaign.Plan([2, 2, 2], [Kill(step, "step", 1, 0.5) for step in (55, 115)])
    loss, _ = campaign.run(kind, "gloo", plan, tmp_path / "run", lose_steps=True)
    cost = loss / undisturbed(kind) - 1
    print(f"\n{kind} with steps lost: loss {loss:.4f} ({cost:+.3%})")
    assert cost > TOLERANCE
