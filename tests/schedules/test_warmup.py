import math

import pytest

from compressed_optim.schedules import WarmupLR
from tests.helpers import parameters
from tests.schedules.helpers import optimizer, rates


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"warmup_num_steps": 4}, [0, 0, 0.5, math.log(3, 4), 1, 1, 1]),
        ({"warmup_num_steps": 4, "warmup_type": "linear"}, [0, 0, 0.25, 0.5, 0.75, 1, 1]),
        ({"warmup_num_steps": 1}, [0, 0, 1, 1]),
        ({"warmup_num_steps": 4, "warmup_type": "linear", "last_batch_iteration": 2}, [0.5, 0.75]),
    ],
)
def test_each_group_rises_to_its_own_learning_rate(options, expected):
    adam = optimizer()
    seen = rates(adam, WarmupLR(adam, **options), len(expected))
    assert seen.tolist() == [pytest.approx([rate, rate / 2]) for rate in expected]


@pytest.mark.parametrize(("peak", "expected"), [(None, 0.25), (2.0, 2.0), ([3.0, 4.0], 0.25)])
def test_a_group_that_is_added_later_joins_the_schedule(peak, expected):
    adam = optimizer()
    scheduler = WarmupLR(adam, warmup_max_lr=peak, warmup_num_steps=4)
    adam.add_param_group({"params": parameters([(1,)]), "lr": 0.25})
    assert rates(adam, scheduler, 6)[[2, 5], 2].tolist() == pytest.approx([expected / 2, expected])


def test_the_length_may_be_a_fraction_of_the_run():
    scheduler = WarmupLR(adam := optimizer(), warmup_num_steps=0.25 * 10, warmup_type="linear")
    assert rates(adam, scheduler, 5)[:, 0].tolist() == [0, 0, 0.4, 0.8, 1]
