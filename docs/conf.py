"""Sphinx's settings. The repository is the source folder, so links work on its web page too."""

import re
from typing import Any

project = html_title = "compressed-optim"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["*.md", "docs/**"]
html_theme = "furo"
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_member_order = "bysource"
add_module_names = False


def _add_contents(_: Any, page: str, source: list[str]) -> None:
    """The sidebar follows the README's table, and a page that the table lacks is an error."""
    if page == root_doc:
        pages = re.findall(r"\]\((\S+)\.md\)", source[0].partition("## Manual")[2])
        source[0] += "\n".join(["", "```{toctree}", ":hidden:", *pages, "```"])


def setup(app: Any) -> None:
    app.connect("source-read", _add_contents)
