"""Labels, display and conversion of results."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest

import mijax

COUNTS = pd.DataFrame([[30, 10, 5], [8, 9, 10]], pd.Index(["pond", "<b>lake"], name="site"), list("abc"))


@pytest.mark.parametrize(
    "function",
    [
        mijax.entropy_interval,
        mijax.goodness_of_fit_test,
        mijax.goodness_of_fit_statistic,
        lambda counts: mijax.diversity_interval(counts, 2),
    ],
)
def test_to_frame_keeps_the_labels_of_pandas_and_polars(function):
    result = function(COUNTS.to_numpy())
    expected = pd.DataFrame(
        {name: np.asarray(field) for name, field in result._asdict().items()}, COUNTS.index
    )
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(function(COUNTS))).to_frame(), expected)
    assert function(COUNTS.loc["pond"]).to_frame().index.tolist() == ["pond"]
    polars = pytest.importorskip("polars")
    pd.testing.assert_frame_equal(function(polars.from_pandas(COUNTS.reset_index())).to_frame(), expected)


def test_to_frame_labels_a_table_with_its_axis_names():
    frame = mijax.independence_test(COUNTS.rename_axis(columns="species")).to_frame()
    assert frame.index.tolist() == [("site", "species")]


def test_to_frame_has_one_index_level_per_batch_axis():
    result = mijax.mi_interval(np.random.default_rng(0).poisson(5, (2, 3, 2, 2)))
    assert result.to_frame().loc[(1, 2), "low"] == result.low[1, 2]


def test_display_shows_labels_as_text():
    result = mijax.entropy_interval(COUNTS)
    assert "<b>lake" in repr(result)
    assert "&lt;b&gt;lake" in result._repr_html_()


def test_repr_accepts_placeholders_from_jax():
    assert "ShapeDtypeStruct" in repr(jax.eval_shape(mijax.mi_interval, np.ones((2, 2))))


def test_goodness_of_fit_test_matches_probabilities_by_label():
    probabilities = pd.Series({"c": 1, "a": 6, "b": 2})
    expected = mijax.goodness_of_fit_test(COUNTS.to_numpy(), [6, 2, 1])
    np.testing.assert_array_equal(mijax.goodness_of_fit_test(COUNTS, probabilities), expected)
    with pytest.raises(mijax.InputError, match="only one has 'c'"):
        mijax.goodness_of_fit_test(COUNTS[["a", "b"]], probabilities)
