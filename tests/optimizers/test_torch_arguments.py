"""A call that was written for torch.optim.AdamW works as it stands."""

import copy
import inspect

import jsonargparse
import pytest
import torch

import compressed_optim
from compressed_optim import Adam, AdamW, OneBitAdam, from_config
from compressed_optim.comm.transports.threads import simulate
from tests.helpers import assert_identical, flat, parameters, set_gradients, take_steps
from tests.kinds import every_kind

NAMES = "Adam", "AdamW", "AdamScale", "OneBitAdam", "ZeroOneAdam", "OneBitLamb"
SHAPES = [(7,), (33, 31)]


def on_two_ranks(build, steps=9):
    def rank(transport):
        params = parameters(SHAPES)
        optimizer = build(params, transport)
        take_steps(optimizer, params, steps, transport.rank)
        optimizer.synchronize()
        return flat(params)

    return simulate(2, rank)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("model", [torch.optim.Adam, torch.optim.AdamW])
def test_the_signature_has_torchs_arguments_in_torchs_places(name, model):
    ours, theirs = (
        inspect.signature(c).parameters for c in (getattr(compressed_optim, name), model)
    )
    assert list(ours)[:6] == list(theirs)[:6]
    assert all(ours[key].kind == parameter.kind for key, parameter in theirs.items())


@pytest.mark.parametrize("name", NAMES)
def test_the_defaults_in_the_signature_are_those_of_the_constructor(name):
    kind = getattr(compressed_optim, name)
    _, *listed = inspect.signature(kind).parameters.values()
    spelled_out = kind(parameters(), **{each.name: each.default for each in listed})
    assert {"max_grad_norm", "timeout", "process_group"} <= {each.name for each in listed}
    assert spelled_out.options == (plain := kind(parameters())).options
    assert spelled_out.defaults == plain.defaults


@pytest.mark.parametrize("name", NAMES)
def test_the_parser_of_lightnings_command_line_finds_the_options(name):
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(torch.optim.Optimizer, "optimizer", skip={"params"})
    given = {"max_grad_norm": 0.5} | ({"freeze_step": 7} if "One" in name else {"lazy_mode": True})
    arguments = [f"--optimizer.{key}={str(value).lower()}" for key, value in given.items()]
    parsed = parser.parse_args([f"--optimizer=compressed_optim.{name}", *arguments])
    optimizer = getattr(compressed_optim, name)(parameters(), **parsed.optimizer.init_args)
    assert given.items() <= (optimizer.defaults | dict(optimizer.options)).items()


@every_kind
def test_hints_and_default_values_change_nothing_and_may_differ_between_ranks(kind):
    def as_for_torch(params, transport):
        hints = dict.fromkeys(("fused", "foreach", "capturable"), bool(transport.rank))
        hints |= {"maximize": False, "differentiable": False}
        groups = [{"params": params, "amsgrad": False, **hints}]
        lr, *betas = torch.tensor([0.125, 0.5, 0.75])
        return kind(groups, lr, tuple(betas), 1e-6, 0.1, False, process_group=transport, **hints)

    options = {"lr": 0.125, "betas": (0.5, 0.75), "eps": 1e-6, "weight_decay": 0.1}
    plain = on_two_ranks(lambda params, transport: kind(params, process_group=transport, **options))
    assert_identical(on_two_ranks(as_for_torch) + plain)


@every_kind
def test_to_maximize_is_to_descend_the_negated_gradient(kind):
    def rank(transport, maximize):
        params = parameters(SHAPES)
        groups = [{"params": params[:1], "maximize": False}, {"params": params[1:]}]
        optimizer = kind(groups, weight_decay=0.1, maximize=maximize, process_group=transport)
        for step in range(9):
            set_gradients(params, step, transport.rank)
            before = params[1].grad.mul_(1 if maximize else -1).clone()
            optimizer.step()
            assert torch.equal(params[1].grad, before)
        optimizer.synchronize()
        return flat(params)

    assert_identical(simulate(2, lambda t: rank(t, True)) + simulate(2, lambda t: rank(t, False)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("decoupled", [False, True])
def test_maximize_and_the_kind_of_decay_are_torchs(dtype, decoupled):
    def train(kind):
        params = [torch.nn.Parameter(p.detach().to(dtype)) for p in parameters(SHAPES)]
        groups = [
            {"params": params[:1], "decoupled_weight_decay": not decoupled},
            {"params": params[1:]},
        ]
        optimizer = kind(
            groups, 0.1, weight_decay=0.5, maximize=True, decoupled_weight_decay=decoupled
        )
        for _ in range(4):
            optimizer.zero_grad()
            flat_loss = sum(p.sin().sum() for p in params)
            flat_loss.backward()
            optimizer.step()
        return flat(params)

    torch.testing.assert_close(train(Adam), train(torch.optim.Adam))


def test_maximize_goes_to_and_from_torchs_state():
    params = parameters(SHAPES)
    theirs, ours = torch.optim.AdamW(params, maximize=True), AdamW(params)
    take_steps(theirs, params, 2, 0)
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    assert ours.to_adamw_state_dict()["param_groups"][0]["maximize"] is True
    twin = copy.deepcopy(theirs)
    expected = take_steps(twin, twin.param_groups[0]["params"], [2], 0)
    torch.testing.assert_close(take_steps(ours, params, [2], 0), expected)


def test_ranks_must_agree_on_maximize():
    with pytest.raises(ValueError, match="ranks differ in maximize of group 0"):
        on_two_ranks(lambda params, t: OneBitAdam(params, maximize=t.rank == 1, process_group=t))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        *((name, "differentiable", True) for name in NAMES),
        *((name, "amsgrad", True) for name in NAMES[3:]),
        *((name, "decoupled_weight_decay", False) for name in NAMES[3:]),
        ("AdamW", "maximize", "yes"),
    ],
)
def test_what_would_change_the_result_and_is_not_there_is_refused(name, key, value):
    kind = getattr(compressed_optim, name)
    with pytest.raises(ValueError, match=key):
        kind(parameters(), weight_decay=0.1, **{key: value})
    with pytest.raises(ValueError, match=key):
        kind([{"params": parameters(), key: value}], weight_decay=0.1)


def test_without_decay_its_kind_does_not_matter():
    params = parameters()
    optimizer = OneBitAdam(params, decoupled_weight_decay=False)
    take_steps(optimizer, params, 1, 0)
    optimizer.param_groups[0]["weight_decay"] = 0.1
    with pytest.raises(ValueError, match="decoupled_weight_decay"):
        optimizer.step()


def test_from_config_takes_them_too():
    described = {"optimizer": {"type": "OneBitAdam"}}
    optimizer, _ = from_config(parameters(), described, fused=True, maximize=True)
    assert optimizer.param_groups[0]["maximize"] is True
