"""One interface to every sample estimator, and the resampling interval that is built on it."""

import functools
import inspect
import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
from jax.typing import ArrayLike

from mijax.continuous.gaussian import gaussian_mi
from mijax.continuous.kernel import kde_mi
from mijax.continuous.neighbor_search import find_distinct_columns
from mijax.continuous.neighbors import DEFAULT_NEIGHBORS, knn_mi
from mijax.continuous.samples import (
    attach_variable_names,
    check_not_traced,
    compute_normal_scores,
    map_pairs,
    map_sequentially,
    prepare_pair,
)
from mijax.core.errors import InputError, check_choice, check_fraction
from mijax.core.keys import Seed, as_seed
from mijax.core.labels import MISSING_CODE
from mijax.estimators.definitions import ESTIMATORS, AdditiveEstimatorName, Estimator, resolve_estimator
from mijax.estimators.shannon import compute_mi
from mijax.inference.results import Interval
from mijax.nulls.monte_carlo import check_resample_count
from mijax.tables.binning import discretize

__all__ = ["sample_mi_interval"]

SampleEstimatorName = Literal["gaussian", "copula", "kde", "knn"]
#: A name, a table :class:`Estimator`, or a function from two vectors of complete samples to one number.
type EstimatorLike = SampleEstimatorName | AdditiveEstimatorName | Estimator | Callable[..., ArrayLike]
IntervalMethod = Literal["jackknife", "bootstrap"]

#: The estimators that ``estimator=`` accepts by name. Each is batched like :func:`gaussian_mi`.
SAMPLE_ESTIMATORS: dict[SampleEstimatorName, Callable[..., ArrayLike]] = {
    "gaussian": gaussian_mi,
    "copula": functools.partial(gaussian_mi, copula=True),
    "kde": kde_mi,
    "knn": knn_mi,
}

_MAX_CELLS = 1 << 22
_VALUE_BATCH_SIZE = 1 << 21
_BIAS_PERMUTATIONS = 20
_MIN_BIAS_RESAMPLES = 4
_SUBSAMPLE_SIZE = 2500
_MIN_SUBSAMPLED_CLASS_SIZE = 10


