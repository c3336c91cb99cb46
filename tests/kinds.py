"""Every optimizer, set up so that a few steps take it through all its phases."""

from functools import partial

import pytest

from compressed_optim import Adam, AdamScale, AdamW, OneBitAdam, OneBitLamb, ZeroOneAdam

_LOCAL = {"var_freeze_step": 4, "local_step_scaler": 2, "local_step_clipper": 4}
KINDS = {
    "Adam": Adam,
    "AdamW": AdamW,
    "AdamScale": AdamScale,
    "OneBitAdam": partial(OneBitAdam, freeze_step=3),
    "overlap": partial(OneBitAdam, freeze_step=3, overlap=True),
    "OneBitLamb": partial(OneBitLamb, freeze_step=3),
    "ZeroOneAdam": partial(ZeroOneAdam, freeze_step=3, **_LOCAL),
    "published Adam": partial(OneBitAdam, rule="deepspeed", freeze_step=4),
    "published LAMB": partial(OneBitLamb, rule="deepspeed", freeze_step=4),
    "published 0/1": partial(ZeroOneAdam, rule="deepspeed", **_LOCAL),
}


def every_kind(test):
    test = pytest.mark.filterwarnings("ignore:Unlike in DeepSpeed")(test)
    return pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)(test)
