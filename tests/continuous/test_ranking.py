import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from sklearn.feature_selection import SelectKBest
from sklearn.metrics import mutual_info_score

import mijax
from benchmarks import brillinger
from mijax.continuous.ranking import _sort_with_qvalues


@pytest.fixture
def table():
    generator = np.random.default_rng(0)
    y = generator.normal(size=300)
    return pd.DataFrame(
        {
            "y": y,
            "quadratic": y**2 + generator.normal(size=300) / 4,
            "text": np.where(generator.random(300) < 0.2, None, np.where(y > 0, "up", "down")),
            "count": pd.Series(generator.poisson(np.exp(y)), dtype="Int64").mask(generator.random(300) < 0.1),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(y + generator.normal(size=300), "D"),
            "noise": pd.Categorical(generator.integers(60, size=300)),
            "id": [f"row {i}" for i in range(300)],
            "constant": 1.0,
            "empty": np.nan,
        }
    )


@pytest.mark.parametrize("estimator", ["plugin", "kde", "knn"])
def test_rank_variables_handles_mixed_columns(table, estimator):
    ranking = mijax.rank_variables(table, "y", estimator=estimator, permutations=39).set_index("variable")
    assert set(ranking.index[:4]) == {"quadratic", "text", "count", "day"}
    assert (ranking["pvalue"][:4] < 0.05).all()
    assert ranking["n"].to_dict() == table.drop(columns="y").count().to_dict()
    assert ranking.loc["constant", ["mi", "pvalue"]].tolist() == [0, 1]
    # knn_mi excludes classes with one sample, which leaves no sample of an identifier.
    np.testing.assert_allclose(ranking.loc["id", "pvalue"], np.nan if estimator == "knn" else 1)
    tested = ranking.dropna()
    assert "empty" not in tested.index
    np.testing.assert_allclose(tested["qvalue"], stats.false_discovery_control(tested["pvalue"]))


def test_rank_variables_excludes_missing_values_per_column():
    data = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 1, 1], "z": [np.nan, 1, 0, 1]})
    assert mijax.rank_variables(data, "y").set_index("variable").loc["x", "mi"] == pytest.approx(
        0.2157615543388
    )


def test_rank_variables_holds_size():
    generator = np.random.default_rng(1)
    ranking = mijax.rank_variables(
        generator.normal(size=(200, 600)), generator.normal(size=200), permutations=1999
    )
    assert 0.025 < (ranking["pvalue"] <= 0.05).mean() < 0.075
    assert 0.025 < (ranking["mi"] > ranking["critical"]).mean() < 0.075
    assert abs(ranking["corrected"].mean()) < 0.002


def test_mi_by_group_matches_scikit_learn():
    data = pd.DataFrame(np.random.default_rng(2).integers(3, size=(400, 4)), columns=[*"abxy"])
    data["a"], data["x"] = data["a"].map({0: "p", 1: "q"}), data["x"].astype(str)
    result = mijax.mi_by_group(data, "x", "y", by=["a", "b"]).set_index(["a", "b"])["mi"]
    assert result.to_dict() == pytest.approx(
        {k: mutual_info_score(g.x, g.y) for k, g in data.groupby(["a", "b"])}
    )


def test_mi_scores_works_in_select_k_best_for_dense_and_sparse():
    X = np.random.default_rng(3).poisson(1, (300, 6))
    y = np.where((X[:, 1] == 1) | (X[:, 4] == 0), "a", "b")
    selectors = [SelectKBest(mijax.mi_scores, k=2).fit(form(X), y) for form in (np.array, sparse.csr_array)]
    assert selectors[0].get_support(indices=True).tolist() == [1, 4]
    np.testing.assert_array_equal(selectors[0].scores_, selectors[1].scores_)


def test_rank_variables_raises_for_invalid_input(table):
    with pytest.raises(mijax.InputError, match="0 columns named 'Y'"):
        mijax.rank_variables(table, "Y")
    with pytest.raises(mijax.InputError, match="each of 300 rows"):
        mijax.rank_variables(table, [1, 2, 3])
    names = np.arange(3000).astype(str)
    with pytest.raises(mijax.InputError, match="identifiers"):
        mijax.rank_variables(pd.DataFrame({"id": names}), names)


def test_mi_by_group_ranks_france_first_in_soccer_data(shared):
    ranking = brillinger.rank_home_advantage(shared(brillinger.SOCCER)).set_index("country")
    assert ranking.index[0] == "France"
    assert ranking.loc[["France", "Germany", "Uruguay"], "mi"].round(4).tolist() == [0.0518, 0.0271, 0.0013]
    np.testing.assert_allclose(ranking["critical"], stats.chi2.isf(0.05, 4) / (2 * ranking["n"]), rtol=0.15)


def test_lagged_mi_rejects_white_noise_for_purkinje_intervals(shared):
    result = mijax.lagged_mi(
        brillinger.read_spike_intervals(shared(brillinger.SPIKES)), lags=5, permutations=199
    )
    assert result.simultaneous_pvalue.min() <= 0.01
    assert result.r2.max() < 0.001


def test_compare_links_ranks_ffdi_first_in_fire_data(shared):
    table = brillinger.compare_fire_indices(shared(brillinger.FIRES))
    assert table.loc[table["nonparametric"].idxmax(), "variable"] == "FFDI"
    assert table["converged"].all()
    assert table["efficiency"].between(0.4, 1.1).all()


def test_rank_variables_matches_response_by_index():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=["a", "b"])
    response = data["b"] > 0
    shuffled = response.sample(frac=1, random_state=0)
    pd.testing.assert_frame_equal(mijax.rank_variables(data, shuffled), mijax.rank_variables(data, response))


def test_qvalues_exclude_untested_variables():
    table = _sort_with_qvalues(pd.DataFrame({"corrected": 0, "pvalue": [0.01, 0.04, np.nan, 0.03], "n": 9}))
    np.testing.assert_allclose(table["qvalue"], [0.03, 0.04, np.nan, 0.04])
    assert table.attrs["tests"] == 3
