import json
import math

import pytest

from compressed_optim import schedules
from tests.conftest import DATA
from tests.schedules.helpers import optimizer, rates

CLASSES = {
    "pow2": "Pow2DecayWithLinearWarmup", "noam": "NoamDecay", "piecewise": "PiecewiseDecay",
    "natural": "NaturalExpDecay", "exponential": "ExponentialDecay", "inverse": "InverseTimeDecay",
    "polynomial": "PolynomialDecay", "cosine": "CosineDecay",
}  # fmt: skip


@pytest.mark.parametrize("family", CLASSES)
def test_rates_are_paddles(family):
    path = DATA / "paddle.json"
    everything = json.loads(path.read_text())["schedules"]
    assert {name.split("_")[0] for name in everything} == set(CLASSES)
    for case in (case for name, case in everything.items() if name.startswith(family)):
        scheduler = getattr(schedules, CLASSES[family])(adam := optimizer(), **case["args"])
        tolerance = 1e-7 if "float32" in case["about"] else 1e-11
        for seen in rates(adam, scheduler, len(case["expected"])).T:
            assert seen.tolist() == pytest.approx(case["expected"], abs=tolerance)


@pytest.mark.parametrize(
    ("family", "options", "expected"),
    [
        ("pow2", {"warmup_steps": 2, "total_steps": 4}, [0.5, 1, 0.25, 0, 0]),
        ("pow2", {"warmup_steps": 0, "total_steps": 2}, [0.25, 0, 0]),
        ("pow2", {"warmup_steps": 2, "total_steps": 2}, [0.5, 1, 0]),
        ("noam", {"d_model": 4, "warmup_steps": 1, "learning_rate": [2, 1]}, [1, 0.5**0.5]),
        ("piecewise", {"boundaries": [2], "values": [[1, 0.5], [4, 2]]}, [1, 1, 4, 4]),
        ("natural", {"gamma": math.log(2)}, [1, 0.5, 0.25]),
        ("exponential", {"decay_rate": 0.25, "decay_steps": 2}, [1, 0.5, 0.25]),
        ("inverse", {"decay_rate": 1, "decay_steps": 2, "staircase": True}, [1, 1, 0.5, 0.5]),
        ("polynomial", {"decay_steps": 2, "end_lr": 0}, [1, 0.5, 0, 0]),
        ("polynomial", {"decay_steps": 2, "end_lr": 0, "cycle": True}, [1, 0.5, 0, 0.25, 0]),
        ("cosine", {"step_each_epoch": 2, "epochs": 2}, [1, 1, 0.5, 0.5, 0, 0, 0.5]),
    ],
)
def test_each_group_follows_the_shape_from_its_own_rate(family, options, expected):
    scheduler = getattr(schedules, CLASSES[family])(adam := optimizer(), **options)
    seen = rates(adam, scheduler, len(expected))
    assert seen.tolist() == [pytest.approx([rate, rate / 2]) for rate in expected]
