"""Analyses of DataFrames with mixed columns: rank variables, compare groups and compare links."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jax.typing import ArrayLike
from scipy import sparse

from mijax.continuous.bernoulli import LINKS, LinkName, fit_bernoulli
from mijax.continuous.permutation import PermutationTester
from mijax.continuous.resampling import EstimatorLike, SampleEstimator, count_pairs, make_sample_estimator
from mijax.continuous.samples import convert_to_codes, convert_to_floats
from mijax.core.alignment import align_rows
from mijax.core.errors import InputError, check_choice, format_names
from mijax.core.keys import Seed
from mijax.core.labels import convert_to_pandas, encode_labels
from mijax.inference import independence_test

__all__ = ["compare_links", "mi_by_group", "mi_scores", "rank_variables"]

#: A samples × variables table: a pandas or polars DataFrame, an array or a SciPy sparse matrix.
type Predictors = pd.DataFrame | ArrayLike | sparse.sparray | sparse.spmatrix

_NUMERIC_TYPES = ("integer", "floating", "mixed-integer-float", "decimal", "empty")
_TIME_TYPES = ("datetime64", "datetime", "date")


class Column(NamedTuple):
    """Measurements or label codes as floats, with NaN for missing values."""

    values: np.ndarray
    is_discrete: bool

    def select_rows(self, indices: np.ndarray) -> "Column":
        """Return a subset of the rows, with labels renumbered so that tables stay small."""
        subset = self._replace(values=self.values[indices])
        return subset.convert_to_labels() if self.is_discrete else subset

    def convert_to_labels(self) -> "Column":
        """Return the column with its integer values treated as labels."""
        return Column(convert_to_codes(self.values, "y"), True)


def rank_variables(
    data: Predictors,
    response: Hashable | ArrayLike,
    *,
    estimator: EstimatorLike = "plugin",
    bins: int | None = None,
    permutations: int = 199,
    alpha: float = 0.05,
    seed: Seed = 0,
) -> pd.DataFrame:
    """Rank the columns of a table by their mutual information with a response.

    Parameters
    ----------
    data
        A pandas or polars DataFrame, or a samples × variables matrix. Text, Boolean and categorical columns
        are labels; numbers, dates and durations are measurements. Each column uses the rows where it and the
        response are present.
    response
        A column name, or one value per row. A pandas Series is matched to ``data`` by index.
    estimator, bins
        As in :func:`sample_mi_test`. The default bins the measurements, which puts all column types on one
        scale. Labels that the estimator does not accept use the plug-in estimate of a table.
    permutations, seed
        The permutations behind ``corrected`` and ``critical``, as in :func:`sample_mi_test`.
    alpha
        The significance level of ``critical``.

    Returns
    -------
    DataFrame
        One row per ``variable``: ``mi`` in nats; ``corrected``, which is ``mi`` minus its mean under
        independence; the ``critical`` value; ``pvalue``; the Benjamini-Hochberg ``qvalue``; and ``n``. Rows
        are sorted by ``corrected``, which many categories or few samples do not inflate. For tables,
        ``pvalue`` is that of :func:`independence_test`; otherwise it comes from the permutations. A variable
        that cannot be tested gets NaN, and ``attrs["tests"]`` counts the others, which the q-values cover.

    References
    ----------
    Brillinger, D. R. (2004). Some data analyses using mutual information, section 4.3.

    Examples
    --------
    >>> data = pd.DataFrame({"id": [*"abcdefgh"], "dose": range(8), "cured": [False] * 4 + [True] * 4})
    >>> rank_variables(data, "cured")["variable"].tolist()
    ['dose', 'id']
    """
    predictors, target = split_response(data, response)
    pairs = ((column, target) for column in iterate_columns(predictors))
    table = _test_pairs(pairs, make_sample_estimator(estimator, bins), permutations, alpha, seed)
    table.insert(0, "variable", get_column_names(predictors))
    return _sort_with_qvalues(table)


def mi_scores(
    X: Predictors,
    y: ArrayLike,
    *,
    estimator: EstimatorLike = "plugin",
    bins: int | None = None,
    discrete_y: bool | None = None,
    permutations: int = 199,
    seed: Seed = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Score features for scikit-learn's ``SelectKBest``, ``SelectFdr`` and similar selectors.

    Parameters
    ----------
    X, y
        ``data`` and ``response`` of :func:`rank_variables`. ``X`` may be sparse.
    estimator, bins, permutations, seed
        As in :func:`rank_variables`.
    discrete_y
        Whether a numeric ``y`` contains class labels. By default it does if its values are integers, with
        at most ``sqrt(n)`` distinct ones.

    Returns
    -------
    scores, pvalues : ndarray
        ``corrected`` and ``pvalue`` of :func:`rank_variables`, in the order of the columns of ``X``.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> scores, pvalues = mi_scores(X, X[:, 3] ** 2)
    >>> int(scores.argmax())
    3
    """
    predictors, target = split_response(X, y)
    target = detect_classes(target, discrete_y)
    pairs = ((column, target) for column in iterate_columns(predictors))
    table = _test_pairs(pairs, make_sample_estimator(estimator, bins), permutations, 0.05, seed)
    return table["corrected"].to_numpy(), table["pvalue"].to_numpy()


