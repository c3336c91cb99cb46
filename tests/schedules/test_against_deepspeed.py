import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compressed_optim import schedules
from tests.schedules.helpers import optimizer, rates, with_betas


def per_group(high):
    one = st.floats(0, high).map(lambda value: round(value, 4))
    return one | st.lists(one, min_size=2, max_size=2)


RATE, SHARE = per_group(1), st.floats(0, 1).map(lambda value: round(value, 3))
RISE, TOTAL = {"warmup_num_steps": st.integers(1, 12)}, {"total_num_steps": st.integers(12, 30)}
SHAPE = {"warmup_type": st.sampled_from(["log", "linear"])}
BOUNDS = {"warmup_min_lr": RATE, "warmup_max_lr": RATE}
# For each class, the arguments that are always given, and those that are sometimes left out.
ARGUMENTS = {
    "WarmupLR": ({}, RISE | SHAPE | BOUNDS),
    "WarmupDecayLR": (RISE | TOTAL, SHAPE | BOUNDS),
    "WarmupCosineLR": (RISE | TOTAL, SHAPE | {"warmup_min_ratio": SHARE, "cos_min_ratio": SHARE}),
    "LRRangeTest": (
        {},
        {
            "lr_range_test_min_lr": RATE,
            "lr_range_test_step_size": st.integers(1, 9),
            "lr_range_test_step_rate": SHARE,
            "lr_range_test_staircase": st.booleans(),
        },
    ),
    "OneCycle": (
        {"cycle_min_lr": RATE, "cycle_max_lr": RATE, "cycle_first_step_size": st.integers(1, 12)},
        {
            "cycle_second_step_size": st.integers(0, 12),
            "cycle_first_stair_count": st.integers(0, 7),
            "cycle_second_stair_count": st.integers(0, 7),
            "decay_step_size": st.integers(0, 5),
            "decay_lr_rate": SHARE,
            "decay_mom_rate": SHARE.map(lambda share: share / 400),
            "cycle_momentum": st.booleans(),
            "cycle_min_mom": per_group(0.9),
            "cycle_max_mom": per_group(0.9),
        },
    ),
}

pytestmark = pytest.mark.filterwarnings("ignore:OneCycle. .* unused")


@pytest.fixture(scope="module")
def theirs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DS_ACCELERATOR", "cpu")
        return pytest.importorskip("deepspeed.runtime.lr_schedules")


@pytest.mark.parametrize("name", ARGUMENTS)
@settings(max_examples=60)
@given(data=st.data())
def test_every_step_gets_deepspeeds_rate_and_betas(theirs, name, data):
    always, sometimes = ARGUMENTS[name]
    options = data.draw(st.fixed_dictionaries(always, optional=sometimes))
    start = data.draw(st.sampled_from([-1, -1, 0, 7]))
    seen = []
    for library in (schedules, theirs):
        adam = optimizer(torch.optim.Adam)
        scheduler = getattr(library, name)(adam, **options, last_batch_iteration=start)
        if library is theirs and start >= 0:
            scheduler.step(start)  # its constructor then leaves the optimizer's rate alone
        seen.append(rates(adam, scheduler, 36, with_betas))
    torch.testing.assert_close(*seen, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize(
    ("name", "required"),
    [("WarmupLR", ()), ("WarmupDecayLR", (3000,)), ("WarmupCosineLR", (3000,)),
     ("LRRangeTest", ()), ("OneCycle", (0.1, 0.7))],
)  # fmt: skip
@pytest.mark.parametrize("position", [500, 2500])
def test_a_run_goes_on_from_deepspeeds_saved_state(theirs, name, required, position):
    first, second = optimizer(torch.optim.Adam), optimizer(torch.optim.Adam)
    before = getattr(theirs, name)(first, *required)
    before.step(position)
    after = getattr(schedules, name)(second, *required)
    after.load_state_dict(before.state_dict())
    expected = rates(first, before, 3, with_betas)
    torch.testing.assert_close(rates(second, after, 3, with_betas), expected, rtol=1e-12, atol=0)
    assert after.last_batch_iteration == before.last_batch_iteration > position
