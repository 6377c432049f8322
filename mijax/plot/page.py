"""HTML elements of a report. Every function escapes the text that it is given."""

import io
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping
from html import escape
from importlib import resources
from typing import Any

import numpy as np
import pandas as pd

_TEMPLATE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>{style}</style>
</head>
<body>
<header><h1>{title}</h1>{subtitle}</header>
{sections}
</body>
</html>
"""
# SVG text stays text, so that a browser can search it and supply any font. The salt fixes element ids.
_FIGURE_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "mijax",
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_COLUMN_DEFINITIONS = {
    "mi": "Mutual information in nats: the strength of an association of any shape. 0 is none.",
    "standard_error": "The standard error of mi.",
    "pvalue": "The probability of a result at least this extreme by chance alone.",
    "qvalue": "The expected share of false findings among the pairs with this q-value or less.",
    "spearman": "Rank correlation, from -1 (opposite directions) to 1 (the same direction).",
    "n": "The number of samples that have both values.",
    "pattern": "The test with the strongest evidence: monotone (a steady rise or fall), quadratic (a U or "
    "an arch) or other (any shape).",
    "change": "From the first group to the other: a gain or loss of association, or a flip of its sign.",
    "score": "The network's ranking of the edge. It has no unit.",
    "stability": "The share of random halves of the samples that find the edge again.",
}


def render_page(title: str, subtitle: str | None, sections: Mapping[str, str]) -> str:
    """Return the document. ``sections`` maps headings to HTML, and empty sections are omitted."""
    return _TEMPLATE.format(
        title=escape(title),
        subtitle=f"<p>{escape(subtitle)}</p>" if subtitle else "",
        style=resources.files(__package__).joinpath("report.css").read_text(encoding="utf-8"),
        sections="\n".join(
            f"<section><h2>{escape(heading)}</h2>\n{body}</section>"
            for heading, body in sections.items()
            if body
        ),
    )


def render_paragraphs(paragraphs: Iterable[str]) -> str:
    """Return one ``p`` element for each text that is not empty."""
    return "\n".join(f"<p>{escape(text)}</p>" for text in paragraphs if text)


def render_gallery(figures: Iterable[str]) -> str:
    """Return a grid of ``figure`` elements, or the empty string if there are none."""
    content = "".join(figures)
    return content and f'<div class="figures">{content}</div>'


def render_figure(
    draw: Callable[..., object], caption: str, *, height: float = 3.7, panel_count: int | None = None
) -> str:
    """Return an inline SVG figure: ``draw(ax=ax)`` at half width, or ``draw(axes)`` with ``panel_count``.

    It does not use pyplot, so it opens no window and changes none of the caller's figures.
    """
    from matplotlib import style
    from matplotlib.figure import Figure

    buffer = io.StringIO()
    with style.context(["default", _FIGURE_STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((5 if panel_count is None else 10.2, height), layout="constrained")
        if panel_count is None:
            draw(ax=figure.subplots())
        else:
            draw(figure.subplots(1, panel_count, squeeze=False)[0])
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(buffer, format="svg", dpi=150, metadata=metadata)
    svg = buffer.getvalue()
    return render_captioned(svg[svg.index("<svg") :], caption, is_wide=panel_count is not None)


def render_captioned(html: str, caption: str, *, is_wide: bool = False) -> str:
    """Return a ``figure`` element around ``html``."""
    opening = '<figure class="wide">' if is_wide else "<figure>"
    return f"{opening}{html}<figcaption>{escape(caption)}</figcaption></figure>"


def render_definitions(definitions: Mapping[str, Any]) -> str:
    """Return a ``dl`` element."""
    items = (
        f"<dt>{escape(str(name).replace('_', ' '))}</dt><dd>{_render_value(value)}</dd>"
        for name, value in definitions.items()
    )
    return f"<dl>{''.join(items)}</dl>"


def render_column_definitions(columns: Iterable[str]) -> str:
    """Return the definitions of an edge table's columns; ``mi_<group>`` is defined as ``mi``."""
    names = (name if name in _COLUMN_DEFINITIONS else str(name).partition("_")[0] for name in columns)
    return render_definitions(
        {name: _COLUMN_DEFINITIONS[name] for name in names if name in _COLUMN_DEFINITIONS}
    )


def render_table(table: pd.DataFrame) -> str:
    """Return a table whose text columns wrap and whose numeric columns are right-aligned."""
    attributes = [
        "" if name == "pvalue" or pd.api.types.is_numeric_dtype(dtype) else ' class="text"'
        for name, dtype in table.dtypes.items()
    ]

    def render_row(tag: str, cells: Iterable[Any]) -> str:
        pairs = zip(attributes, map(_render_value, cells), strict=True)
        return f"<tr>{''.join(f'<{tag}{attribute}>{cell}</{tag}>' for attribute, cell in pairs)}</tr>"

    head = render_row("th", (str(name).replace("_", " ", 1) for name in table))
    body = "\n".join(render_row("td", row) for row in table.itertuples(index=False))
    return f'<div class="table"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>'


def _render_value(value: Any) -> str:
    if isinstance(value, Mapping):
        return "<br>".join(f"{escape(str(name))}: {_render_value(part)}" for name, part in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_render_value, value)) or "none"
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, numbers.Integral):
        return f"{value:,}"
    if isinstance(value, float | np.floating):
        return "–" if math.isnan(value) else f"{value:,.0f}" if abs(float(value)) >= 999.5 else f"{value:.3g}"
    return "none" if value is None else escape(str(value))
