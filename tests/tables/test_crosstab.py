import jax
import numpy as np
import pandas as pd
import pytest
from scipy.stats.contingency import crosstab as scipy_crosstab

import mijax


def test_crosstab_batches_match_scipy():
    rng = np.random.default_rng(0)
    matrix, response = rng.integers(0, 3, (200, 4)), rng.choice(["x", "y"], 200)
    expected = [scipy_crosstab(column, response).count for column in matrix.T]
    assert np.array_equal(mijax.crosstab(pd.DataFrame(matrix), response), expected)


def test_crosstab_counts_minus_one_unless_declared_missing():
    labels = [-1, -1, 0, 1]
    assert mijax.crosstab(labels).tolist() == [2, 1, 1]
    assert mijax.crosstab(labels, missing=-1).tolist() == [1, 1]


def test_crosstab_keeps_category_order_and_excludes_missing_labels():
    dose = pd.Series(pd.Categorical(["high", "low", "low", None], categories=["low", "mid", "high"]))
    assert mijax.crosstab(dose, ["a", "b", np.nan, "a"]).tolist() == [[0, 1], [0, 0], [1, 0]]


def test_crosstab_of_three_arguments_matches_scipy():
    z, x, y = np.random.default_rng(1).integers(0, 2, (3, 50))
    assert np.array_equal(mijax.crosstab(z, x, y), scipy_crosstab(z, x, y).count)


def test_crosstab_under_jit_marks_only_invalid_tables():
    x = np.array([[0, 0, 0], [1, 5, 1], [1, 1, -1], [0, 0, 0]])
    tables = jax.jit(lambda x, y: mijax.crosstab(x, y, levels=2, missing=-1))(x, np.array([0, 1, 1, 0]))
    assert tables[2].tolist() == [[2, 0], [0, 1]]
    mi = jax.jit(lambda t: mijax.mutual_information(t, estimator="plugin"))(tables)
    assert mi[0] == pytest.approx(np.log(2))
    assert np.isnan(mi[1])


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (([0.1, 0.2], [0, 1]), {}, "discretize"),
        (([0, 1, 2], [0, 1]), {}, "same number of samples"),
        (([0, 3], [0, 1]), {"levels": 2}, "from 0 to 1, not 3"),
        (([0, 1],), {"weights": [1, -2]}, r"-2 is at \(1,\)"),
        (([0, 1],), {"weights": [1, np.nan]}, "finite"),
        (([0, 1],), {"weights": [1, 2, 3]}, "same number of samples"),
        (([0],), {"weights": np.array([2**63], np.uint64)}, "at most 2"),
        (([0, 0],), {"weights": [2**31 - 1, 1]}, "64 bits"),
        ((np.arange(20_000), np.arange(20_000)), {}, "limit"),
    ],
)
def test_crosstab_rejects_invalid_input(labels, options, message):
    with pytest.raises(mijax.InputError, match=message):
        mijax.crosstab(*labels, **options)


def test_crosstab_under_jit_requires_levels():
    with pytest.raises(mijax.InputError, match="levels="):
        jax.jit(mijax.crosstab)(np.arange(3))


def test_crosstab_excludes_binned_missing_values():
    def tabulate(x, levels=None):
        codes = mijax.discretize(x, bins=2)
        return mijax.crosstab(codes, codes, levels=levels)

    x = np.array([0.5, np.nan, 1.5, 2.5, np.nan, 3.5])
    assert tabulate(x).tolist() == jax.jit(lambda x: tabulate(x, 2))(x).tolist() == [[2, 0], [0, 2]]


@pytest.mark.parametrize("weights", [np.arange(40) % 4, np.linspace(0, 2, 40)])
def test_crosstab_weights_match_pandas_in_eager_and_jitted_calls(weights):
    x, y = np.random.default_rng(2).integers(0, 3, (2, 40))
    expected = pd.crosstab(x, y, weights, aggfunc="sum").fillna(0)
    tabulate = jax.jit(lambda weights: mijax.crosstab(x, y, levels=3, weights=weights))
    for table in (mijax.crosstab(x, y, weights=weights), tabulate(weights)):
        assert table.dtype.kind == weights.dtype.kind
        np.testing.assert_allclose(table, expected, rtol=1e-6)
    tables = tabulate(np.c_[weights, weights - 1])
    np.testing.assert_allclose(tables, [expected, np.full((3, 3), -1)], rtol=1e-6)


def test_crosstab_matches_series_by_index():
    x = pd.Series(["a", "a", "b"], ["s1", "s2", "s3"])
    weights = pd.Series([1, 2, 4], x.index)
    assert mijax.crosstab(x, x[::-1], weights=weights[::-1]).tolist() == [[3, 0], [0, 4]]


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_crosstab_and_discretize_keep_labels_as_frame(library):
    columns = {"hair": ["red", "brown", "red", None], "u": [1.5, 2.5, None, 0.5], "v": [4.0, 3, 2, 1]}
    data = pytest.importorskip(library).DataFrame(columns)
    bins = mijax.discretize(data[["u", "v"]], bins=2, as_frame=True)
    assert bins.fillna(-1).to_dict("list") == {"u": [1, 1, -1, 0], "v": [1, 1, 0, 0]}
    table = mijax.crosstab(data["hair"], bins["v"], as_frame=True)
    assert (table.index.name, table.columns.name) == ("hair", "v")
    assert table.T.to_dict("list") == {"brown": [0, 1], "red": [1, 1]}
    stack = mijax.crosstab(bins, data["hair"], as_frame=True)
    assert stack["red"].to_dict() == {("u", 0): 0, ("u", 1): 1, ("v", 0): 1, ("v", 1): 1}
