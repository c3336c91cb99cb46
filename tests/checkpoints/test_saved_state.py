import copy
import io
from pathlib import Path

import pytest
import torch

from compressed_optim import AdamW, OneBitAdam
from compressed_optim.checkpoints.state import KEY, own_form
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.warnings import CompressedOptimWarning
from tests.helpers import assert_identical, flat, parameters, take_steps

SHAPES = [(0,), (), (1100,), (2, 3, 2, 2)]
SAVED = Path(__file__).parent / "saved"


def start(transport=None, kind=OneBitAdam, memory_format=torch.channels_last, **extra):
    params = parameters(SHAPES)
    params[3].data = params[3].data.to(memory_format=memory_format)
    groups = [{"params": params[:3]}, {"params": params[3:], "lr": 0.002}]
    extra |= {"freeze_step": 4} if kind is OneBitAdam else {}
    return params, kind(groups, 0.01, weight_decay=0.1, **extra, process_group=transport)


def save(transport, steps):
    params, optimizer = start(transport)
    if steps:
        take_steps(optimizer, params, steps, transport.rank)
    collectives, file = transport.collectives, io.BytesIO()
    torch.save({"params": [p.detach() for p in params], "optimizer": optimizer.state_dict()}, file)
    assert transport.collectives == collectives
    file.seek(0)
    return torch.load(file, weights_only=True)


def resume(saved, transport=None, **how):
    params, optimizer = start(transport, **how)
    for p, value in zip(params, saved["params"], strict=True):
        p.data.copy_(value)
    optimizer.load_state_dict(saved["optimizer"])
    return params, optimizer


def uninterrupted(transport):
    params, optimizer = start(transport)
    return take_steps(optimizer, params, 40, transport.rank)[-1], optimizer.stats()


def cost_of_a_start(transport, **how):
    return start(transport, **how)[1].stats()["bytes_sent"]


@pytest.mark.parametrize("stop", [0, 2, 4, 5, 27])
@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format])
def test_a_resumed_run_is_bit_identical(stop, memory_format):
    def interrupted(transport):
        saved = save(transport, stop)
        params, optimizer = resume(saved, transport, memory_format=memory_format)
        optimizer.load_state_dict(optimizer.state_dict())
        untouched = copy.deepcopy(saved)
        final = take_steps(optimizer, params, range(stop, 40), transport.rank)[-1]
        torch.testing.assert_close(*(own_form(s["optimizer"])["state"] for s in (saved, untouched)))
        stats = optimizer.stats()
        stats["bytes_sent"] -= cost_of_a_start(transport, memory_format=memory_format) * (stop > 0)
        return final, stats

    finals, stats = zip(*simulate(3, interrupted), *simulate(3, uninterrupted), strict=True)
    assert_identical(finals)
    assert stats[:3] == stats[3:]


def test_hooks_see_and_can_change_the_whole_state():
    params, optimizer = start()
    take_steps(optimizer, params, 2, 0)
    seen = []
    optimizer.register_state_dict_post_hook(lambda _, s: seen.append(KEY in s["param_groups"][0]))
    optimizer.register_load_state_dict_pre_hook(lambda _, wrapped: wrapped["inner"])
    optimizer.register_load_state_dict_post_hook(lambda o: seen.append(o.state[params[2]]["step"]))
    optimizer.load_state_dict({"inner": optimizer.state_dict()})
    assert seen == [True, 2]


def go_on(saved, transport, **how):
    params, optimizer = resume(saved, transport, **how)
    return take_steps(optimizer, params, range(27, 40), transport.rank)[-1]


def assert_close_to_uninterrupted(final, saved, hosts="aa"):
    expected = simulate(len(hosts), uninterrupted, hosts=hosts)[0][0]
    begin = flat(saved["params"])
    assert torch.cosine_similarity(final - begin, expected - begin, dim=0) > 0.8
    assert (final - begin).norm().item() == pytest.approx((expected - begin).norm().item(), rel=0.2)


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_rank_can_go_on_from_the_state_of_rank_0(ranks):
    saved = simulate(2, lambda transport: save(transport, 27))[0]
    with pytest.warns(CompressedOptimWarning, match="residuals restart from zero"):
        finals = simulate(ranks, lambda transport: go_on(saved, transport))
    assert_identical(finals)
    assert_close_to_uninterrupted(finals[0], saved)


