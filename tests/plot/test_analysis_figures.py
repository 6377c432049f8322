import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import mijax
from mijax import plot


@pytest.fixture
def data():
    x, noise = np.random.default_rng(0).normal(size=(2, 100))
    return pd.DataFrame({r"$\nonsense$": x, "noise": noise, "empty": np.nan, "y": x + noise / 2 > 0})


def render_axes(ax):
    ax.figure.draw_without_rendering()
    return ax


def test_plot_ranking_draws_estimates_over_critical_values(data):
    table = mijax.rank_variables(data, "y")
    ax = render_axes(plot.plot_ranking(table, top=2, ax=Figure().subplots()))
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), table["mi"][:2])
    assert [bar.get_height() for bar in ax.patches] == table["critical"][:2].tolist()
    assert ax.get_xlabel() == "first 2 of 3"


def test_plot_ranking_labels_groups_that_have_no_critical_value(data):
    table = mijax.mi_by_group(data.assign(site=7), "noise", r"$\nonsense$", by=["site", "y"], permutations=3)
    ax = render_axes(plot.plot_ranking(table, ax=Figure().subplots()))
    assert {label.get_text() for label in ax.get_xticklabels()} == {"7, True", "7, False"}


def test_plot_lagged_mi_sorts_lags(data):
    result = mijax.lagged_mi(data["noise"], lags=[3, 1, 500], permutations=39)
    axes = plot.plot_lagged_mi(result, series=data["noise"], axes=Figure().subplots(3))
    heights = [line.get_ydata() for line in render_axes(axes[1]).lines]
    np.testing.assert_array_equal(
        heights, np.array([result.mi, result.critical, result.simultaneous_critical])[:, [1, 0, 2]]
    )


def test_plot_links_draws_each_link_and_the_nonparametric_estimate(data):
    table = mijax.compare_links(data, "y", links=["probit", "logit"], permutations=19)
    bars = render_axes(plot.plot_links(table, ax=Figure().subplots())).containers
    expected = [table["mi"][::2], table["mi"][1::2], table["nonparametric"][::2]]
    np.testing.assert_array_equal([group.datavalues for group in bars], expected)


@pytest.mark.parametrize("draw", [plot.plot_ranking, plot.plot_lagged_mi, plot.plot_links])
def test_analysis_figures_raise_for_other_results(draw, data):
    with pytest.raises(mijax.InputError, match="Expected"):
        draw(data)