def mi_by_group(
    data: pd.DataFrame,
    x: Hashable,
    y: Hashable,
    *,
    by: Hashable | list[Hashable],
    estimator: EstimatorLike = "plugin",
    bins: int | None = None,
    permutations: int = 999,
    alpha: float = 0.05,
    seed: Seed = 0,
) -> pd.DataFrame:
    """Estimate and test the mutual information of two columns within each group.

    Parameters
    ----------
    data
        A pandas or polars DataFrame, with column types as in :func:`rank_variables`.
    x, y
        The names of the two columns.
    by
        The name of the grouping column, or a list of names. Rows with a missing group are excluded.
    estimator, bins, permutations, alpha, seed
        As in :func:`rank_variables`.

    Returns
    -------
    DataFrame
        As from :func:`rank_variables`, with the ``by`` columns instead of ``variable``.

    References
    ----------
    Brillinger, D. R. (2004). Some data analyses using mutual information, section 4.1.

    Examples
    --------
    >>> data = pd.DataFrame({"site": [*"aaaabbbb"], "x": [0, 0, 1, 1] * 2, "y": [0, 1, 0, 1, 0, 0, 1, 1]})
    >>> mi_by_group(data, "x", "y", by="site")[["site", "mi"]].round(3).values.tolist()
    [['b', 0.693], ['a', 0.0]]
    """
    data, keys = convert_to_pandas(data), by if isinstance(by, list) else [by]
    _check_column_names(data, [x, y, *keys])
    first, second = convert_column(data[x]), convert_column(data[y])
    groups = data.groupby(keys, observed=True, sort=False).indices
    if not groups:
        raise InputError(f"Every value of by={by!r} is missing, so there are no groups.")
    names = pd.DataFrame([name if len(keys) > 1 else (name,) for name in groups], columns=keys)
    pairs = ((first.select_rows(indices), second.select_rows(indices)) for indices in groups.values())
    table = _test_pairs(pairs, make_sample_estimator(estimator, bins), permutations, alpha, seed)
    return _sort_with_qvalues(pd.concat([names, table], axis=1))


