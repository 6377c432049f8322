import functools

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.feature_selection import SelectKBest
from sklearn.metrics import mutual_info_score
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

import mijax
from mijax import select_variables, selection_scores
from mijax.scanning import variable_selection


@pytest.fixture
def problem():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(333, 12))
    x[:, 5] = x[:, 0] + x[:, 5] / 5
    return x, x[:, 0] + x[:, 1] * np.sign(x[:, 2]) + x[:, 2] + generator.normal(size=333) / 2


def select_directly(codes, y, count, method):
    def compute_criterion(x):
        relevance = mutual_info_score(x, y)
        if not selected:
            return relevance
        others = codes.T[selected]
        if method == "mrmr":
            return relevance - np.mean([mutual_info_score(x, other) for other in others])
        if method == "jmi":
            return sum(mutual_info_score(100 * x + other, y) for other in others)
        conditional = (
            sum(
                np.mean(other == value) * mutual_info_score(x[other == value], y[other == value])
                for value in set(other)
            )
            for other in others
        )
        return min(relevance, *conditional)

    selected, scores = [], []
    for _ in range(count):
        criteria = [-np.inf if index in selected else compute_criterion(x) for index, x in enumerate(codes.T)]
        selected.append(int(np.argmax(criteria)))
        scores.append(max(criteria))
    return selected, scores


@pytest.mark.parametrize("method", ["jmi", "mrmr", "cmim"])
def test_select_variables_matches_direct_implementation(problem, method, monkeypatch):
    x, y = problem
    x[::3, 1] = np.nan
    codes, classes = (np.maximum(np.asarray(mijax.discretize(values)), -1) + 1 for values in (x, y))
    expected, scores = select_directly(codes, classes, 4, method)
    monkeypatch.setattr(variable_selection, "_WORD_BATCH_SIZE", 5000)
    for min_jit_operations in (0, np.inf):
        monkeypatch.setattr(variable_selection, "_MIN_JIT_OPERATIONS", min_jit_operations)
        result = select_variables(x, y, count=4, method=method)
        assert result["variable"].tolist() == expected
        np.testing.assert_allclose(result["score"], scores, atol=1e-12)
        np.testing.assert_allclose(result["mi"], [mutual_info_score(codes[:, i], classes) for i in expected])


@pytest.mark.parametrize("term_share", [0, 0.125, np.inf])
@pytest.mark.parametrize("estimator", ["plugin", "zhang"])
@pytest.mark.parametrize("noise", [0, 0.3, 3])
def test_lazy_cmim_matches_exhaustive_evaluation(noise, estimator, term_share, monkeypatch):
    generator = np.random.default_rng(2)
    factors = generator.normal(size=(150, 6))
    x = np.tile(factors, 40) + noise * generator.normal(size=(150, 240))
    arguments = x, factors[:, :3].sum(1) > 0, 12, "cmim", 3, estimator
    monkeypatch.setattr(variable_selection, "_MAX_LAZY_TERM_SHARE", term_share)
    lazy, exhaustive = (
        variable_selection._select_greedily(*arguments, is_lazy=flag) for flag in (True, False)
    )
    assert lazy.indices == exhaustive.indices
    np.testing.assert_allclose(lazy.scores, exhaustive.scores, atol=1e-12)


def test_select_variables_gives_same_result_for_every_input_form():
    generator = np.random.default_rng(1)
    x = generator.poisson(0.7, size=(200, 8)).clip(max=3)
    y = (x[:, 2] > 0) ^ (x[:, 6] > 1)
    select = functools.partial(select_variables, count=3)
    expected = select(x, y)
    forms = [
        x * 1.5,
        x - 7,
        sparse.csr_array(x),
        pd.DataFrame(x).astype(str),
        pd.DataFrame(x).astype("Int64"),
    ]
    for form in forms:
        pd.testing.assert_frame_equal(select(form, y), expected)
    for form in (np.asarray, sparse.csr_array):
        pd.testing.assert_frame_equal(select(form(np.r_[x, x[:9]]), np.r_[y, [np.nan] * 9]), expected)
    pd.testing.assert_frame_equal(select(pd.DataFrame(x), pd.Series(y)[::-1]), expected)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_select_variables_keeps_names_and_ignores_degenerate_columns(problem, library):
    x, y = problem
    mostly_missing = np.r_[y[:6], [np.nan] * 327]
    columns = {
        "constant": 0 * y,
        "empty": np.nan * y,
        "rare": mostly_missing,
        "a": x[:, 0],
        "b": x[:, 2],
        "y": y > 0,
    }
    result = select_variables(pytest.importorskip(library).DataFrame(columns), "y", count=2)
    assert set(result["variable"]) == {"a", "b"}


def test_selection_scores_reproduces_selection_in_pipeline(problem):
    x, y = problem
    frame = pd.DataFrame(x).add_prefix("x")
    selector = SelectKBest(functools.partial(selection_scores, count=4), k=3)
    pipeline = make_pipeline(selector, DecisionTreeClassifier(random_state=0)).fit(frame[:250], y[:250] > 0)
    assert set(selector.get_feature_names_out()) == set(
        select_variables(frame[:250], y[:250] > 0, count=3)["variable"]
    )
    assert pipeline.score(frame[250:], y[250:] > 0) > 0.65


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 13}, "count"),
        ({"method": "mim"}, "jmi, mrmr, cmim"),
        ({"bins": 65}, "bins"),
        ({"response": np.full(333, np.nan)}, "0 non-missing"),
        ({"data": pd.DataFrame({"id": np.arange(333).astype(str)})}, "'id' has more than 64"),
    ],
)
def test_select_variables_raises_for_invalid_input(problem, options, message):
    with pytest.raises(mijax.InputError, match=message):
        select_variables(**{"data": problem[0], "response": problem[1], "count": 1} | options)
