import inspect
import json

import pytest
from jsonschema import Draft202012Validator
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from compressed_optim import from_config, schedules
from compressed_optim.config.loading import load_config
from compressed_optim.config.optimizer_params import CLASSES, COMPRESSED, DILOCO, OPTIMIZERS
from compressed_optim.config.reference import COMMAND, files
from tests.config.helpers import EXAMPLES, config, scheduled
from tests.conftest import ROOT
from tests.helpers import parameters

FOLDER = ROOT / "docs" / "reference"
HEADER = ["Name", "Type", "Default", "Meaning"]
ENGINE_KEYS = {
    "adam_w_mode", "torch_adam", "bias_correction", "set_grad_none", "fp32_optimizer_states",
    "foreach", "fused",
}  # fmt: skip
ONLY_IN_PYTHON = {"communication_dtype", "l2_decay", "decoupled_weight_decay"}


def tables(page):
    """As GitHub's Markdown renders them: for each heading, each row's cells by its name."""
    parser, found = MarkdownIt("commonmark").enable("table"), {}
    for node in SyntaxTreeNode(parser.parse((FOLDER / page).read_text("utf-8"))).children:
        if node.type == "heading":
            heading = node.children[0].content
        elif node.type == "table":
            rows = [row for row in node.walk() if row.type == "tr"]
            header, *rest = [[c.children[0].content.replace("`", "") for c in r] for r in rows]
            assert header == HEADER
            assert all(all(row) for row in rest)
            found[heading] = {row[0]: dict(zip(HEADER, row, strict=True)) for row in rest}
        else:
            assert not any(token.content.startswith("|") for token in node.to_tokens())
    return found


def arguments(constructor, *besides):
    every = inspect.signature(constructor).parameters
    return {name: each.default for name, each in every.items() if name not in besides}


@pytest.fixture(scope="module")
def validator():
    schema = json.loads((FOLDER / "config.schema.json").read_text())
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def test_the_generated_files_are_current():
    generated = (path for path in FOLDER.iterdir() if path.name not in ("api.md", "formats.md"))
    written = {path.name: path.read_text("utf-8") for path in generated}
    assert written == files(), f"run: {COMMAND}"


def test_each_optimizer_and_scheduler_has_a_table_that_renders():
    assert set(tables("optimizers.md")) == set(CLASSES)
    assert set(tables("schedulers.md")) == set(schedules.__all__)
    assert {"gradient_clipping", "bf16.enabled"} < set(tables("config.md")["Top-level keys"])


def built_with_defaults(kind, **given):
    """The options and the group keys that the constructor comes to."""
    optimizer = CLASSES[kind](parameters([(1,)]), **given)
    return optimizer.defaults | dict(optimizer.options)


def test_the_keys_of_onebitdiloco_are_its_options_and_those_of_what_it_wraps():
    table, built = tables("optimizers.md")[DILOCO], built_with_defaults(DILOCO, inner="muon")
    assert set(table) == built.keys() - ONLY_IN_PYTHON - {"maximize"} | {"inner"}
    for key in set(table) - {"inner", "max_grad_norm", "timeout", "outer_lr"}:
        assert table[key]["Default"] == json.dumps(built[key]), key


@pytest.mark.parametrize("kind", [kind for kind in OPTIMIZERS if kind != DILOCO])
def test_an_optimizers_keys_and_defaults_are_its_constructors(kind):
    table, by_rule = tables("optimizers.md")[kind], [built_with_defaults(kind)]
    if kind in COMPRESSED:
        by_rule.append(built_with_defaults(kind, rule="deepspeed") | {"hierarchical": False})
    keys = {key for values in by_rule for key in values} - ONLY_IN_PYTHON
    assert set(table) - (ENGINE_KEYS if kind in ("Adam", "AdamW") else set()) == keys
    assert table["max_grad_norm"]["Default"] == "gradient_clipping"
    by_rule[0]["weight_decay"] = 0.0  # as in DeepSpeed's configs
    for values, place in zip(by_rule, (0, -1), strict=False):
        for key in keys - {"max_grad_norm", "rule"}:
            documented = table[key]["Default"].split("; rule deepspeed: ")[place]
            assert values.get(key) is None or documented == json.dumps(values[key]), key


@pytest.mark.parametrize("kind", schedules.__all__)
def test_a_schedulers_keys_and_defaults_are_its_constructors(kind):
    table = tables("schedulers.md")[kind]
    expected = arguments(getattr(schedules, kind), "optimizer")
    assert set(table) == set(expected)
    for key, value in expected.items():
        if value is None:
            assert table[key]["Default"] not in ("required", "none")
        else:
            shown = "required" if value is inspect.Parameter.empty else json.dumps(value)
            assert table[key]["Default"] == shown


def test_there_is_an_example_of_each_optimizer_and_it_fits_the_json_schema(validator):
    for path in EXAMPLES:
        validator.validate(json.loads(path.read_text()))
    built = [type(from_config(parameters(), path)[0]).__name__ for path in EXAMPLES]
    assert set(built) == set(CLASSES)


@pytest.mark.parametrize(
    ("source", "valid"),
    [
        (config({"freeze_step": 5}, "OnebitAdam", steps_per_print=1), True),
        (config() | {"$schema": "config.schema.json"}, True),
        (scheduled("PiecewiseDecay", {"boundaries": [1], "values": [[1, 2], 3]}), True),
        (config({"max_skipped_steps": None}), True),
        (config(fp16={"enabled": True, "loss_scale_window": 0}), False),
        (config({"frezee_step": 5}, "onebitadam"), False),
        (config({"freeze_step": 5}, "Adam"), False),
        (config({"betas": [0.9, 1]}), False),
        (config({"betas": [0.9]}), False),
        (config(kind="SGD"), False),
        (config(scheduler={"type": "NoamDecay"}), False),
        (scheduled("WarmupLR", {"warmup_max_lr": [-1]}), False),
        (config(zero_optimization={"stage": 2}), False),
        (config(communication_data_type="fp8"), False),
        ({}, False),
    ],
)
def test_the_json_schema_and_the_loader_agree(validator, source, valid):
    assert validator.is_valid(source) == valid
    if valid:
        assert load_config(source).engine_keys() in ([], ["steps_per_print"])
    else:
        with pytest.raises(ValueError, match=r"^config: "):
            load_config(source)