def compare_links(
    data: Predictors,
    response: Hashable | ArrayLike,
    *,
    links: LinkName | Sequence[LinkName] = ("logit", "probit", "cloglog"),
    estimator: EstimatorLike = "kde",
    permutations: int = 199,
    alpha: float = 0.05,
    seed: Seed = 0,
) -> pd.DataFrame:
    """Measure the fraction of each predictor's information about a binary response that each link captures.

    Parameters
    ----------
    data, response
        As in :func:`rank_variables`, with numeric predictors and a response with two labels.
    links
        Links of :func:`bernoulli_mi`.
    estimator, permutations, alpha, seed
        The nonparametric estimator, and the permutations that give its bias and its critical value.

    Returns
    -------
    DataFrame
        One row per ``variable`` and ``link``, with the model's ``mi``, ``separated`` and ``converged``; the
        ``nonparametric`` estimate and its ``critical`` value; and ``n``. ``efficiency`` is the ratio of the
        two estimates, each minus its bias under independence. It is NaN unless the nonparametric estimate
        is significant.

    References
    ----------
    Brillinger, D. R. (2004). Some data analyses using mutual information, section 4.3.

    Examples
    --------
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 1000))
    >>> table = compare_links(pd.DataFrame({"x": x}), x**2 + noise > 1, links=["logit"])
    >>> bool(table["efficiency"].item() < 0.1)  # No monotone model fits a parabola.
    True
    """
    links = [links] if isinstance(links, str) else links
    for link in links:
        check_choice("link", link, LINKS)
    tester = PermutationTester(seed, permutations, alpha)
    sample_estimator = make_sample_estimator(estimator, None, discrete_y=True)
    predictors, target = split_response(data, response)
    y = target.convert_to_labels().values
    rows = []
    for name, column in zip(get_column_names(predictors), iterate_columns(predictors), strict=True):
        if column.is_discrete and (column.values > 1).any():
            raise InputError(
                f"Column {name!r} contains labels, which have no slope. Drop it or make it numeric."
            )
        fits = [fit_bernoulli(column.values, y, link) for link in links]
        test = tester.test_pair(*sample_estimator.encode_pair(column.values, y), sample_estimator)
        corrected = test.statistic - test.null_mean if test.pvalue <= alpha else np.nan
        rows += [
            {
                "variable": name,
                "link": link,
                "mi": float(fit.mi),
                "nonparametric": float(test.statistic),
                "critical": float(test.critical),
                "efficiency": float(np.maximum(fit.mi - 0.5 / max(fit.n, 1), 0) / corrected),
                "separated": bool(fit.separated),
                "converged": bool(fit.converged),
                "n": int(fit.n),
            }
            for link, fit in zip(links, fits, strict=True)
        ]
    return pd.DataFrame(rows)


def split_response(data: Any, response: Any) -> tuple[pd.DataFrame | sparse.csc_array, Column]:
    """Validate and align the predictors and the response, which may be one of their columns."""
    data, response = convert_to_pandas(data), convert_to_pandas(response)
    if np.isscalar(response) or (isinstance(response, tuple) and response in getattr(data, "columns", ())):
        _check_column_names(data, [response])
        data, response = data.drop(columns=[response]), data[response]
    response = align_rows(response, data, "response")
    if not (isinstance(data, pd.DataFrame) or sparse.issparse(data)):
        data = pd.DataFrame(data, copy=False) if np.ndim(data) == 2 else np.asarray(data)
    if data.ndim != 2 or data.shape[0] < 2 or data.shape[1] < 1:
        raise InputError(
            f"The predictors must be at least 2 samples × 1 variable, not of shape {data.shape}."
        )
    if np.shape(response) not in [data.shape[:1], (data.shape[0], 1)]:
        raise InputError(
            f"response has shape {np.shape(response)}. Pass one value for each of {data.shape[0]} rows."
        )
    predictors = data if isinstance(data, pd.DataFrame) else sparse.csc_array(data)
    return predictors, convert_column(pd.DataFrame(response).iloc[:, 0])


def get_column_names(predictors: pd.DataFrame | sparse.csc_array) -> list[Hashable]:
    """Return the column names of a DataFrame, or the column indices of a sparse matrix."""
    return list(getattr(predictors, "columns", range(predictors.shape[1])))


def iterate_columns(predictors: pd.DataFrame | sparse.csc_array) -> Iterator[Column]:
    """Yield one column at a time, so that a sparse matrix is never dense as a whole."""
    if isinstance(predictors, pd.DataFrame):
        return (convert_column(series) for _, series in predictors.items())
    columns = (predictors[:, [index]].toarray()[:, 0] for index in range(predictors.shape[1]))
    return (Column(convert_to_floats(values, "X"), False) for values in columns)


