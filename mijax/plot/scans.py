"""Figures of the p-values and edges of a scan, network or comparison."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mijax.core.errors import InputError, check_integer, format_names
from mijax.io.exports import check_columns, find_weight_column
from mijax.plot.style import (
    BLUE,
    GREEN,
    GREY,
    MI_LABEL,
    ORANGE,
    add_legend_below,
    ensure_axes,
    format_label,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

__all__ = [
    "plot_comparison",
    "plot_mi_against_spearman",
    "plot_neighbourhood",
    "plot_pvalue_histogram",
    "plot_qq",
]

_HISTOGRAM_BIN_COUNT = 20
_QQ_POINT_COUNT = 600
_QQ_LINEAR_RANGE = 10
_MAX_POINTS = 50_000
_MAX_LABEL_LENGTH = 18
_MARKERS = "s^Dv"
_CHANGE_COLORS = {"gain": ORANGE, "loss": BLUE, "flip": GREEN}
#: An edge has no sign if the absolute value of Spearman's correlation is below this.
_MIN_SIGNED_CORRELATION = 0.1


def plot_pvalue_histogram(log10_pvalues: ArrayLike, *, ax: "Axes | None" = None) -> "Axes":
    """Draw the density of p-values, which is flat at 1 if every null hypothesis holds.

    Parameters
    ----------
    log10_pvalues
        The ``sampled_log10_pvalues`` of a result. Its edges are no substitute: all of them are significant.
    ax
        The axes to draw in; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> plot_pvalue_histogram(np.log10([0.01, 0.3, 0.8])).get_xlabel()
    'p-value'
    """
    pvalues = 10.0 ** _sort_log10_pvalues(log10_pvalues)
    ax = ensure_axes(ax)
    ax.hist(pvalues, _HISTOGRAM_BIN_COUNT, range=(0, 1), density=True, color=BLUE, ec="white", linewidth=0.5)
    ax.axhline(1, color="black", linewidth=0.8, linestyle=":", label="expected by chance")
    ax.set(xlabel="p-value", ylabel="density", xlim=(0, 1))
    ax.margins(y=0.15)
    ax.legend(frameon=False, loc="upper right")
    return ax


def plot_qq(log10_pvalues: ArrayLike, *, ax: "Axes | None" = None) -> "Axes":
    """Draw sorted p-values against uniform quantiles, both as -log10 p.

    The band holds 95% of each order statistic of independent p-values. Pairs that share a gene are
    dependent, so the band is approximate.

    Parameters
    ----------
    log10_pvalues
        The ``sampled_log10_pvalues`` of a result.
    ax
        The axes to draw in; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> plot_qq([-4.0, -0.5, -0.1]).lines[-1].get_ydata().tolist()
    [4.0, 0.5, 0.1]
    """
    from scipy.special import betaincinv

    logs = _sort_log10_pvalues(log10_pvalues)
    count = len(logs)
    # Geometric spacing keeps all the smallest p-values and thins the rest, which would overlap.
    ranks = np.unique(np.geomspace(1, count, _QQ_POINT_COUNT).round().astype(int))
    expected = -np.log10(ranks / (count + 1))
    low, high = (-np.log10(betaincinv(ranks, count + 1 - ranks, quantile)) for quantile in (0.975, 0.025))
    ax = ensure_axes(ax)
    ax.fill_between(expected, low, high, color=GREY, alpha=0.3, linewidth=0, label="95% band by chance")
    ax.plot(expected, expected, color="black", linewidth=0.8, linestyle=":")
    ax.plot(expected, -logs[ranks - 1], ".", color=BLUE, markersize=4)
    ax.set(xlabel="expected −log₁₀ p", ylabel="observed −log₁₀ p")
    if -logs[0] > 3 * _QQ_LINEAR_RANGE:
        _compress_tail(ax)
    ax.legend(frameon=False, loc="upper left")
    return ax


def _compress_tail(ax: "Axes") -> None:
    """Use a symmetric log scale, so that the diagonal stays visible beside p-values such as 1e-300."""
    ax.set_yscale("symlog", linthresh=_QQ_LINEAR_RANGE, linscale=1)
    ax.set(ylim=(0, None), ylabel=f"{ax.get_ylabel()} (log scale above {_QQ_LINEAR_RANGE})")
    ticks = [0, _QQ_LINEAR_RANGE / 2, *np.outer(_QQ_LINEAR_RANGE * 10.0 ** np.arange(7), [1, 3]).ravel()]
    ticks = [tick for tick in ticks if tick <= ax.get_ylim()[1]]
    ax.set_yticks(ticks, [f"{tick:,.0f}" for tick in ticks])


def _sort_log10_pvalues(log10_pvalues: ArrayLike) -> np.ndarray:
    logs = np.sort(np.asarray(log10_pvalues, float).ravel())
    logs = logs[~np.isnan(logs)]
    if not len(logs) or logs[-1] > 0:
        raise InputError("log10_pvalues must be one or more values of at most 0: pass sampled_log10_pvalues.")
    return logs


def select_non_monotone_edges(edges: pd.DataFrame) -> pd.DataFrame:
    """Return the edges whose test found a non-monotone relation, by decreasing unexplained MI.

    The pattern ``"other"`` also occurs for monotone relations, when the G test is the more significant.
    Such an edge counts only if its MI, less two standard errors, is twice what its correlation explains.
    """
    if "pattern" not in edges:
        return edges.head(0)
    explained = _compute_normal_mi(edges["spearman"].to_numpy(float))
    excess = np.asarray(edges["mi"] - 2 * edges.get("standard_error", 0)) - 2 * explained
    rows = np.flatnonzero((edges["pattern"] == "quadratic") | ((edges["pattern"] == "other") & (excess > 0)))
    return edges.iloc[rows[np.argsort(-excess[rows], kind="stable")]]


def _compute_normal_mi(spearman: np.ndarray) -> np.ndarray:
    """Return the MI of a bivariate normal distribution with this rank correlation."""
    pearson = 2 * np.sin(np.pi / 6 * spearman)
    return -np.log1p(-np.minimum(pearson**2, 1 - 1e-12)) / 2


def plot_mi_against_spearman(edges: pd.DataFrame, *, ax: "Axes | None" = None) -> "Axes":
    """Draw each edge's MI against its rank correlation, and highlight the non-monotone edges.

    An edge is highlighted if its ``pattern`` is ``"quadratic"``, or if it is ``"other"`` and its MI exceeds
    twice that of the bivariate normal curve by two standard errors. Of more than 50,000 edges, an evenly
    spaced subset is drawn.

    Parameters
    ----------
    edges
        The edges of :func:`~mijax.scan` or :func:`~mijax.infer_network`.
    ax
        The axes to draw in; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> edges = pd.DataFrame({"source": "a", "target": ["b", "c"], "mi": 0.4, "spearman": [0.8, 0.0]})
    >>> ax = plot_mi_against_spearman(edges.assign(pattern=["monotone", "quadratic"]))
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['bivariate normal', 'non-monotone', 'a and c']
    """
    check_columns(edges, "mi", "spearman")
    ax, highlighted = ensure_axes(ax), select_non_monotone_edges(edges)
    _draw_points(ax, edges["spearman"], edges["mi"], BLUE, len(edges))
    highlight = _draw_points(ax, highlighted["spearman"], highlighted["mi"], ORANGE, len(edges))
    legend: dict[str, Line2D] = {"non-monotone": highlight} if len(highlighted) else {}
    for (_, edge), marker in zip(highlighted.head(len(_MARKERS)).iterrows(), _MARKERS, strict=False):
        label = " and ".join(format_label(edge[end], _MAX_LABEL_LENGTH) for end in ("source", "target"))
        (legend[label],) = ax.plot(edge["spearman"], edge["mi"], marker, color=ORANGE, mec="black")
    low, high = ax.get_ylim()
    grid = np.linspace(-0.999, 0.999, 201)
    (curve,) = ax.plot(grid, _compute_normal_mi(grid), color="black", linewidth=0.8, linestyle=":")
    ax.set(xlabel="Spearman correlation", ylabel=MI_LABEL, xlim=(-1.03, 1.03), ylim=(min(low, 0), high))
    add_legend_below(ax, {"bivariate normal": curve, **legend})
    return ax


def _draw_points(ax: "Axes", x: pd.Series, y: pd.Series, color: str, edge_count: int) -> "Line2D":
    step, size = len(x) // _MAX_POINTS + 1, 7 if edge_count < 2000 else 3.5
    x, y = x.iloc[::step], y.iloc[::step]
    return ax.plot(x, y, ".", color=color, markersize=size, alpha=0.6, mew=0, rasterized=True)[0]


def find_compared_groups(edges: pd.DataFrame) -> list[str]:
    """Return the names of the groups that have a ``spearman_<group>`` column."""
    columns = edges.columns if isinstance(edges, pd.DataFrame) else []
    return [name.removeprefix("spearman_") for name in map(str, columns) if name.startswith("spearman_")]


def plot_comparison(
    edges: pd.DataFrame, *, groups: Sequence[Hashable] | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Draw each edge's correlation in one group against that in another, coloured by its ``change``.

    Parameters
    ----------
    edges
        The edges of :func:`~mijax.compare`.
    groups
        The groups on the x and y axes; by default the first two.
    ax
        The axes to draw in; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> edges = pd.DataFrame({"spearman_B": [0.1, 0.7], "spearman_T": [0.8, -0.6]})
    >>> plot_comparison(edges.assign(change=["gain", "flip"])).get_ylabel()
    'Spearman correlation in T'
    """
    available = find_compared_groups(edges)
    if len(available) < 2 or "change" not in edges:
        raise InputError("edges must be the .edges of mijax.compare, with change and spearman_<group>.")
    names = available[:2] if groups is None else [str(group) for group in groups]
    if len(names) != 2 or not set(names) <= set(available):
        raise InputError(f"groups must be two of {format_names(available, 20)}, not {groups!r}.")
    ax = ensure_axes(ax)
    legend: dict[str, Line2D] = {}
    ax.axline((0, 0), slope=1, color="black", linewidth=0.8, linestyle=":")
    for draw_line in (ax.axhline, ax.axvline):
        draw_line(0, color=GREY, linewidth=0.5)
    for change, rows in edges.groupby("change", observed=True):
        x, y = (rows[f"spearman_{name}"] for name in names)
        color = _CHANGE_COLORS.get(str(change), GREY)
        legend[f"{format_label(change)} ({len(rows):,})"] = _draw_points(ax, x, y, color, len(edges))
    x_label, y_label = (f"Spearman correlation in {format_label(name, _MAX_LABEL_LENGTH)}" for name in names)
    ax.set(xlabel=x_label, ylabel=y_label, xlim=(-1.03, 1.03), ylim=(-1.03, 1.03))
    if legend:
        add_legend_below(ax, legend)
    return ax


