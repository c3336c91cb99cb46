import math

import pytest
import torch

from compressed_optim import AdamW
from compressed_optim.schedules import WarmupLR
from tests.helpers import parameters


def optimizer():
    first, second = parameters([(1,), (1,)])
    return AdamW([{"params": [first]}, {"params": [second], "lr": 0.5}], lr=1.0)


def rates(optimizer, scheduler, steps):
    seen = []
    for _ in range(steps):
        seen.append([group["lr"] for group in optimizer.param_groups])
        optimizer.step()
        scheduler.step()
    return torch.tensor(seen, dtype=torch.float64)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"warmup_num_steps": 4}, [0, 0, 0.5, math.log(3, 4), 1, 1, 1]),
        ({"warmup_num_steps": 4, "warmup_type": "linear"}, [0, 0, 0.25, 0.5, 0.75, 1, 1]),
        ({"warmup_num_steps": 1}, [0, 0, 1, 1]),
        ({"warmup_num_steps": 4, "warmup_type": "linear", "last_batch_iteration": 2}, [0.5, 0.75]),
    ],
)
def test_each_group_rises_to_its_own_rate(options, expected):
    adam = optimizer()
    seen = rates(adam, WarmupLR(adam, **options), len(expected))
    assert seen.tolist() == [pytest.approx([rate, rate / 2]) for rate in expected]


@pytest.mark.parametrize(("peak", "expected"), [(None, 0.25), (2.0, 2.0), ([3.0, 4.0], 0.25)])
def test_a_group_that_is_added_later_joins_the_schedule(peak, expected):
    adam = optimizer()
    scheduler = WarmupLR(adam, warmup_max_lr=peak, warmup_num_steps=4)
    adam.add_param_group({"params": parameters([(1,)]), "lr": 0.25})
    assert rates(adam, scheduler, 6)[[2, 5], 2].tolist() == pytest.approx([expected / 2, expected])


def test_it_resumes_exactly():
    first, second = optimizer(), optimizer()
    schedulers = [WarmupLR(adam, 0.1, [0.7, 0.2], 20) for adam in (first, second)]
    assert rates(first, schedulers[0], 7)[0].tolist() == [0.1, 0.1]
    second.load_state_dict(first.state_dict())
    schedulers[1].load_state_dict(schedulers[0].state_dict())
    rest = rates(first, schedulers[0], 20)
    assert torch.equal(rest, rates(second, schedulers[1], 20))
    assert rest[-1].tolist() == pytest.approx([0.7, 0.2])


@pytest.mark.parametrize(
    "option",
    [
        {"warmup_type": "cubic"},
        {"warmup_num_steps": 0},
        {"warmup_max_lr": [1]},
        {"warmup_min_lr": -1},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        WarmupLR(optimizer(), **option)
