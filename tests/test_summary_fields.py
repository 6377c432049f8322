"""The manual's page of summary fields agrees with the types of the summaries."""

import dataclasses
import re
from pathlib import Path
from typing import get_args

from mijax import Adjustment
from mijax.networks.infer import NetworkSummary
from mijax.networks.modules import ModulesSummary
from mijax.preprocessing.depth import DepthMethod

PAGE = Path(__file__).resolve().parents[1] / "docs" / "summary-fields.md"


def read_documented_names(text):
    """Return the names in the first column of every table body."""
    cells = re.findall(r"^\| (`.*?) \|.*\n(?!\|---)", text, re.MULTILINE)
    return set(re.findall(r"\w+", " ".join(cells)))


def test_page_lists_exactly_the_summary_fields():
    summaries = PAGE.read_text(encoding="utf-8").partition("## Adjustment")[0]
    assert read_documented_names(summaries) == {
        *ModulesSummary.__annotations__,
        *NetworkSummary.__annotations__,
    }


def test_page_lists_every_adjustment_attribute_and_depth_method():
    adjustment = PAGE.read_text(encoding="utf-8").partition("## Adjustment")[2]
    expected = {*(field.name for field in dataclasses.fields(Adjustment)), *get_args(DepthMethod.__value__)}
    assert expected <= read_documented_names(adjustment)
