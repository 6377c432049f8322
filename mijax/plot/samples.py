"""Figures with one mark per sample: a pair of variables, and module scores."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from mijax.core.errors import InputError
from mijax.core.labels import encode_labels
from mijax.core.matrix import Matrix, make_matrix
from mijax.io.matrix import as_matrix
from mijax.networks import Modules
from mijax.plot.style import (
    BLUE,
    GREY,
    PALETTE,
    ensure_axes,
    ensure_panels,
    format_label,
    set_x_labels,
)
from mijax.preprocessing.adjustment import PreprocessedMatrix, preprocess_matrix
from mijax.preprocessing.covariates import select_sample_table
from mijax.tables import discretize

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas.api.typing import SeriesGroupBy

__all__ = ["plot_module_scores", "plot_pair"]

_MAX_POINTS = 20_000
_MAX_ANNOTATED_BINS = 12
_MAX_TICK_LABELS = 24
_MAX_HEATMAP_COLUMNS = 1500
MAX_HEATMAP_MODULES = 30


class Variable(NamedTuple):
    """One value per sample, NaN if missing. With ``categories``, the values are indices into them."""

    label: str
    values: np.ndarray
    categories: Sequence[object] | None = None

    def take_samples(self, indices: np.ndarray) -> "Variable":
        """Return the samples that ``indices`` or a mask selects."""
        return self._replace(values=self.values[indices])


def read_variable(data: PreprocessedMatrix, name: Hashable, occurrence: int = 0) -> Variable:
    """Return the variable ``name``, with adjusted values if ``data`` is adjusted and it is numeric.

    In a scan of two matrices both may hold ``name``; ``occurrence`` is then 0 or -1.
    """
    matrix = data.matrix
    columns = np.flatnonzero(matrix.variables.astype(str) == str(name))
    if not len(columns):
        raise InputError(f"The data has no variable {name!r}. Check its spelling.")
    column = columns[occurrence]
    if data.is_adjusted and not matrix.categorical[column]:
        return Variable(f"{format_label(name)} (adjusted)", data.compute_scores(np.array([column]))[:, 0])
    values = matrix.values[:, [column]]
    values = (values.toarray() if sparse.issparse(values) else values).ravel().astype(float)
    if not matrix.categorical[column]:
        return Variable(format_label(name), values)
    codes = range(int(np.nanmax(values, initial=0)) + 1)
    return Variable(format_label(name), values, matrix.categories.get(matrix.variables[column], codes))


def read_covariate(source: Any, matrix: Matrix, option: str, *, is_categorical: bool = False) -> Variable:
    """Return the one covariate that ``source`` gives. Numbers with few distinct values are categories."""
    table = select_sample_table(source, matrix, option)
    if table.shape[1] != 1:
        raise InputError(f"{option} must be one covariate, not {table.shape[1]} columns.")
    column, label = table.iloc[:, 0], format_label(table.columns[0])
    if not is_categorical and pd.api.types.is_numeric_dtype(column) and column.nunique() > len(PALETTE):
        return Variable(label, column.to_numpy(float, na_value=np.nan))
    encoded = encode_labels(column, option, allow_fractions=True)
    return Variable(label, encoded.to_float(), list(encoded.categories))


def plot_pair(
    data: Any,
    x: Hashable,
    y: Hashable,
    *,
    bins: int | None = None,
    color_by: Any = None,
    covariates: Any = None,
    depth: Any = "none",
    layer: str | None = None,
    axes: "Sequence[Axes] | None" = None,
) -> "Sequence[Axes]":
    """Draw two variables with the boundaries of their bins, beside their contingency table.

    The table's colours are Pearson residuals: red cells have more samples than independence predicts.
    Integers and categories are jittered.

    Parameters
    ----------
    data
        Samples × genes, in any form that :func:`~mijax.scan` takes.
    x, y
        The names of the two variables.
    bins
        As in :func:`~mijax.discretize`. Categorical variables keep their categories and labels.
    color_by
        A covariate that colours the points: a column of ``obs``, a Series or one value per sample.
    covariates, depth, layer
        As in :func:`~mijax.scan`, except that nothing is adjusted by default. With an adjustment, both
        panels show adjusted values: standardised ranks less their fit on depth and covariates.
    axes
        The two axes to draw in; by default those of a new figure.

    Returns
    -------
    sequence of matplotlib.axes.Axes
        The scatter plot and the table.

    Examples
    --------
    >>> data = pd.DataFrame({"genotype": ["AA", "AG", "GG"] * 10, "ERAP2": np.arange(30) % 3 + 0.5})
    >>> scatter, table = plot_pair(data, "genotype", "ERAP2")
    >>> [label.get_text() for label in table.get_xticklabels()]
    ['AA', 'AG', 'GG']
    """
    matrix = as_matrix(data, layer=layer)
    color = None if color_by is None else read_covariate(color_by, matrix, "color_by")
    preprocessed = preprocess_matrix(matrix, covariates=covariates, depth=depth)
    color = color and color.take_samples(preprocessed.sample_indices)
    variables = read_variable(preprocessed, x), read_variable(preprocessed, y, -1)
    if np.isnan(variables[0].values + variables[1].values).all():
        raise InputError(f"No sample has a value for both {x!r} and {y!r}.")
    axes = ensure_panels(axes, (1, 2), (9, 4))
    draw_pair(axes, *variables, color=color, bins=bins)
    return axes


def draw_pair(
    axes: "Sequence[Axes]", x: Variable, y: Variable, *, color: Variable | None, bins: int | None
) -> None:
    """Draw the scatter plot in ``axes[0]`` and the contingency table in ``axes[1]``."""
    scatter, table = axes
    draw_scatter(scatter, x, y, color)
    x_codes, y_codes = (_bin_variable(variable, bins) for variable in (x, y))
    complete = (x_codes >= 0) & (y_codes >= 0)
    for draw_line, variable, codes in ((scatter.axvline, x, x_codes), (scatter.axhline, y, y_codes)):
        if variable.categories is None:
            for boundary in _find_bin_boundaries(variable.values[complete], codes[complete]):
                draw_line(boundary, color=GREY, linewidth=0.6, zorder=1)
    edges = [np.arange(codes.max() + 2) for codes in (y_codes, x_codes)]
    _draw_table(table, np.histogram2d(y_codes[complete], x_codes[complete], edges)[0])
    x_label, y_label = (("bin of " if v.categories is None else "") + v.label for v in (x, y))
    table.set(xlabel=x_label, ylabel=y_label)
    _label_categories(table, x, y, first_position=1)


def draw_pair_by_group(
    axes: "Sequence[Axes]",
    x: Variable,
    y: Variable,
    *,
    color: Variable | None,
    groups: Variable,
    titles: dict[int, str],
) -> None:
    """Draw one scatter plot per panel, for the first groups whose codes are keys of ``titles``."""
    for ax, (code, title) in zip(axes, titles.items(), strict=False):
        group_x = x._replace(values=np.where(groups.values == code, x.values, np.nan))
        draw_scatter(ax, group_x, y, color, has_legend=ax is axes[-1])
        ax.set_title(title, fontsize="medium")


def draw_scatter(
    ax: "Axes", x: Variable, y: Variable, color: Variable | None, has_legend: bool = True
) -> None:
    """Draw the samples that have both values, up to a limit. The colour scale is that of all samples."""
    generator = np.random.default_rng(0)
    samples = generator.permutation(np.flatnonzero(~np.isnan(x.values) & ~np.isnan(y.values)))[:_MAX_POINTS]
    points = np.stack([_jitter_integers(variable.values[samples], generator) for variable in (x, y)])
    size = 7 if len(samples) < 1000 else 3.5
    style: dict[str, Any] = {"alpha": 0.7, "rasterized": True}
    if color is None:
        ax.plot(*points, ".", color=BLUE, markersize=size, mew=0, **style)
    elif color.categories is None:
        style |= {"linewidths": 0, "plotnonfinite": True, "cmap": _get_colormap("viridis")}
        style |= {"vmin": np.nanmin(color.values), "vmax": np.nanmax(color.values)}
        marks = ax.scatter(points[0], points[1], s=size**2, c=color.values[samples], marker=".", **style)
        if has_legend:
            ax.figure.colorbar(marks, ax=ax, label=color.label)
    else:
        colors, legend = _color_categories(color)
        ax.scatter(points[0], points[1], s=size**2, c=colors[samples], marker=".", linewidths=0, **style)
        if has_legend:
            layout: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "handletextpad": 0}
            ax.legend(legend.values(), legend, title=color.label, frameon=False, fontsize="small", **layout)
    ax.set(xlabel=x.label, ylabel=y.label)
    _label_categories(ax, x, y, first_position=0)


def _get_colormap(name: str) -> Any:
    from matplotlib import colormaps

    return colormaps[name].with_extremes(bad=GREY)


def _color_categories(variable: Variable) -> tuple[np.ndarray, dict[str, Any]]:
    """Return each sample's colour and the legend. Missing and the least frequent categories are grey."""
    from matplotlib.lines import Line2D

    codes, categories = pd.Series(variable.values), variable.categories or ()
    palette = dict(zip(sorted(codes.value_counts().index[: len(PALETTE)]), PALETTE, strict=False))
    colors = codes.map(palette).astype(object).fillna(GREY).to_numpy(str)
    labels = {format_label(categories[int(code)]): color for code, color in palette.items()}
    if GREY in colors:
        labels["other or missing"] = GREY
    return colors, {label: Line2D([], [], marker="o", ls="", color=color) for label, color in labels.items()}


