import re
import runpy
import tomllib
from importlib import metadata

import pytest

from compressed_optim.integrations._frameworks import wrap
from compressed_optim.integrations._releases import SUPPORTED, require_release
from tests.conftest import ROOT

ADAPTERS = "accelerate", "deepspeed", "lightning", "transformers"


@pytest.mark.parametrize(
    ("package", "version"),
    [
        ("accelerate", "1.9.0"),
        ("deepspeed", "0.19.6"),
        ("deepspeed", "0.21.0+1a2b3c4"),
        ("lightning", "2.5.1.post0"),
        ("transformers", "4.57.6"),
        ("transformers", "5.2.0"),
        ("transformers", "6.0.0rc1"),
    ],
)
def test_an_adapter_refuses_another_release_by_name(monkeypatch, package, version):
    monkeypatch.setattr(metadata, "version", {package: version}.get)
    with pytest.raises(ImportError, match=re.escape(f"{package} {version} is installed")) as caught:
        runpy.run_path(ROOT / "compressed_optim" / "integrations" / f"{package}.py")
    assert f'pip install "{package}>={SUPPORTED[package][0]},' in str(caught.value)


def test_releases_are_compared_as_numbers(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "5.17.0.dev0")
    require_release("transformers")
    monkeypatch.setitem(SUPPORTED, "transformers", ("5.100", "6"))
    with pytest.raises(ImportError):
        require_release("transformers")


@pytest.mark.parametrize("package", ADAPTERS)
def test_the_extra_allows_what_the_adapter_does_and_the_oldest_is_tested(package):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    first, end = SUPPORTED[package]
    assert f"{package}>={first},<{end}" in project["optional-dependencies"][package]
    assert re.search(rf" {package}=={first}(\.0)?\s", (ROOT / "Makefile").read_text())


def test_a_renamed_method_is_an_error_even_if_a_subclass_still_defines_it():
    def _save_checkpoint(theirs):
        theirs()

    trainer = type("Trainer", (), {"__module__": "transformers.trainer"})
    subclass = type("Mine", (trainer,), {"_save_checkpoint": lambda self: None})
    with pytest.raises(RuntimeError, match=r"Trainer of transformers \S+ has no _save_checkpoint"):
        wrap(subclass(), _save_checkpoint)
