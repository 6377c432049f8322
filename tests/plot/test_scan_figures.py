import itertools

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import sparse

import mijax
from mijax import plot
from mijax.plot.scans import select_non_monotone_edges

EDGES = pd.DataFrame(
    {
        "source": "A",
        "target": ["B", "C", "D", "E", "F"],
        "mi": [0.6, 0.5, 0.45, 0.4, 0.1],
        "standard_error": 0.03,
        "spearman": [0.9, 0.01, -0.2, 0.0, 0.3],
        "pattern": ["other", "other", "monotone", "quadratic", "quadratic"],
    }
)
UNIFORM_LOG10_PVALUES = np.log10(np.arange(1, 1000) / 1000)


def make_axes(*shape):
    return Figure(layout="constrained").subplots(*shape)


def get_texts(artists):
    return [artist.get_text() for artist in artists]


def test_uniform_pvalues_give_a_flat_histogram_and_a_diagonal_qq_plot():
    bars = plot.plot_pvalue_histogram(UNIFORM_LOG10_PVALUES, ax=make_axes()).patches
    np.testing.assert_allclose([bar.get_height() for bar in bars], 1, atol=0.05)
    points = plot.plot_qq([*UNIFORM_LOG10_PVALUES[::-1], np.nan], ax=make_axes()).lines[-1]
    np.testing.assert_allclose(points.get_xdata(), points.get_ydata())


def test_plot_qq_draws_pvalues_that_underflow():
    ax = plot.plot_qq([*UNIFORM_LOG10_PVALUES, -2000], ax=make_axes())
    assert ax.lines[-1].get_ydata().max() == 2000 < ax.get_ylim()[1]


def test_plot_qq_raises_for_pvalues_that_are_not_logarithms():
    with pytest.raises(mijax.InputError, match="log10"):
        plot.plot_qq([0.5, 0.1])


def test_select_non_monotone_edges_requires_the_tests_pattern():
    assert select_non_monotone_edges(EDGES)["target"].tolist() == ["C", "E", "F"]
    assert select_non_monotone_edges(EDGES.drop(columns="pattern")).empty


def test_plot_neighbourhood_selects_the_strongest_edges_from_either_end():
    edges = EDGES.copy()
    edges.loc[1, ["source", "target"]] = "C", "A"
    ax = plot.plot_neighbourhood(edges[::-1], "A", neighbours=2, ax=make_axes())
    assert get_texts(ax.texts) == ["B", "C"]
    with pytest.raises(mijax.InputError, match="'Z' has no edges"):
        plot.plot_neighbourhood(edges, "Z")


def test_plot_neighbourhood_keeps_long_names_apart():
    names = [f"k__Bacteria;p__Firmicutes;c__Clostridia;g__{index}" for index in range(21)]
    edges = pd.DataFrame({"source": names[0], "target": names[1:], "mi": 0.5, "spearman": 0.5})
    ax = plot.plot_neighbourhood(edges, names[0], ax=Figure((5, 4.8), layout="constrained").subplots())
    ax.figure.draw_without_rendering()
    for text, other in itertools.product(ax.texts, [ax.title, ax.get_legend()]):
        assert not text.get_window_extent().overlaps(other.get_window_extent())
    assert len(set(get_texts(ax.texts))) == 20


def test_plot_comparison_draws_the_selected_groups_by_change():
    columns = {"spearman_a": [0.1, 0.7], "spearman_b": [0.2, 0.6], "spearman_c_1": [0.8, -0.6]}
    edges = pd.DataFrame({**columns, "change": ["gain", "flip"]})
    ax = plot.plot_comparison(edges, groups=["c_1", "a"], ax=make_axes())
    assert [line.get_xydata().tolist() for line in ax.lines[-2:]] == [[[-0.6, 0.7]], [[0.8, 0.1]]]
    assert get_texts(ax.get_legend().get_texts()) == ["flip (1)", "gain (1)"]
    with pytest.raises(mijax.InputError, match="groups must be two of"):
        plot.plot_comparison(edges, groups=["a", "z"])


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_plot_pair_uses_the_samples_that_both_genes_have(container):
    data = container(np.array([[0, 0], [0, 0], [0, 5], [1, 5], [1, 9], [np.nan, 9]]))
    scatter, table = plot.plot_pair(data, 0, 1, bins=3, axes=make_axes(1, 2))
    assert len(scatter.lines[0].get_xdata()) == 5
    cells = {text.get_position(): text.get_text() for text in table.texts if text.get_text() != "0"}
    assert cells == {(1, 1): "2", (1, 2): "1", (2, 2): "1", (2, 3): "1"}


def test_plot_pair_labels_categories():
    data = pd.DataFrame({"genotype": ["GG", "AA", "AG"] * 4, "status": ["ill", "well"] * 6})
    for ax in plot.plot_pair(data, "genotype", "status", axes=make_axes(1, 2)):
        assert get_texts(ax.get_xticklabels()) == ["AA", "AG", "GG"]
        assert get_texts(ax.get_yticklabels()) == ["ill", "well"]


def test_plot_pair_matches_color_by_to_the_samples_by_label():
    data = pd.DataFrame({"x": np.arange(10) + 0.5, "y": np.arange(10) * 0.3}, index=list("abcdefghij"))
    batch = pd.Series(["_low"] * 5 + ["high"] * 5, data.index, name="batch")[::-1]
    scatter, _ = plot.plot_pair(data, "x", "y", color_by=batch, axes=make_axes(1, 2))
    marks = scatter.collections[0]
    pairs = {(x < 5, tuple(color)) for (x, _), color in zip(marks.get_offsets(), marks.get_fc(), strict=True)}
    assert len(pairs) == len({color for _, color in pairs}) == 2
    assert get_texts(scatter.get_legend().get_texts()) == ["_low", "high"]


def test_plot_pair_removes_a_covariate_from_the_values():
    batch = np.arange(200) % 2
    data = np.random.default_rng(0).normal(size=(200, 2)) + 6 * batch[:, None]
    correlations = [
        np.corrcoef(plot.plot_pair(data, 0, 1, covariates=given, axes=make_axes(1, 2))[0].lines[0].get_data())
        for given in (None, batch)
    ]
    assert correlations[0][0, 1] > 0.8 and abs(correlations[1][0, 1]) < 0.2


def test_plot_module_scores_orders_samples_by_the_covariate():
    scores = pd.DataFrame({0: [1.0, -1.0, 2.0, -2.0]})
    modules = mijax.networks.Modules(
        None, scores, pd.DataFrame({"module": [0], "gene": "A", "membership": -0.9}), None, None, {}
    )
    ax = plot.plot_module_scores(modules, order_by=["T", "B", "T", "B"], ax=make_axes())
    assert ax.images[0].get_array().tolist() == [[-1, -2, 2, 1]]
    assert get_texts(ax.get_xticklabels()) == ["B", "T"]
    assert get_texts(ax.get_yticklabels()) == ["0: A (−)"]
