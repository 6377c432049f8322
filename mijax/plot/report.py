"""A self-contained HTML report of a scan, network, comparison or module search."""

import math
import os
from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

import mijax
from mijax.core.errors import InputError, import_extra
from mijax.io.matrix import as_matrix
from mijax.io.write import PathLike, check_output, write_atomically
from mijax.networks import Modules
from mijax.plot import page, samples, scans
from mijax.preprocessing.adjustment import Adjustment, PreprocessedMatrix, preprocess_matrix
from mijax.scanning.groups import SampleData, align_sample_data, load_second_matrix

__all__ = ["check_report", "write_report"]

_MAX_PLOTTED_EDGES = 50_000
_MAX_TABLE_ROWS = 100
_MAX_GROUP_PANELS = 6
_DESCRIBED_KEYS = ("notes", "adjustment", "group_summaries")
#: The ``depth`` option that reproduces each value of ``Adjustment.depth``, where that is not ``"auto"``.
_DEPTH_OPTIONS = {
    **dict.fromkeys(("disabled", "absent", "too_few_genes"), "none"),
    **{method: method for method in ("library_size", "genes_detected")},
}

type _Kind = Literal["scan", "network", "comparison", "modules"]
_TITLES: dict[_Kind, str] = {
    "scan": "Associated pairs",
    "network": "Network",
    "comparison": "Pairs that differ between groups",
    "modules": "Gene modules",
}


class _PairData(NamedTuple):
    """The values behind the figures of single pairs; ``remark`` tells the reader what they are."""

    data: PreprocessedMatrix
    color: samples.Variable | None
    groups: samples.Variable | None
    remark: str


def check_report(path: PathLike) -> None:
    """Raise if :func:`write_report` could not write to ``path``, before an analysis starts.

    Parameters
    ----------
    path
        An .html file in an existing directory.

    Returns
    -------
    None

    Examples
    --------
    >>> check_report("report.html")
    """
    check_output(path, (".html", ".htm"))
    import_extra("matplotlib", "plot")


