"""Curves of a sweep's results against the sample size or a grid parameter."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from mijax.core.errors import InputError, check_choice
from mijax.plot.style import PALETTE, ensure_axes, format_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["plot_sweep"]

_ERROR_COLUMNS = {
    "rejection_rate": "standard_error",
    "adjusted_power": "adjusted_standard_error",
    "bias": "standard_error",
    "coverage": "coverage_standard_error",
}
_OTHER_RESULT_COLUMNS = ("replicates", "undefined", "size", "threshold", "truth", "variance", "rmse", "width")
_LINE_STYLES = ("-", "--", ":", "-.")
_MARKERS = "os^DvPX<>*h"
_MAX_MARKER_COUNT = 25
_MIN_LOG_AXIS_RATIO = 30


def plot_sweep(
    results: pd.DataFrame,
    *,
    x: str | None = None,
    value: str | None = None,
    reference: float | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw one curve per test or estimator and setting, with a band of two Monte Carlo standard errors.

    Colour identifies the test or estimator; line style and marker identify the other parameters. The legend
    states the numbers of points and replicates of a curve that has fewer than the others.

    Parameters
    ----------
    results
        Rows from :func:`~mijax.sweep`, :func:`~mijax.sweep_estimators` or :func:`~mijax.thesis_study`.
    x
        The column on the horizontal axis: ``"n"``, ``"alpha"``, ``"distribution"`` or a grid name. By default
        ``"n"``, or the first parameter that varies if there is only one sample size.
    value
        The column on the vertical axis: by default ``"rejection_rate"`` for tests, ``"bias"`` for estimators.
    reference
        The height of a horizontal line, such as the nominal level.
    ax
        The axes to draw on; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes, with one line per curve.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from mijax import sweep
    >>> rates = sweep([[0.4, 0.1], [0.1, 0.4]], [10, 200], replicates=1000, tests="g")
    >>> plot_sweep(rates, reference=0.05, ax=Figure().subplots()).get_xlabel()
    'sample size'
    """
    method = "test" if "test" in results else "estimator"
    if not {method, "n", "replicates"} <= set(results) or results.empty:
        raise InputError("results must be one or more rows from mijax.sweep or mijax.sweep_estimators.")
    value = value or ("rejection_rate" if method == "test" else "bias")
    check_choice("value", value, list(results.select_dtypes("float")))
    excluded = {method, value, *_ERROR_COLUMNS, *_ERROR_COLUMNS.values(), *_OTHER_RESULT_COLUMNS}
    parameters = [name for name in results if name not in excluded]
    if x is None:
        x = next((name for name in ["n", *parameters] if results[name].nunique(dropna=False) > 1), "n")
    check_choice("x", x, parameters)
    settings = _select_setting_columns(results, method, x, parameters)

    ax = ensure_axes(ax)
    is_numeric = results[x].dtype.kind in "iuf"
    codes, categories = pd.factorize(results[x], use_na_sentinel=False)
    rows = results.assign(_position=results[x].to_numpy() if is_numeric else codes)
    rows["_method"] = rows.groupby(method, sort=False).ngroup().to_numpy()
    rows["_setting"] = rows.groupby(settings, sort=False, dropna=False).ngroup().to_numpy() if settings else 0
    full_extent = (len(categories), results["replicates"].max())
    for (setting_index, method_index), curve in rows.groupby(["_setting", "_method"]):
        curve = curve.sort_values("_position", kind="stable")
        label = ", ".join(
            [
                *(_format_setting(name, curve[name].iloc[0]) for name in settings),
                format_label(curve[method].iloc[0], 60),
            ]
        )
        if (len(curve), curve["replicates"].max()) != full_extent:
            unit = "sizes" if x == "n" else "points"
            label += f" ({len(curve)} {unit} × {curve['replicates'].max():,} replicates)"
        if rows["_method"].max() == 0:
            style = _choose_style(setting_index, 0, 1, len(curve))
        else:
            style = _choose_style(method_index, setting_index, rows["_setting"].max() + 1, len(curve))
        if not settings and "pooled" in label:
            # Pooled tests coincide with the unpooled ones at large n; dashes keep both visible.
            style["linestyle"] = "--"
        ax.plot(curve["_position"], curve[value], label=label, markersize=3.5, linewidth=1.4, **style)
        if value in _ERROR_COLUMNS:
            margin = 2 * curve[_ERROR_COLUMNS[value]]
            low, high = curve[value] - margin, curve[value] + margin
            ax.fill_between(curve["_position"], low, high, color=style["color"], alpha=0.2, linewidth=0)

    if reference is not None:
        ax.axhline(reference, color="black", linewidth=0.8, linestyle=":")
    if not is_numeric:
        ax.set_xticks(range(len(categories)), [format_label(category) for category in categories])
    elif 0 < _MIN_LOG_AXIS_RATIO * results[x].min() <= results[x].max():
        ax.set_xscale("log")
    ax.set(xlabel="sample size" if x == "n" else format_label(x, 60), ylabel=value.replace("_", " "))
    ax.legend(frameon=False)
    return ax


def _select_setting_columns(results: pd.DataFrame, method: str, x: str, parameters: list[str]) -> list[str]:
    """Select the parameters that distinguish rows with the same method and ``x``.

    A sweep's own columns, which precede ``method``, are tried first, so derived ones do not split curves.
    """
    selected, leading = [method, x], results.columns[: list(results).index(method)]
    for name in sorted(parameters, key=lambda name: (name not in leading, results[name].nunique())):
        if results.duplicated([*selected, name]).sum() < results.duplicated(selected).sum():
            selected.append(name)
    return [name for name in parameters if name in selected[2:]]


def _format_setting(name: str, value: object) -> str:
    text = format_label(f"{value:g}" if isinstance(value, float) else getattr(value, "__name__", value))
    return text if name == "distribution" else f"{format_label(name)} = {text}"


def _choose_style(
    color_index: int, setting_index: int, setting_count: int, point_count: int
) -> dict[str, Any]:
    cycle, color_index = divmod(color_index, len(PALETTE))
    index = cycle * setting_count + setting_index
    has_markers = point_count <= _MAX_MARKER_COUNT or index >= len(_LINE_STYLES)
    return {
        "color": PALETTE[color_index],
        "linestyle": _LINE_STYLES[index % len(_LINE_STYLES)],
        "marker": _MARKERS[index % len(_MARKERS)] if has_markers else "",
        "markevery": -(-point_count // _MAX_MARKER_COUNT),
    }
