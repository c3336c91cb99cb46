"""OneBitDiLoCo and Muon in configs and in the trainer."""

import json

import pytest
import torch

from compressed_optim import Muon, OneBitDiLoCo, from_config
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.config.baseline import baseline
from compressed_optim.config.check import check, resolved
from compressed_optim.config.loading import load_config
from compressed_optim.warnings import CompressedOptimWarning
from tests.config.helpers import config
from tests.helpers import parameters, take_steps

SHAPES = [(30, 40), (9,)]
SETTINGS = {"lr": 0.02, "betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 0.3}


@pytest.mark.parametrize(("name", "inner"), [("adamw", torch.optim.AdamW), ("Muon", Muon)])
def test_a_config_builds_what_the_constructors_do(name, inner):
    more = {"momentum": 0.5} if inner is Muon else {}
    source = config(SETTINGS | more | {"inner": name, "sync_every": 3}, "OneBitDiLoCo")

    def work(transport):
        first, second = parameters(SHAPES), parameters(SHAPES)
        built, _ = from_config(first, resolved(load_config(source)), process_group=transport)
        wrapped = inner(second, **SETTINGS, **more or {"fused": True})
        by_hand = OneBitDiLoCo(wrapped, 3, max_grad_norm=1, process_group=transport)
        return [
            take_steps(*each, 7, transport.rank) for each in ((built, first), (by_hand, second))
        ]

    assert torch.equal(*simulate(2, work)[1])
    kind, exact = baseline(load_config(source), steps=10)
    assert kind == exact.optimizer == inner.__name__
    assert exact.params.arguments().items() >= (SETTINGS | more).items()


@pytest.mark.parametrize(
    ("source", "remark"),
    [
        (config({"momentum": 0.9}, "OneBitDiLoCo"), "momentum is Muon's"),
        (config(kind="OneBitDiLoCo", communication_data_type="fp16"), "sends only bits"),
    ],
)
def test_a_key_without_effect_is_named(source, remark):
    with pytest.warns(CompressedOptimWarning, match=remark):
        from_config(parameters(SHAPES), source)


@pytest.mark.parametrize(
    ("params", "problem"),
    [
        ({"inner": "Lion"}, "inner: should be 'AdamW' or 'Muon'"),
        ({"sync_evry": 8}, "did you mean 'sync_every'"),
        ({"sync_every": 0}, "sync_every: should be greater"),
    ],
)
def test_a_mistake_names_its_key(params, problem):
    with pytest.raises(ValueError, match=problem):
        load_config(config(params, "OneBitDiLoCo"))


@pytest.mark.parametrize(
    ("source", "line"),
    [
        (config({"sync_every": 50}, "OneBitDiLoCo"), "every 4 steps at first, and up to 50."),
        (config(kind="Muon"), "all steps are exact."),
        (config(), "steps send 8 bits"),
        (config(communication_data_type="bf16"), "steps send 16 bits"),
    ],
)
def test_check_says_what_is_sent_when(source, line, tmp_path, capsys):
    (path := tmp_path / "config.json").write_text(json.dumps(source))
    check(path, 100, 2)
    assert line in capsys.readouterr().err