def write_report(
    path: PathLike,
    result: Any = None,
    data: Any = None,
    *,
    name: str | None = None,
    color_by: Any = None,
    covariates: Any = None,
    depth: Any = None,
    against: Any = None,
    layer: str | None = None,
    by: Any = None,
    edges: pd.DataFrame | None = None,
    summary: Mapping[str, Any] | None = None,
    sampled_log10_pvalues: ArrayLike | None = None,
) -> None:
    """Write one HTML page with the findings, figures, top 100 edges and settings of an analysis.

    The page has no scripts and refers to no other file.

    Parameters
    ----------
    path
        An .html file.
    result
        The result of :func:`~mijax.scan`, :func:`~mijax.infer_network`, :func:`~mijax.compare` or
        :func:`~mijax.find_modules`.
    data
        The data that was analysed. Without it there are no figures of single pairs.
    name
        The input's name, for the heading; by default the file name, if ``data`` is a path.
    color_by
        A covariate that colours the samples: a column of ``obs`` or of ``covariates``, a Series or one
        value per sample.
    covariates, depth, against, layer, by
        What the analysis was given; ``by`` also stands for a scan's ``groupby``. Columns of ``obs`` and
        the built-in choices of ``depth`` are read from the summary, and need not be repeated.
    edges, summary, sampled_log10_pvalues
        Replacements for those fields of ``result``, such as a filtered table of edges. With ``edges`` and
        ``summary``, ``result`` is optional.

    Returns
    -------
    None

    Examples
    --------
    >>> import tempfile
    >>> data = mijax.planted_network(genes=30).data
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     write_report(f"{directory}/report.html", mijax.scan(data), data, name="Planted network")
    ...     "<h1>Planted network</h1>" in Path(directory, "report.html").read_text(encoding="utf-8")
    True
    """
    check_report(path)
    edges = getattr(result, "edges", None) if edges is None else edges
    summary = getattr(result, "summary", None) if summary is None else summary
    if summary is not None and edges is None:
        raise InputError("result has no edges. With output=, also pass preview=50_000 to the analysis.")
    if not isinstance(edges, pd.DataFrame) or summary is None or not {"source", "target"} <= set(edges):
        raise InputError("result must come from mijax.scan, infer_network, compare or find_modules.")
    if sampled_log10_pvalues is None:
        sampled_log10_pvalues = getattr(result, "sampled_log10_pvalues", ())
    if name is None and isinstance(data, str | os.PathLike):
        name = Path(data).name
    kind, edges = _get_kind(result, edges), _select_plotted_edges(edges)
    # The figures of a grouped scan show the group that has the top edge.
    group = edges["group"].iloc[0] if "group" in edges and len(edges) else None
    drawn = edges if group is None else edges[edges["group"] == group]
    options = {"covariates": covariates, "depth": depth, "against": against, "by": by, "color_by": color_by}
    pair_data = (
        None if data is None else _load_pair_data(as_matrix(data, layer=layer), summary, group, options)
    )

    sections = {"What was found": page.render_paragraphs(_describe_findings(kind, edges, summary))}
    if kind == "modules" and len(result.hubs):
        sections["Modules"] = _render_modules(result, pair_data)
    elif len(edges) and kind != "modules":
        scope = "" if group is None else f" in {group}"
        examples = [] if pair_data is None else _render_pairs(kind, drawn, pair_data, summary.get("bins"))
        if kind == "comparison" or {"mi", "spearman"} <= set(edges):  # A custom test has other columns.
            sections[f"Examples{scope}"] = page.render_gallery(examples)
            sections[f"Overview{scope}"] = page.render_gallery(_render_overview(kind, drawn))
        sections[f"Top {min(len(edges), _MAX_TABLE_ROWS)} pairs"] = _render_edge_table(edges)
    sections["P-values"] = page.render_gallery(_render_pvalues(kind, np.asarray(sampled_log10_pvalues)))
    settings = {key: value for key, value in summary.items() if key not in _DESCRIBED_KEYS}
    sections["Settings"] = page.render_definitions({**settings, "mijax version": mijax.__version__})
    html = page.render_page(_TITLES[kind] if name is None else name, name and _TITLES[kind], sections)
    with write_atomically(path) as temporary:
        temporary.write_text(html, encoding="utf-8", errors="replace")


def _get_kind(result: Any, edges: pd.DataFrame) -> _Kind:
    if isinstance(result, Modules):
        return "modules"
    return "comparison" if "change" in edges else "network" if "score" in edges else "scan"


