"""Conventions that all functions of samples share: alignment, names, seeds and resample limits."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest

import mijax

RESAMPLERS = {
    "sample_mi_test": functools.partial(mijax.sample_mi_test, permutations=9),
    "sample_mi_interval": functools.partial(mijax.sample_mi_interval, resamples=5),
    "lagged_mi": functools.partial(mijax.lagged_mi, lags=1, permutations=9),
    "transfer_entropy": functools.partial(mijax.transfer_entropy, permutations=9),
}


@pytest.fixture
def frame():
    generator = np.random.default_rng(0)
    values = generator.normal(size=(60, 3)) + generator.normal(size=(60, 1))
    return pd.DataFrame(values, [f"s{index}" for index in range(60)], ["a", "b", "c"])


@pytest.mark.parametrize(
    "function",
    [
        *RESAMPLERS.values(),
        mijax.knn_mi,
        mijax.kde_mi,
        mijax.gaussian_test,
        mijax.canonical_correlations,
        lambda x, y: mijax.bernoulli_test(x, y > 0),
        lambda x, y: mijax.gaussian_mi(np.arange(60), x, given=y),
        lambda x, y: mijax.mi_scores(x.to_frame(), y),
    ],
)
def test_series_are_matched_by_index(frame, function):
    shuffled = frame["b"].sample(frac=1, random_state=0)
    np.testing.assert_array_equal(function(frame["a"], shuffled), function(frame["a"], frame["b"]))
    with pytest.raises(mijax.InputError, match="s0"):
        function(frame["a"], shuffled.rename({"s0": "other"}))


@pytest.mark.parametrize(
    "function",
    [
        mijax.gaussian_test,
        mijax.gaussian_interval,
        mijax.bernoulli_mi,
        mijax.bernoulli_test,
        RESAMPLERS["sample_mi_test"],
        RESAMPLERS["sample_mi_interval"],
    ],
)
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_results_keep_column_names(frame, function, library):
    data = pytest.importorskip(library).DataFrame(frame.to_dict("list"))
    result = function(data[["a", "b"]], data["c"] > 0)
    table = result.to_frame()
    assert table.index.tolist() == ["a", "b"]
    np.testing.assert_array_equal(table.iloc[:, 0], function(frame.to_numpy()[:, :2], frame["c"] > 0)[0])
    assert "<th>b</th>" in result._repr_html_()
    assert function(data["b"], data["c"] > 0).to_frame().index.tolist() == ["b"]


def test_table_analyses_give_same_result_for_polars(frame):
    polars = pytest.importorskip("polars")
    data = frame.reset_index(drop=True).assign(
        group=["p", "q", None] * 20, positive=lambda table: table["c"] > 0
    )
    for analyze in (
        lambda table: mijax.rank_variables(table, "c"),
        lambda table: mijax.mi_by_group(table, "a", "b", by="group", permutations=9),
        lambda table: mijax.compare_links(table[["a", "b"]], table["positive"], permutations=9),
    ):
        pd.testing.assert_frame_equal(analyze(polars.from_pandas(data)), analyze(data))


@pytest.mark.parametrize("function", RESAMPLERS.values(), ids=RESAMPLERS)
def test_seed_accepts_integer_key_and_generator(frame, function):
    def run(seed):
        return np.asarray(function(frame["a"], frame["b"], seed=seed))

    np.testing.assert_array_equal(run(3), run(jax.random.key(3)))
    np.testing.assert_array_equal(run(np.random.default_rng(1)), run(np.random.default_rng(1)))
    assert not np.array_equal(run(3), run(4))


@pytest.mark.parametrize("function", RESAMPLERS.values(), ids=RESAMPLERS)
def test_resample_count_above_limit_raises(frame, function):
    name = "resamples" if "resamples" in function.keywords else "permutations"
    with pytest.raises(mijax.InputError, match=name):
        function(frame["a"], frame["b"], **{name: 10**9})
