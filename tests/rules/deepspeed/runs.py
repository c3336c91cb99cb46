"""Short runs of the published rules, with every kind of step."""

import io
import warnings
from contextlib import contextmanager

import pytest
import torch

import compressed_optim
from compressed_optim.checkpoints.state import own_form
from tests.helpers import parameters

SHAPES = [(0,), (), (7,), (2, 3, 2, 2)]
STEPS = 10
OPTIONS = {
    "OneBitAdam": {"freeze_step": 4},
    "ZeroOneAdam": {
        "var_freeze_step": 5,
        "var_update_scaler": 2,
        "local_step_scaler": 1,
        "local_step_clipper": 4,
    },
    "OneBitLamb": {"freeze_step": 4},
}
# ZeroOneAdam's steps, from 0: 0-2 and 4 are exact, 3 is compressed, 5, 6 and 10 exchange travels.
FROZEN = 5
each_optimizer = pytest.mark.parametrize("name", OPTIONS)


def build(name, transport, params=None, groups=None, **options):
    params = parameters(SHAPES) if params is None else params
    options = {"lr": 0.01, "weight_decay": 0.1} | OPTIONS[name] | options
    kind = getattr(compressed_optim, name)
    return kind(groups or params, rule="deepspeed", process_group=transport, **options), params


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_same_state(one, other):
    torch.testing.assert_close(own_form(one)["state"], own_form(other)["state"], rtol=0, atol=0)


@contextmanager
def recorded_warnings():
    """Those of all ranks, once the block has ended."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(warning.message) for warning in caught]