def _select_plotted_edges(edges: pd.DataFrame) -> pd.DataFrame:
    """Return the top edges, with an equal allowance for each group of a grouped scan."""
    if "group" not in edges or edges.empty:
        return edges.head(_MAX_PLOTTED_EDGES)
    edges = edges.groupby("group", observed=True).head(_MAX_PLOTTED_EDGES // edges["group"].nunique())
    return edges.sort_values("mi", ascending=False, kind="stable")


def _load_pair_data(
    matrix: mijax.Matrix, summary: Mapping[str, Any], group: Hashable | None, options: Mapping[str, Any]
) -> _PairData | None:
    """Repeat the analysis's adjustment, for all samples or those of one ``group`` of a grouped scan.

    ``options`` are arguments of :func:`write_report`. The result is None if the groups cannot be found.
    """
    adjustment = summary.get("group_summaries", {}).get(group, summary).get("adjustment")
    adjustment = adjustment if isinstance(adjustment, Adjustment) else Adjustment("disabled")
    by, color_by, by_name = options["by"], options["color_by"], summary.get("by", summary.get("groupby"))
    if by is None and by_name is not None and (by := by_name) not in matrix.annotations:
        return None
    names = [name for name in adjustment.covariates if name != by_name]
    covariates = _find_covariates(names, matrix) if options["covariates"] is None else options["covariates"]
    depth = _find_depth(adjustment, matrix) if options["depth"] is None else options["depth"]
    inputs = align_sample_data(matrix, load_second_matrix(options["against"], matrix), covariates, depth)
    if isinstance(color_by, str) and inputs.covariates is not None and color_by in inputs.covariates:
        color_by = inputs.covariates[color_by]
    color = None if color_by is None else samples.read_covariate(color_by, inputs.data, "color_by")
    groups = None if by is None else samples.read_covariate(by, inputs.data, "by", is_categorical=True)

    rows = np.arange(len(inputs.data.samples))
    if groups is not None and "groups" in summary:
        labels = set(map(str, summary["groups"] if group is None else [group]))
        codes = [code for code, label in enumerate(groups.categories or ()) if str(label) in labels]
        rows = np.flatnonzero(np.isin(groups.values, codes))
        inputs = inputs.take_samples(rows)
    if covariates is None or depth is None:
        data = preprocess_matrix(inputs.data, inputs.against, depth="none")
        remark = "The values are NOT adjusted: write_report was not given the analysis's covariates or depth."
    else:
        data = _repeat_adjustment(inputs, adjustment, groups and groups.take_samples(rows))
        remark = "The values are adjusted, in standard deviations." if data.is_adjusted else ""
    color, groups = (column and column.take_samples(rows[data.sample_indices]) for column in (color, groups))
    return _PairData(data, color, groups, remark)


def _repeat_adjustment(
    inputs: SampleData, adjustment: Adjustment, groups: samples.Variable | None
) -> PreprocessedMatrix:
    """Adjust within ``groups``, unless there is nothing else to adjust for."""
    table, has_depth = inputs.covariates, _DEPTH_OPTIONS.get(adjustment.depth) != "none"
    if groups is not None and (table is not None or has_depth or adjustment.hidden_factors):
        table = pd.DataFrame(index=inputs.data.samples) if table is None else table
        table = table.assign(**{groups.label: pd.Categorical(groups.values)})
    return preprocess_matrix(
        inputs.data,
        inputs.against,
        covariates=table,
        depth=inputs.depth,
        hidden_factors=adjustment.hidden_factors,
    )


def _find_covariates(names: list[str], matrix: mijax.Matrix) -> pd.DataFrame | None:
    """Return the annotations ``names``, or None if the data lacks any of them."""
    return matrix.annotations[names] if set(names) <= set(matrix.annotations) else None


def _find_depth(adjustment: Adjustment, matrix: mijax.Matrix) -> str | None:
    """Return the ``depth`` option that reproduces ``adjustment``, or None if the caller supplied values."""
    if adjustment.depth == "given":
        names = [name for name in matrix.annotations if str(adjustment.depth_source).endswith(f" {name!r}")]
        return names[0] if names else None
    return _DEPTH_OPTIONS.get(adjustment.depth, "auto")


def _describe_findings(kind: _Kind, edges: pd.DataFrame, summary: Mapping[str, Any]) -> Iterator[str]:
    """Yield the opening paragraphs: the result first, then what was adjusted and excluded."""
    count, tested = summary.get("significant", len(edges)), summary.get("pairs_tested")
    pairs = f"{count:,} pairs" if tested is None else f"{count:,} of {tested:,} tested pairs"
    pairs = f"About {pairs}" if summary.get("significant_is_estimate") else pairs
    fdr, listed_count = summary.get("fdr"), summary.get("edges", len(edges))
    rate = "family-wise error rate" if summary.get("correction") == "bonferroni" else "false discovery rate"
    criterion = "" if fdr is None else f" at a {rate} of {100 * fdr:g}%"
    if kind == "modules":
        yield f"{summary['assigned_genes']:,} genes form {summary['modules']:,} modules."
    elif not count:
        yield f"No pair is significant{criterion}."
    elif kind == "network":
        yield f"The network has {listed_count:,} edges among the regulators and targets, ranked by score."
        yield _describe_share("have a q-value of at most 0.05", edges["qvalue"] <= 0.05, listed_count)
        yield "An edge is an association. It suggests regulation, and does not prove it."
    elif fdr == 1:
        yield f"The result lists {listed_count:,} pairs, significant or not."
        yield _describe_share("have a q-value of at most 0.05", edges["qvalue"] <= 0.05, listed_count)
    elif kind == "comparison":
        *others, last = scans.find_compared_groups(edges)
        yield f"{pairs} differ between {', '.join(others)} and {last}{criterion}."
        yield _describe_changes(edges, listed_count)
    else:
        yield f"{pairs} are associated{criterion}."
    if kind == "scan" and len(edges):
        if listed_count < count:
            yield f"The result lists the strongest {listed_count:,}."
        if non_monotone := len(scans.select_non_monotone_edges(edges)):
            verb = "is" if non_monotone == 1 else "are"
            yield f"Of {_name_subset(edges, listed_count)}, {non_monotone:,} {verb} clearly non-monotone."
    if "genes" in summary and "samples" in summary:
        yield f"The data has {summary['genes']:,} variables and {summary['samples']:,} samples."
    for label, part in summary.get("group_summaries", {}).items():
        yield f"{label}: {part['significant']:,} pairs in {part['samples']:,} samples. {part['adjustment']}"
    if "group_summaries" not in summary:
        yield str(summary.get("adjustment", ""))
    yield from summary.get("notes", ())


def _name_subset(rows: pd.DataFrame | pd.Series, listed_count: int) -> str:
    return f"the top {len(rows):,}" if len(rows) < listed_count else "those listed"


def _describe_share(predicate: str, mask: pd.Series, listed_count: int) -> str:
    return f"Of {_name_subset(mask, listed_count)}, {mask.sum():,} {predicate}."


def _describe_changes(edges: pd.DataFrame, listed_count: int) -> str:
    counts = ", ".join(f"{label} {count:,}" for label, count in edges["change"].value_counts().items())
    reference = scans.find_compared_groups(edges)[0]
    return f"Of {_name_subset(edges, listed_count)}, by the change from {reference}: {counts}."


def _render_pairs(kind: _Kind, edges: pd.DataFrame, pair_data: _PairData, bins: int | None) -> Iterator[str]:
    """Yield a figure for the top edge, and one for the top edge of each other type."""
    examples = {"The top pair": edges}
    if kind == "comparison":
        examples = {
            f"The top {change}": rows for change, rows in edges.groupby("change", sort=False, observed=True)
        }
    else:
        examples["The clearest non-monotone pair"] = scans.select_non_monotone_edges(edges)
    names, rendered = set(map(str, pair_data.data.matrix.variables)), set()
    for role, rows in examples.items():
        for edge in rows.head(1).to_dict("records"):
            pair = (str(edge["source"]), str(edge["target"]))
            if names.issuperset(pair) and pair not in rendered:
                rendered.add(pair)
                yield from _render_pair(f"{role}: {pair[0]} and {pair[1]}", edge, pair_data, bins)


def _render_pair(title: str, edge: dict[Any, Any], pair_data: _PairData, bins: int | None) -> Iterator[str]:
    data, color, groups, remark = pair_data
    x, y = samples.read_variable(data, edge["source"]), samples.read_variable(data, edge["target"], -1)
    if "change" not in edge:
        correlation = "" if math.isnan(edge["spearman"]) else f" and correlation {edge['spearman']:.2f}"
        caption = (
            f"{title}, with MI {edge['mi']:.3g}{correlation}. {remark} "
            "In the table, red cells have more samples than chance predicts."
        )
        draw = partial(samples.draw_pair, x=x, y=y, color=color, bins=bins)
        yield page.render_figure(draw, caption, height=4.2, panel_count=2)
    elif groups is not None:
        titles = {
            code: f"{samples.format_label(label, 14)}: ρ = {edge[f'spearman_{label}']:.2f}"
            for code, label in enumerate(groups.categories or ())
            if f"spearman_{label}" in edge
        }
        draw = partial(samples.draw_pair_by_group, x=x, y=y, color=color, groups=groups, titles=titles)
        yield page.render_figure(
            draw, f"{title}. {remark}", height=3.8, panel_count=min(len(titles), _MAX_GROUP_PANELS)
        )


def _render_overview(kind: _Kind, edges: pd.DataFrame) -> Iterator[str]:
    if kind == "comparison":
        first, *others = scans.find_compared_groups(edges)
        for other in others[:_MAX_GROUP_PANELS]:
            caption = f"The top {len(edges):,} pairs. The dotted line is equal correlation in both groups."
            draw = partial(scans.plot_comparison, edges, groups=(first, other))
            yield page.render_figure(draw, caption, height=4.8)
        yield _render_frequent_genes(edges)
        return
    caption = f"The top {len(edges):,} pairs. The curve is the MI that correlation alone implies."
    if edges["spearman"].notna().any():
        yield page.render_figure(partial(scans.plot_mi_against_spearman, edges), caption, height=4.8)
    hub = _count_edges_per_gene(edges).index[0]
    caption = f"{hub}, in the centre, has the most of these pairs. Thicker lines are stronger."
    yield page.render_figure(partial(scans.plot_neighbourhood, edges, hub), caption, height=4.8)


def _count_edges_per_gene(edges: pd.DataFrame) -> pd.Series:
    return pd.concat([edges["source"], edges["target"]]).value_counts()


def _render_frequent_genes(edges: pd.DataFrame) -> str:
    counts = _count_edges_per_gene(edges).head(15)
    table = page.render_table(pd.DataFrame({"gene": counts.index.astype(str), "pairs": counts.to_numpy()}))
    return page.render_captioned(table, "The genes in the most of these pairs.")


def _render_edge_table(edges: pd.DataFrame) -> str:
    table = edges.head(_MAX_TABLE_ROWS).astype({"source": str, "target": str})
    table = table[["source", "target", *table.columns.drop(["source", "target"])]]
    if {"pvalue", "log10_pvalue"} <= set(table):
        table = table.assign(pvalue=table["log10_pvalue"].map(_format_pvalue)).drop(columns="log10_pvalue")
    return page.render_table(table) + page.render_column_definitions(table.columns)


def _format_pvalue(log10_pvalue: float) -> str | float:
    """Format from the logarithm where the p-value would underflow."""
    if not -math.inf < log10_pvalue < -300:
        return 10.0**log10_pvalue
    return f"{10 ** (log10_pvalue % 1):.3g}e{math.floor(log10_pvalue)}"


def _render_modules(modules: Modules, pair_data: _PairData | None) -> str:
    if pair_data is not None:
        modules = modules._replace(scores=modules.scores.iloc[pair_data.data.sample_indices])
    draw = partial(samples.draw_module_scores, modules=modules, covariate=pair_data and pair_data.color)
    height = 2 + 0.2 * min(modules.scores.shape[1], samples.MAX_HEATMAP_MODULES)
    caption = (
        "Each column is a sample. Where it is red, the module's genes are high; those marked (−) are low."
    )
    figure = page.render_figure(lambda axes: draw(axes[0]), caption, height=height, panel_count=1)
    hubs = samples.label_hubs(modules).agg(", ".join)
    table = pd.DataFrame({"genes": modules.labels.value_counts(), "hub genes": hubs}).dropna()
    table = table.sort_index().rename_axis("module").reset_index()
    return page.render_gallery([figure]) + page.render_table(table.head(_MAX_TABLE_ROWS))


def _render_pvalues(kind: _Kind, logs: np.ndarray) -> Iterator[str]:
    if np.isnan(logs).all():
        return
    yield page.render_figure(
        partial(scans.plot_pvalue_histogram, logs),
        f"A random sample of {logs.size:,} tested pairs. True findings make the peak at zero. A peak at one "
        "is normal, as the test is conservative for pairs with no sign of an effect.",
    )
    advice = (
        " If nearly all rise above the diagonal, many genes share a factor such as a batch or a cell type, "
        "which may belong among the covariates."
    )
    caption = "The same pairs against what chance predicts." + advice * (kind != "comparison")
    yield page.render_figure(partial(scans.plot_qq, logs), caption)
