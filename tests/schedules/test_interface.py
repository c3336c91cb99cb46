import io

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR, LRScheduler, SequentialLR

from compressed_optim import schedules
from compressed_optim.warnings import CompressedOptimWarning
from tests.helpers import parameters
from tests.schedules.helpers import optimizer, rates, with_betas

EXAMPLES = {
    "CosineDecay": {"step_each_epoch": 2, "epochs": 9},
    "ExponentialDecay": {"gamma": np.float64(0.9)},
    "InverseTimeDecay": {"decay_rate": 0.5, "decay_steps": np.int64(3), "staircase": True},
    "LRRangeTest": {"lr_range_test_step_size": 3},
    "NaturalExpDecay": {"gamma": 0.1, "learning_rate": (0.3, 0.2)},
    "NoamDecay": {"d_model": 64, "warmup_steps": 9},
    "OneCycle": {"cycle_min_lr": 0.1, "cycle_max_lr": [0.7, 0.2], "cycle_first_step_size": 8},
    "PiecewiseDecay": {"boundaries": np.array([3, 9]), "values": [0.3, [0.2, 0.1], 0.05]},
    "PolynomialDecay": {"decay_steps": 5, "cycle": True},
    "Pow2DecayWithLinearWarmup": {"warmup_steps": 4, "total_steps": 15},
    "WarmupCosineLR": {"total_num_steps": 15, "warmup_num_steps": 4},
    "WarmupDecayLR": {"total_num_steps": 15, "warmup_num_steps": 4},
    "WarmupLR": {"warmup_min_lr": 0.1, "warmup_max_lr": [0.7, 0.2], "warmup_num_steps": 12},
}


def build(name, adam, **changes):
    return getattr(schedules, name)(adam, **EXAMPLES[name] | changes)


