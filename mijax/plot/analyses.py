"""Figures for rankings, lags and link functions, after Brillinger (2004), Figures 1 to 3."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mijax.core.errors import InputError, check_integer
from mijax.plot.style import (
    BLUE,
    GREEN,
    GREY,
    LIGHT_BLUE,
    MI_LABEL,
    ORANGE,
    ensure_axes,
    ensure_panels,
    set_x_labels,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from mijax.continuous import LaggedMI

__all__ = ["plot_lagged_mi", "plot_links", "plot_ranking"]

_LINK_COLORS = {"logit": BLUE, "probit": LIGHT_BLUE, "cloglog": GREEN}


def plot_ranking(table: pd.DataFrame, *, top: int = 30, ax: "Axes | None" = None) -> "Axes":
    """Draw each group's or variable's MI as a point, over a bar that ends at its critical value.

    Parameters
    ----------
    table
        The result of :func:`~mijax.mi_by_group` or :func:`~mijax.rank_variables`, in drawing order.
    top
        The maximum number of rows to draw.
    ax
        The axes to draw in; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import mijax
    >>> data = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 3)), columns=["a", "b", "y"])
    >>> len(plot_ranking(mijax.rank_variables(data, "y")).patches)
    2
    """
    _check_table(table, {"mi", "corrected", "critical"}, "mi_by_group or mijax.rank_variables")
    check_integer("top", top)
    rows = table.head(top)
    keys = rows.iloc[:, : list(rows.columns).index("mi")].astype(object)
    ax = ensure_axes(ax)
    positions = np.arange(len(rows))
    ax.bar(positions, _mask_infinite(rows["critical"]), color=GREY, alpha=0.4, label="critical value")
    ax.plot(positions, rows["mi"], "o", color=BLUE, label="estimate", clip_on=False)
    set_x_labels(ax, (", ".join(map(str, key)) for key in keys.to_numpy()))
    ax.set(ylabel=MI_LABEL, xlabel=f"first {top} of {len(table):,}" if len(table) > top else "")
    ax.legend(frameon=False)
    return ax


def plot_lagged_mi(
    result: "LaggedMI", *, series: ArrayLike | None = None, axes: "Sequence[Axes] | None" = None
) -> "Sequence[Axes]":
    """Draw the squared correlation and the MI against lag, above the series itself.

    Parameters
    ----------
    result
        The result of :func:`~mijax.lagged_mi`.
    series
        The series for a third panel, or two series as columns.
    axes
        One per panel, from the top; by default those of a new figure.

    Returns
    -------
    sequence of matplotlib.axes.Axes

    Examples
    --------
    >>> import mijax
    >>> series = np.random.default_rng(0).normal(size=100)
    >>> len(plot_lagged_mi(mijax.lagged_mi(series, lags=[1, 2], permutations=39), series=series))
    3
    """
    if not hasattr(result, "simultaneous_critical"):
        raise InputError(f"Expected the result of mijax.lagged_mi, not a {type(result).__name__}.")
    panel_count = 2 if series is None else 3
    axes = ensure_panels(axes, (panel_count, 1), (6.4, 2.1 * panel_count))
    by_lag = pd.DataFrame(result._asdict()).sort_values("lags")
    for ax, field, label in zip(axes, ("r2", "mi"), ("r²", "MI (nats)"), strict=False):
        ax.vlines(by_lag["lags"], 0, _mask_infinite(by_lag[field]), color=BLUE, linewidth=0.8)
        ax.plot(by_lag["lags"], by_lag[field], "o", color=BLUE, markersize=3)
        ax.set(xlabel="lag", ylabel=label)
        ax.locator_params(axis="x", integer=True)
    for field, style, label in (("critical", "--", "one lag"), ("simultaneous_critical", "-", "all lags")):
        axes[1].plot(by_lag["lags"], by_lag[field], style, color=ORANGE, label=f"critical value, {label}")
    axes[1].legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.97), borderaxespad=0)
    if series is not None:
        axes[2].set_prop_cycle(color=[BLUE, ORANGE])
        axes[2].plot(np.asarray(series), linewidth=0.5)
        axes[2].set(xlabel="index", ylabel="series")
    return axes


def plot_links(table: pd.DataFrame, *, ax: "Axes | None" = None) -> "Axes":
    """Draw each predictor's MI under each link function, beside the nonparametric estimate.

    Parameters
    ----------
    table
        The result of :func:`~mijax.compare_links`.
    ax
        The axes to draw in; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> table = pd.DataFrame({"variable": "rain", "link": ["logit", "probit"], "mi": [0.11, 0.12]})
    >>> len(plot_links(table.assign(nonparametric=0.14, critical=0.02)).patches)
    3
    """
    _check_table(table, {"variable", "link", "mi", "nonparametric", "critical"}, "compare_links")
    positions = pd.factorize(table["variable"])[0]
    variables, links = table.drop_duplicates("variable"), table["link"].unique()
    width = 0.8 / (len(links) + 1)
    ax = ensure_axes(ax)
    for index, link in enumerate(links):
        rows = (table["link"] == link).to_numpy()
        left = positions[rows] - 0.4 + index * width
        ax.bar(left, table["mi"][rows], width, align="edge", color=_LINK_COLORS[link], label=link)
    left = np.arange(len(variables)) + 0.4 - width
    nonparametric, critical = (_mask_infinite(variables[name]) for name in ("nonparametric", "critical"))
    ax.bar(left, nonparametric, width, align="edge", color=ORANGE, label="nonparametric")
    ax.hlines(critical, left, left + width, "black", "dashed", label="critical value")
    set_x_labels(ax, variables["variable"])
    ax.set(ylabel=MI_LABEL)
    ax.legend(frameon=False)
    return ax


def _check_table(table: pd.DataFrame, columns: set[str], function_name: str) -> None:
    if not isinstance(table, pd.DataFrame) or table.empty or not columns <= set(table):
        raise InputError(f"Expected one or more rows from mijax.{function_name}.")


def _mask_infinite(values: pd.Series) -> pd.Series:
    return values.where(np.isfinite(values))
