"""Sphinx's settings for `make docs`.

The source folder is the repository's root, so that a relative link works both on the site and on GitHub.
"""

from pathlib import Path

from docutils import nodes
from sphinx.application import Sphinx

from samestep.version import __version__

project = "samestep"
release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**"]
exclude_patterns = [".*", "build", "runs"]
source_suffix = {".md": "markdown"}
smartquotes = False  # They would turn --flag into a dash.
highlight_language = "text"
myst_heading_anchors = 4  # as GitHub makes them

default_role = "literal"  # Docstrings mark code with single backticks.
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
napoleon_numpy_docstring = False
napoleon_use_ivar = True
python_use_unqualified_type_names = True
python_maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"samestep {__version__}"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_copy_source = False
html_show_copyright = False

FRONT_PAGE = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="refresh" content="0; url=docs/index.html">
<title>samestep</title>
<a href="docs/index.html">The manual</a>
</html>
"""


def write_front_page(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        Path(app.outdir, "index.html").write_text(FRONT_PAGE, encoding="utf-8")


def use_colons_in_fields(app: Sphinx, page: nodes.document) -> None:
    """Sphinx writes " -- " after a parameter's name, and counts on smart quotes to make a dash of it."""
    for field in page.findall(nodes.field_body):
        for text in list(field.findall(nodes.Text)):
            if text == " -- ":
                text.parent.replace(text, nodes.Text(": "))


def setup(app: Sphinx) -> None:
    app.connect("doctree-read", use_colons_in_fields)
    app.connect("build-finished", write_front_page)
