"""The config's schema as a JSON Schema, for editors and for the reference pages."""

import inspect
import re
from typing import Any

from compressed_optim import schedules
from compressed_optim.config.constructors import options, scheduler_values
from compressed_optim.config.loading import load_config
from compressed_optim.config.optimizer_params import COMPRESSED, OPTIMIZERS, EngineKeys
from compressed_optim.config.schema import SCHEDULERS, Document, Fp16, Precision, Zero
from compressed_optim.config.sections import Section

Schema = dict[str, Any]
PUBLISHED_DEFAULT = "x-default-under-rule-deepspeed"  # null if that rule has no use for the key


def json_schema() -> Schema:
    top = _section(Document, {})
    precision, zero = _section(Precision, {"enabled": False}), _section(Zero, {"stage": 0})
    zero["properties"]["stage"]["enum"] = [0]
    top["properties"] |= {
        "optimizer": _choice({kind: optimizer_schema(kind) for kind in OPTIMIZERS}),
        "scheduler": _choice({kind: scheduler_schema(kind) for kind in SCHEDULERS}),
        "fp16": _section(Fp16, Fp16().model_dump()),
        "bf16": precision,
        "zero_optimization": zero,
    }
    top["properties"]["optimizer"]["properties"]["legacy_fusion"] = {"type": "boolean"}
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, "title": "A compressed-optim config", **top}


def optimizer_schema(kind: str) -> Schema:
    schema = _section(OPTIMIZERS[kind], live := _defaults(kind))
    schema["properties"]["max_skipped_steps"]["type"] = ["integer", "null"]
    if kind in COMPRESSED:
        published, rules = _defaults(kind, rule="deepspeed"), COMPRESSED[kind].RULES
        of_live, of_published = (rule.declared("options").model_fields for rule in rules.values())
        for key, entry in schema["properties"].items():
            unused = key in of_live and key not in of_published
            if key != "rule" and (unused or published[key] != live[key]):
                entry[PUBLISHED_DEFAULT] = published[key]
    return schema


def _defaults(kind: str, **given: Any) -> dict[str, Any]:
    values = options(load_config({"optimizer": {"type": kind, "params": given}})).values
    of_engine = dict(EngineKeys()) if kind in ("Adam", "AdamW") else {}
    return values | of_engine | {"max_grad_norm": None}  # it has no value of its own


def scheduler_schema(kind: str) -> Schema:
    """The meanings are those in the docstrings of its class and of that one's bases."""
    schema = _section(SCHEDULERS[kind], scheduler_values(kind, {}))
    docstrings = "\n".join(inspect.getdoc(base) or "" for base in getattr(schedules, kind).__mro__)
    for key, entry in schema["properties"].items():
        line = re.findall(rf"^    {key}: (.*)\.$", docstrings, re.MULTILINE)[0].replace("``", "`")
        entry["description"], _, default = line.partition("; by default ")
        if default and "default" not in entry:
            entry["$comment"] = default
    return schema


def _section(model: type[Section], default_values: dict[str, Any]) -> Schema:
    generated = model.model_json_schema()
    properties = {key: _tidy(entry) for key, entry in generated["properties"].items()}
    for key, entry in properties.items():
        if (value := default_values.get(key)) is not None:
            entry.pop("$comment", None)
            entry["default"] = list(value) if isinstance(value, tuple) else value
    schema = {"type": "object", "properties": properties, "required": generated.get("required", [])}
    return schema | {"additionalProperties": model.model_config["extra"] == "allow"}


def _tidy(entry: Schema) -> Schema:
    """Without pydantic's titles, and without the null that stands for a key that is left out."""
    kept = {key: value for key, value in entry.items() if key not in ("title", "default")}
    if "const" in kept:
        kept["enum"] = [kept.pop("const")]
    branches = [_tidy(branch) for branch in kept.pop("anyOf", ()) if branch != {"type": "null"}]
    if branches:
        kept |= branches[0] if len(branches) == 1 else {"anyOf": branches}
    return dict(sorted(kept.items()))


def _choice(kinds: dict[str, Schema]) -> Schema:
    cases = [
        {
            "if": {"properties": {"type": {"pattern": _any_case(kind)}}, "required": ["type"]},
            "then": {
                "properties": {"params": params},
                "required": ["params"] if params["required"] else [],
            },
        }
        for kind, params in kinds.items()
    ]
    # The enum gives editors their completions, and the pattern allows other capitals.
    names = [{"enum": list(kinds)}, {"pattern": "|".join(map(_any_case, kinds))}]
    return {
        "type": "object",
        "properties": {"type": {"type": "string", "anyOf": names}, "params": {"type": "object"}},
        "required": ["type"],
        "additionalProperties": False,
        "allOf": cases,
    }


def _any_case(name: str) -> str:
    return "^" + "".join(f"[{c.upper()}{c.lower()}]" if c.isalpha() else c for c in name) + "$"