class SampleEstimator(NamedTuple):
    """Either a table estimator applied to binned samples, or a function of the samples themselves."""

    table_estimator: Estimator | None
    bins: int | None
    function: Callable[..., Any] | None
    discrete_y: bool = False

    @property
    def base_function(self) -> Callable[..., Any] | None:
        """The function without the options bound by ``functools.partial``."""
        return getattr(self.function, "func", self.function)

    @property
    def options(self) -> dict[str, Any]:
        """The options bound by ``functools.partial``."""
        return getattr(self.function, "keywords", {})

    @property
    def min_samples(self) -> int:
        """The smallest sample count that gives an estimate."""
        if self.base_function is knn_mi:
            return self.options.get("neighbors", DEFAULT_NEIGHBORS) + 1
        return 2 if self.table_estimator else 3

    @property
    def accepts_labels(self) -> bool:
        """Whether ``y`` may contain labels. A user's function receives their codes."""
        return self.base_function is not gaussian_mi

    def enable_labels(self) -> "SampleEstimator":
        """Return the same estimator for a ``y`` of labels."""
        if not self.accepts_labels:
            raise InputError(
                'Gaussian estimators do not accept labels. Use estimator="kde", "knn" or "plugin".'
            )
        return self._replace(discrete_y=True)

    def disable_clipping(self) -> "SampleEstimator":
        """Return the same estimator without clipping at 0, which would hide part of its null distribution."""
        if self.function is None or self.base_function is not knn_mi:
            return self
        return self._replace(function=functools.partial(self.function, clip=False))

    def encode_values(self, values: np.ndarray, *, is_discrete: bool = False) -> np.ndarray:
        """Bin each row for a table estimator, with NaN for missing values. Other values are unchanged."""
        if self.table_estimator is None or is_discrete or values.size == 0:
            return values
        codes = np.asarray(discretize(values.T, bins=self.bins)).T
        return np.where(codes == MISSING_CODE, np.nan, codes)

    def encode_pair(
        self, x: np.ndarray, y: np.ndarray, *, discrete_x: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Encode the complete samples of two variables."""
        x, y = drop_incomplete(x, y)
        return self.encode_values(x, is_discrete=discrete_x), self.encode_values(
            y, is_discrete=self.discrete_y
        )

    def estimate_mi(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return float64 estimates for encoded variables of shape ``(..., samples)``; NaN for too few."""
        if x.shape[-1] < self.min_samples:
            return np.full(np.broadcast_shapes(x.shape[:-1], y.shape[:-1]), np.nan)
        if self.table_estimator:
            return map_pairs(_estimate_table_mi, x, y, estimator=self.table_estimator)
        if self.base_function not in SAMPLE_ESTIMATORS.values():
            return map_sequentially(self._call_on_complete, x, y)
        return self._call_function(np.moveaxis(x, -1, 0), np.moveaxis(y, -1, 0))

    def estimate_vector_mi(self, x: np.ndarray, y: np.ndarray, given: np.ndarray) -> np.ndarray:
        """Return ``I(x; y | given)`` for encoded arrays of shape ``(..., coordinates, samples)``."""
        estimate = functools.partial(map_sequentially, self._estimate_vectors, core_ndim=2)
        if self.table_estimator or self.base_function in SAMPLE_ESTIMATORS.values():
            return map_pairs(estimate, x, y, given, core_ndim=2)
        # A user's function need not be thread-safe.
        return estimate(x, y, given)

    def check_vector_support(self, *, is_conditional: bool) -> None:
        """Raise unless :meth:`estimate_vector_mi` can call this estimator."""
        parameters = inspect.signature(self.function).parameters if self.function else {}
        lacks_given = self.function is not None and not any(
            name == "given" or parameter.kind is parameter.VAR_KEYWORD
            for name, parameter in parameters.items()
        )
        if self.base_function is kde_mi or (is_conditional and lacks_given):
            raise InputError(
                'This estimator computes neither conditional nor multivariate MI. Use estimator="knn", '
                '"gaussian", "copula", a table estimator such as "plugin", or a function f(x, y, given=).'
            )

    def _call_function(self, x: np.ndarray, y: np.ndarray, **options: Any) -> np.ndarray:
        assert self.function is not None
        if self.base_function not in SAMPLE_ESTIMATORS.values():
            return np.asarray(float(self.function(x, y, **options)))
        with jax.enable_x64(True):
            return np.asarray(
                self.function(x, y, **options, **({"discrete_y": True} if self.discrete_y else {}))
            )

    def _call_on_complete(self, x: np.ndarray, y: np.ndarray) -> ArrayLike:
        x, y = drop_incomplete(x, y)
        return self._call_function(x, y) if len(x) >= self.min_samples else np.nan

    def _estimate_vectors(self, *arrays: np.ndarray) -> ArrayLike:
        x, y, given = drop_incomplete(*arrays)
        if x.shape[1] < max(self.min_samples, len(x) + len(y) + len(given) + 1):
            return np.nan
        if self.table_estimator:
            # The chain rule: I(x; y | given) = I(x; y, given) - I(x; given).
            x_codes = _combine_codes(x)
            joint, marginal = (
                _estimate_table_mi(x_codes, _combine_codes(rows), self.table_estimator) if len(rows) else 0
                for rows in (np.concatenate([y, given]), given)
            )
            return joint - marginal
        options: dict[str, Any] = {"given": given.T} if len(given) else {}
        if self.base_function in SAMPLE_ESTIMATORS.values():
            options["vectors"] = True
        return self._call_function(*(rows.T if len(rows) > 1 else rows[0] for rows in (x, y)), **options)


def make_sample_estimator(
    estimator: EstimatorLike, bins: int | None, discrete_y: bool = False
) -> SampleEstimator:
    """Validate the ``estimator``, ``bins`` and ``discrete_y`` arguments, and combine them."""
    if not (callable(estimator) or isinstance(estimator, Estimator)):
        check_choice("estimator", estimator, [*ESTIMATORS, *SAMPLE_ESTIMATORS])
    function = SAMPLE_ESTIMATORS.get(estimator) if isinstance(estimator, str) else estimator  # type: ignore[arg-type]
    if function is None or isinstance(function, Estimator):
        result = SampleEstimator(resolve_estimator(estimator), bins, None)  # type: ignore[arg-type]
    elif bins is not None:
        raise InputError(f"bins applies only to the table estimators: {', '.join(ESTIMATORS)}.")
    else:
        result = SampleEstimator(None, None, function)
    if result.options.get("given") is not None or result.options.get("vectors"):
        raise InputError("estimator must not bind given= or vectors=. Pass them to sample_mi_test itself.")
    return result.enable_labels() if discrete_y else result


def drop_incomplete(*arrays: np.ndarray) -> list[np.ndarray]:
    """Remove the samples, along the last axis, that have a NaN in any vector or matrix."""
    is_complete = ~np.isnan(np.vstack(arrays)).any(0)
    return [array[..., is_complete] for array in arrays]


def count_pairs(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Cross-tabulate encoded variables of shape ``(..., samples)``, without ``crosstab``'s validation."""
    row_count, column_count = (int(np.fmax.reduce(codes, None, initial=0)) + 1 for codes in (x, y))
    table_size = row_count * column_count
    if table_size > _MAX_CELLS:
        raise InputError(
            f"A table of {row_count:,} × {column_count:,} categories exceeds {_MAX_CELLS:,} cells. "
            "Drop columns of identifiers, or use fewer bins."
        )
    cells = x * column_count + y
    batch_shape = cells.shape[:-1]
    cell_count = math.prod(batch_shape) * table_size
    cells += np.arange(0, cell_count, table_size).reshape(*batch_shape, 1)
    # Samples with a NaN are counted in one extra cell.
    counts = np.bincount(np.fmin(cells, cell_count, out=cells).astype(int).ravel(), minlength=cell_count + 1)
    return counts[:cell_count].reshape(*batch_shape, row_count, column_count)


def _combine_codes(rows: np.ndarray) -> np.ndarray:
    return rows[0] if len(rows) == 1 else find_distinct_columns(rows)[1].astype(float)


def _estimate_table_mi(x: np.ndarray, y: np.ndarray, estimator: Estimator) -> np.ndarray:
    tables = count_pairs(x, y).astype(float)
    return np.where(tables.sum((-2, -1)) >= 2, compute_mi(tables, estimator), np.nan)


def draw_in_batches(draw: Callable[[int], np.ndarray], draw_count: int, draw_size: int) -> np.ndarray:
    """Concatenate batches ``draw(count)`` of bounded memory, where one draw has ``draw_size`` values."""
    batch_size = max(_VALUE_BATCH_SIZE // draw_size, 1)
    return np.concatenate(
        [draw(min(batch_size, draw_count - start)) for start in range(0, draw_count, batch_size)]
    )


def draw_permutations(generator: np.random.Generator, values: np.ndarray, count: int) -> np.ndarray:
    """Return ``count`` random permutations of a vector, as rows."""
    rows = np.tile(values, (count, 1))
    return generator.permuted(rows, axis=1, out=rows)


def map_analysis[Result](analyze: Callable[..., Result], *arrays: np.ndarray, core_ndim: int = 1) -> Result:
    """Apply ``analyze`` to each pair of variables in turn, and stack the fields of its results."""
    batch_shape = np.broadcast_shapes(*(array.shape[:-core_ndim] for array in arrays))
    batches = [np.broadcast_to(array, batch_shape + array.shape[-core_ndim:]) for array in arrays]
    results = [analyze(*(batch[index] for batch in batches)) for index in np.ndindex(batch_shape)]
    return jax.tree.map(lambda *values: np.array(values, float).reshape(batch_shape)[()], *results)


def sample_mi_interval(
    x: ArrayLike,
    y: ArrayLike,
    *,
    estimator: EstimatorLike = "knn",
    discrete_y: bool = False,
    bins: int | None = None,
    method: IntervalMethod = "jackknife",
    resamples: int = 200,
    level: float = 0.95,
    seed: Seed = 0,
) -> Interval:
    """Estimate mutual information in nats, with a standard error and a confidence interval from resampling.

    The normal interval is widened for bias: downwards by the estimator's mean under permutation, and upwards
    by its decrease on half of the samples.

    Parameters
    ----------
    x, y, estimator, discrete_y, bins, seed
        As in :func:`sample_mi_test`. Nearest neighbours, the least biased, are applied to the normal scores
        of the ranks, so the interval is invariant to monotone transforms. With a table estimator, the
        interval is for the MI of the binned variables.
    method
        ``"jackknife"`` keeps a random half of the samples each time, which suits estimators that are not
        smooth; for nearest neighbours it keeps at most about 2,500. ``"bootstrap"`` draws with replacement,
        and is not available for nearest neighbours, which would treat repeated samples as dependence.
    resamples
        The number of resamples for the standard error, up to 10**7.
    level
        The confidence level.

    Returns
    -------
    Interval
        One value per pair in each field. ``high`` is infinite if the data gives no upper bound.

    References
    ----------
    Brillinger, D. R. (2004). Some data analyses using mutual information, section 3.3.

    Examples
    --------
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 500))
    >>> interval = sample_mi_interval(np.exp(x), 0.6 * x + 0.8 * noise)
    >>> bool(interval.low < 0.2231 < interval.high)
    True
    """
    check_not_traced(x, y, alternative="mijax.gaussian_interval")
    check_choice("method", method, get_args(IntervalMethod))
    check_resample_count("resamples", resamples, 2)
    check_fraction("level", level)
    sample_estimator = make_sample_estimator(estimator, bins, discrete_y)
    if method == "bootstrap" and sample_estimator.base_function is knn_mi:
        raise InputError('method="bootstrap" repeats samples, which biases knn_mi. Use method="jackknife".')
    compute_interval = functools.partial(
        _compute_interval,
        estimator=sample_estimator,
        seed=as_seed(seed),
        method=method,
        resamples=resamples,
        level=level,
    )
    # Half of the samples must still give an estimate.
    arrays = prepare_pair(x, y, min_samples=2 * sample_estimator.min_samples, discrete_y=discrete_y)
    return attach_variable_names(map_analysis(compute_interval, *arrays), x, y)


def _compute_interval(
    x: np.ndarray,
    y: np.ndarray,
    *,
    estimator: SampleEstimator,
    seed: int,
    method: IntervalMethod,
    resamples: int,
    level: float,
) -> Interval:
    x, y = estimator.encode_pair(x, y)
    n, generator = len(x), np.random.default_rng(seed)
    half_size = subsample_size = (n + 1) // 2
    if estimator.base_function is knn_mi and n:
        discrete_y = estimator.discrete_y or estimator.options.get("discrete_y", False)
        x, y = compute_normal_scores(x), y if discrete_y else compute_normal_scores(y)
        subsample_size = min(half_size, max(_choose_subsample_size(x), _choose_subsample_size(y)))
    unclipped = estimator.disable_clipping()
    raw_estimate = unclipped.estimate_mi(x, y)
    is_clipped = unclipped is not estimator and estimator.options.get("clip", True)
    estimate = np.maximum(raw_estimate, 0) if is_clipped else raw_estimate
    if not np.isfinite(estimate):
        return Interval(estimate, *[np.array(np.nan)] * 3)

    def estimate_resamples(draw_indices: Callable[[int], np.ndarray], count: int) -> np.ndarray:
        def estimate_batch(batch_size: int) -> np.ndarray:
            indices = draw_indices(batch_size)
            return unclipped.estimate_mi(x[indices], y[indices])

        return draw_in_batches(estimate_batch, count, n)

    def draw_halves(count: int) -> np.ndarray:
        return draw_permutations(generator, np.arange(n), count)[:, :half_size]

    def draw_subsamples(count: int) -> np.ndarray:
        return np.stack([generator.choice(n, subsample_size, replace=False) for _ in range(count)])

    def estimate_null_mean(indices: np.ndarray | slice, count: int) -> np.ndarray:
        return draw_in_batches(
            lambda size: unclipped.estimate_mi(x[indices], draw_permutations(generator, y[indices], size)),
            count,
            n,
        ).mean()

    if subsample_size == half_size:
        halves = subsamples = estimate_resamples(draw_halves, resamples)
        permutation_count = _BIAS_PERMUTATIONS
    else:
        # The variance scales as 1 / n, so small subsamples give it. Only the two bias terms need large ones.
        subsamples = estimate_resamples(draw_subsamples, resamples)
        permutation_count = max(_BIAS_PERMUTATIONS * subsample_size // half_size, _MIN_BIAS_RESAMPLES)
        halves = estimate_resamples(draw_halves, 2 * permutation_count)
    bias = estimate_null_mean(slice(None), permutation_count)
    with np.errstate(all="ignore"):
        half_sample_loss = raw_estimate - halves.mean()
        if estimator.base_function is kde_mi:
            # The upward bias is larger on half of the samples, and would cancel part of the loss.
            half_sample_loss += (
                estimate_null_mean(generator.permutation(n)[:half_size], permutation_count) - bias
            )
        if method == "jackknife":
            standard_error = subsamples.std(ddof=1) * math.sqrt(subsample_size / (n - subsample_size))
        else:
            bootstrap = estimate_resamples(lambda count: generator.integers(n, size=(count, n)), resamples)
            standard_error = bootstrap.std(ddof=1)
        margin = NormalDist().inv_cdf((1 + level) / 2) * standard_error
        low = estimate - np.maximum(bias, 0) - margin
        high = estimate + _extrapolate_smoothing_bias(half_sample_loss) + margin
    return Interval(estimate, standard_error, np.maximum(low, 0), np.maximum(high, 0))


def _choose_subsample_size(values: np.ndarray) -> int:
    """Return a subsample size that also retains several samples outside the most frequent value."""
    minority_count = len(values) - int(np.unique_counts(values).counts.max())
    return max(_SUBSAMPLE_SIZE, _MIN_SUBSAMPLED_CLASS_SIZE * len(values) // max(minority_count, 1))


def _extrapolate_smoothing_bias(half_sample_loss: np.ndarray) -> np.ndarray:
    """Return the gain from infinitely many samples, if smoothing adds ``c / sqrt(n)`` to ``exp(-2 MI)``."""
    fraction = np.expm1(2 * np.maximum(half_sample_loss, 0)) / (math.sqrt(2) - 1)
    return -np.log1p(-np.minimum(fraction, 1)) / 2