def test_one_rank_can_go_on_exactly_from_a_compressed_run():
    saved = simulate(2, lambda transport: save(transport, 27))[0]
    with pytest.warns(CompressedOptimWarning, match="momentum was rebuilt"):
        (final,) = simulate(1, lambda transport: go_on(saved, transport))
    assert_close_to_uninterrupted(final, saved)


@pytest.mark.filterwarnings("ignore:One rank takes exact steps")
def test_the_rebuilt_momentum_gives_the_last_update():
    earlier, saved = (simulate(2, lambda t, n=n: save(t, n))[0] for n in (26, 27))
    params, optimizer = resume(saved)
    direction = (earlier["params"][3] * (1 - 0.002 * 0.1) - saved["params"][3]) / 0.002
    momentum = direction * own_form(saved["optimizer"])["state"][3]["denominator"] * (1 - 0.9**27)
    torch.testing.assert_close(optimizer.state[params[3]]["exp_avg"], momentum, rtol=0.01, atol=0)


def test_adamw_on_several_ranks_refuses_variances_that_differ_by_rank():
    saved = simulate(2, lambda transport: save(transport, 27))
    with pytest.raises(ValueError, match="its own variance"):
        simulate(2, lambda transport: go_on(saved[transport.rank], transport, kind=AdamW))


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda s: s["param_groups"][0].pop(KEY), "not the state_dict"),
        (lambda s: s["param_groups"][0][KEY].update(format_version=99), "version 99"),
        (lambda s: s["param_groups"][0][KEY].pop("step"), "lacks step"),
        (lambda s: s["param_groups"].pop(), r"have \[3\] parameters"),
        (lambda s: s["state"][3].pop("residual"), "parameter 0 of group 1 lacks residual"),
        (lambda s: s["state"][2].update(exp_avg_sq=torch.zeros(1)), r"shape \(1,\)"),
        (lambda s: s["state"][2].update(update_bits=torch.zeros(8)), r"shape \(8,\)"),
    ],
)
def test_state_that_does_not_fit_is_refused_and_changes_nothing(damage, problem):
    def train(transport):
        broken = own_form(save(transport, 9)["optimizer"])
        damage(broken)
        params, optimizer = start(transport)
        take_steps(optimizer, params, 20, transport.rank)
        with pytest.raises(ValueError, match=problem):
            optimizer.load_state_dict(broken)
        return take_steps(optimizer, params, range(20, 40), transport.rank)[-1]

    assert_identical([simulate(2, train)[0], simulate(2, uninterrupted)[0][0]])


@pytest.mark.parametrize("stop", [2, 27])
def test_a_file_of_version_2_opens_whole(stop):
    """The file is ``{stop: simulate(save)}``."""
    by_rank, hosts = torch.load(SAVED / "format-2.pt", weights_only=True)[stop], "aabb"

    def check(transport):
        saved = by_rank[transport.rank]
        params, optimizer = resume(saved, transport)
        again, before = own_form(optimizer.state_dict()), copy.deepcopy(saved["optimizer"])
        states = ({n: state for n, state in s["state"].items() if state} for s in (again, before))
        torch.testing.assert_close(*states, rtol=0, atol=0)
        header, old_header = (s["param_groups"][0].pop(KEY) for s in (again, before))
        old_header["bytes_sent"] += cost_of_a_start(transport)
        assert header | old_header == header
        assert again["param_groups"] == before["param_groups"]
        return take_steps(optimizer, params, range(stop, 40), transport.rank)[-1]

    finals = simulate(len(hosts), check, hosts=hosts)
    assert_identical(finals)
    assert_close_to_uninterrupted(finals[0], by_rank[0], hosts)


def test_a_saved_group_may_hold_an_option_of_the_whole_optimizer():
    take_steps(optimizer := OneBitAdam(params := parameters()), params, 2, 0)
    saved = optimizer.state_dict()
    saved["param_groups"][0] |= {"overlap": True, "timeout": 5}
    (resumed := OneBitAdam(parameters())).load_state_dict(saved)
    assert resumed.stats()["step"] == 2
    assert not resumed.param_groups[0].keys() & {"overlap", "timeout"}


def test_a_step_count_that_the_script_has_set_to_a_tensor_loads():
    take_steps(optimizer := OneBitAdam(params := parameters([(3,)])), params, 2, 0)
    optimizer.state[params[0]]["step"] = torch.tensor(1.0)
    (resumed := OneBitAdam(others := parameters([(3,)]))).load_state_dict(optimizer.state_dict())
    take_steps(resumed, others, 1, 0)
    assert resumed.state[others[0]]["step"] == 2