def plot_neighbourhood(
    edges: pd.DataFrame, gene: Hashable, *, neighbours: int = 20, ax: "Axes | None" = None
) -> "Axes":
    """Draw a gene among its strongest neighbours, with the edges between the neighbours in grey.

    A line's width is its score or MI, and its colour is the sign of Spearman's correlation.

    Parameters
    ----------
    edges
        The edges of :func:`~mijax.scan` or :func:`~mijax.infer_network`.
    gene
        The name of the gene in the centre.
    neighbours
        The maximum number of genes in the ring, which runs clockwise from the strongest.
    ax
        The axes to draw in; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> edges = pd.DataFrame({"source": "a", "target": ["b", "c"], "mi": 0.4, "spearman": [0.8, -0.7]})
    >>> plot_neighbourhood(edges, "a").get_title()
    'a: 2 of 2 neighbours'
    """
    check_columns(edges, "spearman")
    check_integer("neighbours", neighbours)
    incident = edges[(edges["source"] == gene) | (edges["target"] == gene)]
    if incident.empty:
        raise InputError(f"{gene!r} has no edges. Choose a name from the columns source and target.")
    incident = incident.assign(
        neighbor=np.where(incident["source"] == gene, incident["target"], incident["source"]),
        weight=incident[find_weight_column(incident)],
    )
    incident = incident.sort_values("weight", ascending=False, kind="stable").drop_duplicates("neighbor")
    ring = incident.head(neighbours)
    angles = np.pi / 2 - 2 * np.pi * (np.arange(len(ring)) + 0.5) / len(ring)
    positions = dict(zip(ring["neighbor"], np.column_stack([np.cos(angles), np.sin(angles)]), strict=True))

    ax = ensure_axes(ax)
    between = edges[edges["source"].isin(list(positions)) & edges["target"].isin(list(positions))]
    for source, target in zip(between["source"], between["target"], strict=True):
        ax.plot(*np.column_stack([positions[source], positions[target]]), c=GREY, linewidth=0.5, alpha=0.3)
    _draw_incident_edges(ax, ring, positions)
    for name, position in positions.items():
        _draw_neighbor(ax, name, *position)
    ax.plot(0, 0, "o", color="black", markersize=11)
    # The limits grow with the longest label, so that no label reaches the title or the legend.
    limit = 1.2 + 0.095 * max(len(format_label(name, _MAX_LABEL_LENGTH)) for name in positions)
    ax.set(aspect="equal", xlim=(-limit, limit), ylim=(-limit, limit))
    ax.set_title(f"{format_label(gene)}: {len(ring)} of {len(incident):,} neighbours", fontsize="medium")
    ax.set_axis_off()
    return ax


