"""The examples in the README and the manual run, each page's in order and in an empty directory."""

import re
import shlex
from pathlib import Path

import pytest

import mijax
from mijax.cli.main import run

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(r"^```(python|bash)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def extract_examples(page):
    """Python blocks, and the mijax commands of bash blocks."""
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            yield code
        else:
            lines = (shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines())
            yield from (words[1:] for words in lines if words[:1] == ["mijax"])


PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if any(extract_examples(page))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for example in extract_examples(page):
        if isinstance(example, str):
            exec(compile(example, page.name, "exec"), names)
        else:
            assert run(example) == 0, example
    pyplot.close("all")


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"^   (\w[\w.]*)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE))
    public = {*mijax.__all__, *(f"plot.{name}" for name in mijax.plot.__all__)} - {"plot"}
    assert listed == public