def through_a_file(owner):
    torch.save(owner.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("name", schedules.__all__)
@pytest.mark.parametrize(
    "order",
    ["build optimizer scheduler", "build scheduler optimizer", "optimizer build scheduler",
     "build scheduler"],
)  # fmt: skip
def test_it_resumes_exactly_whatever_is_loaded_first(name, order):
    first, second = optimizer(), optimizer()
    rates(first, before := build(name, first), 7)
    assert isinstance(before, LRScheduler)
    for action in order.split():
        if action == "build":
            after = build(name, second)
        elif action == "optimizer":
            second.load_state_dict(through_a_file(first))
        else:
            after.load_state_dict(through_a_file(before))
    assert after.get_last_lr() == before.get_last_lr()
    assert torch.equal(rates(second, after, 14, with_betas), rates(first, before, 14, with_betas))


@pytest.mark.parametrize("stop", [2, 9, 14])
def test_loading_leaves_the_learning_rate_alone_while_another_scheduler_has_its_turn(stop):
    def chain(adam):
        parts = [build("WarmupLR", adam), ExponentialLR(adam, 0.9), build("CosineDecay", adam)]
        return adam, SequentialLR(adam, parts, milestones=[5, 12])

    first, second = chain(optimizer()), chain(optimizer())
    rates(*first, stop)
    for source, target in zip(first, second, strict=True):
        target.load_state_dict(through_a_file(source))
    assert torch.equal(rates(*second, 12), rates(*first, 12))


def test_a_learning_rate_that_is_a_tensor_is_changed_in_place():
    adam = torch.optim.Adam(parameters([(1,)]), lr=(rate := torch.tensor(1.0)))
    scheduler = schedules.ExponentialDecay(adam, gamma=0.5)
    rates(adam, scheduler, 1)
    saved = through_a_file(scheduler)
    rates(adam, scheduler, 2)
    assert rate == 0.125
    scheduler.load_state_dict(saved)
    assert rate == 0.5


def test_the_state_of_another_schedule_is_refused():
    for other in (build("WarmupLR", optimizer()), ExponentialLR(optimizer(), 0.9)):
        with pytest.raises(ValueError, match="not of WarmupDecayLR"):
            build("WarmupDecayLR", optimizer()).load_state_dict(other.state_dict())


@pytest.mark.parametrize(
    ("name", "changes", "problem"),
    [
        ("WarmupLR", {"warmup_type": "cubic"}, "warmup_type should be 'log' or"),
        ("WarmupLR", {"warmup_num_steps": 0}, "warmup_num_steps should be .* equal to 1"),
        ("WarmupLR", {"warmup_max_lr": [1]}, "warmup_max_lr has 1 values, but there are 2"),
        ("WarmupLR", {"warmup_min_lr": -1}, "warmup_min_lr should be .* equal to 0, but is -1"),
        ("WarmupLR", {"warmup_max_lr": "auto"}, "warmup_max_lr should be a number, but is 'auto'"),
        ("WarmupLR", {"last_batch_iteration": -2}, "last_batch_iteration should be"),
        ("WarmupDecayLR", {"warmup_num_steps": 16}, r"\(16\) is more than total_num_steps \(15\)"),
        ("WarmupCosineLR", {"total_num_steps": 3}, "is more than total_num_steps"),
        ("WarmupCosineLR", {"cos_min_ratio": 10}, "cos_min_ratio should be less .* to 1"),
        ("Pow2DecayWithLinearWarmup", {"warmup_steps": 16}, "is more than total_steps"),
        ("Pow2DecayWithLinearWarmup", {"end_lr": 0.6}, "end_lr .* parameter group 1"),
        ("NoamDecay", {"d_model": 1.5}, "d_model should be a valid integer"),
        ("PiecewiseDecay", {"boundaries": [9, 3]}, "boundaries must increase"),
        ("PiecewiseDecay", {"boundaries": 3}, "boundaries should be a valid list"),
        ("PiecewiseDecay", {"values": [1, 2]}, "one entry more than boundaries"),
        ("ExponentialDecay", {"gamma": 1.1}, "gamma should be at most 1"),
        ("ExponentialDecay", {"decay_rate": 0.5}, "either gamma or decay_rate"),
        ("NaturalExpDecay", {"gamma": None}, "either gamma or decay_rate"),
        ("InverseTimeDecay", {"staircase": "false"}, "staircase should be True or False"),
        ("PolynomialDecay", {"power": 0}, "power should be greater than 0"),
        ("CosineDecay", {"learning_rate": float("nan")}, "learning_rate should be a finite"),
        ("OneCycle", {"cycle_max_mom": [0.9, 1]}, "cycle_max_mom should be less than 1"),
        ("LRRangeTest", {"lr_range_test_step_size": True}, "step_size should be a number"),
    ],
)
def test_a_bad_argument_is_named_and_the_optimizer_is_untouched(name, changes, problem):
    adam = optimizer()
    with pytest.raises((TypeError, ValueError), match=problem):
        build(name, adam, **changes)
    assert [with_betas(group) for group in adam.param_groups] == [[r, 0.9, 0.999] for r in (1, 0.5)]


@pytest.mark.parametrize(
    ("kind", "changes", "remark"),
    [
        (torch.optim.SGD, {}, "the optimizer has no betas"),
        (torch.optim.Adam, {"decay_lr_rate": 1}, "unused without decay_step_size"),
        (torch.optim.Adam, {"cycle_momentum": False, "cycle_min_mom": 0}, "without cycle_momentum"),
    ],
)
def test_one_cycle_names_the_arguments_that_do_nothing(kind, changes, remark):
    with pytest.warns(CompressedOptimWarning, match=remark):
        build("OneCycle", optimizer(kind), **changes)


def test_one_cycles_momentum_stops_short_of_one():
    scheduler = build("OneCycle", adam := optimizer(), decay_step_size=1, decay_mom_rate=0.1)
    momenta = rates(adam, scheduler, 20, with_betas)[16:, 0, 1]
    assert momenta.tolist() == pytest.approx([0.9, 0.99, 0.999, 0.999])
