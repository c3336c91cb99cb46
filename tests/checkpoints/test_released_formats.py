"""What earlier versions wrote opens whole, and goes on as it did with them.

875211b is release 0.1.0. 7259c3f wrote the first state dicts of version 4. formats.py has the runs.
"""

from collections import Counter
from pathlib import Path

import pytest
import torch

from tests.checkpoints import formats
from tests.checkpoints.released_rule import released_rule
from tests.helpers import on_gloo

SAVED = Path(__file__).parent / "saved"
RELEASE, VERSION_4 = "875211b", "7259c3f"
OUTCOMES = {
    (commit, *name.split("/")): outcome
    for commit in (RELEASE, VERSION_4)
    for name, outcome in torch.load(SAVED / commit / "outcomes.pt", weights_only=True).items()
}
pytestmark = pytest.mark.filterwarnings(f"ignore:{formats.EXPECTED}")


def saved_in(*ways):
    return pytest.mark.parametrize(("commit", "way", "case"), [k for k in OUTCOMES if k[1] in ways])


def assert_goes_on(found, expected):
    """A step moves a weight by about 0.01. Some of the state is now rounded to float16."""
    for ours, theirs in zip(found, expected, strict=True):
        for now, then in zip(ours, theirs, strict=True):
            assert now["stats"] == then["stats"]
            torch.testing.assert_close(now["weights"], then["weights"], rtol=0, atol=1e-4)


def tensors_in(value):
    """The momentum of local steps migrates from float32 to float16."""
    if isinstance(value, torch.Tensor):
        return Counter([(value.dtype, *value.flatten().tolist())])
    if isinstance(value, dict) and "update" in value and "denominator" in value:
        value = value | {"update": value["update"].half()}
    parts = value.values() if isinstance(value, dict) else value
    if isinstance(value, dict | list | tuple):
        return sum(map(tensors_in, parts), Counter())
    return Counter()


@saved_in("state-dicts")
def test_no_tensor_of_a_state_dict_is_lost(commit, way, case):
    def work(folder, case, _, transport):
        saved = torch.load(folder / f"{case}-{transport.rank}.pt", weights_only=True)
        expected, run = tensors_in(saved), formats.Run(case, 1, transport)
        run.load_state(saved)
        assert not expected - tensors_in(run.state())

    formats.on_threads(work, SAVED / commit / way, case, False)


@saved_in("state-dicts", "folders")
def test_an_unsharded_run_goes_on(commit, way, case):
    through = formats.through_a_folder if way == "folders" else formats.through_state_dicts
    with released_rule():
        found = formats.on_threads(through, SAVED / commit / way, case, False)
    assert_goes_on(found, OUTCOMES[commit, way, case])


# torch 2.13 pickled these DTensors, with classes of its own that 2.11 lacks.
PICKLED = ["sharded-state-dicts"] * (torch.__version__ >= "2.13")


@released_rule()
def on_a_mesh():
    ways = {RELEASE: [*PICKLED, "sharded-folders"], VERSION_4: PICKLED}
    return {commit: formats.on_a_mesh(SAVED / commit, False, ways[commit]) for commit in ways}


@pytest.fixture(scope="module")
def sharded():
    return on_gloo(4, on_a_mesh)


@saved_in(*PICKLED, "sharded-folders")
def test_a_sharded_run_goes_on(sharded, commit, way, case):
    assert_goes_on([rank[commit][f"{way}/{case}"] for rank in sharded], OUTCOMES[commit, way, case])


@released_rule()
def in_frameworks():
    return formats.in_frameworks(SAVED / RELEASE, False)


@pytest.fixture(scope="module")
def frameworks():
    return formats.by_name(on_gloo(2, in_frameworks))


@saved_in("accelerate", "lightning")
def test_a_frameworks_run_goes_on_from_each_ranks_file(frameworks, commit, way, case):
    assert_goes_on(frameworks[f"{way}/{case}"], OUTCOMES[commit, way, case])