def _label_categories(ax: "Axes", x: Variable, y: Variable, first_position: int) -> None:
    for variable, is_x in ((x, True), (y, False)):
        if variable.categories is not None:
            indices = np.arange(0, len(variable.categories), len(variable.categories) // _MAX_TICK_LABELS + 1)
            labels = [variable.categories[index] for index in indices.tolist()]
            if is_x:
                set_x_labels(ax, labels, indices + first_position)
            else:
                ax.set_yticks(indices + first_position, [format_label(label) for label in labels])


def _bin_variable(variable: Variable, bins: int | None) -> np.ndarray:
    """Return each sample's bin or category, which is negative if its value is missing."""
    if variable.categories is None:
        return np.asarray(discretize(variable.values, bins=bins))
    return np.nan_to_num(variable.values, nan=-1).astype(int)


def _jitter_integers(values: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    return values + generator.uniform(-0.3, 0.3, len(values)) if (values == values.round()).all() else values


def _find_bin_boundaries(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return the midpoints between the last value of each bin and the first value of the next."""
    order = np.flatnonzero(np.isfinite(values))
    order = order[np.argsort(values[order])]
    last = np.flatnonzero(np.diff(codes[order]))
    return (values[order[last]] + values[order[last + 1]]) / 2


def _draw_table(ax: "Axes", counts: np.ndarray) -> None:
    expected = np.outer(counts.sum(1), counts.sum(0)) / counts.sum()
    residuals = (counts - expected) / np.sqrt(np.where(expected > 0, expected, 1))
    limit = max(np.abs(residuals).max(), 4)  # The minimum keeps residuals that are noise pale.
    x_edges, y_edges = (np.arange(size + 1) + 0.5 for size in counts.shape[::-1])
    mesh = ax.pcolormesh(x_edges, y_edges, residuals, cmap="RdBu_r", vmin=-limit, vmax=limit)
    ax.figure.colorbar(mesh, ax=ax, label="Pearson residual")
    if max(counts.shape) <= _MAX_ANNOTATED_BINS:
        ax.set(xticks=x_edges[:-1] + 0.5, yticks=y_edges[:-1] + 0.5)
        for (row, column), count in np.ndenumerate(counts):
            color = "white" if abs(residuals[row, column]) > 0.6 * limit else "black"
            ax.text(column + 1, row + 1, f"{count:.0f}", ha="center", va="center", color=color, size="small")


def plot_module_scores(modules: Modules, *, order_by: Any = None, ax: "Axes | None" = None) -> "Axes":
    """Draw the scores of the 30 largest modules as a heat map, with one column per sample.

    Parameters
    ----------
    modules
        The result of :func:`~mijax.find_modules`.
    order_by
        A covariate that orders the samples: a Series or one value per sample. Categories are labelled.
        By default the samples are ordered by the module in which they have the highest score.
    ax
        The axes to draw in; by default those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import mijax
    >>> generator = np.random.default_rng(0)
    >>> data = generator.normal(size=(80, 2)).repeat(12, axis=1) + generator.normal(0, 0.5, (80, 24))
    >>> plot_module_scores(mijax.find_modules(data)).images[0].get_array().shape
    (2, 80)
    """
    if not isinstance(modules, Modules) or modules.scores.empty:
        raise InputError("modules must be a result of mijax.find_modules with at least one module.")
    matrix = make_matrix(modules.scores, samples=modules.scores.index)
    covariate = None if order_by is None else read_covariate(order_by, matrix, "order_by")
    ax = ensure_axes(ax)
    draw_module_scores(ax, modules, covariate)
    return ax


def draw_module_scores(ax: "Axes", modules: Modules, covariate: Variable | None) -> None:
    """Draw the heat map, with the samples sorted by ``covariate``."""
    scores = modules.scores.iloc[:, :MAX_HEATMAP_MODULES].fillna(0)
    order = np.lexsort((-scores.max(axis=1), scores.to_numpy().argmax(1)))
    if covariate is not None:
        order = order[np.argsort(covariate.values[order], kind="stable")]
    order = order[:: len(order) // _MAX_HEATMAP_COLUMNS + 1]
    style: dict[str, Any] = {"cmap": "RdBu_r", "vmin": -3, "vmax": 3, "interpolation": "nearest"}
    image = ax.imshow(scores.to_numpy()[order].T, aspect="auto", **style)
    ax.figure.colorbar(image, ax=ax, label="module score", extend="both")
    first_hubs = label_hubs(modules).first()
    labels = [f"{module}: {format_label(first_hubs[module], 22)}" for module in scores]
    ax.set_yticks(range(len(labels)), labels, size="small")
    ax.set(xticks=[], ylabel="module and hub gene")
    ax.set_xlabel("samples" if covariate is None else f"samples by {covariate.label}")
    if covariate is not None and covariate.categories is not None:
        _label_sample_groups(ax, covariate.take_samples(order))


def label_hubs(modules: Modules) -> "SeriesGroupBy":
    """Return the hub genes' names by module, with a minus sign on those that oppose the module's score."""
    names = modules.hubs["gene"].astype(str) + np.where(modules.hubs["membership"] < 0, " (−)", "")
    return names.groupby(modules.hubs["module"])


def _label_sample_groups(ax: "Axes", covariate: Variable) -> None:
    """Separate the runs of a sorted categorical covariate, and label those that are wide enough."""
    codes, starts, sizes = np.unique(covariate.values, return_index=True, return_counts=True)
    is_labeled = sizes >= len(covariate.values) / (2 * _MAX_TICK_LABELS)
    if is_labeled.any():
        for start in starts[1:]:
            ax.axvline(start - 0.5, color="black", linewidth=0.6)
        categories = covariate.categories or ()
        labels = ["missing" if np.isnan(code) else categories[int(code)] for code in codes[is_labeled]]
        set_x_labels(ax, labels, (starts + (sizes - 1) / 2)[is_labeled])
