"""The manual's examples run. `make docs` checks its links."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from markdown_it import MarkdownIt

import compressed_optim
from compressed_optim import OneBitAdam, cli, from_config, schedules
from compressed_optim.rules.base import _FAMILIES
from tests.conftest import DATA, ROOT
from tests.helpers import assert_identical, flat, on_gloo

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = {f"examples/{path.name}": path.read_text() for path in ROOT.glob("examples/*.py")}


def blocks(page, language):
    """Each with the script that the paragraph before it links to, or None."""
    tokens = MarkdownIt().parse(page.read_text())
    for number, token in enumerate(tokens):
        if token.type == "fence" and token.info == language:
            linked = re.findall(r"\(\.\./(examples/\w+\.py)\):$", tokens[number - 2].content)
            yield token.content, next(iter(linked), None)


def of_all_pages(language):
    return [block for page in MANUAL for block in blocks(page, language)]


def test_the_lines_that_come_from_a_script_are_in_it():
    excerpts = [(code, script) for code, script in of_all_pages("python") if script]
    assert len(excerpts) >= 8
    for code, script in excerpts:
        assert {*code.splitlines()} <= {*EXAMPLES[script].splitlines()}, script
    for code, _ in of_all_pages("diff"):
        for line in re.findall(r"^\+(.*)", code, re.MULTILINE):
            assert line in EXAMPLES["examples/tutorial.py"]


class Model(torch.nn.Linear):
    def forward(self, batch):
        return super().forward(batch).float().square().mean()


def run_the_other_blocks(folder):
    """Each has a new model, and an optimizer that has taken a step."""
    os.chdir(folder)
    warnings.simplefilter("ignore")
    weights = []
    for code, script in of_all_pages("python"):
        if not script:
            model, batches = Model(8, 8), list(torch.randn(4, 2, 8) + dist.get_rank())
            optimizer = OneBitAdam(model.parameters())
            model(batches[0]).backward()
            optimizer.step()
            names = {"torch": torch, "dist": dist, "device": "cpu", "batches": batches}
            names |= {"model": model, "optimizer": optimizer, "batch": batches[0]}
            exec(code, names | {"scheduler": schedules.WarmupLR(optimizer)})
            weights.append(flat(model.parameters()))
    return torch.stack(weights)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    shutil.copy(DATA / "configs" / "clean.json", tmp_path / "ds_config.json")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_other_python_runs_on_two_ranks(folder):
    results = on_gloo(2, partial(run_the_other_blocks, folder))
    assert len(results[0]) >= 9
    assert_identical(results)


def test_the_configs_build_without_a_warning():
    assert [
        from_config([torch.nn.Parameter(torch.ones(2, 2))], json.loads(code))
        for code, _ in of_all_pages("json")
    ]


def test_the_commands_are_understood_and_those_that_need_no_ranks_run(folder):
    lines = "".join(code for code, _ in of_all_pages("sh")).replace("\\\n", "").splitlines()
    ours = re.findall(
        r"(?:compressed.optim|comm/\w+\.sh) ((?:train|doctor|check).*)", "\n".join(lines)
    )
    assert len(ours) > 15
    for words in (shlex.split(line, comments=True) for line in ours):
        if words[0] == "check" or "--bandwidth" in words:
            assert cli.main(words) == 0
        else:
            cli._parser().parse_args(words)
    text = "".join(page.read_text() for page in [*MANUAL, ROOT / "CONTRIBUTING.md"])
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert {*re.findall(r"(?:^|`)make ([a-z-]+)", text, re.MULTILINE)} <= {*targets}


@pytest.mark.slow
def test_the_tutorials_script_resumes_where_it_stopped(tmp_path):
    script = EXAMPLES["examples/tutorial.py"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    steps = []
    for last in "201", "401":
        (tmp_path / "script.py").write_text(script.replace("1001", last))
        printed = subprocess.check_output([*torchrun, "script.py"], cwd=tmp_path, text=True)
        steps.append(re.findall(r"step (\d+): loss [\d.]+, 1\.\d bits", printed))
    assert steps == [["200"] * 2, ["400"] * 2]


def test_the_files_that_the_manual_and_the_code_name_exist():
    faults = re.findall(r"`(\w+/test_\w+\.py)`", (ROOT / "docs/checkpoints.md").read_text())
    code = "".join(path.read_text() for path in ROOT.glob("compressed_optim/**/*.py"))
    named = [*(f"tests/{path}" for path in faults), *re.findall(r"docs/[\w/-]+\.md", code)]
    assert len(named) > 10
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_reference_has_every_public_name_and_every_key_of_saved_state():
    api, formats = ((ROOT / f"docs/reference/{name}.md").read_text() for name in ("api", "formats"))
    missing = {name for name in compressed_optim.__all__ if f"compressed_optim.{name}" not in api}
    assert missing == {"GradScaler"}  # which is torch's
    keys = {
        key for family in ("live", "deepspeed", "windowed") for key in _FAMILIES.get(family, ())
    }
    assert len(keys) > 20
    assert {key for key in keys if f"`{key}`" not in formats} == set()


def test_the_rule_that_contributing_shows_passes_its_test(tmp_path):
    names = {"__name__": __name__}
    for code, _ in blocks(ROOT / "CONTRIBUTING.md", "python"):
        exec(code, names)
    (test,) = (value for name, value in names.items() if name.startswith("test_"))
    test(tmp_path)
