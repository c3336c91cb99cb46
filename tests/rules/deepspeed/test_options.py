import pytest
import torch
from torch import nn

import compressed_optim
from compressed_optim.comm.transports.threads import simulate
from tests.helpers import assert_identical, flat, parameters, set_gradients, take_steps
from tests.rules.deepspeed.runs import (
    OPTIONS,
    SHAPES,
    STEPS,
    build,
    each_optimizer,
    recorded_warnings,
)


@pytest.mark.parametrize(
    ("name", "options", "exact"),
    [
        ("OneBitAdam", {"freeze_step": 0}, 1),
        ("OneBitAdam", {"freeze_step": 2}, 1),
        ("OneBitLamb", {"freeze_step": 3}, 2),
        ("ZeroOneAdam", {"var_freeze_step": 0}, 1),
        ("ZeroOneAdam", {"var_freeze_step": 2, "var_update_scaler": 16}, 2),
        ("ZeroOneAdam", {"var_freeze_step": 9, "var_update_scaler": 3}, 3),
        ("ZeroOneAdam", {"var_freeze_step": 9, "var_update_scaler": 4}, 5),
    ],
)
def test_the_announced_exact_steps_are_those_taken(name, options, exact):
    optimizer, params = build(name, None, **options)
    assert optimizer.options.exact_steps == exact
    take_steps(optimizer, params, exact, 0)
    assert optimizer.stats()["phase"] == "warmup"
    take_steps(optimizer, params, [exact], 0)
    assert optimizer.stats()["phase"] == "compressed"


@each_optimizer
@pytest.mark.parametrize("ranks", [1, 2])
def test_clipping_makes_every_kind_of_step_blind_to_a_gradients_length(name, ranks):
    def work(transport, gain, limit):
        optimizer, params = build(name, transport, max_grad_norm=limit)
        for step in range(STEPS + 1):
            set_gradients(params, step, transport.rank)
            for p in params:
                p.grad *= gain**step
            optimizer.step()
        return flat(params)

    plain, spiked, free = (
        simulate(ranks, lambda transport, case=case: work(transport, *case))[0]
        for case in [(1, 0.5), (2, 0.5), (2, 0)]
    )
    torch.testing.assert_close(spiked, plain, rtol=0, atol=1e-4)
    assert (free - plain).abs().max() > 0.01


def test_exact_steps_clip_the_mean_gradient_to_the_norm():
    def work(transport):
        optimizer, params = build("OneBitAdam", transport, max_grad_norm=0.5)
        take_steps(optimizer, params, 1, transport.rank)
        return float(flat(state["exp_avg"] for state in optimizer.state.values()).norm())

    assert simulate(3, work) == pytest.approx([0.05] * 3, rel=1e-4)


def test_exact_steps_send_the_communication_dtype():
    def work(transport, dtype):
        params = parameters([(2000,)])
        optimizer, _ = build("OneBitAdam", transport, params, communication_dtype=dtype)
        take_steps(optimizer, params, 2, transport.rank)
        return optimizer.stats()["bits_per_parameter"], optimizer.state[params[0]]["exp_avg"]

    full, half = (simulate(2, lambda t, d=d: work(t, d))[0] for d in (None, torch.float16))
    assert half[0] < 0.6 * full[0]
    torch.testing.assert_close(half[1], full[1], rtol=0, atol=1e-3)


@each_optimizer
def test_a_non_freeze_group_steps_as_in_a_warm_up_without_end(name):
    def work(transport):
        params = parameters([(9,), (6,)])
        groups = [{"params": params[:1], "non_freeze": True}, {"params": params[1:]}]
        optimizer, _ = build(name, transport, params, groups)
        mixed = take_steps(optimizer, params, STEPS, transport.rank)
        endless = build(
            name, transport, parameters([(9,), (6,)]), **dict.fromkeys(OPTIONS[name], 99)
        )
        exact = take_steps(*endless, STEPS, transport.rank)
        assert torch.equal(mixed[:, :9], exact[:, :9])
        assert (mixed[-1, 9:] != exact[-1, 9:]).all()

        optimizer.param_groups[0]["non_freeze"] = False
        thawed = take_steps(optimizer, params, [STEPS], transport.rank)
        optimizer.param_groups[1]["non_freeze"] = True
        with pytest.raises(ValueError, match="can no longer become non_freeze"):
            optimizer.step()
        return thawed

    assert_identical(simulate(2, work))


@each_optimizer
def test_masked_coordinates_need_no_variance_and_get_no_noise(name):
    def work(transport):
        (p,) = params = parameters([(3, 4)])
        start, mask = p.detach().clone(), torch.tensor([[1], [1], [0]])
        groups = [{"params": params, "exp_avg_mask": mask}]
        optimizer, _ = build(name, transport, params, groups, weight_decay=0)
        for step in range(STEPS + 1):
            set_gradients(params, step, transport.rank)
            p.grad[2] *= step > 6
            optimizer.step()
        assert torch.equal(p != start, mask.bool().expand(3, 4))
        return flat(params)

    assert_identical(simulate(2, work))


def test_lamb_coeffs_keep_each_groups_bounds_and_then_follow_their_frozen_average():
    params = parameters([(0,), (9,), (9,)])
    groups = [{"params": params[:2], "max_coeff": 0.02}, {"params": params[2:], "min_coeff": 7}]
    optimizer, _ = build("OneBitLamb", None, params, groups, factor_min=1.05, factor_max=1.05)
    assert optimizer.get_lamb_coeffs() == []
    take_steps(optimizer, params, 3, 0)
    assert optimizer.get_lamb_coeffs() == [1, 0.02, 7]
    take_steps(optimizer, params, [3], 0)
    frozen = (1 - 0.9**3) * 1.05
    assert optimizer.get_lamb_coeffs() == pytest.approx([1, 0.02 * frozen, 7 * frozen])


@each_optimizer
def test_memory_formats_change_no_bit(name):
    def work(transport, formats):
        params = parameters(SHAPES)
        params[3] = nn.Parameter(
            params[3].detach().contiguous(memory_format=formats[transport.rank])
        )
        return take_steps(*build(name, transport, params), STEPS + 1, transport.rank)[-1]

    plain, last = torch.contiguous_format, torch.channels_last
    mixed = simulate(2, lambda transport: work(transport, (last, plain)))
    assert_identical(mixed + simulate(2, lambda transport: work(transport, (plain, plain))))


def test_one_warning_names_the_options_and_group_keys_that_are_unused():
    groups = [{"params": parameters([(2,)]), "eps_inside_sqrt": True, "bias_correction": False}]
    with recorded_warnings() as texts:
        optimizer = compressed_optim.OneBitAdam(groups, rule="deepspeed", bias_correction=True)
        optimizer.add_param_group({"params": parameters([(2,)]), "bias_correction": True})
    assert texts == [
        "The deepspeed rule leaves these unused: bias_correction. "
        "The deepspeed rule leaves these group keys unused: eps_inside_sqrt.",
        "The deepspeed rule leaves these group keys unused: bias_correction.",
    ]
