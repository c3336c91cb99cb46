"""Slips of the hand in a config get their cause and their place."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compressed_optim.config import syntax
from compressed_optim.config.loading import load_config
from tests.config.helpers import config

OPTIMIZER = '"optimizer": {"type": "OneBitAdam"}'
SCHEDULER = {"type": "WarmupLR"}


def problem(tmp_path, text):
    (file := tmp_path / "c.json").write_text(text)
    with pytest.raises(ValueError, match=r"c\.json: ") as caught:
        load_config(file)
    return str(caught.value).partition("c.json: ")[2]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            '{\n  %s,\n  "fp16": {"enabled": True}\n}',
            "line 3: True is Python's spelling; write true",
        ),
        ('{\n  "bf16": {"enabled": False},\n  %s\n}', "line 2: False is Python's spelling"),
        ('{%s, "scheduler": None}', "line 1: None is Python's spelling; write null"),
        ('{\n  "fp16": {\n    "enabled": True,\n  },\n  %s\n}', "so write true"),
        ('{\n  "scheduler": {"type": WarmupLR},\n  %s\n}', "line 2: 'WarmupLR' is no number"),
        ("{\n  %s // }\n", "line 1: this { is never closed"),
        ('{\n  "fp16": {"enabled": true,\n  %s\n}', "line 2: this { is never closed"),
        ('{\n  %s,\n  "fp16": {\n    "enabled": true\n}', "line 3: this { is never closed"),
        ('{\n  "a": [1, 2\n  %s\n}', "line 2: this [ is never closed"),
        ("{\n  %s\n}\n}", "line 4: this } closes nothing"),
        ('{\n  "a": "b,\n  %s\n}', "line 2"),
    ],
)
def test_a_syntax_error_has_its_cause_and_line(tmp_path, text, expected):
    assert expected in problem(tmp_path, text % OPTIMIZER)


@given(
    st.recursive(
        st.none() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=8,
    ),
    st.sampled_from([None, 2]),
)
def test_sound_json_is_never_blamed_and_a_lost_last_brace_always_is(value, indent):
    text = json.dumps({"key": value}, indent=indent)
    assert syntax.cause(text) is None
    assert syntax.cause(text[:-1]).startswith("line 1: this { is never closed")


def test_zero_optimization_may_be_a_flag():
    assert load_config(config(zero_optimization=False)).document.zero_optimization.stage == 0
    with pytest.raises(ValueError, match="FSDP2"):
        load_config(config(zero_optimization=True))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ({"optimizer": {"type": "Adam", "scheduler": SCHEDULER}}, "optimizer: .*'scheduler'.*top"),
        (config({"scheduler": SCHEDULER}), r"optimizer\.params: .*'scheduler'.*top level"),
        (config({"train_batch_size": 8}), "'train_batch_size'; it belongs at the top level"),
        (config(scheduler=SCHEDULER | {"fp16": {}}), "scheduler: .*'fp16'.*top level"),
        (config(fp16={"gradient_clipping": 0}), "fp16: .*'gradient_clipping'.*top level"),
        ({"optimizer": {"type": "Adam", "lr": 1}}, r"'lr'; it belongs in optimizer\.params"),
    ],
)
def test_a_misplaced_key_is_told_where_it_belongs(source, expected):
    with pytest.raises(ValueError, match=expected):
        load_config(source)
