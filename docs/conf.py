"""Settings of the manual. Build it with: sphinx-build docs docs/_build/html"""

import shutil
from pathlib import Path

from sphinx.application import Sphinx

import mijax

project = "mijax"
author = "The mijax developers"
release = mijax.__version__
html_title = f"mijax {release}"
html_theme = "furo"
html_show_copyright = False
html_static_path = ["_static"]
html_css_files = ["manual.css"]
exclude_patterns = ["_build", "_templates"]
templates_path = ["_templates"]

extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
]
myst_enable_extensions = ["deflist", "dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"
nb_merge_streams = True
# Shapes are in the docstrings, and jaxtyping's annotations would bury the signatures.
autodoc_typehints = "none"
autosummary_context = {"tuple_and_exception_methods": [*dir(tuple), *dir(Exception)]}
napoleon_use_param = False
# By default an entry for several attributes is read as a type and one name.
napoleon_custom_sections = ["Returns", ("Attributes", "params_style")]


def copy_notebooks(app: Sphinx) -> None:
    """Copy the notebooks into the source directory, because Sphinx reads no page outside it."""
    destination = Path(app.srcdir, "notebooks")
    shutil.rmtree(destination, ignore_errors=True)
    destination.mkdir()
    for path in Path(app.srcdir).parent.glob("notebooks/*.ipynb"):
        shutil.copy2(path, destination)


def rewrite_links(app: Sphinx, page_name: str, source: list[str]) -> None:
    """Adapt the links between docs/ and notebooks/, which are written for the repository's layout."""
    source[0] = source[0].replace("](../docs/", "](../").replace("](../notebooks/", "](notebooks/")


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", copy_notebooks, priority=100)
    app.connect("source-read", rewrite_links)
