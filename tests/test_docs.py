import re

import pytest

from tests.conftest import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def test_each_guarantee_names_a_test_that_exists():
    named = re.findall(r"`(\w+/\w+\.py)(?:::(\w+))?`", (ROOT / "docs/guarantees.md").read_text())
    assert len(named) > 20
    for path, name in named:
        assert f"def {name or 'test_'}" in (ROOT / "tests" / path).read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize(
    "page",
    [*sorted(ROOT.glob("docs/integrations/*.md")), ROOT / "docs/sites.md"],
    ids=lambda p: p.name,
)
def test_an_integrations_page_shows_its_example_as_it_is(page):
    text = page.read_text()
    example = re.findall(r"\.\./(examples/\w+\.py)\)", text)[0]
    assert f"```python\n{(ROOT / example).read_text()}```" in text


def test_the_rule_that_contributing_shows_passes_its_test(tmp_path):
    names = {"__name__": __name__}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.S):
        exec(block, names)
    (test,) = (value for name, value in names.items() if name.startswith("test_"))
    test(tmp_path)
