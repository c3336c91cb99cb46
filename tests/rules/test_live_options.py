"""DeepSpeed's options and group keys, under the live rule."""

import copy
from functools import partial

import pytest
import torch

from compressed_optim import Adam, AdamW, OneBitAdam, OneBitLamb, ZeroOneAdam
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.warnings import CompressedOptimWarning
from tests.helpers import assert_identical, flat, gradient, parameters, take_steps

pytestmark = pytest.mark.filterwarnings("ignore:Unlike in DeepSpeed")

LOCAL = partial(ZeroOneAdam, var_freeze_step=0, local_step_scaler=1)
KINDS = pytest.mark.parametrize("kind", [OneBitAdam, LOCAL, OneBitLamb], ids=["adam", "01", "lamb"])
HOSTS = pytest.mark.parametrize("hosts", ["aa", "aabb"])


@pytest.mark.parametrize("in_group", [False, True])
@pytest.mark.parametrize("corrected", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_bias_correction_and_eps_inside_sqrt_follow_their_formulas(in_group, corrected, inside):
    options = {"bias_correction": corrected, "eps_inside_sqrt": inside}

    def work(transport):
        (p,) = parameters([(3000,)])
        groups = [{"params": [p], **(options if in_group else {})}]
        own = {} if in_group else options
        optimizer = OneBitAdam(groups, eps=0.1, freeze_step=5, process_group=transport, **own)
        return take_steps(optimizer, [p], 60, transport.rank)

    history, expected, m, v = simulate(2, work)[0], [flat(parameters([(3000,)]))], 0, 0
    for t in range(1, 61):
        g = (gradient(3000, 0, t - 1, 0) + gradient(3000, 0, t - 1, 1)) / 2
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        first, second = (1 - 0.9**t, 1 - 0.999**t) if corrected else (1, 1)
        denominator = (v / second + 0.1).sqrt() if inside else (v / second).sqrt() + 0.1
        expected.append(expected[-1] - 1e-3 * m / first / denominator)
    torch.testing.assert_close(history[4], expected[5], atol=1e-6, rtol=0)
    ours, exact = history[-1] - history[4], expected[-1] - expected[5]
    assert torch.cosine_similarity(ours, exact, dim=0) > 0.98
    assert ours.norm() / exact.norm() == pytest.approx(1, abs=0.05 if corrected else 0.2)


@KINDS
@HOSTS
def test_masked_coordinates_only_decay_in_compressed_steps(kind, hosts):
    mask = (torch.arange(50) < 30).float()[:, None]

    def work(transport):
        params = parameters([(50, 64), (100,)])
        params[0].data = params[0].data.T.contiguous().T
        groups = [{"params": params[:1], "exp_avg_mask": mask}, {"params": params[1:]}]
        optimizer = kind(groups, 0.01, weight_decay=0.1, freeze_step=2, process_group=transport)
        history = take_steps(optimizer, params, 13, transport.rank)
        optimizer.synchronize()
        return history[1], flat(params)

    results = simulate(len(hosts), work, hosts=hosts)
    assert_identical([final for _, final in results])
    shrunk = (results[0][1] / results[0][0])[:3200].view(50, 64)
    assert shrunk[30:].std() < 1e-6 < 0.1 < shrunk[:30].std()
    assert shrunk[30:].mean().item() == pytest.approx(
        0.999**11, abs=0.008 * (kind is OneBitLamb) + 1e-5
    )


@KINDS
@HOSTS
def test_a_non_freeze_group_stays_exact_and_resumes(kind, hosts):
    def work(transport, freeze_step):
        params = parameters([(3000,), (2500,)])
        groups = [{"params": params[:1], "non_freeze": True}, {"params": params[1:]}]
        optimizer = kind(groups, 0.01, freeze_step=freeze_step, process_group=transport)
        take_steps(optimizer, params, 9, transport.rank)
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        take_steps(optimizer, params, range(9, 14), transport.rank)
        optimizer.synchronize()
        return flat(params)

    mixed, exact = (
        simulate(len(hosts), partial(work, freeze_step=n), hosts=hosts) for n in (2, 99)
    )
    assert_identical(mixed)
    assert torch.equal(mixed[0][:3000], exact[0][:3000])
    assert not torch.equal(mixed[0][3000:], exact[0][3000:])


@HOSTS
def test_a_group_cannot_become_non_freeze_once_it_is_compressed(hosts):
    def work(transport):
        params = parameters([(9,)])
        optimizer = OneBitAdam(params, freeze_step=0, process_group=transport)
        take_steps(optimizer, params, 2, transport.rank)
        optimizer.param_groups[0]["non_freeze"] = True
        with pytest.raises(ValueError, match="can no longer become non_freeze"):
            optimizer.step()

    simulate(len(hosts), work, timeout=5, hosts=hosts)


def test_a_mask_can_be_edited_in_place_but_only_by_all_ranks():
    def work(transport, editing):
        params, mask = parameters([(9,)]), torch.zeros(9)
        group = {"params": params, "exp_avg_mask": mask}
        optimizer = OneBitAdam([group], freeze_step=1, process_group=transport)
        before = take_steps(optimizer, params, 3, transport.rank)[-1]
        mask.fill_(transport.rank in editing)
        return take_steps(optimizer, params, [3], transport.rank)[-1] != before

    assert simulate(2, partial(work, editing=[0, 1]))[0].all()
    with pytest.raises(ValueError, match="ranks differ in exp_avg_mask"):
        simulate(2, partial(work, editing=[1]))


def test_adamw_can_go_on_from_a_warm_up_with_keys_that_concern_only_compression():
    params = parameters([(9,)])
    ours = OneBitAdam([{"params": params, "non_freeze": True, "exp_avg_mask": torch.ones(9)}])
    take_steps(ours, params, 2, 0)
    (adamw := AdamW(params)).load_state_dict(ours.state_dict())
    assert torch.equal(adamw.state[params[0]]["exp_avg"], ours.state[params[0]]["exp_avg"])


@pytest.mark.parametrize(
    ("mask", "problem"),
    [([1, 0], "instance of Tensor"), (torch.ones(3), r"shape \(3,\)"), (torch.rand(2), "0 and 1")],
)
def test_a_mask_that_does_not_fit_is_refused(mask, problem):
    with pytest.raises((TypeError, ValueError), match=f"exp_avg_mask .*{problem}"):
        OneBitAdam([{"params": parameters([(2,)]), "exp_avg_mask": mask}])


def test_ranks_whose_masks_differ_are_told():
    def work(transport):
        group = {"params": parameters([(2,)]), "exp_avg_mask": torch.arange(2) == transport.rank}
        OneBitAdam([group], process_group=transport)

    with pytest.raises(ValueError, match="ranks differ in exp_avg_mask of group 0"):
        simulate(2, work)


@pytest.mark.parametrize(
    ("kind", "options", "named"),
    [
        (OneBitLamb, {"coeff_beta": 0.9, "factor_max": 4, "eps_inside_sqrt": True}, 3),
        (ZeroOneAdam, {"var_freeze_step": 9, "var_update_scaler": 4, "local_step_scaler": 3}, 2),
    ],
)
def test_one_warning_lists_what_is_unused_or_read_differently(kind, options, named):
    with pytest.warns(CompressedOptimWarning) as seen:
        kind(parameters(), **options)
    (warning,) = seen
    assert [name for name in options if name in str(warning.message)] == list(options)[:named]


def test_no_option_in_a_group_is_silently_ignored():
    with pytest.warns(CompressedOptimWarning, match="group keys unused: coeff_beta"):
        OneBitLamb([{"params": parameters(), "coeff_beta": 0.5}])
    with pytest.raises(ValueError, match="overlap applies to the whole optimizer"):
        OneBitAdam([{"params": parameters(), "overlap": True}])


def test_state_from_another_optimizer_keeps_our_group_keys_and_names_a_change_of_decay():
    params = parameters([(9,)])
    take_steps(adam := Adam(params, weight_decay=0.1), params, 2, 0)
    lamb = OneBitLamb([{"params": params, "non_freeze": True, "max_coeff": 0.3}])
    with pytest.warns(
        CompressedOptimWarning, match="was an L2 penalty in the saved run, and is decoupled now"
    ):
        lamb.load_state_dict(adam.state_dict())
    assert (lamb.param_groups[0]["non_freeze"], lamb.param_groups[0]["max_coeff"]) == (True, 0.3)