def _draw_incident_edges(ax: "Axes", ring: pd.DataFrame, positions: dict[Hashable, np.ndarray]) -> None:
    widths = 0.7 + 3 * (ring["weight"] / ring["weight"].abs().max()).fillna(0).clip(lower=0)
    legend: dict[str, Line2D] = {}
    for (x, y), width, spearman in zip(positions.values(), widths, ring["spearman"], strict=True):
        label, color = ("positive", ORANGE) if spearman > 0 else ("negative", BLUE)
        if not abs(spearman) >= _MIN_SIGNED_CORRELATION:
            label, color = "no clear sign", "black"
        (legend[label],) = ax.plot([0, x], [0, y], color=color, linewidth=width, solid_capstyle="butt")
    add_legend_below(ax, legend, offset=0)


def _draw_neighbor(ax: "Axes", name: Hashable, x: float, y: float) -> None:
    """Draw a marker and a radial label that is never upside down."""
    ax.plot(x, y, "o", color="white", markeredgecolor="black")
    rotation = np.degrees(np.arctan2(y, x)) + (180 if x < 0 else 0)
    style = {"ha": "right" if x < 0 else "left", "va": "center", "rotation_mode": "anchor", "size": "small"}
    ax.text(1.1 * x, 1.1 * y, format_label(name, _MAX_LABEL_LENGTH), style, rotation=rotation)