def convert_column(series: pd.Series) -> Column:
    """Convert a column to labels or to measurements, according to its type."""
    name, inferred_type = f"Column {series.name!r}", pd.api.types.infer_dtype(series)
    if inferred_type in _TIME_TYPES:
        series = pd.to_datetime(series, utc=True) - pd.Timestamp(0, tz="UTC")
    if series.dtype.kind == "m":
        return Column(series.dt.total_seconds().to_numpy(float), False)
    if inferred_type in _NUMERIC_TYPES or series.dtype.kind == "c":
        return Column(convert_to_floats(series, name), False)
    return Column(encode_labels(series, name, allow_fractions=True).to_float(), True)


def detect_classes(target: Column, is_discrete: bool | None = None) -> Column:
    """Convert a numeric response to labels if requested, or if it has at most ``sqrt(n)`` integer values."""
    if is_discrete is None:
        values = np.unique(target.values[~np.isnan(target.values)])
        is_integer = np.isfinite(values) & (values == values.round())
        is_discrete = len(values) ** 2 <= len(target.values) and bool(is_integer.all())
    return target.convert_to_labels() if is_discrete and not target.is_discrete else target


def _check_column_names(data: Any, names: list[Hashable]) -> None:
    if not isinstance(data, pd.DataFrame):
        raise InputError(f"Selecting columns by name needs a DataFrame, but data is a {type(data).__name__}.")
    for name in names:
        if (count := list(data.columns).count(name)) != 1:
            raise InputError(
                f"data has {count} columns named {name!r}, not 1. "
                f"Its columns are {format_names(data.columns, 20)}."
            )


def _test_pairs(
    pairs: Iterable[tuple[Column, Column]],
    estimator: SampleEstimator,
    permutations: int,
    alpha: float,
    seed: Seed,
) -> pd.DataFrame:
    tester = PermutationTester(seed, permutations, alpha)
    rows, tables = [], {}
    for index, pair in enumerate(pairs):
        # Estimators accept labels only as y.
        first, second = sorted(pair, key=lambda column: column.is_discrete)
        pair_estimator = _adapt_estimator(estimator, first.is_discrete, second.is_discrete)
        x, y = pair_estimator.encode_pair(first.values, second.values, discrete_x=first.is_discrete)
        test = tester.test_pair(x, y, pair_estimator)
        if pair_estimator.table_estimator and not np.isnan(test.statistic):
            tables[index] = count_pairs(x, y)
        rows.append((test.statistic, test.statistic - test.null_mean, test.critical, test.pvalue, len(x)))
    results = pd.DataFrame(np.array(rows, float), columns=["mi", "corrected", "critical", "pvalue", "n"])
    for shape in {table.shape for table in tables.values()}:
        indices = [index for index, table in tables.items() if table.shape == shape]
        results.loc[indices, "pvalue"] = independence_test(np.stack([tables[i] for i in indices])).pvalue
    return results.astype({"n": int})


def _adapt_estimator(estimator: SampleEstimator, discrete_x: bool, discrete_y: bool) -> SampleEstimator:
    if not discrete_y:
        return estimator
    if estimator.table_estimator is None and (discrete_x or not estimator.accepts_labels):
        estimator = make_sample_estimator("plugin", None)
    return estimator.enable_labels()


def _sort_with_qvalues(table: pd.DataFrame) -> pd.DataFrame:
    from scipy.stats import false_discovery_control

    pvalues = table["pvalue"].dropna()
    qvalues = pd.Series(false_discovery_control(pvalues), pvalues.index, dtype=float)
    table.insert(len(table.columns) - 1, "qvalue", qvalues)
    table.attrs["tests"] = len(pvalues)
    return table.sort_values("corrected", ascending=False, kind="stable", ignore_index=True)
